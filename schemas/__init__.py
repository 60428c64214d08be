"""What is written down: configs, Arrow schemas and the manifest."""
