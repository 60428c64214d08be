"""Which of several columns holds the labels.

Label files, Parquet shards and the `.cls` and `.json` files beside images all come here as columns of text. The
choice rests on what the cells hold, and then on the headers. Where two readings remain, the input is refused.
"""

import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from enum import IntEnum

from cgnc.classes import Classes
from cgnc.errors import InputError, did_you_mean
from pipeline.sources.labels import NO_LABELS, AmbiguousLabels, Labelling, as_number, is_numeric

_USUAL_HEADER = re.compile(r"(true|gt)?(labels?|cls|class|category|synset|wnid)(id|idx|index|name)?|groundtruth")
_LIKELY_HEADER = re.compile(r".*(label|class|categor).*|target|y")
_OTHER_CLASS_HEADER = re.compile(r".*(target.|.target|pred(?!ictionstring)|nois|adv|pseudo).*")
_BOXES = re.compile(r"(n\d{8})( -?\d+){4}( .*)?")
"""Kaggle's ImageNet tables follow each class with the corners of a box."""


class Header(IntEnum):
    """What a column's header says of it, from the most telling to the least."""

    USUAL = 0
    LIKELY = 1
    SILENT = 2
    OTHER_CLASS = 3
    """A class that is not the true one, such as an attack's target or a prediction."""


@dataclass(frozen=True)
class Column:
    header: str
    cells: list[str]
    first_number: int | None = None
    """The number of the first class, where the format fixes it."""
    numbers_seen: frozenset[str] = frozenset()
    """Numbers in the table's other rows, which may show where its numbering starts."""


def plain_header(header: str) -> str:
    return re.sub(r"[\W_]", "", header.lower())


def header_kind(header: str) -> Header:
    patterns = {Header.OTHER_CLASS: _OTHER_CLASS_HEADER, Header.USUAL: _USUAL_HEADER, Header.LIKELY: _LIKELY_HEADER}
    return next((kind for kind, pattern in patterns.items() if pattern.fullmatch(plain_header(header))), Header.SILENT)


def read_labels(
    columns: list[Column], labelling: Labelling, table: str, row: Callable[[int], str]
) -> tuple[str, list[int | None]] | None:
    """The header of the label column and each row's label, or None if no column holds labels.

    `table` and `row` name the table and one of its rows, for error messages.
    """
    candidates = [_Candidate(column, labelling) for column in columns]
    if labelling.column:
        named = [one for one in candidates if plain_header(one.header) == plain_header(labelling.column)]
        if not named:
            close = did_you_mean(labelling.column, [one.header for one in candidates])
            raise InputError(f"{table} has no column {labelling.column!r}.{close}")
        return named[0].header, named[0].labels(table, row)

    if any(one.kind != Header.SILENT and one.header.lower() != "target" for one in candidates):
        # Alone, `target` is what Kaggle calls the label. Beside a label, it is an attack's.
        candidates = [one for one in candidates if one.header.lower() != "target"]
    names, numbers, foreign = (_most_telling(candidates, holds) for holds in ("names", "numbers", "other text"))
    if not (chosen := _names_or_numbers(names, numbers, foreign, table)):
        if doubtful := [one.header for one in candidates if one.kind == Header.OTHER_CLASS and one.holds == "names"]:
            raise _ambiguous(table, doubtful, "may not be the true classes")
        if foreign and foreign[0].kind == Header.USUAL:
            own = Classes(tuple(foreign[0].values))
            raise InputError(f"{table} is labelled with {own}, and the job has {labelling.classes}. {NO_LABELS}")
        return None
    readings = [one.labels(table, row) for one in chosen]
    merged = [{label for label in labels if label is not None} for labels in zip(*readings)]
    if any(len(labels) > 1 for labels in merged):
        raise _ambiguous(table, [one.header for one in chosen], "disagree")
    return chosen[0].header, [next(iter(labels), None) for labels in merged]


