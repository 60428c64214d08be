"""Find and open generator files on any storage, and the surrogates that they name."""

from collections.abc import Iterable
from typing import Any

from cgnc.classifiers.probe import is_close
from cgnc.devices import best_device
from cgnc.errors import InputError
from cgnc.generators.generator import IN_A_FOLDER, Description, Generator
from cgnc.generators.rounds import latest
from pipeline.io import folders, storage
from pipeline.models.checked import CheckedModel, Demands, check_surrogates
from pipeline.models.names import recall_models


def find_generators(locations: Iterable[storage.Location]) -> list[str]:
    """The files that these name: each a generator, or a folder that train, finetune or run wrote."""
    found = []
    for url in map(storage.absolute, locations):
        entry = storage.info(url)
        if entry is None:
            raise InputError(f"There is no generator at {storage.redacted(url)}.")
        files = [url] if entry["type"] != "directory" else _in_folder(url)
        if not files:
            raise InputError(
                f"{storage.redacted(url)} holds no generator. If its training was cut short, run that again."
            )
        found += files
    return list(dict.fromkeys(found))


def _in_folder(url: str) -> list[str]:
    """Of a generator that trained for longer, only the last."""
    names = latest(storage.names(url))
    files = [
        storage.join(url, name)
        for name in names.values()
        if name.endswith(folders.GENERATOR_SUFFIX) and not name.startswith(".")
    ]
    inner = [
        storage.join(url, names[one]) for one in (folders.TRAIN, folders.FINETUNE, folders.PER_CLASS) if one in names
    ]
    return files + [file for folder in inner for file in _in_folder(folder)]


def read_generator(url: str, expected_hash: str | None = None) -> Generator:
    """On the CPU."""
    generator = Generator.from_bytes(storage.read(url), storage.redacted(url))
    if expected_hash not in (None, generator.hash):
        raise InputError(f"{storage.redacted(url)} was replaced while the job ran.")
    return generator


def find_one(location: storage.Location) -> str:
    """Of a whole run's generators, the one for all its targets."""
    files = find_generators([location])
    by_name = latest(url.removeprefix(f"{storage.absolute(location)}/") for url in files)
    main = [storage.join(storage.absolute(location), by_name[name]) for name in IN_A_FOLDER if name in by_name]
    if len(files) > 1 and not main:
        raise InputError(f"{storage.redacted(str(location))} holds {len(files)} generators. Name one file.")
    return [*main, *files][0]


def load_generator(location: storage.Location) -> Generator:
    """As `cgnc.load`, on any storage."""
    return read_generator(find_one(location)).to(best_device())


def describe(location: storage.Location) -> dict[str, Any]:
    """What a generator is for, and how it was trained. For a folder of several, that of each by its file."""
    files, folder = find_generators([location]), f"{storage.absolute(location)}/"
    found = {url.removeprefix(folder): _described(read_generator(url)) for url in files}
    return found if len(found) > 1 else next(iter(found.values()))


def _described(generator: Generator) -> dict[str, Any]:
    own = generator.description
    last = own.history[-1] if own.history else {}
    facts = {
        "preset": own.preset,
        "hash": generator.hash,
        "classes": str(own.classes),
        "targets": [f"{name} ({index})" for name, index in zip(own.names, own.targets)],
        "eps": own.eps,
        "size": own.size,
        "surrogates": list(own.surrogates),
        "fine-tuned from": own.parent,
        "steps": last.get("step"),
        "views": last.get("views"),
        "seconds": last.get("seconds"),
        "held-out success": last.get("held_out"),
    }
    return {name: value for name, value in facts.items() if value is not None}


def own_surrogates(url: str, own: Description) -> list[CheckedModel]:
    """The models that the generator at `url` was trained against, if they are still the same."""
    folder = url.rpartition("/")[0].removesuffix(f"/{folders.PER_CLASS}")
    try:
        if not own.surrogates:
            raise InputError("It names none.")
        models = check_surrogates(recall_models(folder, own.surrogates), Demands(own.classes, own.size))
        for model, (name, known) in zip(models, own.surrogates.items()):
            before = own.fingerprints.get(name, model.fingerprint)
            is_same = known in (None, *model.weight_hashes) and is_close(before, model.fingerprint)
            # A zero-shot model's answers depend on its prompts, and in format 1 its hash did too.
            if model.name != name or not (is_same or model.spec.is_zero_shot):
                raise InputError(f"What is now called {name} is another model.")
    except InputError as error:
        raise InputError(
            f"The generator's surrogates cannot be loaded as they were. Give --surrogates. {error}"
        ) from error
    return models
