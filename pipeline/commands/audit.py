"""`audit`: how easily a user's models are fooled, between the floor of noise and the ceiling of a white-box attack."""

from contextlib import suppress
from dataclasses import replace
from typing import Any

from cgnc.classes import Classes, imagenet
from cgnc.errors import InputError
from pipeline.analysis import findings
from pipeline.analysis.audit_report import audit_page
from pipeline.analysis.verdict import verdict
from pipeline.commands.generate import scored_dataset
from pipeline.commands.train import train_once
from pipeline.dataset.layout import Dataset
from pipeline.dataset.names import victim_id
from pipeline.generation.attacks import Attacks, choose_attacks, method_attacks, one_per_target
from pipeline.io import folders, storage
from pipeline.io.claims import check_folder, claim_folder
from pipeline.io.console import say, say_notes
from pipeline.io.options import configure, model_names, output_url
from pipeline.models.accuracy import Exam
from pipeline.models.checked import CheckedModel, Demands, check_surrogates, check_victims
from pipeline.models.generators import find_generators, own_surrogates, read_generator
from pipeline.runtime.connection import Connection
from pipeline.sources.discover import Sources, discover
from pipeline.sources.labels import labelling
from pipeline.sources.preview import preview
from pipeline.sources.spread import count_photos, spread
from schemas.configs import AuditConfig, GenerateConfig, LabelOptions

PHOTOS, DETECTOR_PHOTOS = 200, 50
"""Fewer for a detector, which takes an image at several times a classifier's size."""
WHITE_BOX_SHARE = 12
"""The white-box attack gets one photo in so many, since each costs it many passes."""
_LEAST_WHITE_BOX_PHOTOS = 6
_DETECTABLE = "zebra,tabby,school bus,teddy,pizza,great grey owl,wall clock,traffic light"
"""The default targets where a detector is audited: each is a kind of one of COCO's classes."""


def audit(models: Any, data: Any = None, out: storage.Location | None = None, **options: Any) -> dict[str, Any]:
    """Write `out`/dataset, audit.json and report.html. Return the `rows`, the `verdicts` and the `gate`.

    With `fail_above`, the gate is "passed", "failed" or "inconclusive". Without, it is None.
    """
    config = configure(AuditConfig, options | {"data": data, "out": out})
    url, names = output_url(config), model_names(models)
    if not config.data:
        raise InputError("Give --data: photos of the kind that the model gets.")
    if config.generator and (config.steps or config.minutes or config.surrogates):
        raise InputError("--steps, --minutes and --surrogates are for training a generator, and --generator gives one.")
    shared = config.model_dump(include={*LabelOptions.model_fields, "eps", "seed", "targets", "precision"})
    sampling = GenerateConfig(**shared, **config.ray_options(), generator=config.generator)

    # What a later stage would refuse is refused now, and not after the training.
    attacks = choose_attacks(sampling) if config.generator else None
    classes, size, training = (attacks.classes, attacks.size, {}) if attacks else _plan_training(config, names[0])
    labels = labelling(classes, config)
    shards, notes = discover(config.data, labels, "all" if attacks else "held-out")
    demands = Demands(classes, size, attacks.targets if attacks else (), exam=Exam(preview(shards, labels).photos))
    audited = check_victims(names, demands, config.precision)
    photos = config.photos or (DETECTOR_PHOTOS if all(one.record.is_detector for one in audited) else PHOTOS)
    sample = spread(shards, photos)
    if not sample:
        raise InputError("--data has no photos to score.")
    settings = {"photos": photos, "split": not attacks}
    check_folder(url, settings)
    plan = {"models": [one.name for one in audited], "photos": count_photos(sample), "eps": config.eps}
    if config.dry_run:
        say_notes(notes)
        return plan | ({} if attacks else {"train": train_once(config.data, _trained(url), **training, dry_run=True)})

    with Connection(config.address):
        if not attacks:
            train_once(config.data, _trained(url), **training)
            sampling = sampling.model_copy(update={"generator": [_trained(url)]})
        claim_folder(url, settings)
        attacks = one_per_target(attacks or choose_attacks(sampling), audited)
        transfer, noise, white_box = _attack(config, sampling, attacks, Sources(sample, notes), audited, photos)

    found = [findings.gather(one.record, transfer, noise, white_box.get(one.name)) for one in audited]
    rows = [row for one in found for row in one.rows]
    storage.publish(storage.join(url, "audit.json"), storage.to_json(rows))
    storage.publish(report := storage.join(url, folders.REPORT), audit_page(found, transfer).encode())
    return {
        "rows": rows,
        "verdicts": {one.victim.name: verdict(one) for one in found},
        "gate": None if config.fail_above is None else findings.gate(found, config.fail_above / 100),
        "report": storage.redacted(report),
    }


