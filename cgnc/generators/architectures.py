"""The networks that a generator can hold."""

from importlib import import_module
from typing import Any

from torch import Tensor

from cgnc.errors import InputError
from cgnc.generators.network import Network

# By name, so that the main job never imports the baselines.
ARCHITECTURES = {
    "fast": "cgnc.generators.fast:FastNetwork",
    "paper": "cgnc.generators.paper:PaperNetwork",
    "man": "cgnc.baselines.networks:MAN",
    "c-gsp": "cgnc.baselines.networks:CGSP",
    "ttp": "cgnc.baselines.networks:TTP",
    "dgta-pi": "cgnc.baselines.networks:DGTAPI",
}


def build(architecture: str, text: Tensor, conditions: Tensor, options: dict[str, Any]) -> Network:
    """A fresh network for the targets whose embeddings are the rows of `text`."""
    if architecture not in ARCHITECTURES:
        raise InputError(f"There is no architecture {architecture!r}. This version has {', '.join(ARCHITECTURES)}.")
    module, name = ARCHITECTURES[architecture].split(":")
    try:
        return getattr(import_module(module), name)(text, conditions, **options)
    except TypeError as error:
        raise InputError(f"The options {options} do not fit the {architecture} network: {error}") from error
