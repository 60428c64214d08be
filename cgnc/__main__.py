"""Start the `cgnc` command, whatever else is on the user's import path."""

import sys
from importlib import import_module
from pathlib import Path


def main() -> None:
    # Our other packages have common names, and a user's own pipeline.py on PYTHONPATH would hide ours.
    sys.path.insert(0, str(Path(__file__).parents[1]))
    for package in ("schemas", "pipeline", "jobs"):
        import_module(package)
    del sys.path[0]
    import_module("jobs.cli").main()


if __name__ == "__main__":
    main()
