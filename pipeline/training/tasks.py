"""A task is one network to train. `train` and `harden` make one, and `finetune` one for each class."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

from cgnc.generators.generator import Generator
from cgnc.training.hardening import HardeningRecipe
from cgnc.training.recipe import Budget, Recipe
from pipeline.io import folders, storage
from pipeline.models.checked import CheckedModel
from pipeline.sources.discover import Shard, Split, listing_hash, roots
from pipeline.sources.stream import Survey, survey

Curve = list[dict[str, float | None]]


@dataclass(frozen=True, eq=False)
class Setup:
    """What tasks share. A worker loads it once for all of them."""

    shards: list[Shard]
    split: Split
    size: int
    seed: int
    surrogates: list[CheckedModel]
    checkpoint_seconds: float
    notes: list[str]
    """What to tell the user about the photos."""
    judge: CheckedModel | None = None
    """Chooses among a task's trials."""

    @cached_property
    def survey(self) -> Survey:
        """It refuses photos that cannot be trained on. The driver asks for it, and workers get it with the rest."""
        return _shared_survey(tuple(self.shards), self.size, self.seed)

    @property
    def paths(self) -> list[str]:
        """The files that a worker must see."""
        models = [*self.surrogates, *([self.judge] if self.judge else [])]
        return [*roots(self.shards), *(path for model in models for path in model.spec.paths)]

    @property
    def data_settings(self) -> dict[str, Any]:
        return {
            "shards": len(self.shards),
            "bytes": sum(shard.size for shard in self.shards),
            "listing": listing_hash(self.shards),
            "split": None if self.split == "all" else self.split,
        }


class Trial(NamedTuple):
    recipe: Recipe
    checkpoint: str


@dataclass(frozen=True)
class Task:
    name: str
    result: str
    """Where its generator goes. The task is done when that file is there."""
    setup: Setup
    start: Callable[[], Generator]
    """Makes the generator as it is before training."""
    trials: list[Trial]
    """Where there are several, the one that fools the judge most is kept."""
    budget: Budget
    """What each trial may spend."""
    later: Recipe | None = None
    """For the budget that is left after a recipe's `most_steps`."""
    metrics: str | None = None
    """Where to write the training curve as it grows."""
    earlier: Curve = field(default_factory=list)
    """The curve of the rounds that it goes on from."""

    @property
    def steps_before(self) -> int:
        return int(self.earlier[-1]["step"] or 0) if self.earlier else 0

    def whole_curve(self, own: Curve) -> Curve:
        last = self.earlier[-1] if self.earlier else {}
        spent = {key: before for key in ("step", "views", "seconds", "step_seconds") if (before := last.get(key))}
        return self.earlier + [point | {key: (point[key] or 0) + spent[key] for key in spent} for point in own]

    @property
    def checkpoints(self) -> list[str]:
        return [trial.checkpoint for trial in self.trials]

    @property
    def can_join_team(self) -> bool:
        """True for a class of `finetune`. With several views, one network fills a GPU by itself."""
        recipe = self.trials[0].recipe
        return not self.metrics and len(self.trials) == len(recipe.views) == 1 and recipe.loss != "distribution"


@dataclass(frozen=True)
class HardeningTask:
    """It trains the one surrogate of its setup."""

    out: str
    result: str
    setup: Setup
    recipe: HardeningRecipe
    budget: Budget
    rival: Callable[[], Generator]
    others: Sequence[Callable[[], Generator]]
    """They open the user's own generators."""
    dataset: str | None
    """One whose stored samples it also learns from."""

    @property
    def name(self) -> str:
        return self.setup.surrogates[0].name

    @property
    def checkpoints(self) -> list[str]:
        return [folders.hidden(self.out, "checkpoint.safetensors")]

    @property
    def metrics(self) -> str:
        return storage.join(self.out, folders.METRICS)

    steps_before = 0

    def whole_curve(self, own: Curve) -> Curve:
        return own


AnyTask = Task | HardeningTask


def survey_photos(tasks: Sequence[AnyTask]) -> list[Survey]:
    """On the driver, before Ray starts."""
    return [task.setup.survey for task in tasks]


_shared_survey = lru_cache(1)(lambda shards, size, seed: survey(list(shards), size, seed))
"""`reproduce` has many setups on the same photos."""
