"""Find and open generator files on any storage."""

from collections.abc import Iterable

from cgnc.devices import best_device
from cgnc.errors import InputError
from cgnc.generators.generator import Generator
from pipeline.io import folders, storage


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
    names = storage.names(url)
    files = [
        storage.join(url, name)
        for name in names
        if name.endswith(folders.GENERATOR_SUFFIX) and not name.startswith(".")
    ]
    inner = [storage.join(url, name) for name in (folders.TRAIN, folders.FINETUNE, folders.PER_CLASS) if name in names]
    return files + [file for folder in inner for file in _in_folder(folder)]


def read_generator(url: str, expected_hash: str | None = None) -> Generator:
    """On the CPU."""
    generator = Generator.from_bytes(storage.read(url), storage.redacted(url))
    if expected_hash not in (None, generator.hash):
        raise InputError(f"{storage.redacted(url)} was replaced while the job ran.")
    return generator


def find_one(location: storage.Location) -> str:
    files = find_generators([location])
    if len(files) > 1:
        raise InputError(f"{storage.redacted(str(location))} holds {len(files)} generators. Name one file.")
    return files[0]


def load_generator(location: storage.Location) -> Generator:
    """As `cgnc.load`, for a URL or the folder that train wrote."""
    return read_generator(find_one(location)).to(best_device())
