"""One file for each command that runs a job: it checks, plans, and hands the work to the runtime."""
