"""How a generator is trained. A preset is data: every one runs through the same loop."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple

from cgnc.errors import InputError

IMAGENET_PHOTOS = 1_281_167
_VIEWS_FOR_FULL_DIFFICULTY = 1000
"""A class needs so many views over the whole run to learn at full difficulty."""


class Difficulty(NamedTuple):
    """How far a curriculum has come, from 0 to 1."""

    contrast: float = 1
    distortion: float = 1


@dataclass(frozen=True)
class Budget:
    """Steps or seconds of training. The schedule is a function of the share of it that is spent."""

    steps: int | None = None
    seconds: float | None = None

    @classmethod
    def from_options(cls, steps: int | None, minutes: float | None) -> "Budget | None":
        return cls(steps=steps) if steps else cls(seconds=round(60 * minutes, 6)) if minutes else None

    def progress(self, step: int, seconds: float) -> float:
        return min(1.0, step / self.steps if self.steps else seconds / (self.seconds or 1))

    def split(self, ways: int, steps_too: bool = False) -> "Budget":
        if self.steps:
            return Budget(steps=max(1, self.steps // ways)) if steps_too else self
        return Budget(seconds=(self.seconds or 0) / ways)

    def beyond(self, spent: "Budget") -> "Budget | None":
        """What it has more than `spent`. None if nothing, or if one is steps and the other time."""
        if self.steps and spent.steps and self.steps > spent.steps:
            return Budget(steps=self.steps - spent.steps)
        if self.seconds and spent.seconds and self.seconds > spent.seconds:
            return Budget(seconds=self.seconds - spent.seconds)
        return None

    def __str__(self) -> str:
        return f"{self.steps:,} steps" if self.steps else f"{(self.seconds or 0) / 60:g} minutes"


@dataclass(frozen=True)
class Recipe:
    """The defaults are the paper's."""

    batch: int = 20
    """Photos in each step, over all workers."""
    learning_rate: float = 2e-4
    betas: tuple[float, float] = (0.5, 0.999)
    weight_decay: float = 0
    """AdamW's, counted per view of a class, so that a class that is seldom drawn does not fade between its turns."""
    decay_share: float = 0
    """The learning rate falls linearly to zero over this last share of the run."""
    loss: Literal["cross-entropy", "logit", "margin", "distribution"] = "cross-entropy"
    views: tuple[Literal["centre", "turned", "jittered", "window"], ...] = ("centre", "turned", "jittered")
    """What is made of each photo. The views' losses are summed."""
    mask_ratio: float = 0
    """Share of each perturbation's whole patches that is zeroed."""
    contrast: tuple[float, float] = (1, 1)
    """The factor on the photo's contrast at the start, and after `warm_share` of the run."""
    warm_share: float = 1
    """0 also applies zoom and warp in full from the first step."""
    zoom: tuple[float, float] = (1, 1)
    """Range of the random magnification between the adversarial image and the surrogate, for the window view."""
    warp: float = 0
    """Largest random turn, in radians, and log of the largest stretch, for the window view."""
    window: float = 0.5
    """Side of the window view, as a share of the image's."""
    softness: float = 0
    """How far the gradient of the surrogate's deep ReLUs is smoothed. 0 is their true gradient."""
    least_eps: int = 0
    """A generator with a smaller eps trains at this one. In 255ths."""
    ensemble: Literal["mean", "first", "in-turn"] = "mean"
    """Of several surrogates, a step takes the mean loss of all, the first alone, or the next in turn."""
    balance: bool = False
    """Give more views to the classes that lag."""
    first_share: float = 1
    """This recipe's schedule takes this share of the budget, and fine-tuning's then takes over."""
    least_steps: int = 0
    """But it gets at least so many steps, where the budget has them."""
    most_steps: int = 0
    """And at most so many. 0 means that it takes the whole run."""

    def __post_init__(self) -> None:
        checks = {
            "batch must be at least 1": self.batch >= 1,
            "learning_rate must be above 0, and weight_decay not below": self.learning_rate > 0 <= self.weight_decay,
            "betas and mask_ratio must be from 0 to below 1": all(0 <= x < 1 for x in (*self.betas, self.mask_ratio)),
            "decay_share and warm_share must be from 0 to 1": 0 <= self.decay_share <= 1 and 0 <= self.warm_share <= 1,
            "window must be from 0.25 to 1": 0.25 <= self.window <= 1,
            "zoom must rise, within 0.25 to 4": 0.25 <= self.zoom[0] <= self.zoom[1] <= 4,
            "softness must be from 0 to 1": 0 <= self.softness <= 1,
            "least_eps must be from 0 to 255": 0 <= self.least_eps <= 255,
            "first_share must be above 0, and at most 1": 0 < self.first_share <= 1,
            "least_steps and most_steps must not be below 0": min(self.least_steps, self.most_steps) >= 0,
            "views must not be empty": bool(self.views),
        }
        if broken := [rule for rule, holds in checks.items() if not holds]:
            raise InputError(broken[0])

    def rate_at(self, progress: float) -> float:
        return min(1, (1 - progress) / self.decay_share) if self.decay_share else 1

    def steps_per_two_views(self, classes: int) -> float:
        """The recipe is tuned for two views of each class in every step. With more classes, that takes more steps."""
        return max(1, 2 * classes / self.batch)

    def surrogates_at[T](self, surrogates: Sequence[T], step: int) -> Sequence[T]:
        if self.ensemble == "mean":
            return surrogates
        return [surrogates[step % len(surrogates) if self.ensemble == "in-turn" else 0]]

    def first_stage_progress(self, progress: float, step: int, classes: int) -> float:
        """How far this recipe's schedule has come, at this `progress` through a budget that another one shares."""
        steps = step / self.steps_per_two_views(classes)
        by_share = min(progress / self.first_share, steps / self.least_steps if self.least_steps else 1)
        return min(1, max(progress, by_share, steps / self.most_steps))

    def followed_by(self, other: "Recipe") -> "Recipe | None":
        """`other` as it runs after this one, where `most_steps` allows that: some fields hold for a whole run."""
        kept: dict[str, Any] = {name: getattr(self, name) for name in ("batch", "views", "loss", "betas", "balance")}
        return replace(other, most_steps=0, **kept) if self.most_steps else None

    def difficulty_at(self, progress: float, views_per_class: float) -> Difficulty:
        """A run that gives each class few views stops short of full difficulty, under which it would learn nothing."""
        if not self.warm_share:
            return Difficulty()
        reach = min(1, views_per_class / progress / _VIEWS_FOR_FULL_DIFFICULTY) ** 0.5 if progress else 0
        # Distortions come in over the first third: from the start, they keep any pattern from forming.
        return Difficulty(reach * min(1, progress / self.warm_share), reach * min(1, 3 * progress))


