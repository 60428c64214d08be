"""What a `generate` command has to do: the dataset's plan, the shards that are left, and an estimate of the work."""

from typing import Any

from cgnc.errors import InputError
from pipeline.dataset.inputs import Input
from pipeline.dataset.layout import Dataset, footer, units_of
from pipeline.generation.attacks import Attacks
from pipeline.generation.units import Piece, Unit
from pipeline.io import storage
from pipeline.sources.discover import Shard
from pipeline.sources.labels import Labelling
from pipeline.sources.reader import read_shard
from schemas.configs import GenerateConfig
from schemas.manifest import Plan

_STORED_BYTES_PER_PIXEL = 2.2


def require_apart(out: str, shards: list[Shard]) -> None:
    """Our own tables would be taken for input on the next run. Beside tars or loose images, Parquet is ignored."""
    if shards[0].kind == "parquet" and any(shard.url.startswith(f"{out}/") for shard in shards):
        raise InputError(
            f"The input includes files in {storage.redacted(out)}. Write the dataset outside the input's folder."
        )


def limited(inputs: list[Input], labels: Labelling | None, limit: int | None) -> list[Piece]:
    """The first shards, as far as --limit reaches."""
    pieces = []
    for shard, record in inputs:
        if limit == 0:
            break
        take = limit and min(limit, len(shard.files) or len(read_shard(shard, labels).entries))
        pieces.append(Piece(shard, record.scope, take))
        limit = limit and limit - (take or 0)
    return pieces


def unfinished(dataset: Dataset, pieces: list[Piece]) -> list[Piece]:
    """Those that have units left to make."""
    units = {(record.name, record.part): frozenset(units_of(record)) for record in dataset.shards()}
    made, left = set(dataset.names("samples")), []
    for piece in pieces:
        own = units.get((piece.shard.name, piece.shard.part))
        if own is None or not own <= made:
            left.append(piece._replace(made=(own or frozenset()) & made))
    return left


def make_plan(config: GenerateConfig, attacks: Attacks, pieces: list[Piece]) -> Plan:
    records, bounds = attacks.records, config.eps or []
    targets = len({target for record in records for target in record.targets})
    drawn = min(config.targets_per_image or targets, targets)
    settings = {
        "generators": {
            record.name: {"eps": bounds if len(bounds) > 1 else record.eps, "targets": sorted(record.targets)}
            for record in records
        },
        "size": attacks.size,
        "samples_per_image": -(-sum(len(record.targets) for record in records) * drawn // targets),
        "labels": config.labels != "none",
        "split": None if config.split == "all" else config.split,
        "limited_to": {f"{one.shard.name}:{one.shard.part}": one.take for one in pieces} if config.limit else None,
    } | config.model_dump(include={"targets_per_image", "limit", "seed", "unit_samples", "label_base"})
    return Plan(settings=settings, class_names=list(attacks.classes.names), generators=records)


def estimate(plan: Plan, work: list[Piece | Unit], per_unit: int) -> dict[str, Any]:
    """Tars are not opened, but for the first: the others are taken to have images of its mean size."""
    pieces = [piece for piece in work if isinstance(piece, Piece)]
    images = []
    per_byte = 0.0
    for shard, _, take, made in pieces:
        if not (take or shard.files or per_byte):
            count = footer(shard.url).num_rows if shard.kind == "parquet" else len(read_shard(shard, None).entries)
            per_byte = count / shard.size
        images.append(max(0, (take or len(shard.files) or round(shard.size * per_byte)) - len(made) * per_unit))
    samples = sum(images) * plan.settings["samples_per_image"]
    return {
        "shards to read": len(pieces),
        "input bytes": sum(piece.shard.size for piece in pieces),
        "units, about": len(work) - len(pieces) + sum(-(-count // per_unit) for count in images),
        "samples, about": samples,
        "output bytes, about": round((samples + sum(images)) * plan.settings["size"] ** 2 * _STORED_BYTES_PER_PIXEL),
        "generators": len(plan.distinct_generators()),
    }
