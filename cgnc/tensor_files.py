"""Tensors with a JSON record in one safetensors file, and the hash that identifies weights."""

import hashlib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
from torch import Tensor, uint8

from cgnc.errors import InputError


def packed(tensors: Mapping[str, Tensor], about: dict[str, Any]) -> tuple[dict[str, Tensor], dict[str, str]]:
    """Tensors and metadata as safetensors takes them."""
    plain = {name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}
    return plain, {"cgnc": json.dumps(about, sort_keys=True)}


def unpack(content: bytes | Path, name: str) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """The tensors of a path are mapped, and any one of them keeps the whole file open."""
    try:
        if isinstance(content, Path):
            with safetensors.safe_open(content, "pt") as file:
                return safetensors.torch.load_file(content), json.loads((file.metadata() or {})["cgnc"])
        tensors = safetensors.torch.load(content)
        header = json.loads(content[8 : 8 + int.from_bytes(content[:8], "little")])
        return tensors, json.loads(header["__metadata__"]["cgnc"])
    except (safetensors.SafetensorError, KeyError) as error:
        raise InputError(
            f"{name} is not a whole cgnc file ({error}). For a checkpoint of the CGNC authors, use `cgnc import`."
        ) from error


def digest(tensors: Mapping[str, Tensor], salt: str = "") -> str:
    """16 hex digits that identify weights, whatever file format they came in."""
    sha = hashlib.sha256(salt.encode())
    for name in sorted(tensors):
        sha.update(name.encode())
        sha.update(tensors[name].detach().cpu().flatten().contiguous().view(uint8).numpy().data)
    return sha.hexdigest()[:16]
