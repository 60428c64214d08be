"""One Parquet file of a dataset: built on local disk in bounded memory, then published whole."""

import hashlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from pipeline.io import storage

DIGEST = "cgnc.digest"
_IMAGE_ROWS_PER_GROUP = 100


class RowDigest:
    """A hash of a file's rows, kept in its footer so that `verify` notices any change to them."""

    def __init__(self) -> None:
        self._sha = hashlib.sha256()

    def update(self, rows: pa.Table | pa.RecordBatch) -> None:
        values = rows.drop_columns([name for name in rows.schema.names if name == "image"]).to_pylist()
        images = rows["image"] if "image" in rows.schema.names else [None] * len(rows)
        for row, image in zip(values, images):
            self._sha.update(repr(list(row.values())).encode())
            if image is not None:
                self._sha.update(image["bytes"].as_buffer())

    def __str__(self) -> str:
        return self._sha.hexdigest()[:16]


def writer_options(schema: pa.Schema) -> dict[str, Any]:
    # Encoded images do not compress, and their minimum and maximum would only swell the footer.
    small = [name for name in schema.names if name != "image"]
    return {"compression": dict.fromkeys(small, "zstd"), "use_dictionary": small, "write_statistics": small}


def publish_table(url: str, schema: pa.Schema, chunks: Iterable[dict[str, Any]], draft: Path) -> Path:
    """Write chunks of columns to `draft` and publish it. Returns a local copy of what is then stored at `url`.

    If another worker published first, its file stands, and later tables are made from that one and not from ours.
    """
    digest = RowDigest()
    with pq.ParquetWriter(draft, schema, **writer_options(schema)) as writer:
        for columns in chunks:
            rows = pa.table(columns, schema)
            digest.update(rows)
            if len(rows):
                writer.write_table(rows, _IMAGE_ROWS_PER_GROUP if "image" in schema.names else None)
        writer.add_key_value_metadata({DIGEST: str(digest)})
    ours = storage.publish(url, draft, replace=False)
    return draft if ours and not storage.is_local(url) else storage.local_copy(url, draft)


def image_cells(images: list[bytes], names: list[str]) -> pa.StructArray:
    paths = [f"{name}.webp" for name in names]
    return pa.StructArray.from_arrays([pa.array(images, pa.binary()), pa.array(paths, pa.string())], ["bytes", "path"])


def image_bytes(rows: pa.Table | pa.RecordBatch) -> list[bytes]:
    return [cell["bytes"].as_py() for cell in rows["image"]]


def batches(path: Path, rows: int) -> Iterator[pa.RecordBatch]:
    """Read a local file without holding more than a batch of it."""
    with pq.ParquetFile(path, pre_buffer=False) as file:
        yield from file.iter_batches(rows, use_threads=False)


@storage.retrying
def read_table(url: str, columns: list[str] | None = None, group: int | None = None) -> pa.Table:
    """A stored file, or one row group of it. Only the bytes of `columns` are fetched."""
    with storage.opened(url, cache_type="none") as raw:
        file = pq.ParquetFile(raw, pre_buffer=False)
        groups = range(file.num_row_groups) if group is None else [group]
        return file.read_row_groups(groups, columns, use_threads=False)


def read_column(url: str, column: str) -> list[Any]:
    return read_table(url, [column])[column].to_pylist()
