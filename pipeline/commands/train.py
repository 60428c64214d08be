"""`train`: one generator for many targets, on Ray Train."""

from dataclasses import asdict, replace
from functools import partial
from typing import Any, NamedTuple

from cgnc import text
from cgnc.errors import InputError
from cgnc.generators.generator import Description, Generator
from cgnc.training.recipe import Budget
from pipeline.io import folders, storage
from pipeline.io.claims import check_folder, claim_folder
from pipeline.io.console import say_notes
from pipeline.io.options import configure, output_url
from pipeline.models.checked import Demands, identities, job_surrogates
from pipeline.models.generators import read_generator
from pipeline.models.names import remember_models
from pipeline.runtime.connection import Connection
from pipeline.runtime.trainers import run_tasks
from pipeline.sources.labels import Labelling
from pipeline.sources.listing import Data
from pipeline.sources.stream import check_shards, photos_of_classes
from pipeline.training.planning import (
    TrainingData,
    changed_recipe,
    plan_setup,
    preset_named,
    prompts_by_index,
    require_shareable,
    surrogate_names,
    warn_if_stuck,
    with_stored_defaults,
)
from pipeline.training.tasks import Task, Trial
from schemas.configs import ClusterOptions, TrainConfig


class Planned(NamedTuple):
    out: str
    description: Description
    task: Task
    settings: dict[str, Any]
    """What ties `out` to this training."""


def train(data: Data, out: storage.Location | None = None, **options: Any) -> dict[str, Any]:
    """Write `out`/generator.safetensors and its curve, metrics.jsonl. A rerun goes on from the last checkpoint."""
    config = configure(TrainConfig, options | {"out": out})
    url, description, task, _ = planned = plan_training(TrainingData(data), config)
    if config.dry_run:
        say_notes(task.setup.notes)
        return {
            "targets": description.names[:20],
            "surrogates": list(description.surrogates),
            "size": description.size,
            "shards": len(task.setup.shards),
            "budget": str(task.budget),
            "batch": task.trials[0].recipe.batch,
            "workers": config.workers,
        }
    train_planned([planned], url, config, config.workers)
    warn_if_stuck(done := read_generator(task.result).description)
    last = done.history[-1]
    return {
        "generator": storage.redacted(task.result),
        "steps": last["step"],
        "views": last["views"],
        "held-out success": last["held_out"],
    }


def plan_training(photos: TrainingData, config: TrainConfig) -> Planned:
    out, preset = output_url(config), preset_named(config.preset)
    recipe = changed_recipe(preset.train, config.recipe)
    later = recipe.followed_by(changed_recipe(preset.finetune, config.recipe))
    require_shareable(recipe.batch, config.workers)
    surrogates, classes, indices, size = job_surrogates(surrogate_names(config), config.targets, config.size)
    if preset.single_target and len(indices) > 1:
        raise InputError(
            f"The preset {config.preset} trains one generator per target. Give one, such as --targets {indices[0]}."
        )
    prompts = prompts_by_index(classes, config.prompts)
    setup = plan_setup(photos, config, recipe, surrogates, Demands(classes, size, indices, tuple(prompts.items())))
    is_papers = preset.architecture == "paper" and classes.is_imagenet
    targets = [
        classes.target(index, prompts.get(index, text.authors_prompt(index) if is_papers else None))
        for index in indices
    ]
    budget = Budget.from_options(config.steps, config.minutes) or preset.train_budget
    hashes, fingerprints = identities(setup.surrogates)
    description = Description(
        architecture=preset.architecture,
        classes=classes,
        targets=indices,
        prompts=tuple(target.prompt for target in targets),
        eps=config.eps,
        size=size,
        options=preset.options | ({"size": size} if preset.architecture == "fast" else {}),
        surrogates=hashes,
        recipe={"preset": config.preset, "seed": config.seed, "surrogate_order": list(hashes)}
        | asdict(budget)
        | asdict(recipe)
        | ({"later": asdict(later)} if later else {}),
        fingerprints=fingerprints,
        other_prompts={str(index): prompt for index, prompt in prompts.items() if index not in indices},
    )
    trial, start = (
        Trial(recipe, folders.hidden(out, "checkpoint.safetensors")),
        partial(Generator.create, description, config.seed),
    )
    result, metrics = storage.join(out, folders.GENERATOR), storage.join(out, folders.METRICS)
    # A fingerprint's last digits depend on the machine.
    own = {"fingerprints": None, "other_prompts": description.other_prompts or None, "data": setup.data_settings}
    settings = description.to_json() | own
    settings = with_stored_defaults(out, settings, config) if storage.exists(result) else settings
    check_folder(out, settings)
    task = Task(out.rpartition("/")[2], result, setup, start, [trial], budget, later, metrics)
    return Planned(out, description, task, settings)


def train_planned(plans: list[Planned], status_folder: str, config: ClusterOptions, workers: int | None = None) -> None:
    """`workers` share each batch. Without them, the generators train side by side, one to each GPU or 4 cores."""
    tasks, left = [], []
    for planned in plans:
        out, own, task, _ = planned
        if storage.exists(task.result):
            claim_folder(out, planned.settings, must_be_empty=True)
            continue
        if task.trials[0].recipe.loss == "distribution":
            photos_of_classes(task.setup.shards, Labelling(own.classes), own.targets, own.size, most=1)
        # The prompts are encoded here, so that no worker loads CLIP.
        tasks.append(replace(task, start=partial(Generator.create, own, task.setup.seed, text.embed(own.prompts))))
        left.append(planned)
    if not tasks:
        return
    check_shards(tasks[0].setup.shards, tasks[0].setup.size, tasks[0].setup.seed)
    say_notes(tasks[0].setup.notes)
    with Connection(config.address) as connection:
        connection.start(status_folder, {path for task in tasks for path in task.setup.paths})
        for planned in left:
            claim_folder(planned.out, planned.settings)
            remember_models(planned.out, [model.spec for model in planned.task.setup.surrogates])
        run_tasks("train", status_folder, tasks, workers, bool(workers), config.verbose)
