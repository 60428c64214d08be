"""Score a unit's stored pixels on victims, behind defences, into `transfers`."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from concurrent.futures import Executor
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch
from torch import Tensor

from cgnc.classifier import Classifier, Scores
from cgnc.defences import defend
from pipeline.dataset import files
from pipeline.dataset.layout import Dataset, transfer_name
from pipeline.models import CheckedModel
from pipeline.sources.images import decode_stored
from schemas.manifest import GeneratorRecord, VictimRecord

Pair = tuple[str, str]
"""A victim's name and a defence."""

_ROWS_AT_ONCE = 64


def stored_images(rows: pa.RecordBatch, pool: Executor) -> Tensor:
    return torch.from_numpy(np.stack(list(pool.map(decode_stored, files.image_bytes(rows))))).permute(0, 3, 1, 2)


def is_surrogate(victim: VictimRecord, generator: GeneratorRecord) -> bool:
    """By weights, so that another name for a surrogate is still white-box. By name where no hash is known."""
    return any(
        victim.hash == known if known and victim.hash else victim.name == name
        for name, known in generator.surrogates.items()
    )


class Scorer:
    def __init__(self, dataset: Dataset, victims: list[CheckedModel], pool: Executor) -> None:
        self.dataset, self.pool = dataset, pool
        self.victims = {victim.record.name: victim for victim in victims}
        self.loaded: dict[str, Classifier] = {}

    def score(
        self, unit: str, pairs: list[Pair], sources: Path, samples: Path, scratch: Path, advance: Callable[[int], None]
    ) -> None:
        """Publish a file for each of `pairs`. `advance` hears of each batch of samples that all of them have seen."""
        clean: dict[Pair, dict[str, int]] = defaultdict(dict)
        for rows, pair, scores in self._scores(sources, pairs, "source_id"):
            clean[pair].update(zip(rows["source_id"].to_pylist(), scores.prediction.tolist()))
        found: dict[Pair, dict[str, list[Any]]] = {pair: defaultdict(list) for pair in pairs}
        for rows, pair, scores in self._scores(samples, pairs, "sample_id"):
            columns = {
                "adv_pred": scores.prediction,
                "target_prob": scores.target_probability,
                "target_rank": scores.target_rank,
            }
            for name, values in columns.items():
                found[pair][name] += [None] * len(rows) if values is None else values.tolist()
            if pair == pairs[-1]:
                advance(len(rows))

        with pq.ParquetFile(samples) as file:
            shared = file.read(["sample_id", "source_id", "label", "target", "generator", "eps"]).to_pydict()
        generators = {generator.name: generator for generator in self.dataset.plan.generators}
        surrogates = {name: "+".join(generator.surrogates) for name, generator in generators.items()}
        count = len(shared["sample_id"])
        for victim, defence in pairs:
            own = found[victim, defence]
            white_box = {name: is_surrogate(self.victims[victim].record, one) for name, one in generators.items()}
            table = shared | {name: own[name] for name in ("adv_pred", "target_prob", "target_rank")}
            table |= {
                "surrogate": [surrogates[name] for name in shared["generator"]],
                "victim": [victim] * count,
                "defence": [defence] * count,
                "is_surrogate": [white_box[name] for name in shared["generator"]],
                "clean_pred": [clean[victim, defence][source] for source in shared["source_id"]],
                "success": [prediction == target for prediction, target in zip(own["adv_pred"], shared["target"])],
            }
            url = self.dataset.file("transfers", transfer_name(unit, victim, defence))
            files.publish_table(url, self.dataset.schema("transfers"), [table], scratch / "transfers")

    def _scores(self, path: Path, pairs: list[Pair], id_column: str) -> Iterator[tuple[pa.RecordBatch, Pair, Scores]]:
        for rows in files.batches(path, _ROWS_AT_ONCE):
            images = stored_images(rows, self.pool)
            seeds = [int(value[:15], 16) for value in rows[id_column].to_pylist()]
            targets = torch.tensor(rows["target"].to_pylist() if id_column == "sample_id" else [0] * len(rows))
            defended = {defence: defend(defence, images, seeds) for defence in {defence for _, defence in pairs}}
            for victim, defence in pairs:
                if victim not in self.loaded:
                    self.loaded[victim] = self.victims[victim].load()
                yield rows, (victim, defence), self.loaded[victim].score(defended[defence], targets)