def _attack(
    config: AuditConfig,
    sampling: GenerateConfig,
    attacks: Attacks,
    sources: Sources,
    audited: list[CheckedModel],
    photos: int,
) -> tuple[Dataset, Dataset, dict[str, Dataset]]:
    """The datasets of the transfer attack, of noise, and of the white-box attack on each model that allows one."""
    url, count = output_url(config), count_photos(sources.shards)

    def scored(name: str, attacks: Attacks, sources: Sources, models: list[CheckedModel], targets: int) -> Dataset:
        own = sampling.model_copy(update={"targets_per_image": targets})
        return scored_dataset(own, storage.join(url, name), attacks, sources, models)

    # Few photos get several targets each, so that the rates still rest on enough samples.
    targets = max(1, min(photos, PHOTOS) // count)
    transfer = scored(folders.DATASET, attacks, sources, [*audited, *_judge(sampling)], targets)
    noise = scored("noise", _method("noise", [], attacks, config), Sources(sources.shards, []), audited, targets)
    few, white_box = Sources(spread(sources.shards, max(_LEAST_WHITE_BOX_PHOTOS, count // WHITE_BOX_SHARE)), []), {}
    for model in (one for one in audited if _has_gradients(one, Demands(attacks.classes, attacks.size))):
        own = _method("pgd", [model], one_per_target(attacks, [model]), config)
        white_box[model.name] = scored(f"white-box/{victim_id(model.name)}", own, few, [model], 1)
    return transfer, noise, white_box


def _trained(url: str) -> str:
    return storage.join(url, folders.TRAIN)


def _plan_training(config: AuditConfig, first_model: str) -> tuple[Classes, int, dict[str, Any]]:
    """The job's classes and image size, and the options of `train`."""
    surrogates, targets = config.surrogates, config.targets
    if surrogates:
        first = check_surrogates(surrogates, Demands())[0]
    else:
        first = check_victims([first_model], Demands())[0]
        if not first.record.is_detector and not first.classes.is_imagenet:
            # No public model knows its classes, so the generator learns from the model itself.
            if not _has_gradients(first, Demands()):
                raise InputError(
                    f"{first.name} has classes of its own and no gradients, so nothing is there to train against. "
                    "Give --surrogates: a PyTorch model of the same classes, such as the one it was exported from."
                )
            surrogates = [first_model]
    classes, size = (first.classes, first.side()) if surrogates else (imagenet(), 224)
    if first.record.is_detector:
        targets = targets or [_DETECTABLE]
    budget = {"steps": config.steps, "minutes": config.minutes}
    shared = config.ray_options() | {"seed": config.seed, "split": "train"}
    learning = {"surrogates": surrogates, "targets": targets, "eps": max(config.eps)}
    return classes, size, budget | shared | learning


def _has_gradients(model: CheckedModel, demands: Demands) -> bool:
    with suppress(InputError):
        return bool(check_surrogates([model.spec], demands, detectors_too=True))
    return False


def _judge(config: GenerateConfig) -> list[CheckedModel]:
    """The generator's first surrogate. It is scored too, to show whether the attack works at all."""
    url = find_generators(config.generator)[0]
    own = read_generator(url).description
    try:
        return own_surrogates(url, replace(own, surrogates=dict(list(own.surrogates.items())[:1])))
    except InputError:
        say("The generator's surrogate cannot be loaded, so its strength is taken from its training.")
        return []


def _method(name: str, models: list[CheckedModel], like: Attacks, config: AuditConfig) -> Attacks:
    models = [replace(one, record=one.record.model_copy(update={"precision": "bf16"})) for one in models]
    return method_attacks(name, models, like.classes, like.targets, like.size, config.eps, None, config.seed)
