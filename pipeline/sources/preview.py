"""A first look at the input, before the job starts: some of its labelled photos, and where its labels come from."""

import random
from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple

from cgnc.errors import InputError
from pipeline.io.console import first_few
from pipeline.sources.discover import Shard
from pipeline.sources.labels import Labelling
from pipeline.sources.reader import read_shard

MOST_PHOTOS = 128
_MOST_BYTES = 64 << 20
_MOST_ARCHIVES = 8


class LabelledPhoto(NamedTuple):
    name: str
    content: bytes
    label: int


@dataclass(frozen=True)
class Preview:
    photos: tuple[LabelledPhoto, ...]
    """In a random order."""
    origins: Counter[str | None]
    """How many of the images that were looked at have their label from each place. None is no label."""


def preview(shards: list[Shard], labelling: Labelling | None) -> Preview:
    """Images from all over a tree of folders, or from a few archives. A broken shard is left to the job."""
    draw, origins = random.Random(0), Counter[str | None]()
    if labelling is None:
        return Preview((), origins)
    if shards[0].kind == "folder":
        files = [(shard, file) for shard in shards for file in shard.files]
        chosen = [shard.with_files([file], 0) for shard, file in draw.sample(files, min(len(files), MOST_PHOTOS))]
    else:
        chosen = draw.sample(shards, min(len(shards), _MOST_ARCHIVES))
    photos: list[LabelledPhoto] = []
    room = _MOST_BYTES
    for number, shard in enumerate(chosen):
        if room <= 0 or (number >= 2 and origins.total() >= MOST_PHOTOS):
            break
        with suppress(InputError):
            spool = read_shard(shard, labelling)
            origins.update(None if entry.label.index is None else entry.label.origin for entry in spool.entries)
            for entry in draw.sample(spool.entries, min(len(spool.entries), MOST_PHOTOS // min(2, len(chosen)))):
                if entry.label.index is not None and room > 0:
                    name = entry.key if shard.files else f"{entry.key} in {shard.name}"
                    photos.append(LabelledPhoto(name, spool.read(entry), entry.label.index))
                    room -= entry.size
    return Preview(tuple(draw.sample(photos, min(len(photos), MOST_PHOTOS))), origins)


def describe_labels(labelled: int, images: int, origins: Iterable[str | None], what: str = "sources") -> str:
    places = sorted({origin for origin in origins if origin})
    source = f", from {first_few(places, 3)}" if places and labelled else ""
    return f"{labelled:,} of {images:,} {what} have a label{source}."


def describe_preview(seen: Preview) -> str:
    total = seen.origins.total()
    return describe_labels(total - seen.origins[None], total, seen.origins, "images that were looked at")
