"""`run`: train, finetune, generate and report, on one Ray."""

from typing import Any

from cgnc.classes import Classes
from cgnc.errors import InputError
from cgnc.generators.rounds import in_round, round_of
from pipeline.analysis.report import report
from pipeline.commands.finetune import finetune
from pipeline.commands.generate import generate
from pipeline.commands.train import train
from pipeline.io import folders, storage
from pipeline.io.console import say
from pipeline.io.options import configure, output_url
from pipeline.models.accuracy import Exam
from pipeline.models.checked import (
    DEFAULT_TRANSFORMER,
    DEFAULT_VICTIMS,
    Demands,
    check_victims,
    job_surrogates,
)
from pipeline.models.generators import find_generators, find_one, own_surrogates, read_generator
from pipeline.runtime.connection import Connection
from pipeline.sources.discover import Split, discover, overlap
from pipeline.sources.labels import labelling
from pipeline.sources.listing import Data
from pipeline.sources.preview import preview
from pipeline.training.planning import check_judge, prompts_by_index, surrogate_names
from schemas.configs import FinetuneConfig, MaskOptions, RunConfig, SampleOptions, TrainConfig

FINETUNE_SHARE = 1 / 3
"""Fine-tuning gets this share of --minutes. With --steps, it adds half as many steps again, over all classes."""


def run(data: Data, out: storage.Location | None = None, **options: Any) -> dict[str, Any]:
    """Write `out`/train, finetune, dataset and report.html, and return each stage's result.

    Without `eval_data`, a fifth of the photos is held out of training, and the samples are made of those.
    """
    config = configure(RunConfig, options | {"out": out})
    url = output_url(config)
    if config.generator:
        return _run_from_generator(data, url, config)
    parent, dataset = (storage.join(url, name) for name in (folders.TRAIN, folders.DATASET))
    eval_data = config.eval_data or data
    eval_split: Split = "all" if config.eval_data else "held-out"

    # What the later stages would refuse is refused now, not after the training.
    named = surrogate_names(config)
    surrogates, classes, targets, size = job_surrogates(named, config.targets, config.size)
    victims = config.victims or _default_victims(config.surrogates or named[:1], classes)
    labels = labelling(classes, config)
    shards = discover(eval_data, labels, eval_split).shards
    demands = Demands(classes, size, targets, tuple(prompts_by_index(classes, config.prompts).items()))
    check_victims(victims, demands._replace(exam=Exam(preview(shards, labels).photos)), config.precision)
    check_judge(config, surrogates, demands)
    if config.eval_data and overlap(shards, discover(data, None).shards):
        say("Some of --eval-data is in DATA too. Success on photos that were trained on is too high an estimate.")

    shared = config.ray_options() | {"seed": config.seed}
    learning = shared | {"surrogates": config.surrogates, "split": "all" if config.eval_data else "train"}
    training = config.model_dump(include=set(TrainConfig.model_fields)) | learning
    tuning = config.model_dump(include={*MaskOptions.model_fields, "checkpoint_seconds"}) | learning
    sampling = (
        config.model_dump(include=set(SampleOptions.model_fields)) | shared | {"victims": victims, "split": eval_split}
    )
    if config.minutes:
        training["minutes"], tuning["minutes"] = config.minutes * (1 - FINETUNE_SHARE), config.minutes * FINETUNE_SHARE
    elif config.steps:
        tuning["steps"] = max(1, config.steps // (2 * len(targets)))
    if config.dry_run:
        later = {
            "finetune": {"classes": len(targets)},
            "generate": {"generators": 1 + len(targets), "victims": victims},
        }
        return {"train": train(data, parent, **training)} | later
    with Connection(config.address):
        trained = train(data, parent, **training)
        # A parent that has trained for longer gets new children, and the dataset gains the samples of all of them.
        parent = storage.join(parent, name := trained["generator"].rpartition("/")[2])
        children = storage.join(url, in_round(folders.FINETUNE, round_of(name)))
        return {
            "train": trained,
            "finetune": finetune(data, children, generator=parent, **tuning),
            "generate": generate(eval_data, dataset, generator=[parent, children], **sampling),
            "report": report(dataset, storage.join(url, folders.REPORT)),
        }


def _run_from_generator(data: Data, url: str, config: RunConfig) -> dict[str, Any]:
    """Without a budget nothing is trained, so all of `data` is made into samples."""
    children, dataset = (storage.join(url, name) for name in (folders.FINETUNE, folders.DATASET))
    is_tuned = bool(config.steps or config.minutes)
    if config.target_photos and not is_tuned:
        raise InputError("--target-photos starts a training, so with --generator it needs --steps or --minutes.")
    holds_out = is_tuned and not config.eval_data
    own = read_generator(first := find_generators(config.generator)[0]).description
    victims = config.victims
    if not victims:
        surrogates = config.surrogates or [one.spec.file or one.spec.model for one in own_surrogates(first, own)[:1]]
        victims = _default_victims(surrogates, own.classes)
    stated = config.model_dump(include={"eps", "size", "targets"} & config.model_fields_set)
    shared = config.ray_options() | {"seed": config.seed}
    sampling = config.model_dump(include=set(SampleOptions.model_fields)) | stated | shared
    sampling |= {"victims": victims, "split": "held-out" if holds_out else "all"}
    tuning = config.model_dump(include=set(FinetuneConfig.model_fields) - {"generator"}) | shared
    tuning |= {
        "generator": find_one(config.generator[0]) if is_tuned else None,
        "split": "train" if holds_out else "all",
    }
    generators, done = [tuning["generator"], children] if is_tuned else config.generator, {}
    with Connection(config.address):
        if is_tuned:
            done["finetune"] = finetune(data, children, **tuning)
        if not (config.dry_run and is_tuned):
            done["generate"] = generate(
                config.eval_data or data, dataset, generator=generators, dry_run=config.dry_run, **sampling
            )
        return done if config.dry_run else done | {"report": report(dataset, storage.join(url, folders.REPORT))}


def _default_victims(surrogates: list[str], classes: Classes) -> list[str]:
    return [*surrogates, *([*DEFAULT_VICTIMS, DEFAULT_TRANSFORMER] if classes.is_imagenet else [])]
