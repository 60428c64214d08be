"""Each command as a function. Keywords are the fields of its config in `schemas.configs`.

import pipeline
pipeline.train("photos/", out="run/train", minutes=10)
pipeline.generate("photos/", out="run/dataset", generator="run/train")
pipeline.stats("run/dataset", by="victim")  # an Arrow table
"""

from importlib import import_module
from typing import Any

# Imported on first use: asking a question must not pay for torch or Ray.
_HOMES = {
    "demo": "stages.demo",
    "run": "stages.run",
    "train": "stages.train",
    "finetune": "stages.finetune",
    "generate": "stages.generate",
    "evaluate": "stages.evaluate",
    "import_checkpoint": "stages.import_checkpoint",
    "pack": "stages.pack",
    "reproduce": "reproduction.tables",
    "stats": "analysis.stats",
    "sql": "analysis.sql",
    "report": "analysis.report",
    "export": "dataset.export",
    "verify": "dataset.verify",
    "AdversarialDataset": "dataset.torch_dataset",
    "status": "progress",
    "load_generator": "generators",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'pipeline' has no attribute {name!r}")
    return getattr(import_module(f"pipeline.{_HOMES[name]}"), name)
