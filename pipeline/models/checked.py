"""Load each of a job's classifiers once on the driver, so that a mistake shows before Ray starts."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from typing import NamedTuple

from cgnc.classes import Classes
from cgnc.classifiers.classifier import Classifier
from cgnc.classifiers.loading import ModelSpec
from cgnc.classifiers.probe import Fingerprint, is_same_function
from cgnc.errors import InputError
from cgnc.tensor_files import digest
from pipeline.dataset.layout import Dataset
from pipeline.io import storage
from pipeline.models.accuracy import Exam, check_accuracy
from pipeline.models.names import load_classifier, resolve
from pipeline.models.remembered import remembered
from pipeline.models.stored_answers import check_same_answers
from schemas.manifest import VictimRecord

DEFAULT_SURROGATE = "resnet50.tv_in1k"
DEFAULT_ENSEMBLE = [
    DEFAULT_SURROGATE,
    "vit_tiny_patch16_224.augreg_in21k_ft_in1k",
    "convnext_atto.d2_in1k",
    "deit_tiny_patch16_224.fb_in1k",
    "resnet18.tv_in1k",
    "vit_small_patch16_224.augreg_in21k_ft_in1k",
]
"""The surrogates of the `fast` generator. At equal cost, many small models teach it more than a few large ones."""
DEFAULT_VICTIMS = [DEFAULT_SURROGATE, "densenet121.tv_in1k", "inception_v3.tv_in1k", "vgg16.tv_in1k"]
DEFAULT_TRANSFORMER = "swin_tiny_patch4_window7_224.ms_in1k"
"""`run` adds it to the default victims: transformers are fooled far less, and are what people deploy."""
_HASH_OF_NO_WEIGHTS = digest({})


class Demands(NamedTuple):
    """What a job asks of its models, as far as it is known yet."""

    classes: Classes | None = None
    size: int | None = None
    targets: tuple[int, ...] = ()
    prompts: tuple[tuple[int, str], ...] = ()
    """The user's own, for a zero-shot model."""
    exam: Exam | None = None


