"""From the names that users give classifiers to specs that any worker can load."""

import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

from cgnc.classes import Classes
from cgnc.classifier import Classifier
from cgnc.errors import InputError
from cgnc.generator import digest
from cgnc.models import FACTORY, ModelSpec, load_model
from cgnc.probe import Fingerprint, is_same_function
from pipeline import storage
from pipeline.dataset.layout import Dataset, victim_id
from pipeline.model_checks import Exam, check_accuracy, check_same_answers
from pipeline.settings import read_toml, validated
from pipeline.sources.labels import read_class_names
from schemas.configs import ModelFile
from schemas.manifest import VictimRecord

_NO_WEIGHTS = digest({})
DEFAULT_SURROGATE = "resnet50.tv_in1k"
DEFAULT_VICTIMS = [DEFAULT_SURROGATE, "densenet121.tv_in1k", "inception_v3.tv_in1k", "vgg16.tv_in1k"]


class Remembered(NamedTuple):
    """A model that an earlier command loaded."""

    reference: str
    """What the user called it, in a form that means the same in any directory."""
    name: str
    """What the tables call it."""


ModelName = str | Remembered


@dataclass(frozen=True)
class CheckedModel:
    """A classifier that the driver has loaded once, so that a mistake shows before Ray starts."""

    spec: ModelSpec
    reference: Remembered
    classes: Classes
    record: VictimRecord
    reaches: frozenset[int]
    """The job's classes that it can predict."""
    own_hash: str | None
    weight_hashes: frozenset[str]
    """Its own, and those of the models that it wraps."""
    fingerprint: Fingerprint

    def is_one_of(self, hashes: dict[str, str | None], fingerprints: dict[str, Fingerprint]) -> bool:
        """By its weights or by what it computes, so that a wrapped copy is white-box. By name if neither is known."""
        return any(is_same_function(self.fingerprint, theirs) for theirs in fingerprints.values()) or any(
            known in self.weight_hashes
            if self.own_hash and known not in (None, _NO_WEIGHTS)
            else name == self.record.name
            for name, known in hashes.items()
        )

    def require_targets(self, targets: tuple[int, ...]) -> None:
        if missing := sorted(set(targets) - self.reaches):
            raise InputError(
                f"The class map of {self.record.name} leads to no class {self.classes.names[missing[0]]!r}."
            )

    @property
    def paths(self) -> list[str]:
        """The files that a worker must see."""
        return _paths(self.spec)

    def load(self) -> Classifier:
        classifier = _load(self.spec, self.classes)
        if classifier.hash != self.own_hash:
            raise InputError(
                f"{self.record.name} has other weights on this worker than when the job started. "
                "A factory must return the same weights on every call."
            )
        return classifier.tuned(low_precision=self.record.precision == "bf16")


def check_surrogates(
    names: Sequence[ModelName],
    classes: Classes | None = None,
    prompts: dict[int, str] | None = None,
    exam: Exam | None = None,
) -> list[CheckedModel]:
    """Without `classes`, the first surrogate's are the job's."""
    checked: list[CheckedModel] = []
    for name in names:
        checked.append(_check(name, checked[0].classes if checked else classes, "bf16", prompts, exam, True))
    return checked


def check_victims(
    names: Sequence[ModelName],
    classes: Classes,
    targets: tuple[int, ...],
    precision: str,
    prompts: dict[int, str] | None = None,
    exam: Exam | None = None,
    dataset: Dataset | None = None,
) -> list[CheckedModel]:
    """A victim that `dataset` already has must be the same model as then."""
    checked: dict[str, CheckedModel] = {}
    stored = {record.name: record for record in dataset.victims()} if dataset else {}
    for name in [] if names == ["none"] else names:
        model = _check(name, classes, precision, prompts, exam, False)
        model.require_targets(targets)
        if dataset and (before := stored.get(model.record.name)):
            # Format 1 hashed CLIP's prompts too, whose last bits depend on the machine.
            if model.spec.is_zero_shot:
                model = replace(model, record=model.record.model_copy(update={"hash": before.hash}))
            dataset.check(None, [model.record])
            if model.spec.is_zero_shot or not model.spec.is_as_published:
                check_same_answers(_load(model.spec, classes), dataset, precision)
        first = checked.setdefault(model.record.name, model)
        if first.record != model.record or first.fingerprint != model.fingerprint:
            raise InputError(
                f"Two different victims are both called {model.record.name}. Set `name` in their model files."
            )
    return list(checked.values())


def _check(
    name: ModelName,
    classes: Classes | None,
    precision: str,
    prompts: dict[int, str] | None,
    exam: Exam | None,
    is_surrogate: bool,
) -> CheckedModel:
    # Chained stages name the same models again. Users' own files may have changed since, but timm's have not.
    given = name if isinstance(name, str) else name.reference
    is_users = _is_model_file(given) or ":" in given
    inspect = _inspect if is_users else _inspect_once
    return inspect(name, classes, precision, tuple((prompts or {}).items()), exam, is_surrogate)


def _is_model_file(name: str) -> bool:
    return name.lower().endswith(".toml")


