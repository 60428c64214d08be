"""From options to what is trained: the recipe, the photos and the models, each checked before Ray starts."""

from contextlib import suppress
from dataclasses import asdict
from functools import cache
from typing import Any

from cgnc.classes import Classes
from cgnc.errors import InputError, did_you_mean
from cgnc.generators.generator import Description
from cgnc.training.dealing import lagging_class
from cgnc.training.recipe import PRESETS, Preset, Recipe
from pipeline.io import folders, storage
from pipeline.io.console import say
from pipeline.io.options import validated
from pipeline.models.accuracy import Exam
from pipeline.models.checked import (
    DEFAULT_ENSEMBLE,
    DEFAULT_SURROGATE,
    CheckedModel,
    Demands,
    check_surrogates,
    check_victims,
    identities,
)
from pipeline.sources.discover import Sources, Split, discover
from pipeline.sources.labels import Labelling
from pipeline.sources.listing import Data
from pipeline.sources.preview import Preview, describe_preview, preview
from pipeline.training.tasks import Setup
from schemas.configs import FinetuneConfig, MaskOptions, NewGeneratorOptions, TrainConfig

DEFAULT_VALIDATION_MODELS = ("resnet18.tv_in1k", "resnet18.a1_in1k")
"""The first that is not a surrogate."""
_STUCK_BELOW = 0.05


def preset_named(name: str) -> Preset:
    if name not in PRESETS:
        raise InputError(f"There is no preset {name!r}. There are {', '.join(PRESETS)}.{did_you_mean(name, PRESETS)}")
    return PRESETS[name]


def surrogate_names(config: NewGeneratorOptions) -> list[str]:
    is_fast = preset_named(config.preset).architecture == "fast"
    return config.surrogates or (DEFAULT_ENSEMBLE if is_fast else [DEFAULT_SURROGATE])


def with_stored_defaults(out: str, settings: dict[str, Any], config: TrainConfig | FinetuneConfig) -> dict[str, Any]:
    """`settings`, to be compared with those of finished work in `out`.

    Version 0.1.0 had other defaults, so for its work only what this command states is compared.
    """
    stored = storage.read_json(folders.hidden(out, "settings.json"))
    if not stored or "ensemble" in stored.get("recipe", ["ensemble"]):
        return settings
    stated = {"preset", "seed", "steps", "seconds", "mask_ratio", *config.recipe}
    recipe = stored["recipe"] | {key: value for key, value in settings["recipe"].items() if key in stated}
    kept = {"format", "options", "fingerprints", *["surrogates"] * (not config.surrogates)}
    return settings | {key: stored.get(key) for key in kept} | {"recipe": recipe}


def changed_recipe(recipe: Recipe, changes: dict[str, Any]) -> Recipe:
    fields = asdict(recipe)
    for key, value in changes.items():
        # On the command line, a field with several values is one word: --recipe.zoom 0.8,1.5.
        fields[key] = value.split(",") if isinstance(value, str) and isinstance(fields.get(key), tuple) else value
    return validated(Recipe, fields, "recipe field")


def require_shareable(batch: int, workers: int) -> None:
    if workers > batch:
        raise InputError(f"{workers} workers cannot share a batch of {batch}. Raise --recipe.batch.")


def prompts_by_index(classes: Classes, prompts: dict[str, str]) -> dict[int, str]:
    return {classes.find(name): prompt for name, prompt in prompts.items()}


class TrainingData:
    """DATA, listed and looked at once for all the generators that train on it."""

    def __init__(self, data: Data) -> None:
        self.data = data
        self.survey = cache(self._survey)

    def _survey(self, classes: Classes, split: Split, needs_labels: bool) -> tuple[Sources, Preview]:
        labelling = Labelling(classes)
        sources, seen = discover(self.data, labelling if needs_labels else None, split), preview([], None)
        with suppress(InputError):
            seen = preview((sources if needs_labels else discover(self.data, labelling, split)).shards, labelling)
        return sources, seen


def plan_setup(
    photos: TrainingData,
    config: TrainConfig | FinetuneConfig,
    recipe: Recipe,
    surrogates: list[CheckedModel],
    demands: Demands,
    judge: CheckedModel | None = None,
) -> Setup:
    """Training needs no labels. Where the photos have some, they show whether a user's surrogate is set up right."""
    size = demands.size
    assert demands.classes and size
    (shards, notes), seen = photos.survey(demands.classes, config.split, recipe.loss == "distribution")
    notes = [*notes, f"{describe_preview(seen) if seen.origins else 'No labels were read.'} Training needs none."]
    demands = demands._replace(exam=Exam(seen.photos, labels_matter=False))
    for model in surrogates:
        model.require_targets(demands.targets)
    surrogates = [
        model
        if model.spec.is_as_published and not model.spec.is_zero_shot
        else check_surrogates([model.spec], demands)[0]
        for model in surrogates
    ]
    return Setup(shards, config.split, size, config.seed, surrogates, config.checkpoint_seconds, notes, judge)


def check_judge(config: MaskOptions, surrogates: list[CheckedModel], demands: Demands) -> CheckedModel | None:
    """The model that chooses the mask ratio, under --mask-ratio auto."""
    if config.mask_ratio != "auto":
        return None
    for name in [config.validation_model] if config.validation_model else DEFAULT_VALIDATION_MODELS:
        (judge,) = check_victims([name], demands, "bf16")
        if not judge.is_one_of(*identities(surrogates)):
            return judge
    raise InputError(f"{judge.name} is a surrogate, so it cannot judge transfer. Give another --validation-model.")


def warn_if_stuck(description: Description) -> None:
    last = description.history[-1] if description.history else {}
    if last.get("held_out") is not None and (last["held_out"] or 0) < _STUCK_BELOW:
        what = description.names[0] if len(description.names) == 1 else "the generator"
        say(
            f"Training of {what} is stuck or too short: after {last['views']:,} views, "
            f"{last['held_out']:.0%} of held-out photos fool the surrogate. Give it more time, or another --seed."
        )
    elif (lagging := lagging_class(last)) is not None:
        say(
            f"The class {description.classes.names[lagging]} lags: on the surrogates it has "
            f"{last['weakest_standing']:.0%} of the mean success. Fine-tune it, or train with another --seed."
        )
