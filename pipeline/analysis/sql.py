"""`sql`: DuckDB over a dataset's tables."""

import glob
import os
import tempfile

import duckdb
import pyarrow as pa

from cgnc.errors import InputError
from pipeline.dataset.layout import Dataset
from pipeline.dataset.names import EMPTY
from pipeline.io import escaping, storage

_MEMORY_LIMIT = "1GB"


def sql(dataset: storage.Location, query: str) -> pa.Table:
    """Run `query` over the views sources, samples, transfers, skipped, classes and generators.

    The views have no `image` column, so that no query reads image bytes by accident.
    """
    opened = Dataset.open(dataset)
    opened.warn_if_incomplete()
    return query_table(opened, query)


def query_table(opened: Dataset, query: str) -> pa.Table:
    with connect(opened) as database:
        names = opened.plan.class_names
        database.register("classes", pa.table({"class": range(len(names)), "name": names}))
        database.register("generators", generator_table(opened))
        named = [table for table in opened.tables if table in query.lower()]
        for table, schema in opened.tables.items():
            # A view reads its files' list as it is made, which takes long on a large dataset.
            if table in named or not named:
                columns = ", ".join(name for name in schema.names if name != "image")
                database.execute(f"CREATE VIEW {table} AS SELECT {columns} FROM {scan(opened, table)}")
        try:
            result = database.sql(query)
            return pa.table({}) if result is None else result.to_arrow_table()
        except duckdb.Error as error:
            raise InputError(storage.redacted(str(error))) from error


def connect(*datasets: Dataset, bounded: bool = False) -> duckdb.DuckDBPyConnection:
    """A database that reads remote files through fsspec, and never fetches an extension."""
    config: dict[str, str | bool | int | float | list[str]] = {
        "autoinstall_known_extensions": False,
        "autoload_known_extensions": False,
        "enable_external_file_cache": False,
        "temp_directory": os.path.join(tempfile.gettempdir(), f"cgnc-duckdb-{os.getpid()}"),
    }
    database = duckdb.connect(
        config=config | ({"memory_limit": _MEMORY_LIMIT, "preserve_insertion_order": False} if bounded else {})
    )
    database.execute("SET enable_progress_bar = false")
    remote = {one.url.partition("://")[0]: one.url for one in datasets if not storage.is_local(one.url)}
    for url in remote.values():
        # Read-ahead would fetch the image bytes that lie between the small columns.
        options = {"default_cache_type": "none"} if url.startswith("s3") else {}
        database.register_filesystem(storage.locate(url, **options)[0])
    return database


def scan(dataset: Dataset, table: str, names: list[str] | None = None) -> str:
    """SQL that reads these files of a table, or all of them."""
    folder = glob.escape(storage.join(dataset.url, table))
    files = ", ".join(
        escaping.sql(f"{folder}/{name}.parquet") for name in (["*"] if names is None else names or [EMPTY])
    )
    # A folder named eps=8 must not overwrite the column.
    return f"read_parquet([{files}], hive_partitioning = false)"


def generator_table(dataset: Dataset) -> pa.Table:
    records = dataset.plan.distinct_generators()
    columns = {"generator": "name", "kind": "kind", "hash": "hash", "parent": "parent"}
    return pa.table(
        {name: pa.array([getattr(r, field) for r in records], pa.string()) for name, field in columns.items()}
        | {"addition": pa.array([record.addition for record in records], pa.int32())}
    )
