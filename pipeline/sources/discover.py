"""From DATA to a sorted list of shards. Only listings and label files are read."""

import hashlib
import itertools
import posixpath
import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cache
from typing import Literal, NamedTuple

from cgnc.errors import InputError
from pipeline.io import storage
from pipeline.io.hashing import short_hash
from pipeline.sources.images import is_image, masks_among
from pipeline.sources.label_search import (
    NO_LABEL,
    SIDECARS,
    Found,
    Label,
    find_labels,
    label_files,
    paths_below,
    stored_table,
    tables_near,
)
from pipeline.sources.labels import Labelling
from pipeline.sources.listing import Data, Listing, describe_suffixes, list_files, printable

ARCHIVES = {".tar": None, ".tar.gz": "gzip", ".tgz": "gzip", ".tar.bz2": "bz2", ".tar.xz": "xz", ".zip": None}
"""By suffix, the compression of the file as a whole."""
FILES_PER_PART = 1024
_CAMERA_RAW = (".arw", ".cr2", ".cr3", ".dng", ".nef", ".orf", ".raf", ".rw2", ".dcm")

Kind = Literal["archive", "parquet", "folder"]
Split = Literal["all", "train", "held-out"]


class File(NamedTuple):
    """One image in a folder."""

    url: str
    size: int
    version: str = ""
    """Changes when the image or one of its sidecars does."""
    label: Label = NO_LABEL
    sidecars: tuple[str, ...] = ()

    @property
    def name(self) -> str:
        return self.url.rpartition("/")[2]


@dataclass(frozen=True)
class Shard:
    """An archive, a Parquet file, or some of one folder's images."""

    kind: Kind
    name: str
    """Its path below the input's root."""
    url: str
    size: int
    stamp: str
    """While this stays the same, so do its contents."""
    part: int = 0
    files: tuple[File, ...] = ()
    split: Split = "all"
    """Which of an archive's or a Parquet file's images to take."""
    number: int = 0
    """Its place among the input's shards, which moves the split from one shard to the next."""
    most: int | None = None
    """Take only so many of an archive's or a Parquet file's images, drawn by their keys."""

    def key_of(self, file: File) -> str:
        return printable(file.name if self.name == "." else f"{self.name}/{file.name}")

    def with_files(self, files: Iterable[File], part: int) -> Shard:
        files = tuple(files)
        state = ascii([(file.name, file.size, file.version, file.label.index) for file in files])
        stamp = hashlib.sha256(state.encode()).hexdigest()[:16]
        return replace(self, files=files, part=part, size=sum(file.size for file in files), stamp=stamp)


class Sources(NamedTuple):
    shards: list[Shard]
    notes: list[str]
    """A sentence for each kind of file that was left, with the reason."""


def discover(data: Data, labelling: Labelling | None, split: Split = "all") -> Sources:
    listing = list_files(data)
    shown = storage.redacted(", ".join(listing.folders[:3]))
    archives = [name for name in listing.files if name.lower().endswith(tuple(ARCHIVES))]
    images = [name for name in listing.files if is_image(name)]
    notes = []
    zips = [name for name in archives if name.lower().endswith(".zip")]
    if zips and (images or len(zips) < len(archives)):  # People keep the download beside what they unpacked.
        notes.append(f"{printable(zips[0])} was left, as is any zip file beside other images. Name it to read it.")
        archives = [name for name in archives if not name.lower().endswith(".zip")]
    if archives and images:
        raise InputError(
            f"{shown} has both shards ({archives[0]}) and loose images ({images[0]}). "
            "Say which with a glob, such as 'DIR/*.tar' or 'DIR/**/*.jpg'."
        )
    if images:
        shards, more = _folders(listing, images, labelling, split)
        if not shards:
            raise InputError(f"{shown} has too few images to hold some out.")
        return Sources(shards, notes + more)

    # img2dataset writes a Parquet of metadata beside each tar, and people keep one beside their images.
    names = archives or [name for name in listing.files if name.lower().endswith(".parquet")]
    if not names:
        raise InputError(f"{shown} has no images, archives or Parquet files. {describe_suffixes(listing.files)}")
    if labelling and labelling.file and not archives:
        raise InputError("--labels FILE labels images by their names. Parquet files carry their own labels.")
    if labelling and not labelling.file:
        tables = [name for name in listing.files if name.lower().endswith((".csv", ".tsv", ".jsonl"))]
        notes += [
            f"{printable(name)} was left: it lies beside shards. To use it, name it with --labels." for name in tables
        ]
    kind: Kind = "archive" if archives else "parquet"
    shards = []
    for number, name in enumerate(names):
        size, version = listing.files[name]
        url = f"{listing.root}/{name}"
        shards.append(Shard(kind, printable(name), url, size, f"{size}:{version}", split=split, number=number))
    return Sources(shards, notes)


