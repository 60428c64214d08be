"""Read a tar or zip file: a WebDataset shard, or a packed folder of images."""

import io
import posixpath
import tarfile
import zipfile
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from cgnc.errors import InputError
from pipeline.io import storage
from pipeline.sources.discover import ARCHIVES, Shard
from pipeline.sources.images import MAX_IMAGE_BYTES, is_image, masks_among
from pipeline.sources.label_search import (
    NO_LABEL,
    SIDECARS,
    Label,
    find_labels,
    label_files,
    sidecar_fields,
    sidecar_labels,
    sidecar_stem,
)
from pipeline.sources.labels import NO_LABELS, Labelling
from pipeline.sources.listing import describe_suffixes, is_hidden, printable
from pipeline.sources.spool import TOO_LARGE, Entry, Spool
from pipeline.sources.table_files import MAX_JSON_BYTES, MAX_TABLE_BYTES, TABLE_SUFFIXES, TableFile


class Member(NamedTuple):
    name: str
    size: int
    read: Callable[[], bytes] | None
    """None for a link."""


def read_archive(shard: Shard, labelling: Labelling | None, spool: Spool) -> None:
    names, images = [], []
    texts: dict[str, list[Entry]] = defaultdict(list)
    members = _READERS.get(posixpath.splitext(shard.url)[1].lower(), _tar_members)
    for name, size, read in members(shard):
        name = name.removeprefix("./")
        if is_hidden(name):
            continue
        names.append(name)
        stem, suffix = posixpath.splitext(name)
        if is_image(name):
            data = "it is a link, not a file" if read is None else TOO_LARGE if size > MAX_IMAGE_BYTES else read()
            spool.entries.append(spool.store(stem, suffix, data))
            images.append(name)
        elif labelling and read and suffix.lower() in (*SIDECARS, *TABLE_SUFFIXES):
            require_small(size, f"{name} in {shard.name}", suffix.lower() in SIDECARS)
            texts[stem + suffix.lower()].append(spool.store(stem, suffix, read()))
    if names and not images:
        raise InputError(f"{shard.name} has no images. {describe_suffixes(names)}")
    if masks := masks_among(images) | _further_images(images, names):
        spool.notes.append(
            f"Masks and other images that go with a photo were left, such as {printable(min(masks))} in {shard.name}."
        )
        spool.entries = [entry for entry, name in zip(spool.entries, images) if name not in masks]
        images = [name for name in images if name not in masks]
    if labelling and images:
        labels = _labels(shard, images, texts, spool, labelling)
        spool.entries = [replace(entry, label=label) for entry, label in zip(spool.entries, labels)]


def _further_images(images: list[str], names: list[str]) -> set[str]:
    """In WebDataset, 0.jpg, 0.png and 0.normal.png are one sample, if it has other files too. The JPEG is its photo."""
    samples = {sidecar_stem(name) for name in names if not is_image(name)}
    jpegs = {name.rpartition(".")[0]: name for name in images if name.lower().endswith((".jpg", ".jpeg"))}
    return {name for name in images if (key := sidecar_stem(name)) in samples and jpegs.get(key, name) != name}


def require_small(size: int, where: str, is_sidecar: bool = True) -> None:
    if size > (limit := MAX_JSON_BYTES if is_sidecar else MAX_TABLE_BYTES):
        raise InputError(f"{where} has {size:,} bytes, over the limit of {limit >> 20} MiB for a label file.")


