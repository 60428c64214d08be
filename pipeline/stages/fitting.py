"""What train and finetune share: their plan's checks, and one generator's training with checkpoints on storage."""

import json
import time
from collections.abc import Callable
from dataclasses import asdict, dataclass
from functools import cached_property
from typing import Any

import torch

from cgnc.classes import Classes
from cgnc.classifier import Classifier
from cgnc.errors import InputError, did_you_mean
from cgnc.generator import Description, Generator
from cgnc.losses import Loss
from cgnc.probe import Fingerprint
from cgnc.recipe import PRESETS, Budget, Preset, Recipe
from cgnc.training import Diverged, Training
from pipeline import storage
from pipeline.dataset.layout import short_hash
from pipeline.model_checks import Exam
from pipeline.models import CheckedModel, check_surrogates
from pipeline.progress import say
from pipeline.settings import validated
from pipeline.sources.discover import Shard, Split, discover
from pipeline.sources.images import describe_unreadable
from pipeline.sources.labels import Labelling
from pipeline.sources.listing import Data
from pipeline.sources.preview import Preview, describe_preview, preview
from pipeline.sources.stream import Photos, Position, photos_of_classes
from schemas.configs import refuse_booleans

_CHECKPOINT_SHARE = 0.03
"""Checkpoints are spaced so that they take at most this share of the time."""
_STUCK_BELOW = 0.05
_EXEMPLARS = 64


def preset_named(name: str) -> Preset:
    if name not in PRESETS:
        raise InputError(f"There is no preset {name!r}. There are {', '.join(PRESETS)}.{did_you_mean(name, PRESETS)}")
    return PRESETS[name]


def changed(recipe: Recipe, changes: dict[str, Any]) -> Recipe:
    own = asdict(recipe)
    # On the command line, a field with several values is one word: --recipe.zoom 0.8,1.5.
    lists = {
        key: value.split(",")
        for key, value in changes.items()
        if isinstance(value, str) and isinstance(own.get(key), tuple)
    }
    for key, value in changes.items():
        try:
            refuse_booleans(value)
        except ValueError as error:
            raise InputError(f"The recipe field {key} cannot be {value!r}: {error}.") from error
    return validated(Recipe, own | changes | lists, "recipe field")


def own_prompts(classes: Classes, prompts: dict[str, str]) -> dict[int, str]:
    return {classes.find(name): prompt for name, prompt in prompts.items()}


def surrogate_hashes(surrogates: list[CheckedModel]) -> dict[str, str | None]:
    return {model.record.name: model.record.hash for model in surrogates}


def data_settings(shards: list[Shard], split: Split) -> dict[str, Any]:
    """Names and sizes, not times: a copy of the data on another disk resumes the job."""
    listing = short_hash([(shard.name, shard.part, shard.size) for shard in shards])
    size = sum(shard.size for shard in shards)
    return {"shards": len(shards), "bytes": size, "listing": listing, "split": None if split == "all" else split}


def look_at_data(data: Data, classes: Classes, split: Split) -> Preview:
    """Training needs no labels. Where the photos have some, they show whether a surrogate is set up right."""
    labelling = Labelling(classes)
    try:
        return preview(discover(data, labelling, split).shards, labelling)
    except InputError:
        return preview([], None)


def check_on_data(
    surrogates: list[CheckedModel], prompts: dict[int, str], seen: Preview, size: int
) -> list[CheckedModel]:
    """The surrogates again, with the user's prompts, and tried on the photos if they are the user's own."""
    exam, classes = Exam(seen.photos, size, labels_matter=False), surrogates[0].classes
    return [
        model
        if model.spec.is_as_published and not model.spec.is_zero_shot
        else check_surrogates([model.reference], classes, prompts, exam)[0]
        for model in surrogates
    ]


def describe_data(seen: Preview, notes: list[str]) -> list[str]:
    labels = describe_preview(seen) if seen.origins else "No labels were read."
    return [*notes, f"{labels} Training needs none."]


