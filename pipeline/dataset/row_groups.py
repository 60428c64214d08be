"""Row groups as the pieces of a shuffle: small enough that a window of them spans many files and sources."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from pipeline.dataset.files import read_table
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

    def read(self, columns: list[str] | None = None) -> list[dict[str, Any]]:
        return read_table(self.url, columns, self.number).to_pylist()


def row_groups(dataset: Dataset, tables: Sequence[str], units: Sequence[str] | None = None) -> list[RowGroup]:
    """List the row groups of `samples` or `sources` in a fixed order, from the footers of `units` or of all."""

    def groups_in_file(table: str, unit: str) -> list[RowGroup]:
        meta = footer(url := dataset.file(table, unit))
        label = [meta.schema.column(column).path for column in range(meta.num_columns)].index("label")
        found, first = [], 0
        for number, group in enumerate(map(meta.row_group, range(meta.num_row_groups))):
            labelled = group.num_rows - group.column(label).statistics.null_count
            found.append(RowGroup(table, unit, url, number, first, group.num_rows, labelled))
            first += group.num_rows
        return found

    files = [(table, unit) for table in tables for unit in (dataset.names(table) if units is None else units)]
    return [group for groups in storage.in_parallel(lambda file: groups_in_file(*file), files) for group in groups]


def images_where(dataset: Dataset, table: str, units: list[str], column: str, wanted: set[str]) -> dict[str, Pixels]:
    """The images of the rows whose `column` is one of `wanted`. Only the row groups that hold one are read."""
    groups = (
        one for one in row_groups(dataset, [table], units) if any(row[column] in wanted for row in one.read([column]))
    )
    rows = (row for group in groups for row in group.read([column, "image"]))
    return {row[column]: decode_stored(row["image"]["bytes"]) for row in rows if row[column] in wanted}