def _labels(
    shard: Shard, images: list[str], texts: dict[str, list[Entry]], spool: Spool, labelling: Labelling
) -> list[Label]:
    repeats, turns = Counter(images), Counter[str]()
    records, origins = [], []
    for path in images:
        record: dict[str, str] = {}
        origin = path
        for suffix in SIDECARS:
            name = next(
                (n for stem in (path.rpartition(".")[0], sidecar_stem(path)) if (n := stem + suffix) in texts), ""
            )
            if own := texts.get(name):
                # Shards that were joined repeat their keys. The second 0.cls belongs to the second 0.jpg.
                if len(own) != repeats[path] and (repeats[path] > 1 or len({*map(spool.read, own)}) > 1):
                    raise InputError(
                        f"{shard.name} has {repeats[path]} of {path} and {len(own)} of {name}, "
                        f"so they cannot be paired. {NO_LABELS}"
                    )
                origin, where = name, f"{name} in {shard.name}"
                record |= sidecar_fields(name, spool.read(own[turns[path]]), where, labelling)
        turns[path] += 1
        records.append(record)
        origins.append(origin)
    labels = [NO_LABEL] * len(images)
    if not labelling.file:
        labels = sidecar_labels(records, labels, labelling, shard.name, lambda row: f"{origins[row]} in {shard.name}")
    if any(label.origin for label in labels):
        return labels

    def table(path: str) -> TableFile:
        return TableFile(f"{shard.name}/{path}", texts[path][0].size, lambda: io.BytesIO(spool.read(texts[path][0])))

    tables = [(posixpath.dirname(path), table(path)) for path in label_files(texts, images)]
    # ILSVRC's training set is one tar per class, named by WordNet id. Numbered folders in a tar are mostly batches.
    own_name, is_zip = shard.url.rpartition("/")[2].partition(".")[0], shard.url.lower().endswith(".zip")
    found = find_labels(sorted(repeats), tables, labelling, shard.name, own_name, numbered=is_zip)
    spool.notes += found.notes
    if repeated := next((path for path in found.labels if repeats[path] > 1 and (tables or labelling.file)), None):
        raise InputError(f"{shard.name} has {repeated} twice, so a label file cannot tell them apart. {NO_LABELS}")
    return [found.labels.get(path, NO_LABEL) for path in images]


def _zip_members(shard: Shard) -> Iterator[Member]:
    with storage.opened(shard.url) as file, zipfile.ZipFile(file) as archive:
        for member in archive.infolist():
            if member.flag_bits & 1:
                raise InputError(f"{shard.name} has a password. Unpack it first.")
            if not member.is_dir():
                name = member.filename.replace("\\", "/")
                yield Member(name, member.file_size, partial(archive.read, member))


def _tar_members(shard: Shard) -> Iterator[Member]:
    compression = next((kind for suffix, kind in ARCHIVES.items() if shard.url.lower().endswith(suffix)), None)
    with (
        storage.opened(shard.url, compression=compression) as file,
        # ignore_zeros reads on past an end marker, so that concatenated archives are read whole.
        tarfile.open(fileobj=file, mode="r|", tarinfo=_CheckedHeader, ignore_zeros=True) as tar,
    ):
        for member in tar:
            if not member.isdir():
                content = tar.extractfile(member) if member.isfile() else None
                yield Member(member.name, member.size, content.read if content else None)


_READERS: dict[str, Callable[[Shard], Iterator[Member]]] = {".zip": _zip_members}
"""By suffix. Any other archive is a tar."""


class _CheckedHeader(tarfile.TarInfo):
    """Python's tarfile ends quietly where an archive is cut between members or in a header. This does not."""

    @classmethod
    def fromtarfile(cls, archive: Any) -> Any:
        try:
            archive.at_end_marker, before = False, getattr(archive, "at_end_marker", False)
            return super().fromtarfile(archive)
        except tarfile.HeaderError as error:
            archive.at_end_marker = isinstance(error, tarfile.EOFHeaderError)  # type: ignore[attr-defined]
            if archive.at_end_marker:
                raise
            if not before:
                raise tarfile.ReadError("it has no end marker") from error
            if isinstance(error, tarfile.InvalidHeaderError):  # type: ignore[attr-defined]
                raise tarfile.ReadError("it has a stretch of zeros in place of a member") from error
            raise

    def _proc_member(self, archive: Any) -> Any:
        # tarfile would read a long name or an extended header of any size into memory.
        if self.type in b"LKxgX" and self.size > MAX_JSON_BYTES:
            raise tarfile.ReadError(f"a header claims {self.size:,} bytes")
        return super()._proc_member(archive)  # type: ignore[misc]
