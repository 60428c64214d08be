"""The training loop, with its recipes, losses, views and masks."""
