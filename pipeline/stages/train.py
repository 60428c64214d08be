"""`train`: one generator for many targets, on Ray Train."""

from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from functools import cache, partial
from typing import Any

from torch import Tensor

from cgnc import text
from cgnc.classes import Classes
from cgnc.errors import InputError, JobError
from cgnc.generator import Description, Generator
from cgnc.recipe import Budget, Recipe
from cgnc.text import authors_prompt
from pipeline import resources, storage
from pipeline.cluster import Connection
from pipeline.generators import PARENT, read_generator
from pipeline.model_checks import size_only
from pipeline.models import (
    DEFAULT_SURROGATE,
    CheckedModel,
    check_surrogates,
    default_size,
    default_targets,
    remember_models,
)
from pipeline.progress import say_notes, tracked
from pipeline.settings import check_folder, claim_folder, configure, output_url
from pipeline.sources.discover import Shard, Sources, Split, discover, roots
from pipeline.sources.labels import Labelling
from pipeline.sources.listing import Data
from pipeline.sources.preview import Preview
from pipeline.sources.stream import check_shards
from pipeline.stages import fitting
from pipeline.stages.launch import MOST_FRUITLESS_STARTS, launch, until_done
from schemas.configs import TrainConfig

CHECKPOINT = ".cgnc/checkpoint.safetensors"


def train(data: Data, out: storage.Location | None = None, **options: Any) -> dict[str, Any]:
    """Write `out`/generator.safetensors and its curve, metrics.jsonl. A rerun goes on from the last checkpoint."""
    config = configure(TrainConfig, options | {"out": out})
    job = _plan(partial(discover, data), partial(fitting.look_at_data, data), output_url(config), config)
    if config.dry_run:
        own = job.description
        say_notes(job.notes)
        return {
            **{"targets": own.names[:20], "surrogates": list(own.surrogates), "size": own.size},
            **{
                "shards": len(job.shards),
                "budget": str(job.budget),
                "batch": job.recipe.batch,
                "workers": config.workers,
            },
        }
    _run([job], job.out, config.address)
    done = read_generator(job.result).description
    fitting.warn_if_stuck(done)
    last = done.history[-1]
    return {
        "generator": storage.redacted(job.result),
        "steps": last["step"],
        "views": last["views"],
        "held-out success": last["held_out"],
    }


def train_each(data: Data, options_by_out: dict[str, dict[str, Any]], status: str, address: str | None) -> None:
    """As `train` with one worker for each `out`, side by side on one trainer. The heartbeat goes to `status`."""
    find, look = cache(partial(discover, data)), cache(partial(fitting.look_at_data, data))
    _run([_plan(find, look, out, configure(TrainConfig, own)) for out, own in options_by_out.items()], status, address)


@dataclass(frozen=True)
class _Job:
    out: str
    config: TrainConfig
    description: Description
    recipe: Recipe
    later: Recipe | None
    """For the budget that is left after `recipe.most_steps`."""
    budget: Budget
    shards: list[Shard]
    surrogates: list[CheckedModel]
    notes: list[str]
    """What to tell the user about the data."""
    embeddings: Tensor | None = None
    """So that no worker loads CLIP."""

    @property
    def result(self) -> str:
        return storage.join(self.out, PARENT)

    @property
    def checkpoint(self) -> str:
        return storage.join(self.out, CHECKPOINT)

    @property
    def settings(self) -> dict[str, Any]:
        """A fingerprint's last digits depend on the machine. `format` is that of this record."""
        own = {"format": 1, "fingerprints": None, "other_prompts": self.description.other_prompts or None}
        return self.description.to_json() | own | {"data": fitting.data_settings(self.shards, self.config.split)}

    def checked(self) -> _Job:
        """With the slow preparations, which a dry run and a finished job skip."""
        if self.recipe.loss == "distribution":
            fitting.exemplars(self.shards, self.description)
        return replace(self, embeddings=text.embed(self.description.prompts))

    def fit(self, tally: Any, rank: int, workers: int) -> None:
        seed, seconds = self.config.seed, self.config.checkpoint_seconds
        generator = Generator.create(self.description, seed, self.embeddings)
        fitter = fitting.Fitter(self.shards, self.surrogates, self.description.size, seed, seconds, tally)
        tell, metrics = partial(tally.update.remote, self.out), storage.join(self.out, "metrics.jsonl")
        fitter.fit(generator, self.recipe, self.budget, self.checkpoint, tell, metrics, rank, workers, self.later)
        if rank == 0:
            # A dataset may already be made of another job's result, so that is never replaced.
            storage.publish(self.result, generator.to_bytes(), replace=False)


