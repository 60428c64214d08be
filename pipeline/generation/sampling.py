"""Make a unit's samples from its stored sources."""

import itertools
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Executor
from contextlib import nullcontext
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor

from cgnc.generators.generator import Generator
from pipeline.dataset import files
from pipeline.dataset.identity import distortion, sample_id
from pipeline.dataset.images import stored_images
from pipeline.sources.images import encode
from schemas.manifest import GeneratorRecord, Plan

_CHUNK_BYTES = 128 << 20
"""The most raw pixels that one chunk of rows holds."""
_IMAGES_PER_PREPARED_SOURCE = 8
"""A source with what generators derive from it takes the room of so many images."""


class _Wanted(NamedTuple):
    row: int
    source_id: str
    label: int | None
    target: int
    generator: GeneratorRecord


class _Made(NamedTuple):
    number: int
    image: bytes
    linf: int
    psnr: float


def images_at_once(size: int) -> int:
    return max(1, _CHUNK_BYTES // (3 * size**2))


class Sampler:
    """Each of the pool's threads perturbs a whole batch and encodes it, so that no core waits for another."""

    def __init__(self, plan: Plan, loaders: dict[str, Callable[[], Generator]], pool: Executor) -> None:
        self.plan, self.settings, self.loaders, self.pool = plan, plan.settings, loaders, pool
        self.loaded: dict[str, Generator] = {}
        self._gpu = threading.Lock()
        self._loading_seconds = 0.0

    def clock(self) -> float:
        """Seconds, less those spent loading generators."""
        return time.monotonic() - self._loading_seconds

    def chunks(self, part: int, sources: Path, drawn: dict[str, set[int]] | None) -> Iterator[dict[str, Any]]:
        """Columns of `samples`. The pool works on the next chunk while the caller writes one.

        `drawn` has each source's targets, where it does not get all.
        """
        for started, _ in itertools.pairwise(itertools.chain(self._started(part, sources, drawn), [None])):
            assert started
            yield _columns(*started)

    def _started(
        self, part: int, sources: Path, drawn: dict[str, set[int]] | None
    ) -> Iterator[tuple[Sequence[_Wanted], Iterator[list[_Made]]]]:
        at_once, generators = images_at_once(self.settings["size"]), self.plan.part(part)
        for rows in files.batches(sources, max(1, at_once // _IMAGES_PER_PREPARED_SOURCE)):
            columns = list(enumerate(zip(rows["source_id"].to_pylist(), rows["label"].to_pylist())))
            # One generator after the other, so that one with a single target has whole batches too.
            wanted = [
                _Wanted(row, source, label, target, generator)
                for generator in generators
                for row, (source, label) in columns
                for target in sorted(
                    generator.targets if drawn is None else drawn[source].intersection(generator.targets)
                )
                if target != label
            ]
            images = stored_images(rows, self.pool.map)
            memo: dict[Any, Any] = {}
            for some in itertools.batched(wanted, at_once):
                yield some, self._start(some, images, memo)

    def _start(self, wanted: Sequence[_Wanted], images: Tensor, memo: dict[Any, Any]) -> Iterator[list[_Made]]:
        by_generator = defaultdict(list)
        for number, one in enumerate(wanted):
            by_generator[one.generator.name, one.generator.eps].append(number)
        batches: list[Sequence[int]] = []
        for (name, _), numbers in by_generator.items():
            if name not in self.loaded:
                began = time.monotonic()
                self.loaded[name] = self.loaders[name]()
                self._loading_seconds += time.monotonic() - began
            batches += itertools.batched(numbers, self.loaded[name].batch_size(images))
        clean = images.permute(0, 2, 3, 1).numpy()

        def make(numbers: Sequence[int]) -> list[_Made]:
            record, rows = wanted[numbers[0]].generator, [wanted[number].row for number in numbers]
            generator, targets = self.loaded[record.name], [wanted[number].target for number in numbers]
            # A GPU takes one batch at a time, which bounds its memory. The other threads encode meanwhile.
            with self._gpu if generator.device.type == "cuda" else nullcontext():
                made = generator.perturb(images, targets, record.eps, rows, memo, self.settings["seed"])
            return [
                _Made(number, encode(pixels), *distortion(clean[row], pixels))
                for number, row, pixels in zip(numbers, rows, made.permute(0, 2, 3, 1).contiguous().numpy())
            ]

        return self.pool.map(make, batches)


def _columns(wanted: Sequence[_Wanted], batches: Iterator[list[_Made]]) -> dict[str, Any]:
    made = sorted(itertools.chain.from_iterable(batches))
    ids = [sample_id(one.source_id, one.generator.hash, one.target, one.generator.eps) for one in wanted]
    return {
        "sample_id": ids,
        "source_id": [one.source_id for one in wanted],
        "label": [one.label for one in wanted],
        "target": [one.target for one in wanted],
        "generator": [one.generator.name for one in wanted],
        "eps": [one.generator.eps for one in wanted],
        "linf": [one.linf for one in made],
        "psnr": [one.psnr for one in made],
        "image": files.image_cells([one.image for one in made], ids),
    }
