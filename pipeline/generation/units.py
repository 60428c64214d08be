"""A unit of work: a bounded run of one shard. How shards are cut into them."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from cgnc.errors import InputError
from pipeline.dataset.identity import source_id
from pipeline.dataset.layout import Dataset, shard_id, transfer_name, unit_name
from pipeline.io.progress import Progress, count_attempt
from pipeline.sources.discover import FILES_PER_PART, Shard
from pipeline.sources.labels import Labelling
from pipeline.sources.reader import read_shard
from pipeline.sources.spool import Entry
from schemas.manifest import ShardRecord

MAX_UNIT_BYTES = 256 << 20
MAX_UNIT_IMAGES = 1024


@dataclass(frozen=True)
class Unit:
    name: str
    pairs: list[tuple[str, str]]
    """The victims and defences that it has yet to be scored on."""
    shard: str = ""
    scope: str | None = None
    """What its sources' ids are made from, besides their own names and bytes."""
    deck: str = ""
    """Seeds the draw of its shard's targets."""
    first: int = 0
    """Position in the shard of its first image."""
    images: list[tuple[Entry, bytes]] = field(default_factory=list)
    """Empty if its samples are stored already."""


class Piece(NamedTuple):
    """A shard with work left."""

    shard: Shard
    scope: str | None
    take: int | None
    """Only its first so many images, under --limit."""
    made: frozenset[str] = frozenset()
    """Its units whose samples are stored."""


def unscored(dataset: Dataset, pairs: list[tuple[str, str]]) -> list[Unit]:
    """The units whose samples are stored, and that lack some of `pairs`."""
    stored = set(dataset.names("transfers"))
    units = (
        Unit(name, [p for p in pairs if transfer_name(name, *p) not in stored]) for name in dataset.names("samples")
    )
    return [unit for unit in units if unit.pairs]


def cut(sizes: list[int], per_unit: int) -> list[int]:
    """How many images each unit takes, given their sizes in bytes."""
    counts: list[int] = []
    held = 0
    for size in sizes:
        if not counts or counts[-1] >= min(per_unit, MAX_UNIT_IMAGES) or held + size > MAX_UNIT_BYTES:
            counts.append(0)
            held = 0
        counts[-1] += 1
        held += size
    return counts


@dataclass(frozen=True)
class Splitter:
    """Runs in Ray tasks that import no torch. Given the same piece it yields the same units, as Ray's retries need."""

    out: str
    labelling: Labelling | None
    per_unit: int
    samples_per_image: int
    pairs: list[tuple[str, str]]
    progress: Progress

    def __call__(self, piece: Piece | Unit) -> Iterator[Unit]:
        if isinstance(piece, Unit):
            yield piece
            return
        shard = piece.shard
        count_attempt(self.progress, f"Part {shard.part} of {shard.name}")
        try:
            spool = read_shard(shard, self.labelling)
            entries = spool.entries[: piece.take]
            counts = cut([entry.size for entry in entries], self.per_unit)
            ours = ShardRecord(
                name=shard.name,
                part=shard.part,
                stamp=shard.stamp,
                digest=spool.digest(),
                units=counts,
                scope=piece.scope,
                label_origins=sorted({entry.label.origin for entry in entries if entry.label.origin}),
                notes=spool.notes,
            )
            record = Dataset(self.out).claim_shard(ours)
        except InputError:
            raise
        except Exception as error:
            raise InputError(f"{shard.name} could not be read: {type(error).__name__}: {error}") from error
        names = [unit_name(record, number) for number in range(len(counts))]
        left = sum(count for name, count in zip(names, counts) if name not in piece.made)
        self.progress.expect(shard_id(shard.name, shard.part), left * self.samples_per_image)
        start, deck = 0, shard.name
        if record.scope is not None and entries:  # Unlike the shard's name, this does not depend on the command line.
            deck = source_id(record.scope, shard.name, entries[0].key, spool.read(entries[0]))
        for name, count in zip(names, counts):
            if name not in piece.made:
                images = [(entry, spool.read(entry)) for entry in entries[start : start + count]]
                yield Unit(
                    name, self.pairs, shard.name, record.scope, deck, shard.part * FILES_PER_PART + start, images
                )
            start += count
