"""Each command as a function. Keywords are the fields of its config in `schemas.configs`.

import pipeline
pipeline.train("photos/", out="run/train", minutes=10)
pipeline.generate("photos/", out="run/dataset", generator="run/train")
pipeline.stats("run/dataset", by="victim")  # an Arrow table
"""

import sys
from importlib import import_module
from typing import Any

# Imported on first use: asking a question must not pay for torch or Ray.
_MODULES = {
    name: f"commands.{name}"
    for name in (
        "demo",
        "audit",
        "harden",
        "run",
        "train",
        "finetune",
        "generate",
        "evaluate",
        "import_checkpoint",
        "pack",
        "reproduce",
        "doctor",
    )
} | {
    "stats": "analysis.stats",
    "sql": "analysis.sql",
    "report": "analysis.report",
    "export": "dataset.export",
    "verify": "dataset.verify",
    "AdversarialDataset": "dataset.torch_dataset",
    "status": "io.status",
    "describe": "models.generators",
    "load_generator": "models.generators",
}
__all__ = list(_MODULES)


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'pipeline' has no attribute {name!r}")
    if sys.platform == "win32" and _MODULES[name].startswith("commands."):
        from cgnc.errors import InputError

        raise InputError(f"{name} does not run on Windows. Use WSL, Linux or macOS.")
    return getattr(import_module(f"pipeline.{_MODULES[name]}"), name)
