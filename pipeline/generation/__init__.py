"""What is generated and scored, and what a worker does for it. Nothing here knows Ray."""
