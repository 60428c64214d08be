"""The files of a dataset: their layout, and writing, checking and reading them."""
