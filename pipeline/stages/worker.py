"""Finish a unit: publish its sources, then its samples, then its transfers.

Each table is made from the stored file before it, and a file that is there is never replaced. So whichever workers
or jobs touch a unit, and wherever they die, its tables agree.
"""

import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterator
from concurrent.futures import Executor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pyarrow as pa
import torch

from cgnc.generator import Generator
from pipeline.dataset import files
from pipeline.dataset.identity import distortion, sample_id, source_id
from pipeline.dataset.layout import Dataset, footer
from pipeline.models import CheckedModel
from pipeline.sources.images import Pixels, UnreadableImage, decode, encode
from pipeline.sources.reader import Entry
from pipeline.stages.fanout import count_attempt
from pipeline.stages.scoring import Scorer, stored_images
from pipeline.stages.targets import draw_targets
from pipeline.stages.units import Unit
from schemas.manifest import GeneratorRecord

_CHUNK_BYTES = 128 << 20
"""Of raw pixels held at once."""


@dataclass(frozen=True)
class Job:
    """What an actor needs. Calling it makes the actor's worker."""

    out: str
    loaders: dict[str, Callable[[], Generator]]
    """By the generators' names."""
    victims: list[CheckedModel]
    tally: Any

    def __call__(self, pool: Executor) -> "Worker":
        return Worker(self, pool)


class Worker:
    def __init__(self, job: Job, pool: Executor) -> None:
        self.job, self.pool = job, pool
        self.dataset = Dataset.open(job.out)
        self.settings = self.dataset.plan.settings
        self.scorer = Scorer(self.dataset, job.victims, pool)
        self.loaded: dict[str, Generator] = {}
        self.by_target: dict[int, list[GeneratorRecord]] = defaultdict(list)
        for generator in self.dataset.plan.generators:
            for target in generator.targets:
                self.by_target[target].append(generator)

    def __call__(self, unit: Unit) -> None:
        count_attempt(self.job.tally, f"The unit {unit.name}")
        done = 0

        def advance(samples: int) -> None:
            nonlocal done
            done += samples
            self.job.tally.update.remote(unit.name, done)

        with tempfile.TemporaryDirectory(prefix="cgnc-") as folder:
            scratch = Path(folder)

            def publish(table: str, chunks: Any) -> Path:
                url = self.dataset.file(table, unit.name)
                return files.publish_table(url, self.dataset.schema(table), chunks, scratch / table)

            if unit.images:
                skipped: dict[str, list[str]] = defaultdict(list)
                sources = publish("sources", self._sources(unit, skipped))
                if skipped:
                    publish("skipped", [dict(skipped)])
                samples = publish("samples", self._samples(unit, sources, (lambda _: None) if unit.pairs else advance))
            else:
                sources, samples = (
                    files.local_copy(self.dataset.file(t, unit.name), scratch / t) for t in ("sources", "samples")
                )
                self.job.tally.expect.remote(unit.name, footer(str(samples)).num_rows)
            if unit.pairs:
                self.scorer.score(unit.name, unit.pairs, sources, samples, scratch, advance)

    @property
    def _images_at_once(self) -> int:
        return max(1, _CHUNK_BYTES // (3 * self.settings["size"] ** 2))

    def _sources(self, unit: Unit, skipped: dict[str, list[str]]) -> Iterator[dict[str, Any]]:
        def crop(image: tuple[Entry, bytes]) -> bytes | str:
            try:
                return image[0].problem or encode(decode(image[1], self.settings["size"]))
            except UnreadableImage as error:
                return str(error)

        for start in range(0, len(unit.images), self._images_at_once):
            part = unit.images[start : start + self._images_at_once]
            kept, images = [], []
            for (entry, _), result in zip(part, self.pool.map(crop, part)):
                if isinstance(result, str):
                    for column, value in {"key": entry.key, "shard": unit.shard, "reason": result}.items():
                        skipped[column].append(value)
                else:
                    kept.append(entry)
                    images.append(result)
            ids = [source_id(unit.shard, entry.key) for entry in kept]
            keys, labels = [entry.key for entry in kept], [entry.label for entry in kept]
            yield {
                "source_id": ids,
                "key": keys,
                "shard": [unit.shard] * len(ids),
                "label": labels,
                "image": files.image_cells(images, ids),
            }

    def _samples(self, unit: Unit, sources: Path, advance: Callable[[int], None]) -> Iterator[dict[str, Any]]:
        positions = {entry.key: unit.first + number for number, (entry, _) in enumerate(unit.images)}
        targets, seed = sorted(self.by_target), f"{self.settings['seed']} {unit.shard}"
        for rows in files.batches(sources, max(1, self._images_at_once // self.settings["samples_per_image"])):
            wanted = [
                (row, target, generator)
                for row, (key, label) in enumerate(zip(rows["key"].to_pylist(), rows["label"].to_pylist()))
                for target in draw_targets(targets, self.settings["targets_per_image"], label, seed, positions[key])
                for generator in self.by_target[target]
            ]
            images = stored_images(rows, self.pool)
            for start in range(0, len(wanted), self._images_at_once):
                yield self._perturb(rows, images, part := wanted[start : start + self._images_at_once])
                advance(len(part))

    def _perturb(
        self, rows: pa.RecordBatch, images: torch.Tensor, wanted: list[tuple[int, int, GeneratorRecord]]
    ) -> dict[str, Any]:
        by_generator = defaultdict(list)
        for number, (_, _, generator) in enumerate(wanted):
            by_generator[generator.name].append(number)
        pixels: dict[int, Pixels] = {}
        for name, numbers in by_generator.items():
            if name not in self.loaded:
                self.loaded[name] = self.job.loaders[name]()
            chosen, targets, records = zip(*(wanted[number] for number in numbers))
            made = self.loaded[name].perturb(images, targets, records[0].eps, sources=chosen)
            pixels.update(zip(numbers, made.permute(0, 2, 3, 1).contiguous().numpy()))
        clean = images.permute(0, 2, 3, 1).numpy()

        def finish(number: int) -> tuple[bytes, int, float]:
            return encode(pixels[number]), *distortion(clean[wanted[number][0]], pixels[number])

        encoded, linf, psnr = map(list, zip(*self.pool.map(finish, range(len(wanted)))))
        taken = rows.select(["source_id", "label"]).take([row for row, _, _ in wanted]).to_pydict()
        ids = [
            sample_id(source, one.hash, target, one.eps) for source, (_, target, one) in zip(taken["source_id"], wanted)
        ]
        return taken | {
            "sample_id": ids,
            "target": [target for _, target, _ in wanted],
            "generator": [generator.name for _, _, generator in wanted],
            "eps": [generator.eps for _, _, generator in wanted],
            "linf": linf,
            "psnr": psnr,
            "image": files.image_cells(encoded, ids),
        }
