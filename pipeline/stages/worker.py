"""Finish a unit: publish its sources, then its samples, then its transfers.

Each table is made from the stored file before it, and a file that is there is never replaced. So whichever workers
or jobs touch a unit, and wherever they die, its tables agree.
"""

import itertools
import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterator
from concurrent.futures import Executor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from cgnc.generator import Generator
from pipeline import storage
from pipeline.dataset import files
from pipeline.dataset.identity import source_id
from pipeline.dataset.layout import Dataset, footer
from pipeline.models import CheckedModel
from pipeline.sources.images import UnreadableImage, decode, encode
from pipeline.sources.spool import Entry
from pipeline.stages.fanout import count_attempt, report_failure
from pipeline.stages.sampling import Sampler, images_at_once
from pipeline.stages.scoring import Scorer
from pipeline.stages.units import Unit


@dataclass(frozen=True)
class Job:
    """What an actor needs. Calling it makes the actor's worker."""

    out: str
    loaders: dict[str, Callable[[], Generator]]
    """By the generators' names."""
    victims: list[CheckedModel]
    tally: Any

    def __call__(self, pool: Executor) -> Worker:
        return Worker(self, pool)


class Worker:
    def __init__(self, job: Job, pool: Executor) -> None:
        self.job, self.pool = job, pool
        self.dataset = Dataset.open(job.out)
        self.settings = self.dataset.plan.settings
        self.scorer = Scorer(self.dataset, job.victims, pool, self._victim_failed)
        self.sampler = Sampler(self.dataset.plan, job.loaders, pool)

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
                    storage.local_copy(self.dataset.file(t, unit.name), scratch / t) for t in ("sources", "samples")
                )
                self.job.tally.expect.remote(unit.name, footer(str(samples)).num_rows)
            if unit.pairs:
                self.scorer.score(unit.name, unit.pairs, sources, samples, scratch, advance)

    def _victim_failed(self, victim: str, message: str) -> None:
        report_failure(self.job.tally, victim, message)

    def _sources(self, unit: Unit, skipped: dict[str, list[str]]) -> Iterator[dict[str, Any]]:
        def crop(image: tuple[Entry, bytes]) -> bytes | str:
            try:
                return image[0].problem or encode(decode(image[1], self.settings["size"]))
            except UnreadableImage as error:
                return str(error)

        for part in itertools.batched(unit.images, images_at_once(self.settings["size"])):
            kept, ids, images = [], [], []
            for (entry, content), result in zip(part, self.pool.map(crop, part)):
                if isinstance(result, str):
                    for column, value in {"key": entry.key, "shard": unit.shard, "reason": result}.items():
                        skipped[column].append(value)
                else:
                    kept.append(entry)
                    ids.append(source_id(unit.scope, unit.shard, entry.key, content))
                    images.append(result)
            keys, labels = [entry.key for entry in kept], [entry.label.index for entry in kept]
            yield {
                "source_id": ids,
                "key": keys,
                "shard": [unit.shard] * len(ids),
                "label": labels,
                "image": files.image_cells(images, ids),
            }

    def _samples(self, unit: Unit, sources: Path, advance: Callable[[int], None]) -> Iterator[dict[str, Any]]:
        started = self.sampler.clock()
        for chunk in self.sampler.chunks(unit, sources):
            yield chunk
            advance(len(chunk["sample_id"]))
        self.dataset.record_seconds(unit.name, self.sampler.clock() - started)
