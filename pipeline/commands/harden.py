"""`harden`: the same model, harder to fool, on Ray Train. Then a test of that, against attackers that it never met."""

import random
from dataclasses import asdict, dataclass
from functools import partial
from typing import Any

from cgnc import text
from cgnc.baselines.per_image import ITERATIONS
from cgnc.classes import Classes
from cgnc.errors import InputError
from cgnc.generators.generator import Description, Generator
from cgnc.training.hardening import HardeningRecipe
from cgnc.training.recipe import PRESETS, Budget
from pipeline.analysis.before_after import before_and_after, hardening_page
from pipeline.commands.generate import scored_dataset
from pipeline.commands.train import train_once
from pipeline.dataset.layout import Dataset
from pipeline.generation.attacks import Attacks, choose_attacks, method_attacks
from pipeline.io import folders, storage
from pipeline.io.claims import check_folder, claim_folder
from pipeline.io.console import say_notes
from pipeline.io.options import configure, model_names, output_url, validated
from pipeline.models.accuracy import Exam
from pipeline.models.checked import DEFAULT_SURROGATE, CheckedModel, Demands, check_surrogates, check_victims
from pipeline.models.generators import find_generators, read_generator
from pipeline.models.model_files import model_file
from pipeline.runtime.connection import Connection
from pipeline.runtime.site import working_in
from pipeline.runtime.trainers import run_tasks
from pipeline.sources.discover import Shard, Sources, discover, overlap
from pipeline.sources.labels import labelling
from pipeline.sources.preview import preview
from pipeline.sources.spread import count_photos, spread
from pipeline.training.planning import require_shareable
from pipeline.training.tasks import HardeningTask, Setup, survey_photos
from schemas.configs import GenerateConfig, HardenConfig, LabelOptions

DEFAULT_BUDGET = Budget(seconds=600)
RIVAL_TARGETS, FRESH_TARGETS = 16, 8
_OTHER_SURROGATES = ("densenet121.tv_in1k", DEFAULT_SURROGATE)
"""The fresh attacker's is the first of these that is not the model itself."""
_TARGETS_PER_PHOTO = 2
_PER_IMAGE_SHARE, _LEAST_PER_IMAGE = 10, 4
"""A per-image attack gets one photo in so many, since each costs it hundreds of passes."""


def harden(model: Any, data: Any = None, out: storage.Location | None = None, **options: Any) -> dict[str, Any]:
    """Write `out`/model.safetensors, model.toml and report.html, and return the `rows` of the test. A rerun resumes."""
    config = configure(HardenConfig, options | {"data": data, "out": out})
    url, names = output_url(config), model_names(model)
    if len(names) > 1:
        raise InputError("harden takes one model at a time.")
    if not (config.data and config.eval_data):
        raise InputError("Give --data to train on, and --eval-data: other photos, to test the result on.")
    recipe = validated(HardeningRecipe, config.recipe, "recipe field")
    require_shareable(recipe.batch, config.workers)
    (original,) = check_surrogates(names, Demands(size=config.size))
    classes, size = original.classes, original.side(config.size)
    stored = Dataset.find(config.data[0]) if len(config.data) == 1 and _is_folder(config.data[0]) else None
    photos = [storage.join(stored.url, "sources")] if stored else config.data
    shards, notes = discover(photos, None)

    # What the test would refuse is refused now, and not after the training.
    labels = labelling(classes, config)
    tested = discover(config.eval_data, labels).shards
    if overlap(shards, tested):
        raise InputError("Some of --eval-data is in --data too. A test on photos that were trained on shows nothing.")
    demands = Demands(classes, size, exam=Exam(preview(tested, labels).photos))
    check_victims([original.spec], demands)
    others = {file: read_generator(file) for file in find_generators(config.generator)}
    records = [*(one.description for one in others.values()), *(stored.plan.generators if stored else ())]
    own, fresh = split_targets(classes, {target for one in records for target in one.targets}, config.seed)
    test = _Test(config, url, photos, spread(tested, config.photos), original, size, fresh)
    outsider = test.outsider(demands, {name for one in records for name in one.surrogates})

    budget = Budget.from_options(config.steps, config.minutes) or DEFAULT_BUDGET
    setup = Setup(shards, "all", size, config.seed, [original], config.checkpoint_seconds, notes)
    settings = config.model_dump(include={"seed", "eps"}) | {
        "model": {"hash": original.record.hash, "size": size},
        "budget": asdict(budget),
        "recipe": asdict(recipe),
        "generators": sorted(one.hash for one in others.values()),
        "data": setup.data_settings,
    }
    check_folder(url, settings)
    say_notes(notes)
    if config.dry_run:
        return {"model": original.name, "budget": str(budget), "test photos": count_photos(test.sample)}

    weights, description = (storage.join(url, name) for name in folders.HARDENED)
    with Connection(config.address):
        if storage.exists(weights):
            claim_folder(url, settings, must_be_empty=True)  # Refuses a user's own file of that name.
        else:
            generators = [partial(read_generator, file, one.hash) for file, one in others.items()]
            rival = _rival(classes, own, config.eps, size, config.seed)
            task = HardeningTask(url, weights, setup, recipe, budget, rival, generators, stored.url if stored else None)
            survey_photos([task])
            with working_in(url, [*setup.paths, *others, *([stored.url] if stored else [])], config) as site:
                claim_folder(url, settings)
                run_tasks(site, "harden", url, [task], config.workers, True, config.verbose)
        storage.publish(description, model_file(original, f"{original.name}-hardened", folders.HARDENED[0]).encode())
        rows = test.rows(names[0], description, outsider, demands)

    facts = {"outsider": outsider, "unseen": set(fresh).isdisjoint(own), "photos": count_photos(test.sample)}
    page = hardening_page(rows, name=original.name, eps=config.eps, budget=budget, **facts)
    storage.publish(report := storage.join(url, folders.REPORT), page.encode())
    return {"rows": rows, "model": storage.redacted(description), "report": storage.redacted(report)}


