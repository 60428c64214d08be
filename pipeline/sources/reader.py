"""The one reader of shards, for training, generating and packing.

A shard is read to its end, into a spool, before any of it is used. So a broken shard yields nothing rather than
a part, and a label may come anywhere in a tar.
"""

import gzip
import itertools
import json
import lzma
import os
import posixpath
import tarfile
import zipfile
import zlib
from dataclasses import replace
from functools import partial

import pyarrow as pa
import pyarrow.parquet as pq

from cgnc.classes import Classes
from cgnc.errors import InputError
from pipeline.io import storage
from pipeline.io.hashing import short_hash
from pipeline.sources.archives import read_archive, require_small
from pipeline.sources.discover import File, Shard, in_split
from pipeline.sources.images import MAX_IMAGE_BYTES
from pipeline.sources.label_columns import Column, Header, header_kind, read_labels
from pipeline.sources.label_search import NO_LABEL, Label, sidecar_fields, sidecar_labels
from pipeline.sources.labels import Labelling
from pipeline.sources.spool import TOO_LARGE, Spool
from pipeline.sources.table_files import cell_text

_FILES_AT_ONCE = 32
_DAMAGED = (
    tarfile.TarError,
    zipfile.BadZipFile,
    EOFError,
    zlib.error,
    gzip.BadGzipFile,
    lzma.LZMAError,
    pa.ArrowInvalid,
)


@storage.retrying
def read_shard(shard: Shard, labelling: Labelling | None) -> Spool:
    """All of a shard's images, with distinct keys, or an error that names it."""
    spool = Spool()
    try:
        {"archive": read_archive, "parquet": _read_parquet, "folder": _read_folder}[shard.kind](shard, labelling, spool)
    except _DAMAGED as error:
        raise InputError(
            f"{shard.name} is cut short or damaged, after {len(spool.entries)} images: {error}. Fetch it again."
        ) from error
    except FileNotFoundError as error:
        raise InputError(f"{shard.name} is no longer there.") from error
    spool.distinguish_keys()
    spool.entries = [entry for place, entry in enumerate(spool.entries, shard.number) if in_split(place, shard.split)]
    if shard.most:
        drawn = set(sorted((entry.key for entry in spool.entries), key=partial(short_hash, shard.name))[: shard.most])
        spool.entries = [entry for entry in spool.entries if entry.key in drawn]
    return spool


def _read_folder(shard: Shard, labelling: Labelling | None, spool: Spool) -> None:
    def fetch(file: File) -> tuple[dict[str, str], bytes | str]:
        fields: dict[str, str] = {}
        for url in file.sidecars if labelling and not labelling.file else ():
            assert labelling
            require_small((storage.info(url) or {}).get("size", 0), storage.redacted(url))
            fields |= sidecar_fields(url, storage.read(url), storage.redacted(url), labelling)
        try:
            return fields, TOO_LARGE if file.size > MAX_IMAGE_BYTES else storage.read(file.url)
        except FileNotFoundError:
            if not os.path.islink(file.url):
                raise
            return fields, "it is a link to a file that is not there"

    records = []
    for files in itertools.batched(shard.files, _FILES_AT_ONCE):
        for file, (fields, data) in zip(files, storage.for_each(shard.url, fetch, files)):
            spool.entries.append(spool.store(shard.key_of(file), posixpath.splitext(file.name)[1], data))
            records.append(fields)
    if labelling:
        listed = [file.label for file in shard.files]
        labels = sidecar_labels(records, listed, labelling, shard.name, lambda row: shard.files[row].sidecars[-1])
        spool.entries = [replace(entry, label=label) for entry, label in zip(spool.entries, labels)]


def _read_parquet(shard: Shard, labelling: Labelling | None, spool: Spool) -> None:
    with storage.opened(shard.url) as file:
        table = pq.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)
        schema = table.schema_arrow
        pictures = [field.name for field in schema if _holds_images(field.type)]
        if not pictures:
            raise InputError(f"{shard.name} has no column of image bytes. Its columns: {', '.join(schema.names)}.")
        image = next((name for name in ("image", "img", "jpg") if name in pictures), pictures[0])
        labels = _parquet_labels(table, shard.name, labelling) if labelling else None
        batches = table.iter_batches(64, columns=[image], use_threads=False)
        for row, value in enumerate(value for batch in batches for value in batch[image].to_pylist()):
            cell = value if isinstance(value, dict) else {"bytes": value}
            stem, suffix = posixpath.splitext(cell.get("path") or "")
            data = "the row holds no image bytes" if cell["bytes"] is None else cell["bytes"]
            data = TOO_LARGE if len(data) > MAX_IMAGE_BYTES else data
            spool.entries.append(spool.store(stem or str(row), suffix, data, labels[row] if labels else NO_LABEL))


def _holds_images(kind: pa.DataType) -> bool:
    if pa.types.is_struct(kind):
        return kind.get_field_index("bytes") >= 0
    return pa.types.is_binary(kind) or pa.types.is_large_binary(kind) or pa.types.is_binary_view(kind)


def _parquet_labels(table: pq.ParquetFile, name: str, labelling: Labelling) -> list[Label] | None:
    schema = table.schema_arrow
    features = json.loads((schema.metadata or {}).get(b"huggingface", "{}")).get("info", {}).get("features", {})
    columns = []
    for field in schema:
        if _holds_images(field.type) or (pa.types.is_nested(field.type) and header_kind(field.name) != Header.USUAL):
            continue
        values = table.read([field.name], use_threads=False)[field.name].to_pylist()
        feature = features.get(field.name)
        # Hugging Face numbers a dataset's own classes, so label 3 of a subset is not ImageNet's class 3.
        if own := isinstance(feature, dict) and feature.get("names"):
            meanings = dict(enumerate(_as_labels(own, labelling)))
            columns.append(Column(field.name, [meanings.get(value, "") for value in values], None, frozenset(own)))
        else:
            is_text = any(isinstance(value, str) for value in values) and labelling.classes.has_digit_names
            columns.append(Column(field.name, [*map(cell_text, values)], None if is_text else 0))
    chosen = read_labels(columns, labelling, name, lambda row: f"row {row} of {name}")
    return chosen and [Label(label, f"the Parquet column {chosen[0]}") for label in chosen[1]]


def _as_labels(names: list[str], labelling: Labelling) -> list[str]:
    """A file's own class names as cells. If most are classes of the job, the others are unknown and not an error."""
    classes = labelling.classes
    if Classes.named(names) == classes:
        return [f"#{index}" for index in range(len(names))]
    known = [name if classes.matches(name) else "" for name in names]
    return known if 2 * sum(map(bool, known)) > len(names) else names
