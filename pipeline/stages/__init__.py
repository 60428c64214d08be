"""The commands that make generators and datasets."""