@dataclass(frozen=True)
class CheckedModel:
    """What the driver found out about a classifier. It holds no weights, so it is cheap to send to workers."""

    spec: ModelSpec
    classes: Classes
    record: VictimRecord
    reaches: frozenset[int]
    """The job's classes that it can predict."""
    weight_hashes: frozenset[str]
    """Its own, and those of the models that it wraps."""
    fingerprint: Fingerprint

    @property
    def name(self) -> str:
        return self.record.name

    def side(self, stated: int | None = None) -> int:
        """That of the square images of a job that this model settles."""
        side = stated or self.record.size
        if side is None:
            raise InputError(f"{self.name} does not state its input size. Give --size, or `size` in a model file.")
        return side if isinstance(side, int) else max(side)

    def is_one_of(self, hashes: dict[str, str | None], fingerprints: dict[str, Fingerprint]) -> bool:
        """By what it computes or by its weights, so that a wrapped copy counts. By name if neither is known."""
        return any(is_same_function(self.fingerprint, theirs) for theirs in fingerprints.values()) or any(
            known in self.weight_hashes
            if self.weight_hashes and known not in (None, _HASH_OF_NO_WEIGHTS)
            else name == self.name
            for name, known in hashes.items()
        )

    def require_targets(self, targets: tuple[int, ...]) -> None:
        """A detector knows few of a classifier's classes, so it is judged on the targets that it knows."""
        if self.record.is_detector and targets and self.reaches.isdisjoint(targets):
            known = ", ".join(
                self.classes.names[index] for index in sorted(self.reaches)[:: len(self.reaches) // 5 + 1]
            )
            raise InputError(f"{self.name} detects none of the targets. It has a class for ones such as {known}.")
        if not self.record.is_detector and (missing := sorted(set(targets) - self.reaches)):
            raise InputError(f"The class map of {self.name} leads to no class {self.classes.names[missing[0]]!r}.")

    def load(self) -> Classifier:
        return self.load_untuned().tuned(low_precision=self.record.precision == "bf16")

    def load_untuned(self) -> Classifier:
        classifier = load_classifier(self.spec, self.classes)
        if classifier.hash not in (None, *self.weight_hashes):
            raise InputError(
                f"{self.name} has other weights on this worker than when the job started. "
                "A factory must return the same weights on every call."
            )
        return classifier


def identities(models: list[CheckedModel]) -> tuple[dict[str, str | None], dict[str, Fingerprint]]:
    """By name, the weight hash and the fingerprint of each, as a generator records its surrogates."""
    return {model.name: model.record.hash for model in models}, {model.name: model.fingerprint for model in models}


def job_surrogates(
    names: list[str] | None, targets: list[str] | None, size: int | None
) -> tuple[list[CheckedModel], Classes, tuple[int, ...], int]:
    """A new job's surrogates, and its classes, targets and image size, which the first surrogate settles."""
    surrogates = check_surrogates(names or [DEFAULT_SURROGATE], Demands(size=size))
    classes = surrogates[0].classes
    return (
        surrogates,
        classes,
        classes.select(targets or ("N8" if classes.is_imagenet else "all")),
        surrogates[0].side(size),
    )


def default_victims(classes: Classes) -> list[str]:
    if not classes.is_imagenet:
        raise InputError(
            f"The default victims know ImageNet, and this job has {classes}. Give --victims, or --victims none."
        )
    return DEFAULT_VICTIMS


def check_surrogates(
    names: Sequence[str | ModelSpec], demands: Demands, detectors_too: bool = False
) -> list[CheckedModel]:
    """Where `demands` has no classes, the first surrogate's are the job's."""
    checked = []
    for name in names:
        checked.append(_check(name, demands, "bf16", True))
        if checked[-1].record.is_detector and not detectors_too:
            raise InputError(f"{checked[-1].name} is a detector, so it can be a victim but not a surrogate.")
        demands = demands._replace(classes=checked[0].classes)
    return checked


def check_victims(
    names: Sequence[str | ModelSpec], demands: Demands, precision: str = "fp32", dataset: Dataset | None = None
) -> list[CheckedModel]:
    """A victim that `dataset` already has must be the same model as then."""
    checked: dict[str, CheckedModel] = {}
    precision = "fp32" if precision == "auto" else precision  # Its predictions are the same.
    stored = {record.name: record for record in dataset.victims()} if dataset else {}
    for name in [] if names == ["none"] else names:
        model = _check(name, demands, precision, False)
        if dataset and (before := stored.get(model.name)):
            if model.spec.is_zero_shot:  # Format 1 hashed CLIP's prompts too, whose last bits depend on the machine.
                model = replace(model, record=model.record.model_copy(update={"hash": before.hash}))
            dataset.check(None, [model.record])
            if model.spec.is_zero_shot or not model.spec.is_as_published:
                check_same_answers(load_classifier(model.spec, model.classes), dataset, precision)
        first = checked.setdefault(model.name, model)
        if (first.record, first.fingerprint) != (model.record, model.fingerprint):
            raise InputError(f"Two different victims are both called {model.name}. Set `name` in their model files.")
    return list(checked.values())


def _check(name: str | ModelSpec, demands: Demands, precision: str, is_surrogate: bool) -> CheckedModel:
    spec = resolve(name) if isinstance(name, str) else name
    # Chained stages name the same models again. Users' own files may have changed since, but timm's have not.
    inspect = _inspect if spec.file or spec.paths or ":" in spec.model.removeprefix("transformers:") else _inspect_once
    model = inspect(spec, demands._replace(targets=()), precision, is_surrogate)
    model.require_targets(demands.targets)
    return model


def _inspect(spec: ModelSpec, demands: Demands, precision: str, is_surrogate: bool) -> CheckedModel:
    spec = replace(spec, prompts=demands.prompts, image_size=demands.size)
    classifier = load_classifier(spec, demands.classes)
    if is_surrogate:
        classifier.require_gradients()
    if demands.exam and demands.size and not classifier.is_detector:
        check_accuracy(classifier, demands.exam, demands.size, spec.is_as_published)
    own = classifier.spec
    record = VictimRecord(
        name=storage.redacted(classifier.name),
        hash=classifier.hash,
        precision=precision,
        size=own.shape if own.shape and own.shape[0] != own.shape[1] else classifier.size,
        mean=list(own.mean or ()),
        std=list(own.std or ()),
        interpolation=str(own.interpolation),
        class_map=spec.class_map,
        is_detector=classifier.is_detector,
    )
    reaches, hashes = classifier.reaches, frozenset(classifier.weight_hashes())
    return CheckedModel(
        replace(spec, name=classifier.name), classifier.classes, record, reaches, hashes, classifier.fingerprint()
    )


@lru_cache(32)
def _inspect_once(spec: ModelSpec, demands: Demands, precision: str, is_surrogate: bool) -> CheckedModel:
    inspect = partial(_inspect, spec, demands, precision, is_surrogate)
    if demands.exam:
        return inspect()
    return remembered(CheckedModel, spec, (demands, precision, is_surrogate), inspect)
