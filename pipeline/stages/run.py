"""`run`: train, finetune, generate and report, on one Ray."""

from typing import Any

from pipeline import storage
from pipeline.analysis.report import report
from pipeline.cluster import Connection
from pipeline.models import DEFAULT_SURROGATE, DEFAULT_VICTIMS, check_surrogates, check_victims, default_targets
from pipeline.settings import configure
from pipeline.sources.discover import Data, discover
from pipeline.sources.labels import labelling
from pipeline.stages.finetune import check_judge, finetune
from pipeline.stages.generate import generate
from pipeline.stages.train import train
from schemas.configs import MaskOptions, RunConfig, SampleOptions, TrainConfig

FINETUNE_SHARE = 1 / 3
"""Of --minutes. With --steps, fine-tuning likewise adds half as many steps again, over all classes."""


def run(data: Data, out: storage.Location, **options: Any) -> dict[str, Any]:
    """Write `out`/train, finetune, dataset and report.html, and return each stage's result."""
    config = configure(RunConfig, options)
    url = storage.absolute(out)
    parent, children, dataset = (storage.join(url, name) for name in ("train", "finetune", "dataset"))
    eval_data = config.eval_data or data

    # What the later stages would refuse is refused now, not after the training.
    named = config.surrogates or [DEFAULT_SURROGATE]
    surrogates = check_surrogates(named)
    classes = surrogates[0].classes
    targets = default_targets(classes, config.targets)
    victims = config.victims or [*named, *(DEFAULT_VICTIMS if classes.is_imagenet else [])]
    check_victims(victims, classes, targets, config.precision)
    check_judge(config, surrogates, targets)
    discover(eval_data, labelling(classes, config.labels, config.label_base))

    training = config.model_dump(include=set(TrainConfig.model_fields))
    tuning = config.model_dump(include={*MaskOptions.model_fields, "checkpoint_seconds", "seed", "address"}) | {
        "surrogates": named
    }
    if config.minutes:
        training["minutes"], tuning["minutes"] = config.minutes * (1 - FINETUNE_SHARE), config.minutes * FINETUNE_SHARE
    elif config.steps:
        tuning["steps"] = max(1, config.steps // (2 * len(targets)))
    sampling = config.model_dump(include={*SampleOptions.model_fields, "seed", "address"}) | {"victims": victims}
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
