"""A PyTorch dataset over the Parquet files, for adversarial training."""

import itertools
import random
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, distributed
from torch.utils.data import IterableDataset, get_worker_info

from cgnc.errors import InputError
from pipeline.dataset.layout import Dataset
from pipeline.dataset.row_groups import RowGroup, row_groups
from pipeline.io import storage
from pipeline.sources.images import as_batch, decode_stored


class AdversarialDataset(IterableDataset):
    """Batches of uint8 NCHW images and their true labels. Rows without a label are left out.

    Each epoch the row groups of all files are shuffled and dealt to the ranks, which get equal numbers of batches.
    `mix` groups at a time are shuffled row by row, so that a batch has many sources. `clean` adds the clean sources.
    `transform` gets each image alone, as uint8 [3, H, W], as a torchvision v2 transform takes it.

        data = AdversarialDataset("run/dataset", batch_size=64)
        for epoch in range(3):
            data.set_epoch(epoch)
            for images, labels in DataLoader(data, batch_size=None, num_workers=4):
                ...
    """

    def __init__(
        self,
        dataset: storage.Location,
        batch_size: int,
        *,
        clean: bool = False,
        transform: Callable[[Tensor], Tensor] | None = None,
        seed: int = 0,
        mix: int = 32,
        rank: int | None = None,
        world_size: int | None = None,
    ) -> None:
        opened = Dataset.open(dataset)
        opened.warn_if_incomplete()
        grouped = distributed.is_available() and distributed.is_initialized()
        self.rank = rank if rank is not None else distributed.get_rank() if grouped else 0
        self.world_size = world_size or (distributed.get_world_size() if grouped else 1)
        self.transform = transform
        self.batch_size, self.seed, self.class_names = batch_size, seed, opened.plan.class_names
        if min(batch_size, mix) < 1 or not 0 <= self.rank < self.world_size:
            raise InputError("batch_size and mix must be at least 1, and rank must be below world_size.")
        self._groups = [group for group in row_groups(opened, ["samples", *["sources"] * clean]) if group.labelled]
        self._rows = sum(group.labelled for group in self._groups)
        largest = max((group.labelled for group in self._groups), default=0)
        self._batches_per_window = max(1, mix * largest // batch_size)
        if not len(self):
            raise InputError(
                f"{opened} has {self._rows} labelled rows: too few for one batch on each of {self.world_size} ranks."
            )
        # In shared memory, so that persistent DataLoader workers see set_epoch too.
        self._position = torch.zeros(2, dtype=torch.long).share_memory_()

    def __len__(self) -> int:
        """Batches in a whole epoch, on each rank."""
        return self._rows // (self.batch_size * self.world_size)

    def set_epoch(self, epoch: int, start_batch: int = 0) -> None:
        """To resume in mid-epoch, give the number of batches already taken, and keep `num_workers` as it was."""
        self._position.copy_(torch.tensor([epoch, start_batch]))

    def __iter__(self) -> Iterator[tuple[Tensor, Tensor]]:
        epoch, start = self._position.tolist()
        worker = get_worker_info()
        workers = worker.num_workers if worker else 1
        # DataLoader asks its workers in turn, from worker 0. So stream k holds the batches k, k + workers, and so on.
        stream = ((worker.id if worker else 0) + start) % workers
        lengths = [len(range(k, len(self), workers)) for k in range(workers)]
        first = self.rank * len(self) + sum(lengths[:stream])
        skip = len(range(stream, start, workers))
        groups = random.Random(f"{self.seed} {epoch}").sample(self._groups, len(self._groups))
        ends = np.cumsum([group.labelled for group in groups])
        for low in range(0, lengths[stream], self._batches_per_window):
            high = min(low + self._batches_per_window, lengths[stream])
            if high <= skip:
                continue
            rows = list(_span(groups, ends, (first + low) * self.batch_size, (first + high) * self.batch_size))
            random.Random(f"{self.seed} {epoch} {first + low}").shuffle(rows)
            for batch in range(max(skip - low, 0), high - low):
                images, labels = zip(*rows[batch * self.batch_size : (batch + 1) * self.batch_size])
                pixels = as_batch(map(decode_stored, images))
                yield torch.stack([*map(self.transform, pixels)]) if self.transform else pixels, torch.tensor(labels)


def _span(groups: list[RowGroup], ends: Any, start: int, stop: int) -> Iterator[tuple[bytes, int]]:
    """Labelled rows `start` to `stop` of the groups laid end to end."""
    for index in range(np.searchsorted(ends, start, "right"), np.searchsorted(ends, stop) + 1):
        begin = ends[index] - groups[index].labelled
        rows = (row for row in groups[index].read(["image", "label"]) if row["label"] is not None)
        for row in itertools.islice(rows, max(start - begin, 0), stop - begin):
            yield row["image"]["bytes"], row["label"]
