"""An endless, shuffled stream of training photos, the same for any number of workers, that can be resumed."""

import itertools
import random
import threading
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache
from typing import NamedTuple

from torch import Tensor

from cgnc.errors import InputError
from pipeline.io import storage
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
from pipeline.sources.labels import Labelling
from pipeline.sources.listing import printable
from pipeline.sources.reader import read_shard

SHARDS_AT_ONCE = 8
MAX_HELD_OUT = 32
_FILES_PER_SHARD = 256
_CACHE_BYTES = 256 << 20
"""Room for about 1400 decoded photos at 224 px. A larger set is decoded again in each epoch."""
_BATCHES_AHEAD = 4
_FIRST_LOOK = 100
"""So many photos are decoded before training starts."""


class Position(NamedTuple):
    window: int = 0
    offset: int = 0


class Photos:
    """Shards are taken `SHARDS_AT_ONCE` at a time, in a new order each epoch, and each such window is shuffled whole.

    Up to an eighth of the first window, and at most `MAX_HELD_OUT` photos, are held out and never trained on.
    """

    def __init__(self, shards: list[Shard], size: int, seed: int) -> None:
        self.shards, self.size, self.seed = _mixed(shards, seed), size, seed
        self._spool = lru_cache(2 * SHARDS_AT_ONCE)(lambda number: read_shard(self.shards[number], None))
        self._pixels = lru_cache(_CACHE_BYTES // (3 * resized_side(size) ** 2))(self._decode)
        self._held: set[tuple[int, int]] = set()
        self._tried = 0
        self._counting = threading.Lock()
        self.unreadable: dict[str, str] = {}
        """The reason for each photo so far that another had to stand in for."""
        first = self._window(0)
        if not first:
            raise InputError(f"There are no images to train on in {self.shards[0].name}.")
        self._held = set(first[: min(MAX_HELD_OUT, len(first) // 8)])
        for photo in first[:_FIRST_LOOK]:
            self._pixels(photo)
        self._require_readable()
        held = [pixels for photo in sorted(self._held) if (pixels := self._pixels(photo)) is not None]
        self.held_out = as_batch(held) if held else None

    def batches(self, batch: int, mine: slice, start: Position, threads: int) -> Iterator[tuple[Tensor, Position]]:
        """This worker's slice of each global batch as uint8 NCHW, with the position after that batch."""
        slots = self._slots(start)
        waiting: deque[tuple[list[Future[Pixels]], Position]] = deque()
        with ThreadPoolExecutor(threads) as pool:
            while True:
                taken = list(itertools.islice(slots, batch))
                futures = [pool.submit(self._readable, window, position.offset - 1) for window, position in taken[mine]]
                waiting.append((futures, taken[-1][1]))
                if len(waiting) > _BATCHES_AHEAD:
                    futures, position = waiting.popleft()
                    yield as_batch([future.result() for future in futures]), position
                    self._require_readable()

    def _require_readable(self) -> None:
        with self._counting:
            if too_many_unreadable(len(self.unreadable), self._tried):
                raise InputError(describe_unreadable(self.unreadable, f"the first {self._tried:,} training images"))

    def _slots(self, start: Position) -> Iterator[tuple[list[tuple[int, int]], Position]]:
        for number in itertools.count(start.window):
            window = self._window(number)
            for offset in range(start.offset if number == start.window else 0, len(window)):
                yield window, Position(number, offset + 1)

    def _window(self, number: int) -> list[tuple[int, int]]:
        """Photos, each as the numbers of its shard and its entry."""
        epoch, place = divmod(number, -(-len(self.shards) // SHARDS_AT_ONCE))
        order = random.Random(f"{self.seed} epoch {epoch}").sample(range(len(self.shards)), len(self.shards))
        shards = order[place * SHARDS_AT_ONCE : (place + 1) * SHARDS_AT_ONCE]
        photos = [(s, e) for s in shards for e in range(len(self._spool(s).entries)) if (s, e) not in self._held]
        random.Random(f"{self.seed} window {number}").shuffle(photos)
        return photos

    def _readable(self, window: list[tuple[int, int]], offset: int) -> Pixels:
        """The next photo stands in for an unreadable one, so that no worker needs to know of the others' photos."""
        for step in range(len(window)):
            if (pixels := self._pixels(window[(offset + step) % len(window)])) is not None:
                return pixels
        raise InputError(f"No image in {self.shards[window[0][0]].name} can be read.")

    def _decode(self, photo: tuple[int, int]) -> Pixels | None:
        shard, spool = self.shards[photo[0]], self._spool(photo[0])
        entry, pixels = spool.entries[photo[1]], None
        try:
            reason, pixels = entry.problem, decode(spool.read(entry), self.size, crop=False)
        except UnreadableImage as error:
            reason = entry.problem or str(error)
        with self._counting:
            self._tried += 1
            if reason:
                name = printable(shard.files[photo[1]].url) if shard.files else f"{entry.key} in {shard.name}"
                self.unreadable[name] = reason
        return pixels


def check_shards(shards: list[Shard], size: int, seed: int) -> Photos:
    """Find a cut tar now, from its last block, and not hours into training. Returns the stream, with its start read."""

    def check(shard: Shard) -> None:
        fs, path = storage.locate(shard.url)
        if shard.size < 512 or storage.retrying(fs.cat_file)(path, start=shard.size - 512, end=shard.size) != bytes(
            512
        ):
            read_shard(shard, None)

    storage.in_parallel(
        check, [shard for shard in shards if shard.kind == "archive" and shard.name.lower().endswith(".tar")]
    )
    return Photos(shards, size, seed)


def photos_of_classes(
    shards: list[Shard], labelling: Labelling, classes: tuple[int, ...], size: int, most: int = 64
) -> dict[int, Tensor]:
    """Up to `most` photos of each class, for the methods that learn from the target's own images."""
    found: dict[int | None, list[Pixels]] = {index: [] for index in classes}
    for shard in shards:
        if all(len(photos) >= most for photos in found.values()):
            break
        if shard.files and not any(file.sidecars or file.label.index in found for file in shard.files):
            continue
        spool = read_shard(shard, labelling)
        for entry in spool.entries:
            if entry.label.index in found and len(found[entry.label.index]) < most:
                with suppress(UnreadableImage):
                    found[entry.label.index].append(decode(spool.read(entry), size, crop=False))
    if missing := [labelling.classes.names[index] for index in classes if not found[index]]:
        raise InputError(
            f"This method learns from labelled images of its target, and the data has none of {', '.join(missing)}."
        )
    return {index: as_batch(found[index]) for index in classes}


def _mixed(shards: list[Shard], seed: int) -> list[Shard]:
    """A folder per class would give windows of a few classes, so loose files are dealt out afresh."""
    if not shards[0].files:
        return shards
    files = [file for shard in shards for file in shard.files]
    random.Random(f"{seed} files").shuffle(files)
    return [replace(shards[0], name=".", files=part) for part in itertools.batched(files, _FILES_PER_SHARD)]
