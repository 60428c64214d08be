"""Finish a unit: publish its sources, then its samples, then its transfers.

Each table is made from the stored file before it, and a file that is there is never replaced. So whichever workers
or jobs touch a unit, and wherever they die, its tables agree.
"""

import itertools
import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterator
from concurrent.futures import Executor
from pathlib import Path
from typing import Any

from cgnc.generators.generator import Generator
from pipeline.dataset import files
from pipeline.dataset.identity import source_id
from pipeline.dataset.layout import Dataset, footer
from pipeline.generation.sampling import Sampler, images_at_once
from pipeline.generation.scoring import Scorer
from pipeline.generation.units import Unit
from pipeline.io import storage
from pipeline.io.progress import Progress, count_attempt
from pipeline.models.checked import CheckedModel
from pipeline.sources.images import UnreadableImage, decode, encode
from pipeline.sources.spool import Entry


class Worker:
    """One for each actor. `loaders` open the generators, by their names."""

    def __init__(
        self,
        out: str,
        loaders: dict[str, Callable[[], Generator]],
        victims: list[CheckedModel],
        progress: Progress,
        pool: Executor,
    ) -> None:
        self.progress, self.pool = progress, pool
        self.dataset = Dataset.open(out)
        self.settings = self.dataset.plan.settings
        self.scorer = Scorer(self.dataset, victims, pool, progress)
        self.sampler = Sampler(self.dataset.plan, loaders, pool)

    def __call__(self, unit: Unit) -> None:
        count_attempt(self.progress, f"The unit {unit.name}")
        done = 0

        def advance(samples: int) -> None:
            nonlocal done
            done += samples
            self.progress.update(unit.name, done)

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
                self.progress.expect(unit.name, footer(str(samples)).num_rows)
            if unit.pairs:
                self.scorer.score(unit.name, unit.pairs, sources, samples, scratch, advance)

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
