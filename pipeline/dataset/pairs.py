"""Stored samples beside their sources, a row group at a time, for a model to learn from."""

import random
from functools import lru_cache

from torch import Tensor

from pipeline.dataset.layout import Dataset
from pipeline.dataset.names import unit_of
from pipeline.dataset.row_groups import RowGroup, images_where, row_groups
from pipeline.sources.images import as_batch, decode_stored

_STEPS_PER_GROUP = 8


class StoredPairs:
    """Called with a step, it gives sources and their samples as uint8. The same step gives the same ones."""

    def __init__(self, dataset: Dataset, seed: str) -> None:
        self.dataset, self.seed, self.groups = dataset, seed, row_groups(dataset, ["samples"])
        self._read = lru_cache(1)(self._pairs)

    def __call__(self, step: int) -> tuple[Tensor, Tensor]:
        return self._read(random.Random(f"{self.seed} {step // _STEPS_PER_GROUP}").choice(self.groups))

    def _pairs(self, group: RowGroup) -> tuple[Tensor, Tensor]:
        rows = group.read(["source_id", "image"])
        sources = images_where(
            self.dataset, "sources", [unit_of(group.unit)], "source_id", {row["source_id"] for row in rows}
        )
        return as_batch(sources[row["source_id"]] for row in rows), as_batch(
            decode_stored(row["image"]["bytes"]) for row in rows
        )
