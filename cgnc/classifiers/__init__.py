"""Loading a classifier, probing it, running it fast, and defences in front of it."""
