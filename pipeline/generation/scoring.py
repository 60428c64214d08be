"""Score a unit's stored pixels on victims, behind defences, into `transfers`."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from concurrent.futures import Executor
from pathlib import Path
from typing import Any

import pyarrow as pa
import torch

from cgnc.classifiers.classifier import Classifier, ModelFailure, Scores
from pipeline.dataset import files
from pipeline.dataset.images import defended, stored_images
from pipeline.dataset.layout import Dataset, transfer_name
from pipeline.io.progress import Progress, log_error
from pipeline.models.checked import CheckedModel
from pipeline.sources.images import is_image
from schemas.tables import COPIED_TO_TRANSFERS

Pair = tuple[str, str]
"""A victim's name and a defence."""

_ROWS_AT_ONCE = 64


class Scorer:
    """A victim that fails is asked no more, and the others go on."""

    def __init__(self, dataset: Dataset, victims: list[CheckedModel], pool: Executor, progress: Progress) -> None:
        self.dataset, self.pool, self.progress = dataset, pool, progress
        self.failed: set[str] = set()
        generators = dataset.plan.generators
        self.white_box = {
            victim.name: {one.name for one in generators if victim.is_one_of(one.surrogates, one.fingerprints)}
            for victim in victims
        }
        self.victims = {victim.name: victim for victim in victims}
        self.loaded: dict[str, Classifier] = {}

    def score(
        self, unit: str, pairs: list[Pair], sources: Path, samples: Path, scratch: Path, advance: Callable[[int], None]
    ) -> None:
        """Publish a file for each of `pairs`. `advance` hears of each batch of samples that all of them have seen."""
        clean: dict[Pair, dict[str, int]] = defaultdict(dict)
        places = files.read_table(str(sources), ["source_id", "key", "shard"]).to_pydict().values()
        photos = {source: key if is_image(key) else f"{key} in {shard}" for source, key, shard in zip(*places)}
        for rows, answers in self._scores(sources, pairs, "source_id", photos):
            for pair, scores in answers.items():
                clean[pair].update(zip(rows["source_id"].to_pylist(), scores.prediction.tolist()))
        found: dict[Pair, dict[str, list[Any]]] = {pair: defaultdict(list) for pair in pairs}
        for rows, answers in self._scores(samples, pairs, "sample_id", photos):
            for pair, scores in answers.items():
                columns = {
                    "adv_pred": scores.prediction,
                    "target_prob": scores.target_probability,
                    "target_rank": scores.target_rank,
                }
                for name, values in columns.items():
                    found[pair][name] += [None] * len(rows) if values is None else values.tolist()
            advance(len(rows))

        shared = files.read_table(str(samples), COPIED_TO_TRANSFERS).to_pydict()
        surrogates = {generator.name: "+".join(generator.surrogates) for generator in self.dataset.plan.generators}
        count = len(shared["sample_id"])
        for victim, defence in (pair for pair in pairs if pair[0] not in self.failed):
            own = found[victim, defence]
            table = (
                shared
                | own
                | {
                    "surrogate": [surrogates[name] for name in shared["generator"]],
                    "victim": [victim] * count,
                    "defence": [defence] * count,
                    "is_surrogate": [name in self.white_box[victim] for name in shared["generator"]],
                    "clean_pred": [clean[victim, defence][source] for source in shared["source_id"]],
                    "success": [prediction == target for prediction, target in zip(own["adv_pred"], shared["target"])],
                }
            )
            url = self.dataset.file("transfers", transfer_name(unit, victim, defence))
            files.publish_table(url, self.dataset.schema("transfers"), [table], scratch / "transfers")

    def _scores(
        self, path: Path, pairs: list[Pair], id_column: str, photos: dict[str, str]
    ) -> Iterator[tuple[pa.RecordBatch, dict[Pair, Scores]]]:
        for rows in files.batches(path, _ROWS_AT_ONCE):
            images, ids = stored_images(rows, self.pool.map), rows[id_column].to_pylist()
            targets = torch.tensor(rows["target"].to_pylist()) if id_column == "sample_id" else None
            names = [photos[source] for source in rows["source_id"].to_pylist()]
            shown = {defence: defended(defence, images, ids) for defence in {defence for _, defence in pairs}}
            scores = {}
            for victim, defence in pairs:
                if victim not in self.failed:
                    try:
                        if victim not in self.loaded:
                            self.loaded[victim] = self.victims[victim].load()
                        scores[victim, defence] = self.loaded[victim].score(shown[defence], targets, names)
                    except ModelFailure as error:
                        self.failed.add(victim)
                        self.progress.failures({victim: log_error(self.progress, error)})
            yield rows, scores
