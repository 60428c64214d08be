"""The images of a dataset's rows, as a victim gets them."""

from collections.abc import Callable, Iterable
from typing import Any

import pyarrow as pa
from torch import Tensor

from cgnc.classifiers.defences import defend
from pipeline.dataset import files
from pipeline.sources.images import as_batch, decode_stored


def stored_images(rows: pa.Table | pa.RecordBatch, each: Callable[..., Iterable[Any]] = map) -> Tensor:
    """uint8 NCHW. `each` may be a pool's `map`."""
    return as_batch(each(decode_stored, files.image_bytes(rows)))


def defended(defence: str, images: Tensor, ids: list[str]) -> Tensor:
    """A random defence draws from each row's id."""
    return defend(defence, images, [int(one[:15], 16) for one in ids])