def _plan(
    find: Callable[[Labelling | None, Split], Sources],
    look: Callable[[Classes, Split], Preview],
    out: str,
    config: TrainConfig,
) -> _Job:
    preset = fitting.preset_named(config.preset)
    recipe = fitting.changed(preset.train, config.recipe)
    later = recipe.followed_by(fitting.changed(preset.finetune, config.recipe))
    if config.workers > recipe.batch:
        raise InputError(f"{config.workers} workers cannot share a batch of {recipe.batch}. Raise --recipe.batch.")
    shards, notes = find(None, config.split)
    surrogates = check_surrogates(config.surrogates or [DEFAULT_SURROGATE], exam=size_only(config.size))
    classes = surrogates[0].classes
    targets = default_targets(classes, config.targets)
    for surrogate in surrogates:
        surrogate.require_targets(targets)
    if preset.single_target and len(targets) > 1:
        raise InputError(
            f"The preset {config.preset} trains one generator per target. Give one, such as --targets {targets[0]}."
        )
    budget = Budget.of(config.steps, config.minutes) or preset.train_budget
    prompts = fitting.own_prompts(classes, config.prompts)
    default_prompt = authors_prompt if preset.architecture == "paper" and classes.is_imagenet else classes.prompt
    size = config.size or default_size(surrogates)
    seen = look(classes, config.split)
    surrogates = fitting.check_on_data(surrogates, prompts, seen, size)
    description = Description(
        architecture=preset.architecture,
        classes=classes,
        targets=targets,
        prompts=tuple(prompts.get(target) or default_prompt(target) for target in targets),
        eps=config.eps,
        size=size,
        options=preset.options | ({"size": size} if preset.architecture == "fast" else {}),
        surrogates=fitting.surrogate_hashes(surrogates),
        recipe={"preset": config.preset, "seed": config.seed, **asdict(budget), **asdict(recipe)}
        | ({"later": asdict(later)} if later else {}),
        fingerprints=fitting.fingerprints(surrogates),
        other_prompts={str(index): prompt for index, prompt in prompts.items() if index not in targets},
    )
    if recipe.loss == "distribution":
        shards = find(Labelling(classes), config.split).shards
    job = _Job(out, config, description, recipe, later, budget, shards, surrogates, fitting.describe_data(seen, notes))
    check_folder(out, job.settings)
    return job


def _run(jobs: list[_Job], status: str, address: str | None) -> None:
    """One job gets its own number of workers. Several get one each, on as many as suit the cluster."""
    finished = {job.out for job in jobs if storage.exists(job.result)}
    for job in jobs:
        if job.out in finished:
            claim_folder(job.out, job.settings, empty=True)
    if not (jobs := [job.checked() for job in jobs if job.out not in finished]):
        return
    for size, seed in {(job.description.size, job.config.seed) for job in jobs}:
        check_shards(jobs[0].shards, size, seed)
    together = len(jobs) == 1

    def left() -> list[_Job]:
        return [job for job in jobs if not storage.exists(job.result)]

    def fitted() -> resources.Workers:
        count = jobs[0].config.workers if together else None
        return resources.fit(resources.cluster_nodes(), count, count or len(left()), share_gpus=False)

    with Connection(address) as connection:
        paths = {path for job in jobs for model in job.surrogates for path in model.paths}
        connection.start(status, [*roots(jobs[0].shards), *paths])
        workers = fitted()
        for job in jobs:
            claim_folder(job.out, job.settings)
            remember_models(job.out, job.surrogates)
        say_notes(jobs[0].notes)
        with tracked("train", status, "steps", 1) as tally:
            tally.expect.remote("train", len(jobs))
            gave_up = until_done(
                lambda: launch(
                    partial(_work, left(), together, tally), workers if together else fitted(), together, tally
                ),
                lambda: [(job.out, storage.info(job.checkpoint)) for job in left()],
                # Ray has itself restarted a process group before it gives up.
                patience=1 if together else MOST_FRUITLESS_STARTS,
            )
            fitting.say_unreadable(tally)
            if gave_up:
                raise JobError(
                    f"Training stopped: {gave_up}\nRun the same command again to go on from the last checkpoint."
                )

    for job in jobs:
        storage.remove(job.checkpoint)


def _work(jobs: list[_Job], together: bool, tally: Any, rank: int, workers: int) -> None:
    if together:
        jobs[0].fit(tally, rank, workers)
    else:
        for job in jobs[rank::workers]:
            job.fit(tally, 0, 1)
