"""Check on labelled photos that a model, its normalisation and the labels belong together."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import batched, islice

import numpy as np

from cgnc.classifiers.classifier import Classifier, ModelFailure
from cgnc.errors import InputError
from pipeline.dataset.layout import Dataset
from pipeline.dataset.row_groups import row_groups
from pipeline.sources.images import UnreadableImage, as_batch, decode
from pipeline.sources.labels import NO_LABELS
from pipeline.sources.preview import MOST_PHOTOS, LabelledPhoto

_BY_LUCK = 0.001
"""A result that is less likely than this is not put down to the choice of photos."""
_USEFUL, _GOOD = 0.25, 0.6
"""Accuracies, as shares of the way from chance to all right."""
_FIRST_LOOK, _CLOSE_LOOK = 16, 48
"""Photos on which a normalisation is judged, and on which a doubtful one is compared with others."""
_IMAGENET = np.array([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])
_NORMALISATIONS = {
    "It seems to need mean = [0.485, 0.456, 0.406] and std = [0.229, 0.224, 0.225]": _IMAGENET,
    "It seems to need mean = [0.5] and std = [0.5]": np.full((2, 3), 0.5),
    "It seems to normalise its input itself, so leave `mean` and `std` out": np.array([[0.0] * 3, [1.0] * 3]),
    "It seems to take pixels from 0 to 255, which is mean = [0] and std = [0.00392]": np.array(
        [[0] * 3, [1 / 255] * 3]
    ),
    "Its own code seems to normalise twice": np.array([-_IMAGENET[0] / _IMAGENET[1], 1 / _IMAGENET[1]]),
}


@dataclass(frozen=True)
class Exam:
    """Labelled photos to try each model on."""

    photos: tuple[LabelledPhoto, ...]
    labels_matter: bool = True
    """Training reads no labels, so its photos may have those of another task."""


def stored_exam(dataset: Dataset) -> Exam:
    units = dataset.names("sources")
    groups = [group for group in row_groups(dataset, ["sources"], units[:: len(units) // 128 + 1]) if group.labelled]
    chosen = groups[:: sum(group.rows for group in groups) // 1000 + 1]
    rows = (
        [row for row in group.read() if row["label"] is not None][: -(-MOST_PHOTOS // len(chosen))] for group in chosen
    )
    photos = [LabelledPhoto(row["key"], row["image"]["bytes"], row["label"]) for own in rows for row in own]
    order = np.random.default_rng(0).permutation(len(photos))[:MOST_PHOTOS]
    return Exam(tuple(photos[number] for number in order))


def check_accuracy(classifier: Classifier, exam: Exam, size: int, is_as_published: bool) -> None:
    """Refuse a model that does far better with another normalisation, or no better than chance."""
    from scipy.special import bdtr, bdtrc  # Slow to import, and a job without victims does not need it.

    reached = set(classifier.mapping.tolist())
    chance = 1 / len(reached)
    if not is_as_published and classifier.network is not None:
        _check_normalisation(classifier, exam, size, chance)
    right = seen = shifted = 0
    for prediction, label in _answers(classifier, exam, size) if exam.labels_matter else ():
        seen, right, shifted = seen + 1, right + (prediction == label), shifted + (abs(prediction - label) == 1)
        if right and bdtrc(right - 1, seen, chance) < _BY_LUCK:
            return
    if seen and bdtr(right, seen, chance + _USEFUL * (1 - chance)) < _BY_LUCK:
        cause = (
            "Its answers are off by one, so check --label-base."
            if shifted > seen / 3 and len(reached) > 10
            else "The labels may be another data set's numbers, or the model's classes, weights or size may be wrong."
        )
        raise InputError(
            f"{classifier.name} gets {right} of {seen} labelled photos right, which is no better than chance. "
            f"{cause} {NO_LABELS}"
        )


def _check_normalisation(classifier: Classifier, exam: Exam, size: int, chance: float) -> None:
    from scipy.special import bdtr

    def hits(count: int) -> np.ndarray:
        return np.array([prediction == label for prediction, label in islice(_answers(classifier, exam, size), count)])

    stated = np.array([classifier.spec.mean, classifier.spec.std])
    if not len(first := hits(_FIRST_LOOK)) or first.mean() >= chance + _GOOD * (1 - chance):
        return
    own, others = hits(_CLOSE_LOOK), {}
    for advice, values in _NORMALISATIONS.items():
        classifier.normalise_with(*values.astype(float).tolist())
        with suppress(ModelFailure):
            if not np.allclose(values, stated, atol=0.01) and hits(_FIRST_LOOK).sum() > first.sum():
                others[advice] = hits(_CLOSE_LOOK)
    classifier.normalise_with()
    for advice, other in sorted(others.items(), key=lambda item: -item[1].sum()):
        gained, lost = int((other & ~own).sum()), int((own & ~other).sum())
        if gained - lost >= 0.25 * len(own) and bdtr(lost, gained + lost, 0.5) < 0.05:
            raise InputError(
                f"{classifier.name} gets {own.sum()} of {len(own)} labelled photos right, "
                f"and {other.sum()} with another normalisation. {advice}."
            )


def _answers(classifier: Classifier, exam: Exam, size: int) -> Iterator[tuple[int, int]]:
    """The prediction and the label of each photo of a class that the model knows, a few photos at a time."""
    reached = set(classifier.mapping.tolist())
    for photos in batched((photo for photo in exam.photos if photo.label in reached), 4):
        readable = {}
        for photo in photos:
            with suppress(UnreadableImage):
                readable[photo] = decode(photo.content, size)
        if readable:
            images = as_batch(readable.values())
            scores = classifier.score(images, None, [photo.name for photo in readable])
            yield from zip(scores.prediction.tolist(), (photo.label for photo in readable))
