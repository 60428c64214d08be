"""From what a user calls a classifier to a spec that any worker can load."""

import os
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from cgnc.classes import Classes
from cgnc.classifiers.classifier import Classifier
from cgnc.classifiers.detector import open_model
from cgnc.classifiers.loading import FACTORY, ModelSpec, load_model
from cgnc.errors import InputError
from pipeline.dataset.names import victim_id
from pipeline.io import folders, live_models, storage
from pipeline.io.options import read_toml, validated
from pipeline.sources.labels import read_class_names

_FOLDERS = ("local-dir:", "transformers:")


def resolve(name: str) -> ModelSpec:
    """A model's name, or a TOML file that describes it. Paths become absolute, since workers run elsewhere."""
    if name.startswith(live_models.PREFIX):
        return ModelSpec(name, pickled=live_models.pickled(name))
    if not name.lower().endswith(".toml"):
        model = _anchored(name, os.getcwd())
        # The tables' name for it should not depend on where its files lie.
        kind = next((one for one in _FOLDERS if name.startswith(one)), "")
        is_path = model != name or (kind != "local-dir:" and model.removeprefix(kind) in ModelSpec(model).paths)
        return ModelSpec(model, name=kind + Path(name.removeprefix(kind)).name if is_path else None)
    url = storage.absolute(name)
    folder, _, file = url.rpartition("/")
    spec = validated(ModelSpec, read_toml(url), f"key of {file}")
    if spec.file or spec.prompts or spec.image_size or spec.pickled:
        raise InputError(f"{file} has a key that a model file does not take: file, prompts, image_size or pickled.")
    if not all(16 <= side <= 2048 for side in spec.shape or ()) or {len(spec.mean or [0]), len(spec.std or [1])} - {
        1,
        3,
    }:
        raise InputError(f"In {file}, size must be from 16 to 2048, and mean and std must have one value or three.")
    is_list_file = isinstance(spec.classes, str) and spec.classes != "imagenet"
    return replace(
        spec,
        model=_anchored(spec.model, folder),
        name=spec.name or file[: -len(".toml")],
        weights=spec.weights and _beside(folder, spec.weights),
        classes=read_class_names(_beside(folder, str(spec.classes))) if is_list_file else spec.classes,
        file=url,
        pickled=live_models.pickled(spec.model) if spec.model.startswith(live_models.PREFIX) else None,
    )


def load_classifier(spec: ModelSpec, classes: Classes | None) -> Classifier:
    """Its weights may be on any storage."""
    if spec.weights is None:
        return open_model(spec, classes)
    if not storage.exists(spec.weights):
        raise InputError(f"The weights of {spec.name} are not at {storage.redacted(spec.weights)}.")
    with storage.on_disk(spec.weights) as weights:
        return open_model(replace(spec, weights=str(weights)), classes)


def table_name(name: str) -> str:
    """What the tables call a model. It is not probed, so this also works for one that fails."""
    spec = resolve(name)
    return str(spec.name if spec.name and all(map(storage.exists, spec.paths)) else load_model(spec)[1].name)


def remember_models(out: str, specs: Iterable[ModelSpec]) -> None:
    """Note where each model came from, since its name in the tables may mean another model or none.

    The note is in the hidden folder, so that a generator or a manifest that is shared holds no path of the user's.
    """
    for spec in specs:
        storage.publish(_note_url(out, str(spec.name)), storage.to_json(storage.redacted(spec.file or spec.model)))


def recall_models(out: str, names: Iterable[str]) -> list[ModelSpec]:
    """The models of these names, as they were loaded before. The caller checks that they are still the same."""
    notes = {name: storage.read_json(_note_url(out, name)) for name in names}
    return [replace(resolve(note), name=name) if note else resolve(name) for name, note in notes.items()]


def _note_url(out: str, name: str) -> str:
    return folders.hidden(out, "models", f"{victim_id(storage.redacted(name))}.json")


def _anchored(model: str, folder: str) -> str:
    kind, _, rest = model.partition(":")
    # After "transformers:", a path differs from a hub's ORG/REPO by being there, or by how it starts.
    is_path = kind == "transformers" and (rest.startswith((".", "/", "~")) or os.path.isdir(_beside(folder, rest)))
    if kind == "local-dir" or is_path:
        return f"{kind}:{_beside(folder, rest)}"
    if ModelSpec(model).is_exported:
        return _beside(folder, model)
    if factory := FACTORY.fullmatch(model):
        module, function = factory.groups()
        file = _beside(folder, module if module.endswith(".py") else module.replace(".", "/") + ".py")
        if module.endswith(".py") or os.path.exists(file):
            return f"{file}:{function}"
    return model


def _beside(folder: str, path: str) -> str:
    whole = not storage.is_local(path) or os.path.isabs(os.path.expanduser(path))
    return storage.absolute(path if whole else storage.join(folder, path))
