"""The generator and its file, its networks, and the authors' checkpoints."""