def _inspect(
    name: ModelName,
    classes: Classes | None,
    precision: str,
    prompts: tuple[tuple[int, str], ...],
    exam: Exam | None,
    is_surrogate: bool,
) -> CheckedModel:
    given, known_as = (name, None) if isinstance(name, str) else name
    spec = resolve(given)
    spec = replace(spec, name=spec.name or known_as, prompts=dict(prompts), image_size=exam.size if exam else None)
    classifier = _load(spec, classes)
    if is_surrogate:
        classifier.require_gradients()
    if exam:
        check_accuracy(classifier, exam, spec.is_as_published)
    model = classifier.model
    record = VictimRecord(
        name=storage.redacted(model.name),
        hash=classifier.hash,
        precision=precision,
        size=model.size if model.shape in (None, (model.size,) * 2) else model.shape,
        mean=list(model.mean),
        std=list(model.std),
        interpolation=model.interpolation,
        class_map=spec.class_map,
    )
    reference = storage.absolute(given) if _is_model_file(given) else spec.model if spec.name else record.name
    return CheckedModel(
        spec=spec,
        reference=Remembered(reference, record.name),
        classes=classifier.classes,
        record=record,
        reaches=frozenset(classifier.mapping.tolist()),
        own_hash=classifier.hash,
        weight_hashes=frozenset(classifier.weight_hashes()),
        fingerprint=classifier.fingerprint(),
    )


_inspect_once = lru_cache(32)(_inspect)


def remember_models(folder: str, models: list[CheckedModel]) -> None:
    """Note how each model was named, since its name in the tables may mean another model or none.

    The note is in the hidden folder, so that a generator or a manifest that is shared holds no path of the user's.
    """
    for model in models:
        storage.publish(
            _note_url(folder, model.record.name), storage.to_json(storage.redacted(model.reference.reference))
        )


def recall_models(folder: str, names: Iterable[str]) -> list[ModelName]:
    """What loads each model again. The caller checks that it is still the same one."""
    notes = {name: storage.read_json(_note_url(folder, name)) for name in names}
    return [Remembered(reference, name) if reference else name for name, reference in notes.items()]


def _note_url(folder: str, name: str) -> str:
    return storage.join(folder, ".cgnc/models", f"{victim_id(name)}.json")


def table_name(name: str) -> str:
    """What the tables call a model. It is not probed, so this also works for one that fails."""
    spec = resolve(name)
    if spec.name and all(map(storage.exists, _paths(spec))):
        return spec.name
    return load_model(spec).name


def resolve(name: str) -> ModelSpec:
    """A model's name, or a TOML file that describes it. Paths become absolute, since workers run elsewhere."""
    if not _is_model_file(name):
        model = _anchored(name, os.getcwd())
        return ModelSpec(model, name=None if model == name else _short(name))
    url = storage.absolute(name)
    folder, _, file = url.rpartition("/")
    fields: dict[str, Any] = validated(ModelFile, read_toml(url), f"key of {file}").model_dump()
    fields |= {"model": _anchored(fields["model"], folder), "name": fields["name"] or file[: -len(".toml")]}
    if fields["weights"]:
        fields["weights"] = _beside(folder, fields["weights"])
    if isinstance(fields["classes"], str) and fields["classes"] != "imagenet":
        fields["classes"] = read_class_names(_beside(folder, fields["classes"]))
    return ModelSpec(**fields)


def _paths(spec: ModelSpec) -> list[str]:
    factory = FACTORY.fullmatch(spec.model)
    code = [factory[1]] if factory and factory[1].endswith(".py") else []
    folder = [spec.model.removeprefix("local-dir:")] if spec.model.startswith("local-dir:") else []
    return code + folder + ([spec.weights] if spec.weights else [])


def _anchored(model: str, folder: str) -> str:
    if model.startswith("local-dir:"):
        return "local-dir:" + _beside(folder, model.removeprefix("local-dir:"))
    if factory := FACTORY.fullmatch(model):
        module, function = factory.groups()
        file = _beside(folder, module if module.endswith(".py") else module.replace(".", "/") + ".py")
        if module.endswith(".py") or os.path.exists(file):
            return f"{file}:{function}"
    return model


def _short(name: str) -> str:
    """A name for the tables that does not depend on where the files lie."""
    kind = "local-dir:" if name.startswith("local-dir:") else ""
    return kind + Path(name.removeprefix(kind)).name


def _beside(folder: str, path: str) -> str:
    whole = not storage.is_local(path) or os.path.isabs(os.path.expanduser(path))
    return storage.absolute(path if whole else storage.join(folder, path))


def _load(spec: ModelSpec, classes: Classes | None) -> Classifier:
    if spec.weights and not storage.exists(spec.weights):
        raise InputError(f"The weights of {spec.name} are not at {storage.redacted(spec.weights)}.")
    if spec.weights is None:
        return Classifier(spec, classes)
    with storage.on_disk(spec.weights) as weights:
        return Classifier(replace(spec, weights=str(weights)), classes)


def default_size(surrogates: list[CheckedModel]) -> int:
    if (size := surrogates[0].record.size) is None:
        raise InputError(
            f"{surrogates[0].record.name} does not state its input size. Give --size, or `size` in a model file."
        )
    return size if isinstance(size, int) else max(size)


def default_targets(classes: Classes, targets: list[str] | None) -> tuple[int, ...]:
    return classes.select(targets or ("N8" if classes.is_imagenet else "all"))
