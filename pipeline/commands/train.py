"""`train`: one generator for many targets, on Ray Train."""

from dataclasses import asdict, replace
from functools import partial
from typing import Any, NamedTuple

from cgnc import text
from cgnc.errors import InputError
from cgnc.generators.generator import Description, Generator
from cgnc.generators.rounds import in_round, latest, round_of
from cgnc.training.recipe import Budget
from pipeline.io import folders, storage
from pipeline.io.claims import check_folder, claim_folder
from pipeline.io.console import say_notes
from pipeline.io.options import configure, output_url
from pipeline.models.checked import Demands, identities, job_surrogates
from pipeline.models.generators import read_generator
from pipeline.models.names import remember_models
from pipeline.runtime.site import working_in
from pipeline.runtime.trainers import run_tasks
from pipeline.sources.class_photos import photos_of_classes
from pipeline.sources.labels import Labelling
from pipeline.sources.listing import Data
from pipeline.training import longer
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
from pipeline.training.target_photos import TargetPhotos, started
from pipeline.training.tasks import Task, Trial, survey_photos
from schemas.configs import ClusterOptions, TrainConfig


class Planned(NamedTuple):
    out: str
    description: Description
    task: Task
    settings: dict[str, Any]
    """What ties `out` to this training."""
    budgets: list[Budget]
    """That of each round, up to this one."""
    shown: TargetPhotos | None


def train(data: Data, out: storage.Location | None = None, **options: Any) -> dict[str, Any]:
    """Write `out`/generator.safetensors and its curve, metrics.jsonl. A rerun goes on from the last checkpoint.

    With a larger budget, a finished generator trains for the rest, into a new file.
    """
    return _train(data, configure(TrainConfig, options | {"out": out}), may_go_on=True)


def train_once(data: Data, out: str, **options: Any) -> dict[str, Any]:
    """For a command whose figures are those of one budget. It refuses another."""
    return _train(data, configure(TrainConfig, options | {"out": out}), may_go_on=False)


def _train(data: Data, config: TrainConfig, may_go_on: bool) -> dict[str, Any]:
    url, description, task, *_ = planned = plan_training(TrainingData(data), config, may_go_on)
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


def plan_training(photos: TrainingData, config: TrainConfig, may_go_on: bool = False) -> Planned:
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
    shown = TargetPhotos.read(config.target_photos, preset, classes, indices, size) if config.target_photos else None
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
        | ({"later": asdict(later)} if later else {})
        | ({"target_photos": shown.listing} if shown else {}),
        fingerprints=fingerprints,
        other_prompts={str(index): prompt for index, prompt in prompts.items() if index not in indices},
    )
    first = storage.join(out, folders.GENERATOR)
    budgets = longer.budgets_up_to(out, "recipe", budget) if may_go_on and storage.exists(first) else [budget]
    # A fingerprint's last digits depend on the machine.
    own = {"fingerprints": None, "other_prompts": description.other_prompts or None, "data": setup.data_settings}
    settings = description.to_json() | own | {"recipe": description.recipe | asdict(budgets[0])}
    settings = with_stored_defaults(out, settings, config) if storage.exists(first) else settings
    check_folder(out, settings)

    number = len(budgets) - 1
    result, metrics = (storage.join(out, in_round(name, number)) for name in (folders.GENERATOR, folders.METRICS))
    trial = Trial(recipe, folders.hidden(out, in_round("checkpoint.safetensors", number)))
    start = partial(Generator.create, description, config.seed)
    task = Task(out.rpartition("/")[2], result, setup, start, [trial], budget, later, metrics)
    if number and not storage.exists(result):
        task = _further_round(task, out, budgets, len(indices))
    return Planned(out, description, task, settings, budgets, shown)


def _further_round(task: Task, out: str, budgets: list[Budget], classes: int) -> Task:
    """The rest of the budget, from the last round that was finished."""
    name = latest(storage.names(out))[folders.GENERATOR]
    if round_of(name) >= len(budgets):
        raise InputError(f"{storage.redacted(out)} has been trained for more than {budgets[-1]} since.")
    url, rest, (trial,) = storage.join(out, name), budgets[-1].beyond(budgets[round_of(name)]), task.trials
    assert rest
    start, curve = partial(longer.continued, url, task.setup.surrogates), read_generator(url).description.history
    task = replace(task, start=start, budget=rest, earlier=curve)
    # The first stage forms the patterns. Once it has had its steps, the second takes all further ones.
    if task.later and task.steps_before >= trial.recipe.least_steps * trial.recipe.steps_per_two_views(classes):
        return replace(task, trials=[trial._replace(recipe=task.later)], later=None)
    return task


def train_planned(plans: list[Planned], status_folder: str, config: ClusterOptions, workers: int | None = None) -> None:
    """`workers` share each batch. Without them, the generators train side by side, one to each GPU or 4 cores."""
    tasks, left = [], []
    for planned in plans:
        out, own, task, *_ = planned
        if storage.exists(task.result):
            claim_folder(out, planned.settings, must_be_empty=True)
            continue
        if task.trials[0].recipe.loss == "distribution":
            photos_of_classes(task.setup.shards, Labelling(own.classes), own.targets, own.size, most=1)
        if not task.earlier:  # The prompts are encoded here, so that no worker loads CLIP.
            task = replace(task, start=partial(Generator.create, own, task.setup.seed, text.embed(own.prompts)))
            if shown := planned.shown:
                task = replace(task, start=partial(started, task.start, shown.pictures(own, task.setup.surrogates[0])))
        tasks.append(task)
        left.append(planned)
    if not tasks:
        return
    survey_photos(tasks)
    say_notes(tasks[0].setup.notes)
    with working_in(status_folder, {path for task in tasks for path in task.setup.paths}, config) as site:
        for planned in left:
            claim_folder(planned.out, planned.settings)
            longer.claim_round(planned.out, planned.budgets)
            remember_models(planned.out, [model.spec for model in planned.task.setup.surrogates])
        run_tasks(site, "train", status_folder, tasks, workers, bool(workers), config.verbose)
