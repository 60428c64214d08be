"""The rows of a label file, as text and one at a time, whatever its format."""

import csv
import io
import itertools
import json
import posixpath
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import IO, Any

import pyarrow as pa
import pyarrow.parquet as pq

from cgnc.errors import InputError
from pipeline.sources.images import is_image
from pipeline.sources.label_columns import Header, header_kind, plain_header

UNREAD_SUFFIXES = (".xlsx", ".xls", ".ods", ".mat", ".npy", ".pkl")
"""Formats that people keep labels in, and that are named as left."""
MAX_TABLE_BYTES = 1 << 30
MAX_JSON_BYTES = 16 << 20
"""A JSON file is held whole. Larger tables are JSON Lines."""
_MAX_LINE = 1 << 20
_HEADER_WITHIN_ROWS = 20
_FILE_HEADER = re.compile(r"(file|image|img|photo|picture)s?(name|path|id|file(name)?)?|(rel)?path|fname|id|name|key")

Row = tuple[int, dict[str, str]]
"""Its line, and its cells by header."""


def is_file_header(header: str) -> bool:
    return bool(_FILE_HEADER.fullmatch(plain_header(header)))


def cell_text(value: Any) -> str:
    """A list of one label is that label."""
    if isinstance(value, list) and len(value) <= 1:
        value = next(iter(value), None)
    return "" if value is None else str(value)


@dataclass(frozen=True)
class TableFile:
    name: str
    size: int
    open: Callable[[], AbstractContextManager[IO[bytes]]]

    def rows(self) -> Iterator[Row]:
        suffix = posixpath.splitext(self.name)[1].lower()
        limit = MAX_JSON_BYTES if suffix == ".json" else MAX_TABLE_BYTES
        if self.size > limit:
            raise InputError(f"{self.name} is larger than the limit of {limit >> 20} MiB for such a label file.")
        try:
            with self.open() as file:
                yield from _READERS.get(suffix, _text_rows)(file)
        except UnicodeDecodeError as error:
            raise InputError(f"{self.name} is not UTF-8 text. Save it as UTF-8.") from error
        except (ValueError, RecursionError, pa.ArrowException) as error:
            raise InputError(f"{self.name} cannot be read: {error}.") from error


def _record(fields: Any) -> dict[str, str]:
    return {name: cell_text(value) for name, value in fields.items()} if isinstance(fields, dict) else {}


def _parquet_rows(file: IO[bytes]) -> Iterator[Row]:
    batches = pq.ParquetFile(file).iter_batches(1024, use_threads=False)
    return enumerate((_record(row) for batch in batches for row in batch.to_pylist()), 1)


def _json_rows(file: IO[bytes]) -> Iterator[Row]:
    """A list of records, or an object from each file's name to its label or its record."""
    content = json.load(file)
    if isinstance(content, dict):
        content = [{"file": name} | (own if isinstance(own, dict) else {"label": own}) for name, own in content.items()]
    return enumerate(map(_record, content if isinstance(content, list) else []), 1)


def _jsonl_rows(file: IO[bytes]) -> Iterator[Row]:
    for number, line in enumerate(_lines(file), 1):
        try:
            yield number, _record(json.loads(line.strip() or "{}"))
        except json.JSONDecodeError as error:
            raise ValueError(f"line {number} is not JSON ({error.msg})") from error


def _lines(file: IO[bytes]) -> Iterator[str]:
    with io.TextIOWrapper(file, "utf-8-sig") as text:
        while line := text.readline(_MAX_LINE):
            if len(line) == _MAX_LINE:
                raise ValueError(f"a line is longer than the limit of {_MAX_LINE:,} characters")
            yield line


def _text_rows(file: IO[bytes]) -> Iterator[Row]:
    lines = _lines(file)
    head = list(itertools.islice(lines, _HEADER_WITHIN_ROWS))
    delimiter, header_line, header = _layout(head)
    for line, cells in _split(itertools.chain(head, lines), delimiter):
        if line > header_line and cells != header:  # Files that were joined repeat their header.
            yield line, dict(zip(header, cells))


def _layout(head: list[str]) -> tuple[str, int, list[str]]:
    """The delimiter, the header's line and the header. A list with no header gets one, on line 0."""
    # The width that most lines have. Titles and blank lines above the header do not count.
    widths = {d: sorted(len(row) for row in csv.reader(filter(str.strip, head), delimiter=d)) for d in "\t;|,"}
    usual = {delimiter: own[len(own) // 2] if own else 0 for delimiter, own in widths.items()}
    best = max(usual, key=lambda delimiter: usual[delimiter]) if max(usual.values()) > 1 else " "
    for delimiter in dict.fromkeys([best, *usual]):
        for number, line in enumerate(head, 1):
            cells = _cells(line, delimiter)
            if any(map(is_image, cells)):
                break
            if len(cells) > 1 and any(map(is_file_header, cells)):
                return delimiter, number, cells
    number, cells = next(((n, cells) for n, line in enumerate(head, 1) if any(cells := _cells(line, best))), (0, []))
    if not any(map(is_image, cells)) and any(header_kind(cell) != Header.SILENT for cell in cells):
        return best, number, cells
    # As in `val.txt` of Caffe and Tiny ImageNet: the file, then its class, then anything else.
    return best, 0, ["file", "label", *(f"column {number}" for number in range(3, len(cells) + 1))]


def _cells(line: str, delimiter: str) -> list[str]:
    if delimiter != " ":
        return next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
    # Both a file's name and a class's name may have spaces in them.
    words = line.split()
    end = next((number for number, word in enumerate(words, 1) if is_image(word)), 1)
    return [" ".join(words[:end]), " ".join(words[end:])]


def _split(lines: Iterable[str], delimiter: str) -> Iterator[tuple[int, list[str]]]:
    if delimiter == " ":
        yield from ((number, _cells(line, delimiter)) for number, line in enumerate(lines, 1))
        return
    # An open quote would take the rest of the file for one cell. The added line shows whether it did.
    end = "\0end"
    reader = csv.reader(itertools.chain(lines, [end]), delimiter=delimiter, skipinitialspace=True)
    line = 1
    try:
        for cells in reader:
            if cells == [end]:
                return
            if reader.line_num > line and _holds_rows(cells, delimiter, end):
                break
            yield line, cells
            line = reader.line_num + 1
    except csv.Error:
        pass
    raise ValueError(f"line {line} opens a quote that it does not close")


def _holds_rows(cells: list[str], delimiter: str, end: str) -> bool:
    """Whether a cell of several lines has swallowed rows, as it does between two stray quotes."""
    later = [line for cell in cells for line in cell.split("\n")[1:]]
    return any(line == end or (delimiter in line and any(map(is_image, line.split(delimiter)))) for line in later)


_READERS: dict[str, Callable[[IO[bytes]], Iterator[Row]]] = {
    ".csv": _text_rows,
    ".tsv": _text_rows,
    ".txt": _text_rows,
    ".json": _json_rows,
    ".jsonl": _jsonl_rows,
    ".ndjson": _jsonl_rows,
    ".parquet": _parquet_rows,
}
TABLE_SUFFIXES = tuple(_READERS)
