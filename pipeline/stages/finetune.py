"""`finetune`: one generator per class by masked fine-tuning, with many classes to each Ray Train worker."""

from collections import defaultdict
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from typing import Any

import torch

from cgnc import text
from cgnc.classifier import Classifier
from cgnc.errors import InputError, JobError
from cgnc.generator import Generator
from cgnc.probe import is_close
from cgnc.recipe import Budget, Recipe
from cgnc.training import success
from pipeline import resources, storage
from pipeline.cluster import Connection
from pipeline.generators import CHILDREN, SUFFIX, find_one, read_generator
from pipeline.model_checks import size_only
from pipeline.models import CheckedModel, check_surrogates, check_victims, recall_models, remember_models
from pipeline.progress import say_notes, tracked
from pipeline.settings import check_folder, claim_folder, configure, output_url
from pipeline.sources.discover import discover, roots
from pipeline.sources.labels import Labelling
from pipeline.sources.listing import Data
from pipeline.sources.stream import check_shards
from pipeline.stages import fitting
from pipeline.stages.fanout import describe
from pipeline.stages.launch import MOST_FRUITLESS_STARTS, launch, until_done
from schemas.configs import FinetuneConfig

AUTO_RATIOS = (0.0, 0.2, 0.4)
DEFAULT_VALIDATION_MODEL = "resnet18.tv_in1k"
_CHECKPOINTS = ".cgnc/checkpoints"


