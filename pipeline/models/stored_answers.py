"""Check that a victim is the model that a dataset was scored on."""

from typing import Any

import numpy as np
import torch

from cgnc.classifiers.classifier import Classifier
from cgnc.errors import InputError
from pipeline.dataset.files import read_table
from pipeline.dataset.images import defended
from pipeline.dataset.layout import Dataset
from pipeline.dataset.names import samples_of, victim_id
from pipeline.dataset.row_groups import images_where
from pipeline.sources.images import as_batch
from pipeline.sources.preview import MOST_PHOTOS


def check_same_answers(classifier: Classifier, dataset: Dataset, precision: str) -> None:
    """Score some stored samples again. Weights do not show a change to a model's code, or to one that has none."""
    names = [name for name in dataset.names("transfers") if f"-{victim_id(classifier.name)}-" in name]
    wanted, images, made = MOST_PHOTOS if classifier.network is None else 16, [], set(dataset.names("samples"))
    stored: list[dict[str, Any]] = []
    for name in sorted(names, key=lambda name: not name.endswith("-none")):
        if len(stored) < wanted and samples_of(name) in made:
            own = read_table(dataset.file("transfers", name)).slice(0, wanted - len(stored)).to_pylist()
            if ids := [row["sample_id"] for row in own]:
                found = images_where(dataset, "samples", [samples_of(name)], "sample_id", set(ids))
                images.append(defended(own[0]["defence"], as_batch(found[one] for one in ids), ids))
                stored += own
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

    usual_drift = 0.01 if dataset.margins().get(classifier.name) is None else 0.25

    def agree(first: np.ndarray, second: np.ndarray) -> bool:
        wrong, drift = (0.25, 0.5) if precision == "bf16" else (0, usual_drift)
        ratios = np.abs(np.log((first[1] + 1e-30) / (second[1] + 1e-30)))
        return bool((first[0] != second[0]).mean() <= wrong and np.median(ratios) <= drift)

    # A model that answers at random, as under randomised smoothing, does not agree with itself either.
    if not agree(before, now := answers()) and agree(now, answers()):
        raise InputError(
            f"{classifier.name} no longer gives the answers that {dataset} holds for it. Give the changed model "
            f"another `name` in a model file, or take the old rows out with evaluate --drop {classifier.name}."
        )
