"""Find a network's weights in a checkpoint, as training scripts and frameworks save one."""

import pickle
import zipfile
from collections import OrderedDict
from collections.abc import Iterator, Mapping
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn

from cgnc.errors import InputError

_PREFERRED = ("state_dict_ema.", "model_ema.", "state_dict.", "model.", "model_state_dict.")
"""Where a checkpoint has several sets of weights. The order is timm's."""
_WRAPPERS = ("module", "_orig_mod")
"""What DataParallel and torch.compile add to each key."""


class _StandIn:
    """Takes the place of each class that a checkpoint names, such as Lightning's options. None of them is imported."""

    def __new__(cls, *arguments: Any) -> Any:
        return OrderedDict()


def read_weights(path: str, network: nn.Module, name: str) -> dict[str, Tensor]:
    """The tensors in the file that `network` needs, under its own keys. `name` is for error messages."""
    stored = dict(_tensors(_read(path, name)))
    if not stored:
        raise InputError(f"The weights file of {name} holds no tensors. Save `model.state_dict()`, not the model.")
    keys = {key: _unwrapped(key) for key in network.state_dict()}
    needed = [key for key in keys.values() if not key.endswith("num_batches_tracked")]
    if not needed:
        raise InputError(f"{name} is given a weights file, and has no weights.")
    prefixes = [key.removesuffix(needed[0]) for key in stored if f".{key}".endswith(f".{needed[0]}")]
    whole = [prefix for prefix in prefixes if all(prefix + key in stored for key in needed)]
    if not whole:
        missing = next(key for key in needed if not prefixes or prefixes[0] + key not in stored)
        raise InputError(
            f"The weights file of {name} is for another architecture: it lacks {missing}, "
            f"and has keys such as {next(iter(stored))}."
        )
    if len(whole) > 1:
        whole = next(([prefix] for prefix in _PREFERRED if prefix in whole), whole)
    if len(whole) > 1:
        raise InputError(f"The weights file of {name} has both {whole[0]}* and {whole[1]}*. Save one of them alone.")
    (prefix,) = whole
    # At the top level, other keys are the checkpoint's own. Beside a layer, they are layers that the network lacks.
    layers = {key.partition(".")[0] for key in needed}
    known = {prefix + key for key in keys.values()}
    for key in stored.keys() - known:
        if key.startswith(prefix) and key.removeprefix(prefix).partition(".")[0] in layers:
            raise InputError(f"The weights file of {name} is for another architecture: it also has {key}.")
    own = network.state_dict()
    return {key: stored.get(prefix + plain, own[key]) for key, plain in keys.items()}


def _read(path: str, name: str) -> Any:
    if path.endswith(".safetensors"):
        return safetensors.torch.load_file(path)
    named = torch.serialization.get_unsafe_globals_in_checkpoint(path) if zipfile.is_zipfile(path) else []
    try:
        with torch.serialization.safe_globals([(_StandIn, one) for one in named]):
            return torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        raise InputError(
            f"The weights file of {name} is damaged, or cannot be read without running code from it. "
            "Save `model.state_dict()` alone."
        ) from error


def _tensors(stored: Any, prefix: str = "") -> Iterator[tuple[str, Tensor]]:
    if isinstance(stored, Tensor):
        yield _unwrapped(prefix.removesuffix(".")), stored
    elif isinstance(stored, Mapping):
        for key, value in stored.items():
            yield from _tensors(value, f"{prefix}{key}.")


def _unwrapped(key: str) -> str:
    return ".".join(part for part in key.split(".") if part not in _WRAPPERS)
