"""Match the rows of a label file to images. The file is streamed, and only the rows of those images are kept."""

import itertools
import posixpath
import sys
import unicodedata
from collections import defaultdict
from typing import NamedTuple

from cgnc.errors import InputError
from pipeline.sources.images import is_image
from pipeline.sources.label_columns import Column, Header, header_kind, plain_header, read_labels
from pipeline.sources.labels import NO_LABELS, Labelling
from pipeline.sources.table_files import TableFile, is_file_header

_FIRST_ROWS = 200
"""From these rows it is decided which columns are worth reading."""
_NIPS_2017 = ("imageid", "truelabel")
"""Its labels start at 1."""


class TableLabels(NamedTuple):
    column: str
    labels: dict[str, int | None]
    """By the image's path."""


class NoMatch(InputError):
    """A table of labels names none of the images."""


class ImageIndex:
    """Finds an image by its path or any tail of it, with or without the suffix."""

    def __init__(self, paths: dict[str, str]) -> None:
        """`paths` leads from each image's path as a table would have it to what `find` returns."""
        self.exact = {self._plain(short): path for short, path in paths.items()}
        self.by_name: dict[str, list[str]] = defaultdict(list)
        for plain in self.exact:
            name = plain.rpartition("/")[2].casefold()
            for form in {name, posixpath.splitext(name)[0]}:
                self.by_name[form].append(plain)

    @staticmethod
    def _plain(path: str) -> str:
        return unicodedata.normalize("NFC", path.strip()).replace("\\", "/").removeprefix("./")

    def find(self, cell: str) -> list[str]:
        path = self._plain(cell)
        if path in self.exact:
            return [self.exact[path]]
        folder, _, name = path.casefold().rpartition("/")
        found = self.by_name.get(name, [])
        if folder:
            theirs = {plain: "/" + posixpath.dirname(plain).casefold() for plain in found}
            found = [
                p for p, own in theirs.items() if own == "/" or own.endswith(f"/{folder}") or f"/{folder}".endswith(own)
            ]
        return [self.exact[plain] for plain in found]


def mentions_images(table: TableFile, images: ImageIndex) -> bool:
    """Whether its first bytes name an image. This needs no layout or encoding, so a damaged table is still noticed."""
    with table.open() as file:
        start = file.read(1 << 14).replace(b"\0", b"").decode(errors="ignore")
    words = start.translate(dict.fromkeys(map(ord, ',;|"'), " ")).split()
    return any(images.find(word) for word in words if not word.isdecimal())


def read_table(table: TableFile, images: ImageIndex, labelling: Labelling) -> TableLabels | None:
    """The label of each image that the table lists. None if it has no column of files or none of labels."""
    first = list(itertools.islice(table.rows(), _FIRST_ROWS))
    samples: dict[str, list[str]] = defaultdict(list)
    for _, cells in first:
        for header, cell in cells.items():
            samples[header].append(cell.strip())
    wanted = [header for header, cells in samples.items() if _may_hold_labels(header, cells, labelling)]
    candidates = _file_columns(samples, images)
    if not candidates or not wanted:
        return None
    key = candidates[0] if len(candidates) == 1 else _best_file_column(table, candidates, images)
    wanted = [header for header in wanted if header != key]

    lines, paths = [], []
    columns: dict[str, list[str]] = {header: [] for header in wanted}
    ends: dict[str, set[str]] = defaultdict(set)
    for line, cells in table.rows():
        if found := images.find(name := cells.get(key, "")):
            if len(found) > 1:
                raise InputError(
                    f"{table.name}, line {line} names {name!r}, which may be {found[0]} or {found[1]}. "
                    "Write its whole path."
                )
            lines.append(line)
            paths.append(found[0])
        for header, kept in columns.items():
            if found:
                kept.append(sys.intern(cells.get(header, "")))
            elif (cell := cells.get(header, "").strip().removesuffix(".0")) in ("0", str(len(labelling.classes))):
                ends[header].add(cell)
    if not paths:
        raise NoMatch(
            f"{table.name} names none of the images: it has {next(filter(None, samples[key]), '')!r}, and they "
            f"have names such as {next(iter(images.exact))!r}. {NO_LABELS}"
        )

    def column(header: str) -> Column:
        is_nips = (plain_header(key), plain_header(header)) == _NIPS_2017
        return Column(header, columns[header], 1 if is_nips else None, frozenset(ends[header]))

    chosen = read_labels([*map(column, wanted)], labelling, table.name, lambda row: f"{table.name}, line {lines[row]}")
    if chosen is None or _lists_classes(
        samples[key], [cells for name, cells in samples.items() if name != key], labelling
    ):
        return None
    labels: dict[str, int | None] = {}
    for line, path, label in zip(lines, paths, chosen[1]):
        if labels.setdefault(path, label) != label:
            raise InputError(f"{table.name}, line {line} gives {path!r} a second, different label.")
    return TableLabels(chosen[0], labels)


def _lists_classes(keys: list[str], others: list[list[str]], labelling: Labelling) -> bool:
    """A table of each class's number and name is not about images, though they too may be called 0, 1 and 2."""
    return len(keys) > 2 and any(
        all(key.isdecimal() and int(key) - base in labelling.classes.matches(name) for key, name in zip(keys, names))
        for names in others
        for base in (0, 1)
    )


def _may_hold_labels(header: str, cells: list[str], labelling: Labelling) -> bool:
    return (
        labelling.column is not None
        or (header_kind(header) != Header.SILENT and any(cells))
        or header_kind(header) == Header.USUAL
        or any(labelling.classes.matches(cell) or labelling.classes.matches(cell[:9]) for cell in cells)
    )


def _file_columns(samples: dict[str, list[str]], images: ImageIndex) -> list[str]:
    """The columns that may name the files. Bare numbers may be row numbers, so they are the last resort."""
    named = [
        header
        for header, cells in samples.items()
        if any(is_image(cell) and "://" not in cell for cell in cells)
        or any(images.find(cell) for cell in cells if not cell.isdecimal())
    ]
    named = [header for header in named if header_kind(header) != Header.USUAL]
    headed = [header for header in samples if is_file_header(header)]
    numbered = [header for header, cells in samples.items() if any(map(images.find, cells))]
    return named or headed or [header for header in numbered if header_kind(header) == Header.SILENT]


def _best_file_column(table: TableFile, candidates: list[str], images: ImageIndex) -> str:
    lines: dict[str, dict[str, int]] = {header: {} for header in candidates}
    for line, cells in table.rows():
        for header, own in lines.items():
            own.update(dict.fromkeys(images.find(cells.get(header, ""))[:1], line))
    evidence = {header: (len(own), is_file_header(header)) for header, own in lines.items()}
    best = [header for header in candidates if evidence[header] == max(evidence.values())]
    if any(lines[header] != lines[best[0]] for header in best):
        raise InputError(
            f"In {table.name}, {' and '.join(map(repr, best))} both name the images, in different rows. "
            f"Delete the one that does not go with the labels. {NO_LABELS}"
        )
    return best[0]