def listing_hash(shards: list[Shard]) -> str:
    """Of names and sizes, not times: a copy of the data on another disk has the same."""
    return short_hash([(shard.name, shard.part, shard.size) for shard in shards])


def in_split(position: int, split: Split) -> bool:
    """One image of each five is held out: the very first, and then one at random, since labels may come in turns."""
    if split == "all":
        return True
    group, place = divmod(position, 5)
    held_out = group and int.from_bytes(hashlib.sha256(b"%d" % group).digest()[:4]) % 5
    return (place == held_out) == (split == "held-out")


def overlap(first: list[Shard], second: list[Shard]) -> bool:
    """Whether two inputs have a file in common."""
    ours, theirs = ({one.url for shard in shards for one in shard.files or [shard]} for shards in (first, second))
    return not ours.isdisjoint(theirs)


def roots(shards: list[Shard]) -> list[str]:
    """A few of the paths that a worker must see."""
    return [shard.files[0].url if shard.files else shard.url for shard in (shards[0], shards[-1])]


def _folders(
    listing: Listing, images: list[str], labelling: Labelling | None, split: Split
) -> tuple[list[Shard], list[str]]:
    root, stats = listing.root, listing.files
    masks = masks_among(images)
    images = [path for path in images if path not in masks]
    found = _labels(listing, images, labelling) if labelling else Found()
    if masks:
        found.notes.append(f"{len(masks):,} masks were left, such as {printable(min(masks))}.")
    if raw := [path for path in stats if path.lower().endswith(_CAMERA_RAW)]:
        found.notes.append(f"{len(raw):,} raw files were left, such as {printable(raw[0])}. Save them as JPEG or PNG.")
    if labelling and not found.labels and (xml := [path for path in stats if path.lower().endswith(".xml")]):
        found.notes.append(f"{printable(xml[0])} was left, as is all XML. If it has labels, list them in a CSV file.")

    by_folder: dict[str, list[File]] = defaultdict(list)
    for position, path in enumerate(images):
        if in_split(position, split):
            beside = (path.rpartition(".")[0] + suffix for suffix in SIDECARS if labelling)
            sidecars = [name for name in beside if name in stats]
            version = " ".join([stats[path].version, *(str(stats[name]) for name in sidecars)])
            urls = tuple(f"{root}/{name}" for name in sidecars)
            file = File(f"{root}/{path}", stats[path].size, version, found.labels.get(path, NO_LABEL), urls)
            by_folder[posixpath.dirname(path)].append(file)
    shards = []
    for folder, files in sorted(by_folder.items()):
        whole = Shard("folder", printable(folder) or ".", f"{root}/{folder}".removesuffix("/"), 0, "")
        shards += [whole.with_files(own, part) for part, own in enumerate(itertools.batched(files, FILES_PER_PART))]
    return shards, found.notes


def _labels(listing: Listing, images: list[str], labelling: Labelling) -> Found:
    root, tables, notes = listing.root, [], []
    # img2dataset numbers its folders as it does its shards, and starts each file's name with that number.
    is_download = all(re.search(r"(^|/)(\d{5,})/\2\d+\.\w+$", path) for path in images)
    if not labelling.file:
        list_folder = cache(storage.entries)
        for path in label_files((path for path in listing.files if not is_image(path)), images):
            tables.append((posixpath.dirname(path), stored_table(f"{root}/{path}", listing.files[path].size)))
        known = {table.name for _, table in tables}
        for folder in listing.folders:
            own = folder[len(root) + 1 :]
            nearby, left = tables_near(folder, list(paths_below(own, images)), list_folder)
            tables += [(own, table) for table in nearby if table.name not in known]
            notes += left
    found = find_labels(images, tables, labelling, storage.redacted(root), root.rpartition("/")[2], not is_download)
    return Found(found.labels, list(dict.fromkeys(found.notes + notes)))
