"""An endless, shuffled stream of training photos. A step's batch is the same for any number of workers.

The input is cut into lanes of equal length, and each row of a batch has its lane. So a worker reads only the shards of
its own rows, and the step alone says where each lane stands.
"""

import itertools
import random
import threading
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import NamedTuple

from torch import Tensor

from cgnc.errors import InputError
from pipeline.io import storage
from pipeline.io.prefetch import ahead
from pipeline.sources.discover import Shard
from pipeline.sources.images import (
    Pixels,
    UnreadableImage,
    as_batch,
    decode,
    describe_unreadable,
    resized_side,
    too_many_unreadable,
)
from pipeline.sources.listing import printable
from pipeline.sources.reader import read_shard
from pipeline.sources.spool import Spool

MOST_LANES = 16
MAX_HELD_OUT = 32
_FILES_PER_SHARD = 256
_CACHE_BYTES = 256 << 20
"""Room for about 1400 decoded photos at 224 px. A larger set is decoded again in each epoch."""
_BATCHES_AHEAD = 4
_FIRST_SHARDS, _FIRST_PHOTOS = 8, 100
"""At most so many shards are read, and photos decoded, before training starts."""

Photo = tuple[int, int]
"""The numbers of its shard and of its entry there."""


@dataclass(frozen=True, eq=False)
class Survey:
    """What the driver finds out about the photos, so that no worker has to."""

    shards: list[Shard]
    size: int
    seed: int
    counts: list[int]
    """About how many photos each shard has."""
    held_out: dict[Photo, Pixels] = field(default_factory=dict)
    """Never trained on: an eighth of the first shards' photos, and at most `MAX_HELD_OUT`."""
    unreadable: dict[str, str] = field(default_factory=dict)


class _Stretch(NamedTuple):
    """A lane's part of one shard, in the photos that the survey counts."""

    shard: int
    start: int
    stop: int


