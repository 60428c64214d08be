"""From the names that users give classifiers to specs that any worker can load."""

import os
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path
from typing import Any

from cgnc.classes import Classes
from cgnc.classifier import Classifier
from cgnc.errors import InputError
from cgnc.models import FACTORY, ModelSpec
from pipeline import storage
from pipeline.settings import read_toml, validated
from pipeline.sources.labels import read_class_names
from schemas.configs import ModelFile
from schemas.manifest import VictimRecord

DEFAULT_SURROGATE = "resnet50.tv_in1k"
DEFAULT_VICTIMS = [DEFAULT_SURROGATE, "densenet121.tv_in1k", "inception_v3.tv_in1k", "vgg16.tv_in1k"]


@dataclass(frozen=True)
class CheckedModel:
    """A classifier that the driver has loaded once, so that a mistake shows before Ray starts."""

    spec: ModelSpec
    classes: Classes
    record: VictimRecord
    reaches: frozenset[int]
    """The job's classes that it can predict."""

    def require_targets(self, targets: tuple[int, ...]) -> None:
        if missing := sorted(set(targets) - self.reaches):
            raise InputError(
                f"The class map of {self.record.name} leads to no class {self.classes.names[missing[0]]!r}."
            )

    @property
    def paths(self) -> list[str]:
        """The files that a worker must see."""
        factory = FACTORY.fullmatch(self.spec.model)
        code = [factory[1]] if factory and factory[1].endswith(".py") else []
        folder = [self.spec.model.removeprefix("local-dir:")] if self.spec.model.startswith("local-dir:") else []
        return code + folder + ([self.spec.weights] if self.spec.weights else [])

    def load(self) -> Classifier:
        classifier = _load(self.spec, self.classes)
        if classifier.hash != self.record.hash:
            raise InputError(
                f"{self.record.name} has other weights on this worker than when the job started. "
                "A factory must return the same weights on every call."
            )
        return classifier.tuned(low_precision=self.record.precision == "bf16")


def check_surrogates(names: list[str], classes: Classes | None = None) -> list[CheckedModel]:
    """Without `classes`, the first surrogate's are the job's."""
    checked: list[CheckedModel] = []
    for name in names:
        model = _check(name, checked[0].classes if checked else classes, "bf16")
        if model.record.hash is None:
            raise InputError(f"{model.record.name} returns only labels, so it can be a victim but not a surrogate.")
        checked.append(model)
    return checked


def check_victims(names: list[str], classes: Classes, targets: tuple[int, ...], precision: str) -> list[CheckedModel]:
    checked: dict[str, CheckedModel] = {}
    for name in [] if names == ["none"] else names:
        model = _check(name, classes, precision)
        model.require_targets(targets)
        if checked.setdefault(model.record.name, model).record != model.record:
            raise InputError(
                f"Two different victims are both called {model.record.name}. Set `name` in their model files."
            )
    return list(checked.values())


def _check(name: str, classes: Classes | None, precision: str) -> CheckedModel:
    # Chained stages name the same models again. Users' own files may have changed since, but timm's have not.
    is_users = _is_model_file(name) or ":" in name
    return (_inspect if is_users else _inspect_once)(name, classes, precision)


def _is_model_file(name: str) -> bool:
    return name.lower().endswith(".toml")


def _inspect(name: str, classes: Classes | None, precision: str) -> CheckedModel:
    spec = resolve(name)
    classifier = _load(spec, classes)
    model = classifier.model
    record = VictimRecord(
        **{"name": storage.redacted(model.name), "hash": classifier.hash, "precision": precision, "size": model.size},
        **{"mean": model.mean, "std": model.std, "interpolation": model.interpolation, "class_map": spec.class_map},
    )
    return CheckedModel(spec, classifier.classes, record, frozenset(classifier.mapping.tolist()))


_inspect_once = lru_cache(32)(_inspect)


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
    return size


def default_targets(classes: Classes, targets: list[str] | None) -> tuple[int, ...]:
    return classes.select(targets or ("N8" if classes.is_imagenet else "all"))
