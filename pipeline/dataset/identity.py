"""What follows from a row's other columns: its id, and how far a sample is from its source."""

import hashlib

import numpy as np

from pipeline.io.hashing import short_hash
from pipeline.sources.images import Pixels

_ID_DIGITS = 32


def source_id(scope: str | None, shard: str, key: str, content: bytes) -> str:
    """From the photo itself, so that it is the same wherever the input lies and whatever is read with it.

    Format 1 has no scope. Its ids come from paths below the input's root.
    """
    if scope is None:
        return short_hash(shard, key, digits=_ID_DIGITS)
    return short_hash(scope, key.removeprefix(f"{shard}/"), hashlib.sha256(content).hexdigest(), digits=_ID_DIGITS)


def sample_id(source: str, generator_hash: str, target: int, eps: int) -> str:
    return short_hash(source, generator_hash, target, eps, digits=_ID_DIGITS)


def distortion(source: Pixels, sample: Pixels) -> tuple[int, float]:
    """The largest change of a pixel, and the PSNR in dB."""
    change = np.maximum(source, sample) - np.minimum(source, sample)
    squared = int(np.square(change, dtype=np.uint16).sum(dtype=np.uint64)) / change.size
    return int(change.max()), float(10 * np.log10(255**2 / squared)) if squared else float("inf")
