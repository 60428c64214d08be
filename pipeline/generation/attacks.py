"""What `generate` attacks with: generator files, or a per-image method."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from cgnc.classes import Classes
from cgnc.devices import best_device
from cgnc.errors import InputError
from cgnc.generators.generator import Description, Generator
from pipeline.io import storage
from pipeline.io.hashing import short_hash
from pipeline.models.checked import CheckedModel, identities, job_surrogates
from pipeline.models.generators import find_generators, read_generator
from schemas.configs import GenerateConfig
from schemas.manifest import GeneratorRecord


@dataclass(frozen=True)
class Attacks:
    classes: Classes
    size: int
    records: list[GeneratorRecord]
    loaders: dict[str, Callable[[], Any]]
    """By name. Each gives an object with the `perturb` of a generator."""
    paths: list[str]
    """Files that workers must see."""
    surrogates: Sequence[CheckedModel] = ()
    """Those of a per-image attack."""


def choose_attacks(config: GenerateConfig) -> Attacks:
    if bool(config.generator) == bool(config.method):
        raise InputError("Give --generator (a file, or the folder that train wrote), or else --method.")
    if not config.method and (config.surrogates or config.iterations):
        raise InputError("--surrogates and --iterations go with --method. A generator has its own surrogates.")
    return _per_image(config) if config.method else _from_files(config)


def _from_files(config: GenerateConfig) -> Attacks:
    found: dict[str, tuple[str, Description]] = {}
    for url in find_generators(config.generator):
        generator = read_generator(url)
        found.setdefault(generator.hash, (url, generator.description))
    first_url, first = next(iter(found.values()))
    wanted = set(first.classes.select(config.targets)) if config.targets else None
    records = []
    loaders: dict[str, Callable[[], Any]] = {}
    for digest, (url, own) in sorted(found.items()):
        both = f"{storage.redacted(first_url)} and {storage.redacted(url)}"
        if own.classes != first.classes:
            raise InputError(f"{both} have different classes, and cannot share a dataset.")
        if own.size != first.size and not config.size:
            raise InputError(f"{both} were trained at {first.size} and {own.size} px. Choose one with --size.")
        kind: Any = "mft" if own.parent and len(own.targets) == 1 else "base"
        name = f"{own.preset}-mft{own.targets[0]}-{digest[:10]}" if kind == "mft" else f"{own.preset}-{digest[:10]}"
        if targets := [target for target in own.targets if wanted is None or target in wanted]:
            record = GeneratorRecord(
                name=name,
                hash=digest,
                kind=kind,
                targets=targets,
                eps=config.eps or own.eps,
                surrogates=own.surrogates,
                parent=own.parent,
                recipe=own.recipe,
                history=own.history,
                fingerprints=own.fingerprints,
                prompts=own.own_prompts(),
            )
            records.append(record)
            loaders[name] = partial(_open, url, digest)
    if missing := sorted((wanted or set()) - {target for record in records for target in record.targets}):
        names = ", ".join(first.classes.names[target] for target in missing[:10])
        raise InputError(f"No generator was trained for {names}. Train one, or add the class with finetune --targets.")
    return Attacks(first.classes, config.size or first.size, records, loaders, [url for url, _ in found.values()])


def _open(url: str, digest: str) -> Generator:
    return read_generator(url, digest).to(best_device())


def _per_image(config: GenerateConfig) -> Attacks:
    from cgnc.baselines.per_image import METHODS

    assert config.method
    models, classes, targets, size = job_surrogates(config.surrogates, config.targets, config.size)
    surrogates, fingerprints = identities(models)
    recipe = {"preset": config.method, "iterations": config.iterations or METHODS[config.method].iterations}
    digest = short_hash(recipe, surrogates, config.seed)
    record = GeneratorRecord(
        name=f"{config.method}-{digest[:10]}",
        hash=digest,
        kind="per-image",
        targets=list(targets),
        eps=config.eps or 16,
        surrogates=surrogates,
        recipe=recipe,
        fingerprints=fingerprints,
    )
    loader = partial(_start, config.method, models, config.iterations, config.seed)
    paths = [path for model in models for path in model.spec.paths]
    return Attacks(classes, size, [record], {record.name: loader}, paths, models)


def _start(method: str, models: list[CheckedModel], iterations: int | None, seed: int) -> Any:
    from cgnc.baselines.per_image import PerImageAttack

    return PerImageAttack(method, [model.load() for model in models], iterations, seed)
