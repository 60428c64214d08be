"""Questions about a dataset. Nothing here imports torch or Ray."""
