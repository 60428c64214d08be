"""What a `generate` command has to do: the dataset's plan, the shards that are left, and an estimate of the work."""

from collections import Counter, defaultdict
from typing import Any

from cgnc.errors import InputError
from pipeline.dataset.inputs import Input
from pipeline.dataset.layout import Dataset, footer
from pipeline.dataset.names import unit_of, units_of
from pipeline.generation.attacks import Attacks
from pipeline.generation.units import MAX_UNIT_BYTES, Piece, Unit
from pipeline.io import storage
from pipeline.io.hashing import short_hash
from pipeline.sources.discover import Shard
from pipeline.sources.labels import Labelling
from pipeline.sources.reader import read_shard
from schemas.configs import GenerateConfig
from schemas.manifest import InputRecord, Plan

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


def bundled(inputs: list[Input], known: list[InputRecord], per_unit: int) -> list[Input]:
    """Give new small folders a unit to share. One for each would cost several files for each photo."""
    listed = {(record.name, record.part): record.bundle for record in known}
    small = [
        shard
        for shard, _ in inputs
        if (shard.name, shard.part) not in listed
        and 0 < 4 * len(shard.files) <= per_unit
        and 4 * shard.size <= MAX_UNIT_BYTES
    ]
    groups: list[list[Shard]] = []
    images, size = per_unit, 0
    for shard in small:
        if images + len(shard.files) > per_unit or size + shard.size > MAX_UNIT_BYTES:
            groups.append([])
            images = size = 0
        groups[-1].append(shard)
        images, size = images + len(shard.files), size + shard.size
    for group in (group for group in groups if len(group) > 1):
        keys = [(shard.name, shard.part) for shard in group]
        listed |= dict.fromkeys(keys, short_hash(keys))
    return [
        Input(one, record.model_copy(update={"bundle": listed.get((one.name, one.part))})) for one, record in inputs
    ]


def unfinished(dataset: Dataset, pieces: list[Piece]) -> list[list[Piece]]:
    """Those that have units left to make: each alone, or with the others of its bundle."""
    records = {(record.name, record.part): record for record in dataset.shards()}
    made = {*map(unit_of, dataset.names("samples"))}
    settled = {record.bundle for record in records.values()}
    left: dict[object, list[Piece]] = defaultdict(list)
    for piece in pieces:
        record = records.get(key := (piece.shard.name, piece.shard.part))
        if record is None or not made.issuperset(units_of(record)):
            bundle = record.bundle if record else None if piece.bundle in settled else piece.bundle
            done = frozenset(units_of(record) if record else ()) & made
            left[bundle or key].append(piece._replace(bundle=bundle, made=done))
    return list(left.values())


def most_units(pieces: list[Piece], per_unit: int) -> int:
    """No image is under about 1 KiB, which bounds the units of shards that nobody has opened yet."""
    return 1 + sum(one.take or len(one.shard.files) or one.shard.size >> 10 for one in pieces) // per_unit


def make_plan(config: GenerateConfig, attacks: Attacks, pieces: list[Piece]) -> Plan:
    records = attacks.records
    settings = {
        "size": attacks.size,
        "labels": config.labels != "none",
        "split": None if config.split == "all" else config.split,
        "limited_to": {f"{one.shard.name}:{one.shard.part}": one.take for one in pieces} if config.limit else None,
    } | config.model_dump(include={"targets_per_image", "limit", "seed", "unit_samples", "label_base"})
    return Plan(settings=settings, class_names=list(attacks.classes.names), generators=records)


def samples_per_image(plan: Plan, parts: list[int]) -> int:
    targets = len(plan.targets())
    attacks = sum(len(own) for number in parts for _, _, own in plan.all_parts()[number])
    return -(-attacks * min(plan.settings["targets_per_image"] or targets, targets) // targets)


def estimate(
    dataset: Dataset, plan: Plan, parts: list[int], work: list[list[Piece] | Unit], per_unit: int
) -> dict[str, Any]:
    """Tars are not opened, but for the first: the others are taken to have images of its mean size."""
    pieces = [piece for group in work if isinstance(group, list) for piece in group]
    images: Counter[object] = Counter()
    per_byte = 0.0
    for shard, _, take, bundle, made in pieces:
        if not (take or shard.files or per_byte):
            count = footer(shard.url).num_rows if shard.kind == "parquet" else len(read_shard(shard, None).entries)
            per_byte = count / shard.size
        count = take or len(shard.files) or round(shard.size * per_byte)
        images[bundle or (shard.name, shard.part)] += max(0, count - len(made) * per_unit)
    stored = [one for one in work if isinstance(one, Unit)]
    added = [one for one in stored if not one.is_made]
    sources = dataset.rows("sources") if added else {}
    samples = images.total() * samples_per_image(plan, parts)
    samples += sum(sources[one.name] * samples_per_image(plan, one.parts) for one in added)
    return {
        "shards to read": len(pieces),
        "input bytes": sum(piece.shard.size for piece in pieces),
        "units, about": len(stored) + sum(-(-count // per_unit) for count in images.values()),
        "samples, about": samples,
        "output bytes, about": round((samples + images.total()) * plan.settings["size"] ** 2 * _STORED_BYTES_PER_PIXEL),
        "generators": len(plan.distinct_generators()),
    }
