"""A model that a Python caller gives as a live `nn.Module`. Options hold only a name for it."""

import io
from typing import Any
from weakref import WeakValueDictionary

from cgnc.errors import InputError

PREFIX = "live:"
_modules: WeakValueDictionary[str, Any] = WeakValueDictionary()


def named(value: Any) -> Any:
    """`value`, with each module in it replaced by a name that `pickled` takes."""
    if isinstance(value, list | tuple) and any(hasattr(item, "state_dict") for item in value):
        return [named(item) for item in value]
    if not hasattr(value, "state_dict"):
        return value
    from cgnc.tensor_files import digest

    # From the weights, so that the same model has the same name in another process.
    kind = getattr(value, "pretrained_cfg", {}).get("architecture", type(value).__name__)
    name = f"{PREFIX}{kind}-{digest(value.state_dict())[:8]}"
    _modules[name] = value
    return name


def pickled(name: str) -> bytes:
    """A copy for workers. Loading changes a model, so the caller's own is never used."""
    import cloudpickle
    import torch

    if name not in _modules:
        raise InputError(f"{name} was a live module of a Python program. Give that module again.")
    try:
        torch.save(_modules[name], buffer := io.BytesIO(), pickle_module=cloudpickle)
    except Exception as error:  # Users' modules hold anything: locks, open files, sessions.
        raise InputError(f"{name} cannot be copied to workers: {error}. Name a factory that builds it.") from error
    return buffer.getvalue()
