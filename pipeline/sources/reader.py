"""The one reader of shards, for training, generating and packing.

A shard is read to its end, into a temporary spool, before any of it is used. So a broken shard yields nothing
rather than a part, a label may come anywhere in a tar, and memory does not grow with the shard.
"""

import gzip
import hashlib
import itertools
import json
import lzma
import os
import posixpath
import tarfile
import tempfile
import zlib
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from cgnc.errors import InputError
from pipeline import storage
from pipeline.sources.discover import TAR_SUFFIXES, File, Shard, describe_suffixes, is_hidden, printable
from pipeline.sources.images import MAX_IMAGE_BYTES, is_image
from pipeline.sources.labels import LABEL_NAMES, MAX_SIDECAR_BYTES, SIDECARS, Labelling

_TOO_LARGE = f"it is larger than the limit of {MAX_IMAGE_BYTES >> 20} MiB"
_FILES_AT_ONCE = 32


@dataclass(frozen=True)
class Entry:
    key: str
    suffix: str
    label: int | None
    offset: int
    size: int
    problem: str | None = None
    """Why its bytes could not be had."""


class Spool:
    """A shard's images, still encoded, in a temporary file that threads may read at once."""

    def __init__(self) -> None:
        self.entries: list[Entry] = []
        self._file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        self._hash = hashlib.sha256()

    def add(self, key: str, suffix: str, label: int | None, data: bytes | str) -> None:
        """`data` is the image, or the reason why there is none."""
        content, problem = (b"", data) if isinstance(data, str) else (data, None)
        self.entries.append(Entry(printable(key), suffix.lower(), label, self._file.tell(), len(content), problem))
        self._hash.update(content)
        view = memoryview(content)
        while view:
            view = view[self._file.write(view) :]

    def read(self, entry: Entry) -> bytes:
        return os.pread(self._file.fileno(), entry.size, entry.offset)

    @property
    def digest(self) -> str:
        whole = self._hash.copy()
        whole.update(json.dumps([(entry.key, entry.label, entry.size) for entry in self.entries]).encode())
        return whole.hexdigest()[:16]

    def __del__(self) -> None:
        self._file.close()


@storage.retrying
def read_shard(shard: Shard, labelling: Labelling | None) -> Spool:
    """All of a shard's images, with distinct keys, or an error that names it."""
    spool = Spool()
    try:
        {"tar": _read_tar, "parquet": _read_parquet, "folder": _read_folder}[shard.kind](shard, labelling, spool)
    except (tarfile.TarError, EOFError, zlib.error, gzip.BadGzipFile, lzma.LZMAError, pa.ArrowInvalid) as error:
        raise InputError(
            f"{shard.name} is cut short or damaged, after {len(spool.entries)} images: {error}. Fetch it again."
        ) from error
    except FileNotFoundError as error:
        raise InputError(f"{shard.name} is no longer there.") from error
    return spool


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
        if self.type in b"LKxgX" and self.size > MAX_SIDECAR_BYTES:
            raise tarfile.ReadError(f"a header claims {self.size:,} bytes")
        return super()._proc_member(archive)  # type: ignore[misc]


def _read_tar(shard: Shard, labelling: Labelling | None, spool: Spool) -> None:
    compression = next(kind for suffix, kind in TAR_SUFFIXES.items() if shard.name.lower().endswith(suffix))
    names, sidecars = [], {}
    with (
        storage.opened(shard.url, compression=compression) as file,
        # ignore_zeros reads on past an end marker, so that concatenated archives are read whole.
        tarfile.open(fileobj=file, mode="r|", tarinfo=_CheckedHeader, ignore_zeros=True) as tar,
    ):
        for member in tar:
            name = member.name.removeprefix("./")
            if member.isdir() or is_hidden(name):
                continue
            names.append(name)
            stem, suffix = posixpath.splitext(name)
            content: Any = tar.extractfile(member) if member.isfile() else None
            if is_image(name):
                problem = (
                    "it is a link, not a file" if content is None else _TOO_LARGE * (member.size > MAX_IMAGE_BYTES)
                )
                spool.add(stem, suffix, None, problem or content.read())
            elif labelling and content and suffix.lower() in SIDECARS:
                where = f"{name} in {shard.name}"
                _require_small(member.size, where)
                sidecars[printable(stem), suffix.lower()] = labelling.of_sidecar(name, content.read(), where)
    if not spool.entries:
        raise InputError(f"{shard.name} has no images. {describe_suffixes(names)}")
    if labelling:
        _label_members(shard, labelling, spool, sidecars)
    _distinguish_keys(spool)


