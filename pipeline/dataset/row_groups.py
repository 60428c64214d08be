"""Row groups as the pieces of a shuffle: small enough that a window of them spans many files and sources."""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import pyarrow.parquet as pq

from pipeline import storage
from pipeline.dataset.layout import Dataset, footer


class RowGroup(NamedTuple):
    table: str
    unit: str
    url: str
    number: int
    first: int
    """Position of its first row in the file."""
    rows: int
    labelled: int
    """How many of its rows have a label."""

    @storage.retrying
    def read(self, columns: list[str] | None = None) -> list[dict[str, Any]]:
        with storage.opened(self.url, cache_type="none") as file:
            return (
                pq.ParquetFile(file, pre_buffer=False)
                .read_row_group(self.number, columns, use_threads=False)
                .to_pylist()
            )


def row_groups(dataset: Dataset, tables: Sequence[str]) -> list[RowGroup]:
    """Of `samples` or `sources`, in a fixed order, from the footers alone."""

    def of_file(table: str, unit: str) -> list[RowGroup]:
        meta = footer(url := dataset.file(table, unit))
        label = [meta.schema.column(column).path for column in range(meta.num_columns)].index("label")
        groups = [*map(meta.row_group, range(meta.num_row_groups))]
        firsts = itertools.accumulate((group.num_rows for group in groups), initial=0)
        return [
            RowGroup(
                table,
                unit,
                url,
                number,
                first,
                group.num_rows,
                group.num_rows - group.column(label).statistics.null_count,
            )
            for number, (group, first) in enumerate(zip(groups, firsts))
        ]

    files = [(table, unit) for table in tables for unit in dataset.names(table)]
    return [group for groups in storage.in_parallel(lambda file: of_file(*file), files) for group in groups]
