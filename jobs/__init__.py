"""Entry points: the command line, and manifests for clusters."""
