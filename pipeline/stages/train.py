"""`train`: one generator for many targets, on Ray Train."""

from dataclasses import asdict, dataclass
from typing import Any

from torch import Tensor

from cgnc import text
from cgnc.errors import InputError, JobError
from cgnc.generator import Description, Generator
from cgnc.recipe import Budget, Recipe
from cgnc.text import authors_prompt
from pipeline import resources, storage
from pipeline.cluster import Connection
from pipeline.generators import PARENT, read_generator
from pipeline.models import DEFAULT_SURROGATE, check_surrogates, default_size, default_targets
from pipeline.progress import tracked
from pipeline.settings import check_folder, claim_folder, configure
from pipeline.sources.discover import Data, discover, roots
from pipeline.sources.labels import Labelling
from pipeline.sources.stream import check_shards
from pipeline.stages import fitting
from pipeline.stages.launch import launch
from schemas.configs import TrainConfig

CHECKPOINT = ".cgnc/checkpoint.safetensors"


def train(data: Data, out: storage.Location, **options: Any) -> dict[str, Any]:
    """Write `out`/generator.safetensors and its curve, metrics.jsonl. A rerun goes on from the last checkpoint."""
    config = configure(TrainConfig, options)
    url = storage.absolute(out)
    preset = fitting.preset_named(config.preset)
    recipe = fitting.changed(preset.train, config.recipe)
    if config.workers > recipe.batch:
        raise InputError(f"{config.workers} workers cannot share a batch of {recipe.batch}. Raise --recipe.batch.")
    shards = discover(data, None)
    surrogates = check_surrogates(config.surrogates or [DEFAULT_SURROGATE])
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
    description = Description(
        architecture=preset.architecture,
        classes=classes,
        targets=targets,
        prompts=tuple(prompts.get(target) or default_prompt(target) for target in targets),
        eps=config.eps,
        size=size,
        options=preset.options | ({"size": size} if preset.architecture == "fast" else {}),
        surrogates=fitting.surrogate_hashes(surrogates),
        recipe={"preset": config.preset, "seed": config.seed, **asdict(budget), **asdict(recipe)},
    )
    settings = description.to_json() | {"data": fitting.data_settings(shards)}
    check_folder(url, settings)
    path = storage.join(url, PARENT)
    if config.dry_run:
        about = {"targets": description.names[:20], "surrogates": list(description.surrogates), "size": size}
        return about | {"shards": len(shards), "budget": str(budget), "batch": recipe.batch, "workers": config.workers}

    if storage.exists(path):
        claim_folder(url, settings, empty=True)
    else:
        if recipe.loss == "distribution":
            shards = discover(data, Labelling(classes))
            fitting.exemplars(shards, description)
        check_shards(shards, size, config.seed)
        embeddings = text.embed(description.prompts)
        with Connection(config.address) as connection:
            connection.start(url, [*roots(shards), *(path for model in surrogates for path in model.paths)])
            workers = resources.fit(resources.cluster_nodes(), config.workers, config.workers, share_gpus=False)
            claim_folder(url, settings)
            with tracked("train", url, "steps", 1) as tally:
                tally.expect.remote("train", 1)
                job = _Job(
                    url,
                    description,
                    embeddings,
                    recipe,
                    budget,
                    fitting.Fitter(shards, surrogates, size, config.seed, config.checkpoint_seconds, tally),
                )
                _until_done(job, workers, tally)
    done = read_generator(path).description
    fitting.warn_if_stuck(done)
    last = done.history[-1]
    return {
        "generator": storage.redacted(path),
        "steps": last["step"],
        "views": last["views"],
        "held-out success": last["held_out"],
    }


@dataclass(frozen=True)
class _Job:
    out: str
    description: Description
    embeddings: Tensor
    """So that no worker loads CLIP."""
    recipe: Recipe
    budget: Budget
    fitter: fitting.Fitter

    def __call__(self, rank: int, workers: int) -> None:
        generator = Generator.create(self.description, self.fitter.seed, self.embeddings)
        checkpoint, metrics = (storage.join(self.out, name) for name in (CHECKPOINT, "metrics.jsonl"))

        def tell(progress: float, detail: str) -> None:
            self.fitter.tally.update.remote("train", progress, detail)

        self.fitter.fit(generator, self.recipe, self.budget, checkpoint, tell, metrics, rank, workers)
        if rank == 0:
            # A dataset may already be made of another job's result, so that is never replaced.
            storage.publish(storage.join(self.out, PARENT), generator.to_bytes(), replace=False)


def _until_done(job: _Job, workers: resources.Workers, tally: Any) -> None:
    """Ray restarts workers a few times. On preemptible nodes that runs out, so we go on while checkpoints advance."""
    checkpoint = storage.join(job.out, CHECKPOINT)
    while not storage.exists(storage.join(job.out, PARENT)):
        before = storage.info(checkpoint)
        gave_up = launch(job, workers, True, tally)
        if storage.info(checkpoint) == before and not storage.exists(storage.join(job.out, PARENT)):
            raise JobError(
                f"Training stopped: {gave_up}\nRun the same command again to go on from the last checkpoint."
            )
    storage.remove(checkpoint)
