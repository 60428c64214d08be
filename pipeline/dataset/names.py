"""What a dataset's files are called: UNIT in `sources`, UNIT[.PART] in `samples`, and more in `transfers`."""

import re

from pipeline.io.hashing import short_hash
from schemas.manifest import Scoring, ShardRecord

EMPTY = "empty"
"""A file with no rows in each table, so that its glob reads from the first moment."""


def shard_id(name: str, part: int) -> str:
    return short_hash(name, part)


def units_of(shard: ShardRecord) -> list[str]:
    return [f"{shard.bundle or shard_id(shard.name, shard.part)}-{number:05d}" for number in range(len(shard.units))]


def samples_name(unit: str, part: int) -> str:
    return f"{unit}.{part}" if part else unit


def victim_id(name: str) -> str:
    return f"{re.sub(r'[^a-z0-9_]+', '_', name.lower())[:40]}_{short_hash(name, digits=8)}"


def scoring_id(scoring: Scoring) -> str:
    """Without the end of its range, so that of two ranges with one start only the first can be claimed."""
    start = f"from{scoring.low:.12f}".rstrip("0") + "-" if scoring.low else ""
    return f"{victim_id(scoring.victim)}-{start}{scoring.defence}"


def transfer_name(samples: str, scoring: Scoring) -> str:
    return f"{samples}-{scoring_id(scoring)}"


def samples_of(transfer: str) -> str:
    """The file of `samples` that a file of `transfers` scores."""
    return "-".join(transfer.split("-")[:2])


def unit_of(name: str) -> str:
    """From the name of any table's file."""
    return samples_of(name).partition(".")[0]


def part_of(samples: str) -> int:
    return int(samples.partition(".")[2] or 0)