class Photos:
    def __init__(self, survey: Survey) -> None:
        self.survey, self.shards = survey, survey.shards
        self.held_out = as_batch(survey.held_out.values()) if survey.held_out else None
        self.unreadable = dict(survey.unreadable)
        """The reason for each photo so far that another had to stand in for."""
        readers = ThreadPoolExecutor(MOST_LANES)
        # Each lane holds the shard that it is in, and its next.
        self._reading = lru_cache(3 * MOST_LANES)(lambda number: readers.submit(read_shard, self.shards[number], None))
        self._pixels = lru_cache(_CACHE_BYTES // (3 * resized_side(survey.size) ** 2))(self._decode)
        self._tried = len(survey.unreadable) and _FIRST_PHOTOS
        self._counting = threading.Lock()

    def batches(self, batch: int, mine: slice, step: int, threads: int) -> Iterator[Tensor]:
        """This worker's rows of each global batch from `step` on, as uint8 NCHW."""
        count = min(batch, MOST_LANES)
        lane_of = [row * count // batch for row in range(batch)]
        lanes = {one: self._lane(one, count, step * lane_of.count(one)) for one in sorted(set(lane_of[mine]))}

        def started(pool: ThreadPoolExecutor) -> Iterator[list[Future[Pixels]]]:
            while True:
                # A lane that two workers share moves on by the rows of both.
                drawn = [next(lanes[one]) if one in lanes else (0, 0) for one in lane_of]
                yield [pool.submit(self._readable, photo) for photo in drawn[mine]]

        with ThreadPoolExecutor(threads) as pool:
            decoding = ahead(started(pool), _BATCHES_AHEAD)
            for images in ahead((as_batch(one.result() for one in own) for own in decoding), 2):
                yield images
                self._require_readable()

    def _lane(self, number: int, lanes: int, first: int) -> Iterator[Photo]:
        """From its draw `first` on. Its first two shards are asked for at once, so that all lanes load together."""
        ends = list(itertools.accumulate(self.survey.counts))
        start = ends[-1] * number // lanes
        stop = max(start + 1, ends[-1] * (number + 1) // lanes)
        stretches = [
            _Stretch(shard, max(start, end - count) - end + count, min(stop, end) - end + count)
            for shard, (count, end) in enumerate(zip(self.survey.counts, ends))
            if start < end and end - count < stop
        ]

        def turns() -> Iterator[tuple[_Stretch, range]]:
            """Each stretch in its turn, with the numbers of its draws among all that it ever gets."""
            first_epoch, passed = divmod(first, stop - start)
            for epoch in itertools.count(first_epoch):
                for one in self._random(number, "epoch", epoch).sample(stretches, len(stretches)):
                    length = one.stop - one.start
                    if passed < length:
                        self._reading(one.shard)
                        yield one, range(epoch * length + passed, (epoch + 1) * length)
                    passed = max(0, passed - length)

        coming = itertools.pairwise(turns())
        return (photo for turn, _ in itertools.chain([next(coming)], coming) for photo in self._draws(number, *turn))

    def _draws(self, lane: int, stretch: _Stretch, draws: range) -> Iterator[Photo]:
        """The survey's count may be off. Every photo still has its turn before any has the next."""
        shard, count = stretch.shard, self.survey.counts[stretch.shard]
        found = len(self._spool(shard).entries)
        entries = range(stretch.start * found // count, stretch.stop * found // count)
        photos = [(shard, entry) for entry in entries if (shard, entry) not in self.survey.held_out]
        photos = photos or [(shard, entries.start)]
        for round_, own in itertools.groupby(draws, lambda draw: draw // len(photos)):
            order = self._random(lane, shard, round_).sample(photos, len(photos))
            for draw in own:
                self._reading(shard)  # Keeps it from being dropped.
                yield order[draw % len(order)]

    def _random(self, *parts: object) -> random.Random:
        return random.Random(repr((self.survey.seed, *parts)))

    def _spool(self, shard: int) -> Spool:
        return self._reading(shard).result()

    def _require_readable(self) -> None:
        with self._counting:
            if too_many_unreadable(len(self.unreadable), self._tried):
                raise InputError(describe_unreadable(self.unreadable, f"the first {self._tried:,} training images"))

    def _readable(self, photo: Photo) -> Pixels:
        """The next photo stands in for an unreadable one, so that no worker needs to know of the others' photos."""
        if photo[1] < len(self._spool(photo[0]).entries) and (pixels := self._pixels(photo)) is not None:
            return pixels
        for shard in itertools.chain(range(photo[0], len(self.shards)), range(photo[0])):
            count = len(self._spool(shard).entries)
            for step in range(count):
                if (pixels := self._pixels((shard, (photo[1] + step) % count))) is not None:
                    return pixels
            self._require_readable()
        raise InputError(f"No image in {self.shards[photo[0]].name} can be read.")

    def _decode(self, photo: Photo) -> Pixels | None:
        if photo in self.survey.held_out:
            return None
        shard, spool = self.shards[photo[0]], self._spool(photo[0])
        entry, pixels = spool.entries[photo[1]], None
        try:
            reason, pixels = entry.problem, decode(spool.read(entry), self.survey.size, crop=False)
        except UnreadableImage as error:
            reason = entry.problem or str(error)
        with self._counting:
            self._tried += 1
            if reason:
                name = printable(shard.files[photo[1]].url) if shard.files else f"{entry.key} in {shard.name}"
                self.unreadable[name] = reason
        return pixels


def survey(shards: list[Shard], size: int, seed: int) -> Survey:
    """Look at the first photos. A cut tar is found now, from its last block, and not hours into training."""

    def check(shard: Shard) -> None:
        fs, path = storage.locate(shard.url)
        if shard.size < 512 or any(storage.retrying(fs.cat_file)(path, start=shard.size - 512, end=shard.size)):
            read_shard(shard, None)

    storage.in_parallel(check, [one for one in shards if one.kind == "archive" and one.name.lower().endswith(".tar")])
    photos = Photos(Survey(_mixed(shards, seed), size, seed, []))
    shards, found = photos.shards, dict[int, int]()
    for number in photos._random("first").sample(range(len(shards)), len(shards)):
        if sum(found.values()) >= 8 * MAX_HELD_OUT or sum(map(bool, found.values())) >= _FIRST_SHARDS:
            break
        found[number] = len(photos._spool(number).entries)
    first = [(shard, entry) for shard, count in found.items() for entry in range(count)]
    if not first:
        raise InputError(f"There are no images to train on in {shards[0].name}.")
    photos._random("held out").shuffle(first)
    decoded = [(photo, photos._pixels(photo)) for photo in first[:_FIRST_PHOTOS]]
    photos._require_readable()
    held = {photo: pixels for photo, pixels in decoded[: min(MAX_HELD_OUT, len(first) // 8)] if pixels is not None}
    per_byte = len(first) / max(1, sum(shards[number].size for number in found))
    counts = [found.get(n, len(one.files) or max(1, round(one.size * per_byte))) for n, one in enumerate(shards)]
    return Survey(shards, size, seed, counts, held, photos.unreadable)


def _mixed(shards: list[Shard], seed: int) -> list[Shard]:
    """A folder per class would give windows of a few classes, so loose files are dealt out afresh."""
    if not shards[0].files:
        return shards
    files = [file for shard in shards for file in shard.files]
    random.Random(f"{seed} files").shuffle(files)
    return [replace(shards[0], name=".", files=part) for part in itertools.batched(files, _FILES_PER_SHARD)]
