"""A task is one network to train. `train` and `harden` make one, and `finetune` one for each class."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from cgnc.generators.generator import Generator
from cgnc.training.hardening import HardeningRecipe
from cgnc.training.recipe import Budget, Recipe
from pipeline.io import folders, storage
from pipeline.io.hashing import short_hash
from pipeline.models.checked import CheckedModel
from pipeline.sources.discover import Shard, Split, roots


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

    @property
    def paths(self) -> list[str]:
        """The files that a worker must see."""
        models = [*self.surrogates, *([self.judge] if self.judge else [])]
        return [*roots(self.shards), *(path for model in models for path in model.spec.paths)]

    @property
    def data_settings(self) -> dict[str, Any]:
        """Names and sizes, not times: a copy of the data on another disk resumes the job."""
        return {
            "shards": len(self.shards),
            "bytes": sum(shard.size for shard in self.shards),
            "listing": short_hash([(shard.name, shard.part, shard.size) for shard in self.shards]),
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

    @property
    def checkpoints(self) -> list[str]:
        return [trial.checkpoint for trial in self.trials]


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


AnyTask = Task | HardeningTask