class _Candidate:
    """A column, with what its cells turn out to hold."""

    def __init__(self, column: Column, labelling: Labelling) -> None:
        self.column, self.labelling = column, labelling
        self.header, self.kind = column.header, header_kind(column.header)
        self.first_number = column.first_number if labelling.base is None else labelling.base
        cleaned = {cell: _BOXES.sub(r"\1", cell.strip()) for cell in dict.fromkeys(column.cells)}
        cleaned = {cell: "" if labelling.is_unknown(text) else text for cell, text in cleaned.items()}
        self.cells = [cleaned[cell] for cell in column.cells]
        self.values = [text for text in dict.fromkeys(cleaned.values()) if text]
        self.holds = self._what_it_holds()

    def _what_it_holds(self) -> str:
        classes = self.labelling.classes
        if not self.values:
            return "nothing"
        if _most(map(is_numeric, self.values)):
            if self.kind == Header.SILENT:  # Such as a width or a row number.
                return "nothing"
            # Classes may have digits for names. A format with a numbering of its own still means indices.
            is_named = self.first_number is None and all(classes.matches(str(as_number(v))) for v in self.values)
            return "names" if is_named else "numbers"
        named = _most(bool(classes.matches(value)) for value in self.values)
        return "names" if named else "nothing" if self.kind == Header.SILENT else "other text"

    def labels(self, table: str, row: Callable[[int], str]) -> list[int | None]:
        labelling, by_name = self.labelling, self.holds == "names"
        base = self.first_number
        if base is None:
            base = 0 if by_name else labelling.first_number([*self.values, *self.column.numbers_seen], table)
        known: dict[str, int | None] = {"": None}
        for number, cell in enumerate(self.cells):
            if cell not in known:
                name = cell if as_number(cell) is None else str(as_number(cell))
                named = by_name and labelling.classes.matches(name)
                known[cell] = (
                    labelling.by_name(name, row(number)) if named else labelling.by_number(cell, row(number), base)
                )
        return [known[cell] for cell in self.cells]

    def pairs_with(self, other: _Candidate) -> set[tuple[str, str]]:
        return {pair for pair in zip(self.cells, other.cells) if all(pair)}

    def is_one_to_one_with(self, other: _Candidate) -> bool:
        pairs = self.pairs_with(other)
        return bool(pairs) and len(pairs) == len(dict(pairs)) == len({theirs for _, theirs in pairs})


def _most(truths: Iterable[bool]) -> bool:
    found = list(truths)
    return 2 * sum(found) > len(found)


def _most_telling(candidates: list[_Candidate], holds: str) -> list[_Candidate]:
    own = [one for one in candidates if one.holds == holds and one.kind != Header.OTHER_CLASS]
    return [one for one in own if one.kind == min(other.kind for other in own)]


def _names_or_numbers(
    names: list[_Candidate], numbers: list[_Candidate], foreign: list[_Candidate], table: str
) -> list[_Candidate]:
    """A table's numbers are often its own, so names that go with them decide what they mean."""
    if not numbers:
        return [] if names and foreign and names[0].kind == Header.SILENT > foreign[0].kind else names
    number = numbers[0]
    for text in [*names, *foreign]:
        pairs = [(as_number(own), name) for own, name in number.pairs_with(text)]
        for base in (0, 1):
            agreeing = sum(
                own is not None and own - base in text.labelling.classes.matches(name) for own, name in pairs
            )
            if pairs and agreeing >= 0.9 * len(pairs):  # They are the job's numbers, which also tell two cranes apart.
                number.first_number = base
                return [number]
    if names and not number.pairs_with(names[0]):  # Some rows have a number, and the others a name.
        return numbers + names
    if names and number.is_one_to_one_with(names[0]):
        return names
    rivals = [one for one in names if one.kind <= number.kind]
    rivals += [one for one in foreign if number.is_one_to_one_with(one)]
    if rivals:
        raise _ambiguous(table, [number.header, rivals[0].header], "do not name the same classes of the job")
    return numbers


def _ambiguous(table: str, headers: list[str], problem: str) -> AmbiguousLabels:
    return AmbiguousLabels(
        f"In {table}, the labels in {' and '.join(map(repr, headers))} {problem}. "
        f"Name the right column with --label-column. {NO_LABELS}"
    )