def _label_members(
    shard: Shard, labelling: Labelling, spool: Spool, sidecars: dict[tuple[str, str], int | None]
) -> None:
    # ILSVRC's training set is one tar per class, named by WordNet id.
    own = posixpath.basename(shard.name).partition(".")[0]
    prefix = f"{own}/" if own[:1] == "n" and own[1:].isdigit() else ""
    folders = {prefix + posixpath.dirname(entry.key) for entry in spool.entries}
    named = (
        {}
        if any(label is not None for label in sidecars.values())
        else labelling.of_folders(folders, shard.name, numbered=False)
    )
    for position, entry in enumerate(spool.entries):
        folder, base = posixpath.split(entry.key)
        # WebDataset's keys end at the first dot, so 0.json belongs to 0.input.jpg.
        stems = (entry.key, posixpath.join(folder, base.partition(".")[0]))
        found = (sidecars.get((stem, suffix)) for stem in stems for suffix in SIDECARS)
        label = next((label for label in found if label is not None), named.get(prefix + folder))
        spool.entries[position] = replace(entry, label=label)


def _distinguish_keys(spool: Spool) -> None:
    taken: set[str] = set()
    for position, entry in enumerate(spool.entries):
        key = entry.key
        while key in taken:
            key = f"{key}#{position}"
        taken.add(key)
        spool.entries[position] = replace(entry, key=key)


def _require_small(size: int, where: str) -> None:
    if size > MAX_SIDECAR_BYTES:
        raise InputError(
            f"{where} has {size:,} bytes, over the limit of {MAX_SIDECAR_BYTES >> 20} MiB for a label file."
        )


def _read_folder(shard: Shard, labelling: Labelling | None, spool: Spool) -> None:
    def fetch(file: File) -> tuple[int | None, bytes | str]:
        label = file.label
        for name in file.sidecars if labelling else ():
            assert labelling
            _require_small((storage.info(url := storage.join(shard.url, name)) or {}).get("size", 0), name)
            if (found := labelling.of_sidecar(name, storage.read(url), name)) is not None:
                label = found
                break
        try:
            return label, _TOO_LARGE if file.size > MAX_IMAGE_BYTES else storage.read(storage.join(shard.url, file.key))
        except FileNotFoundError:
            if not os.path.islink(storage.join(shard.url, file.key)):
                raise
            return label, "it is a link to a file that is not there"

    for files in itertools.batched(shard.files, _FILES_AT_ONCE):
        fetched = map(fetch, files) if storage.is_local(shard.url) else storage.in_parallel(fetch, files)
        for file, (label, data) in zip(files, fetched):
            spool.add(file.key, posixpath.splitext(file.key)[1], label, data)


def _read_parquet(shard: Shard, labelling: Labelling | None, spool: Spool) -> None:
    with storage.opened(shard.url) as file:
        table = pq.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)
        schema = table.schema_arrow
        pictures = [field.name for field in schema if _holds_images(field.type)]
        if not pictures:
            raise InputError(f"{shard.name} has no column of image bytes. Its columns: {', '.join(schema.names)}.")
        image = next((name for name in ("image", "img", "jpg") if name in pictures), pictures[0])
        label = next((name for name in (*LABEL_NAMES, "labels") if labelling and name in schema.names), None)
        own = _class_names(schema, label)
        ours = labelling.of_names(own, shard.name) if labelling and own else None
        for row, record in enumerate(_rows(table, [image, label] if label else [image])):
            cell = record[image] if isinstance(record[image], dict) else {"bytes": record[image]}
            value = record.get(label)
            if ours is not None:
                value = ours[value] if value is not None and 0 <= value < len(ours) else None
            elif labelling:
                value = labelling.index(value, f"row {row} of {shard.name}")
            stem, suffix = posixpath.splitext(cell.get("path") or "")
            data = "the row holds no image bytes" if cell["bytes"] is None else cell["bytes"]
            spool.add(stem or str(row), suffix, value, _TOO_LARGE if len(data) > MAX_IMAGE_BYTES else data)
    _distinguish_keys(spool)


def _rows(table: pq.ParquetFile, columns: list[str]) -> Iterator[dict[Any, Any]]:
    for batch in table.iter_batches(64, columns=columns, use_threads=False):
        yield from batch.to_pylist()


def _holds_images(kind: pa.DataType) -> bool:
    if pa.types.is_struct(kind):
        return kind.get_field_index("bytes") >= 0
    return pa.types.is_binary(kind) or pa.types.is_large_binary(kind) or pa.types.is_binary_view(kind)


def _class_names(schema: pa.Schema, column: str | None) -> list[str] | None:
    """Hugging Face numbers a dataset's own classes, so label 3 of a subset is not ImageNet's class 3."""
    about = json.loads((schema.metadata or {}).get(b"huggingface", "{}"))
    return about.get("info", {}).get("features", {}).get(column, {}).get("names")