def finetune(data: Data, out: storage.Location | None = None, **options: Any) -> dict[str, Any]:
    """Write `out`/generators/INDEX.safetensors for each class. One that fails stops no other."""
    config = configure(FinetuneConfig, options | {"out": out})
    url = output_url(config)
    if not config.generator:
        raise InputError("Give --generator: the parent's file, or the folder that train wrote.")
    parent_url = find_one(config.generator)
    parent = read_generator(parent_url)
    own = parent.description
    preset = fitting.preset_named(own.recipe.get("preset", own.architecture))
    auto = config.mask_ratio == "auto"
    recipe = fitting.changed(
        preset.finetune,
        config.recipe | ({} if auto or config.mask_ratio is None else {"mask_ratio": config.mask_ratio}),
    )
    targets = own.classes.select(config.targets) if config.targets else own.targets
    prompts = fitting.own_prompts(own.classes, config.prompts)
    shards, notes = discover(data, Labelling(own.classes) if recipe.loss == "distribution" else None, config.split)
    seen = fitting.look_at_data(data, own.classes, config.split)
    surrogates = _surrogates(config, parent_url, parent)
    surrogates = fitting.check_on_data(surrogates, own.own_prompts() | prompts, seen, own.size)
    judge = check_judge(config, surrogates, targets)
    for surrogate in surrogates:
        surrogate.require_targets(targets)
    whole = Budget.of(config.steps, config.minutes) or preset.finetune_budget
    # With steps, a class's training does not depend on the others, so more targets extend the output.
    settings = {
        **{"parent": parent.hash, "surrogates": fitting.surrogate_hashes(surrogates), "seed": config.seed},
        **{
            "recipe": asdict(recipe),
            "budget": asdict(whole),
            "data": fitting.data_settings(shards, config.split),
            "prompts": config.prompts,
        },
        **{"validation_model": judge and judge.record.name, "targets": sorted(targets) if whole.seconds else None},
    }
    check_folder(url, settings)
    if config.dry_run:
        return {
            "classes": len(targets),
            "to do": len(_missing(url, targets)),
            "budget": str(whole),
            "parallel": config.parallel or "one per GPU, or per 4 cores",
        }

    if missing := _missing(url, targets):
        if check_shards(shards, own.size, config.seed).held_out is None and auto:
            raise InputError("--mask-ratio auto needs held-out photos, and so at least 8 photos.")
        chosen = parent.prompts_for(missing, prompts)
        known = {}
        if new := [
            prompt for target, prompt in zip(missing, chosen) if (target, prompt) not in zip(own.targets, own.prompts)
        ]:
            parent.network.require_text()
            known = dict(zip(new, text.embed(new).tolist()))
        with Connection(config.address) as connection:
            models = [*surrogates, *([judge] if judge else [])]
            connection.start(url, [parent_url, *roots(shards), *(path for model in models for path in model.paths)])
            slots = resources.fit(resources.cluster_nodes(), config.parallel, len(targets)).count
            claim_folder(url, settings)
            remember_models(url, surrogates)
            say_notes(fitting.describe_data(seen, notes))
            # The first run fixes each class's time, so that a rerun on other nodes gives the rest the same.
            share = storage.claim(storage.join(url, ".cgnc/share.json"), asdict(whole.split(-(-len(targets) // slots))))
            with tracked("finetune", url, "classes", 1) as tally:
                tally.expect.remote("classes", len(missing))
                fitter = fitting.Fitter(shards, surrogates, own.size, config.seed, config.checkpoint_seconds, tally)
                job = _Job(
                    url,
                    parent_url,
                    parent.hash,
                    missing,
                    dict(zip(missing, chosen)),
                    known,
                    recipe,
                    Budget(**share),
                    fitter,
                    judge,
                )
                _until_done(job, config.parallel, own.classes.names)
                fitting.say_unreadable(tally)
        for target in missing[:20]:
            fitting.warn_if_stuck(read_generator(_child(url, target)).description)
    return {
        "generators": storage.redacted(storage.join(url, CHILDREN)),
        "classes": len(targets),
        "trained now": len(missing),
    }


def _surrogates(config: FinetuneConfig, parent_url: str, parent: Generator) -> list[CheckedModel]:
    own = parent.description
    if config.surrogates:
        return check_surrogates(config.surrogates, own.classes, exam=size_only(own.size))
    folder = parent_url.rpartition("/")[0].removesuffix(f"/{CHILDREN}")
    try:
        models = check_surrogates(recall_models(folder, own.surrogates), own.classes, exam=size_only(own.size))
        for model, (name, known) in zip(models, own.surrogates.items()):
            before = own.fingerprints.get(name, model.fingerprint)
            is_same = known in (None, *model.weight_hashes) and is_close(before, model.fingerprint)
            # A zero-shot model's answers depend on its prompts, and in format 1 its hash did too.
            if model.record.name != name or not (is_same or model.spec.is_zero_shot):
                raise InputError(f"What is now called {name} is another model.")
    except InputError as error:
        raise InputError(
            f"The parent's surrogates cannot be loaded as they were. Give --surrogates. {error}"
        ) from error
    return models


def check_judge(config: Any, surrogates: list[CheckedModel], targets: tuple[int, ...]) -> CheckedModel | None:
    if config.mask_ratio != "auto":
        return None
    name, exam = config.validation_model or DEFAULT_VALIDATION_MODEL, size_only(surrogates[0].spec.image_size)
    (judge,) = check_victims([name], surrogates[0].classes, targets, "bf16", exam=exam)
    if judge.is_one_of(fitting.surrogate_hashes(surrogates), fitting.fingerprints(surrogates)):
        raise InputError(
            f"{judge.record.name} is a surrogate, so it cannot judge transfer. Give another --validation-model."
        )
    return judge


def _child(out: str, target: int) -> str:
    return storage.join(out, CHILDREN, f"{target}{SUFFIX}")


def _missing(out: str, targets: tuple[int, ...]) -> tuple[int, ...]:
    stored = set(storage.names(storage.join(out, CHILDREN)))
    return tuple(target for target in targets if f"{target}{SUFFIX}" not in stored)


@dataclass(frozen=True)
class _Job:
    out: str
    parent_url: str
    parent_hash: str
    targets: tuple[int, ...]
    prompts: dict[int, str]
    embeddings: dict[str, list[float]]
    """Of the prompts that the parent lacks, so that no worker loads CLIP."""
    recipe: Recipe
    budget: Budget
    """For each class."""
    fitter: fitting.Fitter
    judge: CheckedModel | None
    """Chooses among `AUTO_RATIOS`."""

    def __call__(self, rank: int, workers: int) -> None:
        import ray

        parent = read_generator(self.parent_url, self.parent_hash)
        for target in self.targets[rank::workers]:
            try:
                if not storage.exists(_child(self.out, target)):
                    self._finetune(parent, target)
            except Exception as error:
                ray.get(self.fitter.tally.fail.remote(str(target), describe(error)))

    @cached_property
    def _judge(self) -> Classifier:
        assert self.judge
        return self.judge.load()

    def _finetune(self, parent: Generator, target: int) -> None:
        """Under `auto` the candidates share the class's budget, and the one that fools the judge most is kept."""
        ratios = AUTO_RATIOS if self.judge else (self.recipe.mask_ratio,)
        budget = self.budget.split(len(ratios), steps_too=True)
        checkpoints = [storage.join(self.out, _CHECKPOINTS, f"{target}-{ratio}{SUFFIX}") for ratio in ratios]
        prompt, name = self.prompts[target], parent.description.classes.names[target]
        embedding = torch.tensor([self.embeddings[prompt]]) if prompt in self.embeddings else None
        candidates = []
        for number, (ratio, checkpoint) in enumerate(zip(ratios, checkpoints)):

            def tell(progress: float, detail: str, number: int = number) -> None:
                self.fitter.tally.update.remote(str(target), (number + progress) / len(ratios), f"{name}: {detail}")

            child, recipe = parent.child(target, prompt, embedding), replace(self.recipe, mask_ratio=ratio)
            self.fitter.fit(child, recipe, budget, checkpoint, tell)
            held_out = self.fitter.photos.held_out
            candidates.append(
                (success(child, held_out, self._judge) if self.judge and held_out is not None else 0, child, recipe)
            )
        _, child, recipe = max(candidates, key=lambda candidate: candidate[0])
        about = {
            "preset": parent.description.recipe.get("preset", parent.description.architecture),
            "seed": self.fitter.seed,
        }
        if self.judge:
            about["auto"] = {
                "judge": self.judge.record.name,
                "success": {str(r.mask_ratio): s for s, _, r in candidates},
            }
        surrogates = parent.description.surrogates | fitting.surrogate_hashes(self.fitter.surrogates)
        child.description = replace(
            child.description,
            surrogates=surrogates,
            fingerprints=parent.description.fingerprints | fitting.fingerprints(self.fitter.surrogates),
            recipe=about | asdict(budget) | asdict(recipe),
        )
        storage.publish(_child(self.out, target), child.to_bytes(), replace=False)
        for checkpoint in checkpoints:
            storage.remove(checkpoint)


def _until_done(job: _Job, parallel: int | None, names: tuple[str, ...]) -> None:
    """After a lost worker or node, the rest is packed onto what is left."""
    import ray

    tally, folder = job.fitter.tally, storage.join(job.out, _CHECKPOINTS)

    def left() -> tuple[int, ...]:
        failures = ray.get(tally.read_failures.remote())
        return tuple(target for target in _missing(job.out, job.targets) if str(target) not in failures)

    def start() -> str | None:
        workers = resources.fit(resources.cluster_nodes(), parallel, len(targets := left()))
        return launch(replace(job, targets=targets), workers, False, tally)

    def progress() -> list[Any]:
        targets = left()
        return (
            [targets, *(storage.info(storage.join(folder, name)) for name in storage.names(folder))] if targets else []
        )

    gave_up = until_done(start, progress, MOST_FRUITLESS_STARTS)
    failures = defaultdict(lambda: f"its worker kept dying: {gave_up}", ray.get(tally.read_failures.remote()))
    if failed := _missing(job.out, job.targets):
        lines = "".join(f"\n  {target} ({names[target]}): {failures[str(target)]}" for target in failed[:20])
        raise JobError(
            f"{len(failed)} of {len(job.targets)} classes failed. The same command does only those again.{lines}"
        )
