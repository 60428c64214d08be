"""What is trained, and what a worker does to train it. Nothing here knows Ray."""
