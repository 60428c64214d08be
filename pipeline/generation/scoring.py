"""Score a unit's stored pixels on victims, behind defences, into `transfers`."""

import itertools
import threading
from collections import defaultdict
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any

import pyarrow as pa
import torch
from torch import Tensor

from cgnc.classifiers import close_calls
from cgnc.classifiers.classifier import Classifier, ModelFailure, Scores
from cgnc.classifiers.detector import Detector, vanished
from pipeline.dataset import files
from pipeline.dataset.images import defended, stored_images
from pipeline.dataset.layout import Dataset, footer
from pipeline.dataset.names import transfer_name
from pipeline.io.prefetch import ahead
from pipeline.io.progress import Progress, log_error
from pipeline.models.checked import CheckedModel
from pipeline.sources.images import is_image
from schemas.manifest import Scoring
from schemas.tables import COPIED_TO_TRANSFERS

_Shown = Iterator[tuple[pa.Table, dict[str, Tensor]]]
"""Batches of rows, each with its images by defence."""

_ROWS_AT_ONCE = 64
_BATCHES_AHEAD = 3
LEAST_SAMPLES_FOR_BF16 = 2 * close_calls.CALIBRATION_IMAGES
"""With fewer in a unit, finding a victim's margin costs more than it saves."""


class Scorer:
    """A victim that fails is asked no more, and the others go on."""

    def __init__(self, dataset: Dataset, victims: list[CheckedModel], precision: str, progress: Progress) -> None:
        self.dataset, self.progress = dataset, progress
        # Not the sampler's pool, in which its images would queue behind another unit's samples.
        self.pool = ThreadPoolExecutor(torch.get_num_threads(), initializer=torch.set_num_threads, initargs=(1,))
        self.failed: set[str] = set()
        generators = dataset.plan.generators
        self.white_box = {
            victim.name: {one.name for one in generators if victim.is_one_of(one.surrogates, one.fingerprints)}
            for victim in victims
        }
        self.victims = {victim.name: victim for victim in victims}
        self.loaded: dict[str, Classifier] = {}
        self._not_tried_in_bf16 = set(self.victims) if precision == "auto" and close_calls.hardware_gains() else set()
        self._one_at_a_time = threading.Lock()

    def score(
        self,
        name: str,
        scorings: list[Scoring],
        sources: Path,
        samples: Path,
        scratch: Path,
        advance: Callable[[int], None],
    ) -> None:
        """Publish a file for each of `scorings` of the samples `name`. `advance` hears of each batch that is done."""
        ranges = sorted({(one.low, one.high) for one in scorings})
        for bounds in ranges:
            own = [one for one in scorings if (one.low, one.high) == bounds]
            ready = self._shown(sources, own, "source_id"), self._shown(samples, own, "sample_id")
            # For a whole unit, so that the actor's other unit is made meanwhile and is ready when this one ends.
            with self._one_at_a_time:
                self._speed_up({one.victim for one in own}, samples)
                found = self._found(own, sources, samples, ready, advance if bounds == ranges[-1] else lambda _: None)
            self._publish(name, found, samples, scratch)

    def _found(
        self,
        scorings: list[Scoring],
        sources: Path,
        samples: Path,
        ready: tuple[_Shown, _Shown],
        advance: Callable[[int], None],
    ) -> dict[Scoring, dict[str, list[Any]]]:
        places = files.read_table(str(sources), ["source_id", "key", "shard"]).to_pydict().values()
        photos = {source: key if is_image(key) else f"{key} in {shard}" for source, key, shard in zip(*places)}
        clean: dict[Scoring, dict[str, Any]] = defaultdict(dict)
        for rows, answers in self._scores(ready[0], scorings, photos):
            for one, scores in answers.items():
                clean[one].update(zip(rows["source_id"].to_pylist(), scores.detections or scores.prediction.tolist()))
        found: dict[Scoring, dict[str, list[Any]]] = {one: defaultdict(list) for one in scorings}
        left = footer(str(samples)).num_rows
        for rows, answers in self._scores(ready[1], scorings, photos):
            targets = rows["target"].to_pylist()
            for one, scores in answers.items():
                before = [clean[one][source] for source in rows["source_id"].to_pylist()]
                for name, values in _columns(self.loaded[one.victim], scores, before, targets).items():
                    found[one][name] += values
            advance(len(rows))
            left -= len(rows)
        advance(left)  # Those outside the share.
        return found

    def _publish(self, name: str, found: dict[Scoring, dict[str, list[Any]]], samples: Path, scratch: Path) -> None:
        shared = _covered(files.read_table(str(samples), COPIED_TO_TRANSFERS), next(iter(found))).to_pydict()
        surrogates = {generator.name: "+".join(generator.surrogates) for generator in self.dataset.plan.generators}
        count = len(shared["sample_id"])
        for one in (one for one in found if one.victim not in self.failed):
            columns = defaultdict(list, shared | found[one]) | {
                "surrogate": [surrogates[generator] for generator in shared["generator"]],
                "victim": [one.victim] * count,
                "defence": [one.defence] * count,
                "is_surrogate": [generator in self.white_box[one.victim] for generator in shared["generator"]],
            }
            # `transfers` comes last, since it is what marks the scoring as done.
            for table in ("detections", "transfers") if self.victims[one.victim].record.is_detector else ("transfers",):
                url, schema = self.dataset.file(table, transfer_name(name, one)), self.dataset.schema(table)
                files.publish_table(url, schema, [{key: columns[key] for key in schema.names}], scratch / table)

    def _shown(self, path: Path, scorings: list[Scoring], id_column: str) -> _Shown:
        """The next batches are decoded and defended while the victims look at this one."""

        def prepared(rows: pa.Table) -> tuple[pa.Table, dict[str, Tensor]]:
            images, ids = stored_images(rows, self.pool.map), rows[id_column].to_pylist()
            defences = list({one.defence for one in scorings})
            return rows, dict(zip(defences, self.pool.map(lambda defence: defended(defence, images, ids), defences)))

        return ahead(map(prepared, _batches(path, scorings[0])), _BATCHES_AHEAD)

    def _scores(
        self, batches: _Shown, scorings: list[Scoring], photos: dict[str, str]
    ) -> Iterator[tuple[pa.Table, dict[Scoring, Scores]]]:
        for rows, shown in batches:
            targets = torch.tensor(rows["target"].to_pylist()) if "target" in rows.column_names else None
            names = [photos[source] for source in rows["source_id"].to_pylist()]
            scores = {}
            for one in (one for one in scorings if one.victim not in self.failed):
                try:
                    scores[one] = self._loaded(one.victim).score(shown[one.defence], targets, names)
                except ModelFailure as error:
                    self.failed.add(one.victim)
                    self.progress.failures({one.victim: log_error(self.progress, error)})
            yield rows, scores

    def _loaded(self, victim: str) -> Classifier:
        if victim not in self.loaded:
            self.loaded[victim] = self.victims[victim].load()
        return self.loaded[victim]

    def _speed_up(self, victims: set[str], samples: Path) -> None:
        """Give each a copy in bf16, with the dataset's margin for it. The first worker finds that on these samples."""
        margins = self.dataset.margins() if (victims := victims & self._not_tried_in_bf16) else {}
        is_large = footer(str(samples)).num_rows >= LEAST_SAMPLES_FOR_BF16
        for name in sorted(victims if is_large else victims & margins.keys()):
            self._not_tried_in_bf16.remove(name)
            with suppress(ModelFailure):  # It stays in fp32. If it fails there too, scoring names the photo.
                exact = self._loaded(name)
                if exact.network is None or exact.is_detector or margins.get(name, 0) is None:
                    continue
                rough = close_calls.rough_copy(self.victims[name].load_untuned())
                if name not in margins:
                    margins[name] = self.dataset.claim_margin(name, close_calls.margin(rough, exact, _spread(samples)))
                if (margin := margins[name]) is not None:
                    exact.first_look = close_calls.FirstLook(rough, margin)


def _covered(rows: pa.Table, scoring: Scoring) -> pa.Table:
    return (
        rows
        if scoring.is_whole
        else rows.filter(pa.array(map(scoring.covers, rows["source_id"].to_pylist()), pa.bool_()))
    )


def _batches(path: Path, scoring: Scoring) -> Iterator[pa.Table]:
    """The rows that it covers, in batches that are full however few those are."""
    held: list[pa.Table] = []
    for rows in itertools.chain(files.batches(path, _ROWS_AT_ONCE), [None]):
        held += [] if rows is None else [_covered(pa.table(rows), scoring)]
        if sum(map(len, held)) >= (1 if rows is None else _ROWS_AT_ONCE):
            yield pa.concat_tables(held)
            held = []


def _spread(samples: Path) -> Tensor:
    """Images from all over the file, and so of many sources and targets."""
    every = max(1, footer(str(samples)).num_rows // close_calls.CALIBRATION_IMAGES)
    chosen = (stored_images(rows.slice(0, 1)) for rows in files.batches(samples, every))
    return torch.cat(list(itertools.islice(chosen, close_calls.CALIBRATION_IMAGES)))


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
