"""Score a unit's stored pixels on victims, behind defences, into `transfers`."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from concurrent.futures import Executor
from pathlib import Path
from typing import Any

import pyarrow as pa
import torch

from cgnc.classifiers.classifier import Classifier, ModelFailure, Scores
from cgnc.classifiers.detector import Detector, vanished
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
        places = files.read_table(str(sources), ["source_id", "key", "shard"]).to_pydict().values()
        photos = {source: key if is_image(key) else f"{key} in {shard}" for source, key, shard in zip(*places)}
        clean: dict[Pair, dict[str, Any]] = defaultdict(dict)
        for rows, answers in self._scores(sources, pairs, "source_id", photos):
            for pair, scores in answers.items():
                clean[pair].update(zip(rows["source_id"].to_pylist(), scores.detections or scores.prediction.tolist()))
        found: dict[Pair, dict[str, list[Any]]] = {pair: defaultdict(list) for pair in pairs}
        for rows, answers in self._scores(samples, pairs, "sample_id", photos):
            for pair, scores in answers.items():
                before = [clean[pair][source] for source in rows["source_id"].to_pylist()]
                for name, values in _columns(self.loaded[pair[0]], scores, before, rows["target"].to_pylist()).items():
                    found[pair][name] += values
            advance(len(rows))

        shared = files.read_table(str(samples), COPIED_TO_TRANSFERS).to_pydict()
        surrogates = {generator.name: "+".join(generator.surrogates) for generator in self.dataset.plan.generators}
        count = len(shared["sample_id"])
        for victim, defence in (pair for pair in pairs if pair[0] not in self.failed):
            columns = defaultdict(list, shared | found[victim, defence]) | {
                "surrogate": [surrogates[name] for name in shared["generator"]],
                "victim": [victim] * count,
                "defence": [defence] * count,
                "is_surrogate": [name in self.white_box[victim] for name in shared["generator"]],
            }
            # `transfers` comes last, since it is what marks the pair as done.
            for table in ("detections", "transfers") if self.victims[victim].record.is_detector else ("transfers",):
                url, schema = self.dataset.file(table, transfer_name(unit, victim, defence)), self.dataset.schema(table)
                files.publish_table(url, schema, [{name: columns[name] for name in schema.names}], scratch / table)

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


def _columns(victim: Classifier, scores: Scores, clean: list[Any], targets: list[int]) -> dict[str, list[Any]]:
    """What a victim made of some samples. `clean` is its prediction, or its detections, for the source of each."""
    measured = {
        "adv_pred": scores.prediction,
        "target_prob": scores.target_probability,
        "target_rank": scores.target_rank,
    }
    columns = {name: [None] * len(targets) if values is None else values.tolist() for name, values in measured.items()}
    columns["success"] = [prediction == target for prediction, target in zip(columns["adv_pred"], targets)]
    if not isinstance(victim, Detector):
        return columns | {"clean_pred": clean}
    assert scores.detections is not None
    columns["clean_pred"], known = victim.predictions(clean, torch.tensor(targets)).tolist(), victim.reaches
    # Of a target that it has no class for, a detector says nothing.
    return {
        name: [value if target in known else None for value, target in zip(values, targets)]
        for name, values in columns.items()
    } | {
        "detections": [len(own) for own in scores.detections],
        "clean_detections": [len(own) for own in clean],
        "vanished": [*map(vanished, clean, scores.detections, strict=True)],
    }
