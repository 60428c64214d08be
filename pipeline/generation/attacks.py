"""What `generate` attacks with: generator files, perhaps refined, or a per-image method."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

from cgnc.classes import Classes
from cgnc.classifiers.classifier import Classifier
from cgnc.devices import best_device
from cgnc.errors import InputError
from cgnc.generators.generator import Description, Generator
from cgnc.training.refining import Refined
from pipeline.io import storage
from pipeline.io.hashing import short_hash
from pipeline.models.checked import CheckedModel, Demands, check_surrogates, identities, job_surrogates
from pipeline.models.generators import find_generators, own_surrogates, read_generator
from schemas.configs import GenerateConfig
from schemas.manifest import GeneratorRecord


@dataclass(frozen=True)
class Attacks:
    classes: Classes
    size: int
    records: list[GeneratorRecord]
    loaders: dict[str, Callable[[], Any]]
    """By name. Each gives an object with the `perturb` of a generator."""
    files: list[str]
    """The generators'."""
    surrogates: Sequence[CheckedModel] = ()
    """Those that workers take gradients of."""

    @property
    def targets(self) -> tuple[int, ...]:
        return tuple(sorted({target for record in self.records for target in record.targets}))

    @property
    def paths(self) -> list[str]:
        """Files that workers must see."""
        return [*self.files, *(path for model in self.surrogates for path in model.spec.paths)]


def choose_attacks(config: GenerateConfig) -> Attacks:
    if bool(config.generator) == bool(config.method):
        raise InputError("Give --generator (a file, or the folder that train wrote), or else --method.")
    if config.method and config.refine:
        raise InputError("--refine starts from a generator's samples. The steps of a --method are its --iterations.")
    if not config.method and (config.iterations or (config.surrogates and not config.refine)):
        raise InputError("--iterations goes with --method, and --surrogates with --method or --refine.")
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
                eps=own.eps,
                surrogates=own.surrogates,
                parent=own.parent,
                recipe=own.recipe,
                history=own.history,
                fingerprints=own.fingerprints,
                prompts=own.own_prompts(),
            )
            records += _at_bounds(record, config.eps)
            loaders[name] = partial(_open, url, digest)
    if missing := sorted((wanted or set()) - {target for record in records for target in record.targets}):
        names = ", ".join(first.classes.names[target] for target in missing[:10])
        raise InputError(f"No generator was trained for {names}. Train one, or add the class with finetune --targets.")
    attacks = Attacks(first.classes, config.size or first.size, records, loaders, [url for url, _ in found.values()])
    if not config.refine:
        return attacks
    if config.surrogates:
        models = check_surrogates(config.surrogates, Demands(attacks.classes, attacks.size))
    elif any(own.surrogates != first.surrogates for _, own in found.values()):
        raise InputError("These generators have different surrogates. Give --surrogates to refine against.")
    else:
        models = own_surrogates(first_url, first)
    return _refined(attacks, models, config.refine, config.seed)


def _open(url: str, digest: str) -> Generator:
    return read_generator(url, digest).to(best_device())


def _refined(attacks: Attacks, models: list[CheckedModel], steps: int, seed: int) -> Attacks:
    """Refined samples are another attack's, with a name and a hash of its own. `models` are white-box for it."""
    (hashes, fingerprints), shared = identities(models), _Surrogates(models)
    records = []
    loaders: dict[str, Callable[[], Any]] = {}
    for plain in attacks.records:
        digest = short_hash(plain.hash, hashes, steps)
        changes = {
            "name": f"{plain.name.rpartition('-')[0]}-refine{steps}-{digest[:10]}",
            "hash": digest,
            "surrogates": plain.surrogates | hashes,
            "fingerprints": plain.fingerprints | fingerprints,
            "recipe": plain.recipe | {"refine": {"generator": plain.hash, "steps": steps, "surrogates": list(hashes)}},
        }
        records.append(record := plain.model_copy(update=changes))
        loaders[record.name] = partial(shared.refining, attacks.loaders[plain.name], steps, seed)
    return replace(attacks, records=records, loaders=loaders, surrogates=models)


@dataclass
class _Surrogates:
    """A worker loads them once, however many generators it refines."""

    models: list[CheckedModel]

    @cached_property
    def loaded(self) -> list[Classifier]:
        return [model.load() for model in self.models]

    def refining(self, open_generator: Callable[[], Generator], steps: int, seed: int) -> Refined:
        return Refined(open_generator(), self.loaded, steps, seed)


def one_per_target(attacks: Attacks, victims: list[CheckedModel]) -> Attacks:
    """Only targets that some victim can name, each from one generator: a fine-tuned one, where there is one."""
    ordered = sorted(attacks.records, key=lambda record: record.kind == "mft")
    reached = frozenset().union(*(victim.reaches for victim in victims))
    chosen = {target: record.name for record in ordered for target in record.targets if target in reached}
    records = [
        record.model_copy(update={"targets": own})
        for record in attacks.records
        if (own := [target for target in record.targets if chosen.get(target) == record.name])
    ]
    return replace(attacks, records=records)


def _at_bounds(record: GeneratorRecord, bounds: list[int] | None) -> list[GeneratorRecord]:
    return [record.model_copy(update={"eps": eps}) for eps in bounds or [record.eps]]


def _per_image(config: GenerateConfig) -> Attacks:
    assert config.method
    models, classes, targets, size = job_surrogates(config.surrogates, config.targets, config.size)
    models = [] if config.method == "noise" else models
    return method_attacks(config.method, models, classes, targets, size, config.eps, config.iterations, config.seed)


def method_attacks(
    method: str,
    models: list[CheckedModel],
    classes: Classes,
    targets: Sequence[int],
    size: int,
    bounds: list[int] | None,
    iterations: int | None,
    seed: int,
) -> Attacks:
    from cgnc.baselines.per_image import ITERATIONS

    surrogates, fingerprints = identities(models)
    iterations = iterations or ITERATIONS[method]
    recipe = {"preset": method, "iterations": iterations}
    digest = short_hash(recipe, surrogates, seed)
    record = GeneratorRecord(
        name=f"{method}-{digest[:10]}",
        hash=digest,
        kind="per-image",
        targets=list(targets),
        eps=16,
        surrogates=surrogates,
        recipe=recipe,
        fingerprints=fingerprints,
    )
    loader = partial(_start, method, models, iterations, seed)
    return Attacks(classes, size, _at_bounds(record, bounds), {record.name: loader}, [], models)


def _start(method: str, models: list[CheckedModel], iterations: int, seed: int) -> Any:
    from cgnc.baselines.per_image import per_image_attack

    return per_image_attack(method, [model.load() for model in models], iterations, seed)
