"""Targeted adversarial generators in plain PyTorch.

import cgnc
generator = cgnc.load("generator.safetensors")
adversarial = generator.perturb(images, "sea lion")  # uint8 NCHW in and out
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from cgnc.errors import InputError

if TYPE_CHECKING:
    from cgnc.generators.generator import Generator, load
    from cgnc.generators.transform import RandomPerturbation

__all__ = ["Generator", "InputError", "RandomPerturbation", "load"]

# Imported on first use, so that the modules that need no torch (errors, classes) load without it.
_MODULES = {"Generator": "generator", "load": "generator", "RandomPerturbation": "transform"}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'cgnc' has no attribute {name!r}")
    return getattr(import_module(f"cgnc.generators.{_MODULES[name]}"), name)