def _is_folder(location: str) -> bool:
    return (storage.info(storage.absolute(location)) or {}).get("type") == "directory"


def split_targets(classes: Classes, seen: set[int], seed: int) -> tuple[list[int], list[int]]:
    """Targets for the rival, and others for the test. With very few classes, both have all of them."""
    order = random.Random(seed).sample(range(len(classes)), len(classes))
    usual = classes.select("N8") if classes.is_imagenet else ()
    unseen = [index for index in dict.fromkeys([*usual, *order]) if index not in seen]
    fresh = unseen[: min(FRESH_TARGETS, len(classes) // 3)]
    if len(fresh) < 2:
        return order[:RIVAL_TARGETS], order[:FRESH_TARGETS]
    return [index for index in order if index not in fresh][:RIVAL_TARGETS], fresh


def _rival(classes: Classes, targets: list[int], eps: int, size: int, seed: int) -> partial[Generator]:
    prompts, options = tuple(map(classes.prompt, targets)), PRESETS["fast"].options | {"size": size}
    description = Description("fast", classes, tuple(targets), prompts, eps, size, options)
    return partial(Generator.create, description, seed, text.embed(prompts))


@dataclass(frozen=True)
class _Test:
    """Attackers train on the photos that the model trained on, and attack only `sample`."""

    config: HardenConfig
    url: str
    training_photos: list[str]
    sample: list[Shard]
    original: CheckedModel
    size: int
    targets: list[int]

    def outsider(self, demands: Demands, used: set[str]) -> list[str] | None:
        """The fresh attacker's surrogates. None where no other model is known to have these classes."""
        names = self.config.surrogates
        if not names and self.original.classes.is_imagenet:
            others = [name for name in _OTHER_SURROGATES if name != self.original.name]
            names = sorted(others, key=lambda name: name in used)[:1]
        check_surrogates(names or [], demands._replace(exam=None))
        return names

    def rows(self, before: str, hardened: str, outsider: list[str] | None, demands: Demands) -> list[dict[str, Any]]:
        models = dict(zip(("before", "after"), check_surrogates([before, hardened], demands._replace(exam=None))))
        both, few = list(models.values()), max(_LEAST_PER_IMAGE, count_photos(self.sample) // _PER_IMAGE_SHARE)
        steps = self.config.attack_steps
        adaptive = {
            stage: self._scored(f"adaptive-{stage}", self._trained(f"adaptive-{stage}", [name]), [models[stage]])
            for stage, name in {"before": before, "after": hardened}.items()
        }
        fresh = self._scored(
            "fresh", self._trained("fresh" if outsider else "adaptive-before", outsider or [before]), both
        )
        surrogates = check_surrogates(outsider or [before], demands._replace(exam=None))
        logit = self._scored(
            "logit", self._method("logit", surrogates, steps and min(steps, ITERATIONS["logit"])), both, few
        )
        white_box = {
            stage: self._scored(f"white-box-{stage}", self._method("pgd", [model], None), [model], few)
            for stage, model in models.items()
        }
        datasets = {"fresh": dict.fromkeys(models, fresh), "adaptive": adaptive, "logit": dict.fromkeys(models, logit)}
        return before_and_after(datasets | {"white-box": white_box}, {stage: one.name for stage, one in models.items()})

    def _trained(self, name: str, surrogates: list[str]) -> Attacks:
        config, out = self.config, storage.join(self.url, "attackers", name)
        budget = {"steps": config.attack_steps} if config.attack_steps else {"minutes": config.attack_minutes}
        shared = config.ray_options() | {"eps": config.eps, "size": self.size}
        # Another seed than the rival's, so that no pattern is drawn as in hardening.
        train_once(
            self.training_photos,
            out,
            surrogates=surrogates,
            targets=self.targets,
            seed=config.seed + 1,
            **budget,
            **shared,
        )
        return choose_attacks(GenerateConfig(generator=[out]))

    def _method(self, name: str, models: list[CheckedModel], steps: int | None) -> Attacks:
        classes, config = self.original.classes, self.config
        return method_attacks(name, models, classes, self.targets, self.size, [config.eps], steps, config.seed)

    def _scored(self, name: str, attacks: Attacks, models: list[CheckedModel], photos: int | None = None) -> Dataset:
        shared = self.config.model_dump(include={*LabelOptions.model_fields, "seed"}) | self.config.ray_options()
        config = GenerateConfig(**shared, targets_per_image=1 if photos else _TARGETS_PER_PHOTO)
        sources = Sources(spread(self.sample, photos) if photos else self.sample, [])
        return scored_dataset(config, storage.join(self.url, "tests", name), attacks, sources, models)
