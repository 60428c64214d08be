"""Row groups as the pieces of a shuffle: small enough that a window of them spans many files and sources."""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import pyarrow.parquet as pq

from pipeline.dataset.layout import Dataset, footer
from pipeline.io import storage
from pipeline.sources.images import Pixels, decode_stored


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


def row_groups(dataset: Dataset, tables: Sequence[str], units: Sequence[str] | None = None) -> list[RowGroup]:
    """Of `samples` or `sources`, in a fixed order, from the footers alone. By default, of all units."""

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

    files = [(table, unit) for table in tables for unit in (dataset.names(table) if units is None else units)]
    return [group for groups in storage.in_parallel(lambda file: of_file(*file), files) for group in groups]


@storage.retrying
def read_column(url: str, column: str) -> list[Any]:
    with storage.opened(url, cache_type="none") as file:
        return pq.ParquetFile(file).read([column], use_threads=False)[column].to_pylist()


def images_where(dataset: Dataset, table: str, units: list[str], column: str, wanted: set[str]) -> dict[str, Pixels]:
    """Reads only the row groups that hold one of `wanted`."""
    found: dict[str, Pixels] = {}
    for unit in units:
        with storage.opened(dataset.file(table, unit), cache_type="none") as raw:
            file = pq.ParquetFile(raw)
            for group in range(file.num_row_groups):
                ids = file.read_row_group(group, [column])[column].to_pylist()
                if wanted.intersection(ids):
                    cells = file.read_row_group(group, ["image"])["image"]
                    found |= {
                        one: decode_stored(cell["bytes"].as_py()) for one, cell in zip(ids, cells) if one in wanted
                    }
    return found
