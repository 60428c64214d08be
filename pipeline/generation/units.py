"""A unit of work: a bounded run of one shard. How shards are cut into them."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from cgnc.errors import InputError
from pipeline.dataset.identity import source_id
from pipeline.dataset.layout import Dataset
from pipeline.dataset.names import part_of, samples_name, transfer_name, unit_of, units_of
from pipeline.io.progress import Progress, count_attempt
from pipeline.sources.discover import FILES_PER_PART, Shard
from pipeline.sources.labels import Labelling
from pipeline.sources.reader import read_shard
from pipeline.sources.spool import Entry
from schemas.manifest import Scoring, ShardRecord

MAX_UNIT_BYTES = 256 << 20
MAX_UNIT_IMAGES = 1024


class Photo(NamedTuple):
    entry: Entry
    content: bytes
    shard: str
    scope: str | None
    """What its id is made from, besides its own name and bytes."""
    deck: str
    """Seeds the draw of its shard's targets."""
    position: int
    """In its shard."""


@dataclass(frozen=True)
class Unit:
    name: str
    parts: list[int]
    """The parts of the plan to do for it."""
    scorings: list[Scoring]
    """What those have yet to be scored on."""
    photos: list[Photo] = field(default_factory=list)
    """Empty if its sources are stored already."""
    is_made: bool = False
    """Whether its samples are too."""


class Piece(NamedTuple):
    """A shard with work left."""

    shard: Shard
    scope: str | None
    take: int | None
    """Only its first so many images, under --limit."""
    bundle: str | None = None
    made: frozenset[str] = frozenset()
    """Its units that have samples."""


def stored_work(dataset: Dataset, parts: list[int], scorings: list[Scoring]) -> list[Unit]:
    """What is left to do for the units that have samples: `parts` to make, and any of their samples to score."""
    made, stored = dataset.names("samples"), set(dataset.names("transfers"))
    work = [
        Unit(unit_of(name), [part_of(name)], missing, is_made=True)
        for name in made
        if (missing := [one for one in scorings if transfer_name(name, one) not in stored])
    ]
    units, names = dict.fromkeys(map(unit_of, made)), set(made)
    return work + [Unit(unit, [n], scorings) for unit in units for n in parts if samples_name(unit, n) not in names]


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
    parts: list[int]
    scorings: list[Scoring]
    progress: Progress

    def __call__(self, work: list[Piece] | Unit) -> Iterator[Unit]:
        """Several pieces are those of one bundle."""
        if isinstance(work, Unit):
            yield work
            return
        count_attempt(self.progress, name := f"Part {work[0].shard.part} of {work[0].shard.name}")
        expected = 0

        def expect(images: int) -> None:
            nonlocal expected
            expected += images * self.samples_per_image
            self.progress.expect(name, expected)

        yield from self._bundle(work, expect) if work[0].bundle else self._alone(work[0], expect)

    def _alone(self, piece: Piece, expect: Callable[[int], None]) -> Iterator[Unit]:
        ours, photos = self._read(piece._replace(bundle=None))
        record = Dataset(self.out).claim_shard(ours)
        counts = dict(zip(units_of(record), record.units))
        expect(sum(count for name, count in counts.items() if name not in piece.made))
        start = 0
        for name, count in counts.items():
            if name not in piece.made:
                yield Unit(name, self.parts, self.scorings, photos(record, start, count))
            start += count

    def _bundle(self, pieces: list[Piece], expect: Callable[[int], None]) -> Iterator[Unit]:
        """The first job to read it settles which folders are in it. The others are then read alone."""
        dataset, read, errors = Dataset(self.out), {}, []
        for piece in pieces:
            try:
                ours, photos = self._read(piece)
                read[ours.name, ours.part] = piece, ours, photos(ours, 0, sum(ours.units))
            except InputError as error:
                errors.append(error)
        members = dataset.claim_bundle([ours for _, ours, _ in read.values()]) if read else []
        found = [(record, read.pop(key)) for record in members if (key := (record.name, record.part)) in read]
        if found and len(found) == len(members):
            for record, (_, ours, _) in found:
                dataset.require_same_shard(record, ours.digest)
            together = [photo._replace(scope=record.scope) for record, (*_, own) in found for photo in own]
            expect(len(together))
            yield Unit(units_of(members[0])[0], self.parts, self.scorings, together)
        elif found:
            errors.append(
                InputError(
                    f"{found[0][0].name} shares its files with other folders of an earlier command. Give those too."
                )
            )
        for piece, _, _ in read.values():
            yield from self._alone(piece, expect)
        if errors:
            raise InputError("\n".join(map(str, errors)))

    def _read(self, piece: Piece) -> tuple[ShardRecord, Callable[[ShardRecord, int, int], list[Photo]]]:
        """Its record, and a function from the stored record, a start and a count to photos."""
        shard = piece.shard
        try:
            spool = read_shard(shard, self.labelling)
        except InputError:
            raise
        except Exception as error:
            raise InputError(f"{shard.name} could not be read: {type(error).__name__}: {error}") from error
        entries = spool.entries[: piece.take]

        def photos(record: ShardRecord, start: int, count: int) -> list[Photo]:
            deck = shard.name
            if record.scope is not None and entries:  # Unlike the name, this does not depend on the command line.
                deck = source_id(record.scope, shard.name, entries[0].key, spool.read(entries[0]))
            numbered = enumerate(entries[start : start + count], shard.part * FILES_PER_PART + start)
            return [Photo(one, spool.read(one), shard.name, record.scope, deck, place) for place, one in numbered]

        record = ShardRecord(
            name=shard.name,
            part=shard.part,
            stamp=shard.stamp,
            digest=spool.digest(),
            units=[len(entries)] if piece.bundle else cut([entry.size for entry in entries], self.per_unit),
            scope=piece.scope,
            label_origins=sorted({entry.label.origin for entry in entries if entry.label.origin}),
            notes=spool.notes,
            bundle=piece.bundle,
        )
        return record, photos
