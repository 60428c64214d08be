"""Storage, claims, config files, and what a job says while it runs."""
