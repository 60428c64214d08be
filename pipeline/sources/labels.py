"""What one label means: a number, a WordNet id, a class name or a folder's name. A label is never guessed."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property

from cgnc.classes import WORDNET_ID, Classes
from cgnc.errors import InputError
from pipeline.io import escaping, storage
from schemas.configs import LabelOptions

_NUMBER = re.compile(r"[+-]?\d{1,18}([.,]\d+)?([eE][+-]?\d{1,2})?")
_GROUPED = re.compile(r"[1-9]\d{0,2}[.,\s']\d{3}")
_UNKNOWN = ("", "na", "n/a", "nan", "null", "none", "-")
NO_LABELS = "To read the images without labels, pass --labels none."


class AmbiguousLabels(InputError):
    """The labels can be read in more than one way."""


@dataclass(frozen=True)
class Labelling:
    """How the input's labels become indices of `classes`."""

    classes: Classes
    base: int | None = None
    """The input's number for the first class, if the user gave it."""
    file: str | None = None
    """The label file that the user named."""
    column: str | None = None
    """The label column that the user named."""

    def is_unknown(self, text: str) -> bool:
        return (text.lower() in _UNKNOWN or as_number(text) == -1) and not self.classes.matches(text)

    def by_number(self, text: str, where: str, base: int) -> int:
        if _GROUPED.fullmatch(text):
            raise InputError(f"{where} has the label {text!r}, which may be in thousands. Write it as plain digits.")
        number = as_number(text)
        if number is None:
            return self.by_name(text, where)
        if not 0 <= number - base < len(self.classes):
            raise InputError(
                f"{where} has the label {number}, but counted from {base}, {self.classes} end at "
                f"{len(self.classes) - 1 + base}. Check --label-base. {NO_LABELS}"
            )
        return number - base

    def by_name(self, text: str, where: str) -> int:
        try:
            return self.classes.find(text)
        except InputError as error:
            raise InputError(f"{where}: {error} {NO_LABELS}") from error

    def first_number(self, values: Iterable[str], where: str) -> int:
        """Whether numbers that follow no convention start at 0 or at 1. Only a first or last class settles it."""
        numbers = {as_number(value) for value in values} - {None, -1}
        if self.base is not None or not numbers or 0 in numbers:
            return self.base or 0
        if len(self.classes) in numbers:
            return 1
        raise AmbiguousLabels(
            f"{where} numbers its classes, and nothing shows whether from 0 or from 1. "
            f"Pass --label-base 0 or --label-base 1. {NO_LABELS}"
        )

    def label_named_folders(self, folders: Iterable[str], where: str) -> dict[str, int]:
        """The label of each folder that has one, from the innermost part of its path that names a class.

        A WordNet id always counts. Names count only if most folders have one: a lone `fig/` among holiday
        photos is no label.
        """
        names = {folder: next(filter(None, map(self._name_in, folder.split("/")[::-1])), None) for folder in folders}
        most = 2 * sum(name is not None for name in names.values()) > len(names)
        return {
            folder: self.by_name(name, where)
            for folder, name in names.items()
            if name and (most or WORDNET_ID.fullmatch(name))
        }

    def label_numbered_folders(self, folders: list[str], where: str) -> dict[str, int]:
        """Numbers count only if most folders have one. `01/` under a year is no label."""
        paths = {folder: folder.split("/") for folder in folders}
        numbers = {
            folder: parts[-1]
            for folder, parts in paths.items()
            if parts[-1].isdecimal() and int(parts[-1]) <= len(self.classes)
        }
        dated = any(re.fullmatch(r"(19|20)\d\d", part) for parts in paths.values() for part in parts[:-1])
        if dated or 2 * len(numbers) <= len(paths):
            return {}
        base = self.first_number(numbers.values(), where)
        return {folder: self.by_number(number, where, base) for folder, number in numbers.items()}

    def _name_in(self, folder: str) -> str | None:
        """The class that a folder's name holds, also as in n02085620-Chihuahua, 003.tiger_shark or our own export."""
        if folder in self._exported:
            return f"#{self._exported[folder]}"
        forms = [folder, re.sub(r"^(n\d{8})[ ._-].*", r"\1", folder), re.sub(r"^\d+[ ._-]+(?=\D)", "", folder)]
        return next((form for form in forms if self.classes.matches(form)), None)

    @cached_property
    def _exported(self) -> dict[str, int]:
        return {class_folder(index, self.classes.names): index for index in range(len(self.classes))}


def labelling(classes: Classes, options: LabelOptions) -> Labelling | None:
    """None under --labels none."""
    if options.labels == "none":
        return None
    file = None if options.labels == "auto" else storage.absolute(options.labels)
    return Labelling(classes, options.label_base, file, options.label_column)


def class_folder(label: int, names: tuple[str, ...] | list[str]) -> str:
    """What an exported image folder calls a class. The number keeps the folders in the classes' order."""
    return f"{label:0{len(str(len(names) - 1))}d}_{escaping.file_name(names[label])}"


def is_numeric(text: str) -> bool:
    return as_number(text) is not None or bool(_GROUPED.fullmatch(text))


def as_number(text: str) -> int | None:
    """A whole number, also as spreadsheets write one: 305.0, 305,0 or 3.05E+02."""
    value = float(text.replace(",", ".")) if _NUMBER.fullmatch(text) else None
    return int(value) if value is not None and value.is_integer() else None


def read_class_names(url: str) -> tuple[str, ...]:
    names = tuple(line.strip() for line in storage.read_text(url).strip().splitlines())
    if not names or not all(names):
        raise InputError(f"{storage.redacted(url)} must have one class name on each line, and has an empty one.")
    return names