@dataclass(frozen=True)
class Preset:
    architecture: str
    train: Recipe = field(default_factory=Recipe)
    finetune: Recipe = field(default_factory=lambda: Recipe(mask_ratio=0.2))
    train_budget: Budget = Budget(steps=10 * IMAGENET_PHOTOS // 20)
    finetune_budget: Budget = Budget(steps=5 * IMAGENET_PHOTOS // 20)
    """For each class."""
    options: dict[str, Any] = field(default_factory=dict)
    """Arguments of the network."""
    single_target: bool = False


_FAST = Recipe(
    batch=16,
    learning_rate=0.1,
    betas=(0.5, 0.99),
    weight_decay=0.02,
    decay_share=0.5,
    loss="margin",
    views=("window",),
    contrast=(0.1, 1.3),
    warm_share=0.6,
    zoom=(0.7, 1.3),
    warp=0.15,
    softness=0.6,
    least_eps=16,
    ensemble="first",
    balance=True,
    first_share=0.3,
    least_steps=1500,
    most_steps=4000,
)
_FAST_MFT = replace(
    _FAST,
    batch=8,
    learning_rate=0.05,
    weight_decay=0.004,
    decay_share=1,
    warm_share=0,
    window=1,
    mask_ratio=0.1,
    contrast=(1.15, 1.15),
    zoom=(0.75, 1.35),
    softness=0.33,
    ensemble="in-turn",
    most_steps=0,
)
_FAST_PRESET = Preset("fast", _FAST, _FAST_MFT, Budget(seconds=600), Budget(steps=500), {"varied": True, "tile": 4 / 7})
_ONE_VIEW = Recipe(views=("centre",))

PRESETS = {
    "fast": _FAST_PRESET,
    "paper": Preset("paper"),
    # Ablations.
    "fast-one-hot": replace(_FAST_PRESET, options=_FAST_PRESET.options | {"one_hot": True}),
    "paper-no-attention": Preset("paper", options={"attention": False}),
    "paper-one-hot": Preset("paper", options={"attention": False, "one_hot": True}),
    # Baselines.
    "man": Preset("man", _ONE_VIEW, options={"one_hot": True}),
    "c-gsp": Preset("c-gsp", _ONE_VIEW, options={"one_hot": True}),
    "ttp": Preset("ttp", Recipe(loss="distribution", views=("centre", "jittered")), single_target=True),
    "dgta-pi": Preset("dgta-pi", Recipe(views=("centre", "jittered")), single_target=True),
}
