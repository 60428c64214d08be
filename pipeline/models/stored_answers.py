"""Check that a victim is the model that a dataset was scored on."""

from typing import Any

import numpy as np
import torch

from cgnc.classifiers.classifier import Classifier
from cgnc.errors import InputError
from pipeline.dataset.files import read_table
from pipeline.dataset.images import defended, stored_images
from pipeline.dataset.layout import Dataset, unit_of, victim_id
from pipeline.sources.preview import MOST_PHOTOS


def check_same_answers(classifier: Classifier, dataset: Dataset, precision: str) -> None:
    """Score some stored samples again. Weights do not show a change to a model's code, or to one that has none."""
    names = [name for name in dataset.names("transfers") if f"-{victim_id(classifier.name)}-" in name]
    wanted, images, made = MOST_PHOTOS if classifier.network is None else 16, [], set(dataset.names("samples"))
    stored: list[dict[str, Any]] = []
    for name in sorted(names, key=lambda name: not name.endswith("-none")):
        if len(stored) < wanted and unit_of(name) in made and (own := read_table(dataset.file("transfers", name))):
            rows = read_table(dataset.file("samples", unit_of(name)), group=0).slice(0, wanted - len(stored))
            stored += own.slice(0, len(rows)).to_pylist()
            images.append(defended(stored[-1]["defence"], stored_images(rows), rows["sample_id"].to_pylist()))
    # A detector has no answer for a target that it has no class for.
    answered = [number for number, row in enumerate(stored) if row["adv_pred"] is not None]
    if not answered:
        return
    stored, shown = [stored[number] for number in answered], torch.cat(images)[answered]
    targets = torch.tensor([row["target"] for row in stored])
    before = np.array([(row["adv_pred"], 1 if row["target_prob"] is None else row["target_prob"]) for row in stored]).T

    def answers() -> np.ndarray:
        """Two rows, as `before` has: the predictions, and the targets' probabilities."""
        scores = classifier.score(shown, targets)
        chances = torch.ones(len(stored)) if scores.target_probability is None else scores.target_probability
        return np.array([scores.prediction.tolist(), chances.tolist()])

    def agree(first: np.ndarray, second: np.ndarray) -> bool:
        wrong, drift = (0.25, 0.5) if precision == "bf16" else (0, 0.01)
        ratios = np.abs(np.log((first[1] + 1e-30) / (second[1] + 1e-30)))
        return bool((first[0] != second[0]).mean() <= wrong and np.median(ratios) <= drift)

    # A model that answers at random, as under randomised smoothing, does not agree with itself either.
    if not agree(before, now := answers()) and agree(now, answers()):
        raise InputError(
            f"{classifier.name} no longer gives the answers that {dataset} holds for it. Give the changed model "
            f"another `name` in a model file, or take the old rows out with evaluate --drop {classifier.name}."
        )
