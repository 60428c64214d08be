"""`run`: train, finetune, generate and report, on one Ray."""

from typing import Any

from pipeline import storage
from pipeline.analysis.report import report
from pipeline.cluster import Connection
from pipeline.model_checks import Exam, size_only
from pipeline.models import (
    DEFAULT_SURROGATE,
    DEFAULT_VICTIMS,
    check_surrogates,
    check_victims,
    default_size,
    default_targets,
)
from pipeline.progress import say
from pipeline.settings import configure, output_url
from pipeline.sources.discover import Shard, Split, discover
from pipeline.sources.labels import labelling
from pipeline.sources.listing import Data
from pipeline.sources.preview import preview
from pipeline.stages.finetune import check_judge, finetune
from pipeline.stages.fitting import own_prompts
from pipeline.stages.generate import generate
from pipeline.stages.train import train
from schemas.configs import MaskOptions, RunConfig, SampleOptions, TrainConfig

FINETUNE_SHARE = 1 / 3
"""Of --minutes. With --steps, fine-tuning likewise adds half as many steps again, over all classes."""


def run(data: Data, out: storage.Location | None = None, **options: Any) -> dict[str, Any]:
    """Write `out`/train, finetune, dataset and report.html, and return each stage's result.

    Without `eval_data`, a fifth of the photos is held out of training, and the samples are made of those.
    """
    config = configure(RunConfig, options | {"out": out})
    url = output_url(config)
    parent, children, dataset = (storage.join(url, name) for name in ("train", "finetune", "dataset"))
    eval_data = config.eval_data or data
    train_split: Split = "all" if config.eval_data else "train"
    eval_split: Split = "all" if config.eval_data else "held-out"

    # What the later stages would refuse is refused now, not after the training.
    named = config.surrogates or [DEFAULT_SURROGATE]
    surrogates = check_surrogates(named, exam=size_only(config.size))
    classes = surrogates[0].classes
    targets = default_targets(classes, config.targets)
    victims = config.victims or [*named, *(DEFAULT_VICTIMS if classes.is_imagenet else [])]
    labels = labelling(classes, config)
    shards = discover(eval_data, labels, eval_split).shards
    exam = Exam(preview(shards, labels).photos, config.size or default_size(surrogates))
    check_victims(victims, classes, targets, config.precision, own_prompts(classes, config.prompts), exam)
    check_judge(config, surrogates, targets)
    if config.eval_data and not _places(shards).isdisjoint(_places(discover(data, None).shards)):
        say("Some of --eval-data is in DATA too. Success on photos that were trained on is too high an estimate.")

    training = config.model_dump(include=set(TrainConfig.model_fields)) | {"split": train_split}
    tuning = config.model_dump(include={*MaskOptions.model_fields, "checkpoint_seconds", "seed", "address"}) | {
        "surrogates": named,
        "split": train_split,
    }
    if config.minutes:
        training["minutes"], tuning["minutes"] = config.minutes * (1 - FINETUNE_SHARE), config.minutes * FINETUNE_SHARE
    elif config.steps:
        tuning["steps"] = max(1, config.steps // (2 * len(targets)))
    sampling = config.model_dump(include={*SampleOptions.model_fields, "seed", "address"}) | {
        "victims": victims,
        "split": eval_split,
    }
    if config.dry_run:
        later = {
            "finetune": {"classes": len(targets)},
            "generate": {"generators": 1 + len(targets), "victims": victims},
        }
        return {"train": train(data, parent, **training), **later}
    with Connection(config.address):
        result: dict[str, Any] = {
            "train": train(data, parent, **training),
            "finetune": finetune(data, children, generator=parent, **tuning),
            "generate": generate(eval_data, dataset, generator=[parent, children], **sampling),
        }
    return result | {"report": report(dataset, storage.join(url, "report.html"))}


def _places(shards: list[Shard]) -> set[str]:
    return {one.url for shard in shards for one in shard.files or [shard]}
