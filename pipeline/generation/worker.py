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
from pipeline.dataset.names import samples_name
from pipeline.generation.planning import samples_per_image
from pipeline.generation.sampling import Sampler, images_at_once
from pipeline.generation.scoring import Scorer
from pipeline.generation.targets import draw_targets
from pipeline.generation.units import Photo, Unit
from pipeline.io import storage
from pipeline.io.progress import Progress, count_attempt
from pipeline.models.checked import CheckedModel
from pipeline.sources.images import UnreadableImage, decode, encode


class Worker:
    """One for each actor. `loaders` open the generators, by their names."""

    def __init__(
        self,
        out: str,
        loaders: dict[str, Callable[[], Generator]],
        victims: list[CheckedModel],
        precision: str,
        progress: Progress,
        pool: Executor,
    ) -> None:
        self.progress, self.pool = progress, pool
        self.dataset = Dataset.open(out)
        self.size = self.dataset.plan.settings["size"]
        self.scorer = Scorer(self.dataset, victims, precision, progress)
        self.sampler = Sampler(self.dataset.plan, loaders, pool)

    def __call__(self, unit: Unit) -> None:
        """Two threads may each do a unit."""
        key = samples_name(unit.name, unit.parts[0])
        count_attempt(self.progress, f"The unit {key}")
        done = 0

        def advance(samples: int) -> None:
            nonlocal done
            done += samples
            self.progress.update(key, done)

        with tempfile.TemporaryDirectory(prefix="cgnc-") as folder:
            scratch = Path(folder)

            def publish(table: str, name: str, chunks: Any) -> Path:
                url = self.dataset.file(table, name)
                return files.publish_table(url, self.dataset.schema(table), chunks, scratch / table)

            def fetch(table: str, name: str) -> Path:
                return storage.local_copy(self.dataset.file(table, name), scratch / table)

            photos: dict[str, Photo] = {}
            skipped: dict[str, list[str]] = defaultdict(list)
            if unit.photos:
                sources = publish("sources", unit.name, self._sources(unit, photos, skipped))
            else:
                sources = fetch("sources", unit.name)
            if skipped:
                publish("skipped", unit.name, [dict(skipped)])
            for part in unit.parts:
                name = samples_name(unit.name, part)
                if unit.is_made:
                    self.progress.expect(key, footer(str(samples := fetch("samples", name))).num_rows)
                else:
                    if not unit.photos:
                        each = samples_per_image(self.dataset.plan, [part])
                        self.progress.expect(key, footer(str(sources)).num_rows * each)
                    chunks = self.sampler.chunks(part, sources, self._targets(unit.name, part, photos))
                    samples = publish("samples", name, self._timed(name, chunks, None if unit.scorings else advance))
                self.scorer.score(name, unit.scorings, sources, samples, scratch, advance)

    def _sources(self, unit: Unit, photos: dict[str, Photo], skipped: dict[str, list[str]]) -> Iterator[dict[str, Any]]:
        """Fills `photos`, by id, and `skipped`."""

        def crop(photo: Photo) -> bytes | str:
            try:
                return photo.entry.problem or encode(decode(photo.content, self.size))
            except UnreadableImage as error:
                return str(error)

        for some in itertools.batched(unit.photos, images_at_once(self.size)):
            kept, ids, images = [], [], []
            for photo, result in zip(some, self.pool.map(crop, some)):
                if isinstance(result, str):
                    for column, value in {"key": photo.entry.key, "shard": photo.shard, "reason": result}.items():
                        skipped[column].append(value)
                else:
                    kept.append(photo)
                    ids.append(source_id(photo.scope, photo.shard, photo.entry.key, photo.content))
                    images.append(result)
            photos.update(zip(ids, kept))
            yield {
                "source_id": ids,
                "key": [photo.entry.key for photo in kept],
                "shard": [photo.shard for photo in kept],
                "label": [photo.entry.label.index for photo in kept],
                "image": files.image_cells(images, ids),
            }

    def _targets(self, unit: str, part: int, photos: dict[str, Photo]) -> dict[str, set[int]] | None:
        """By source, the targets that it has drawn. None where each gets all."""
        plan = self.dataset.plan
        if not plan.draws_targets():
            return None
        drawn: dict[str, set[int]] = defaultdict(set)
        if part:
            for row in files.read_table(self.dataset.file("samples", unit), ["source_id", "target"]).to_pylist():
                drawn[row["source_id"]].add(row["target"])
            return drawn
        targets, count, seed = list(plan.targets()), plan.settings["targets_per_image"], plan.settings["seed"]
        for source, one in photos.items():
            drawn[source].update(
                draw_targets(targets, count, one.entry.label.index, f"{seed} {one.deck}", one.position)
            )
        return drawn

    def _timed(
        self, name: str, chunks: Iterator[dict[str, Any]], advance: Callable[[int], None] | None
    ) -> Iterator[dict[str, Any]]:
        started = self.sampler.clock()
        for chunk in chunks:
            yield chunk
            if advance:
                advance(len(chunk["sample_id"]))
        self.dataset.record_seconds(name, self.sampler.clock() - started)