def say_unreadable(tally: Any) -> None:
    import ray

    if reasons := ray.get(tally.read_unreadable.remote()):
        say(describe_unreadable(reasons, "the training images") + "\nOther photos took their turns.")


def fingerprints(surrogates: list[CheckedModel]) -> dict[str, Fingerprint]:
    return {model.record.name: model.fingerprint for model in surrogates}


def warn_if_stuck(description: Description) -> None:
    last = description.history[-1] if description.history else {}
    if last.get("held_out") is not None and (last["held_out"] or 0) < _STUCK_BELOW:
        what = description.names[0] if len(description.names) == 1 else "the generator"
        say(
            f"Training of {what} is stuck or too short: after {last['views']:,} views, "
            f"{last['held_out']:.0%} of held-out photos fool the surrogate. Give it more time, or another --seed."
        )


@dataclass
class Fitter:
    """Lives on a worker, which loads the surrogates and the photos once for all the generators that it trains."""

    shards: list[Shard]
    surrogates: list[CheckedModel]
    size: int
    seed: int
    checkpoint_seconds: float
    tally: Any

    @cached_property
    def classifiers(self) -> list[Classifier]:
        return [model.load() for model in self.surrogates]

    @cached_property
    def photos(self) -> Photos:
        return Photos(self.shards, self.size, self.seed)

    def fit(
        self,
        generator: Generator,
        recipe: Recipe,
        budget: Budget,
        checkpoint: str,
        tell: Callable[[float, str], None],
        metrics: str | None = None,
        rank: int = 0,
        workers: int = 1,
        later: Recipe | None = None,
    ) -> None:
        """Train in place, from `checkpoint` if it is there. `tell` hears the progress, and a line about it."""
        loss = self._loss(generator, recipe)
        training = Training(generator, self.classifiers, recipe, budget, self.seed, rank, workers, loss, later)
        if storage.exists(checkpoint):
            with storage.on_disk(checkpoint) as file:
                training.resume(file, storage.redacted(checkpoint))
        start = Position(*(training.state.data or ()))
        batches = self.photos.batches(recipe.batch, training.rows, start, torch.get_num_threads())
        next_save, points = time.monotonic() + self.checkpoint_seconds, len(training.state.history)
        told = 0
        try:
            for state in training.run(batches, self.photos.held_out):
                if len(self.photos.unreadable) > told:
                    told = len(reasons := self.photos.unreadable.copy())
                    self.tally.add_unreadable.remote(reasons)
                if rank:
                    continue
                held_out = "" if state.held_out is None else f", held-out success {state.held_out:.0%}"
                tell(
                    state.progress,
                    f"{training.views_seen / state.seconds:.0f} views a second, loss {state.loss:.2f}{held_out}",
                )
                if metrics and len(state.history) > points:
                    points = len(state.history)
                    storage.publish(metrics, "".join(f"{json.dumps(point)}\n" for point in state.history).encode())
                if (began := time.monotonic()) >= next_save and state.progress < 1:
                    with storage.drafted(checkpoint) as draft:
                        training.checkpoint(draft)
                    next_save = began + max(self.checkpoint_seconds, (time.monotonic() - began) / _CHECKPOINT_SHARE)
        except Diverged as error:
            kept = f" The last good checkpoint is {storage.redacted(checkpoint)}." if storage.exists(checkpoint) else ""
            raise Diverged(f"{error}{kept} Lower the recipe's learning_rate, under another --out.") from error

    def _loss(self, generator: Generator, recipe: Recipe) -> Loss | None:
        if recipe.loss != "distribution":
            return None
        from cgnc.baselines.ttp import DistributionLoss

        own = generator.description
        return DistributionLoss(self.classifiers, exemplars(self.shards, own), own.size)


def exemplars(shards: list[Shard], own: Description) -> dict[int, torch.Tensor]:
    """Photos of each of a generator's targets."""
    return dict(zip(own.targets, photos_of_classes(shards, Labelling(own.classes), own.targets, own.size, _EXEMPLARS)))
