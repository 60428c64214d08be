"""Labels from sidecar files, folder names and lists of class names. A label is never guessed."""

import json
import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from cgnc.classes import WORDNET_ID, Classes
from cgnc.errors import InputError
from pipeline import storage

MAX_SIDECAR_BYTES = 16 << 20
SIDECARS = (".cls", ".json")
"""In order of precedence."""
LABEL_NAMES = (
    "label",
    "cls",
    "class",
    "truelabel",
    "true_label",
    "class_id",
    "label_id",
    "class_name",
    "synset",
    "wnid",
)

_NUMBER = re.compile(r"[+-]?\d{1,18}([.,]\d+)?([eE][+-]?\d{1,2})?")
_GROUPED = re.compile(r"[1-9]\d{0,2}[.,\s']\d{3}")
_UNKNOWN = ("", "na", "n/a", "nan", "null", "none", "-")
NO_LABELS = "To read the images without labels, pass --labels none."


@dataclass(frozen=True)
class Labelling:
    """How the input's labels become indices of `classes`."""

    classes: Classes
    base: int | None = None
    """The input's number for the first class, if the user gave it."""
    csv: str | None = None

    def index(self, value: Any, where: str, base: int = 0) -> int | None:
        """A number, a WordNet id or a name. `base` applies unless the user gave one. -1 and blanks are unknown."""
        text = "" if value is None else str(value).strip()
        if _GROUPED.fullmatch(text):
            raise InputError(f"{where} has the label {text!r}, which may be in thousands. Write it as plain digits.")
        if (number := as_number(text)) is not None:
            base = base if self.base is None else self.base
            if number == -1:
                return None
            if not 0 <= number - base < len(self.classes):
                raise InputError(
                    f"{where} has the label {number}, but counted from {base}, {self.classes} end at "
                    f"{len(self.classes) - 1 + base}. Check --label-base. {NO_LABELS}"
                )
            return number - base
        if text.lower() in _UNKNOWN and not self.classes.matches(text):
            return None
        try:
            return self.classes.find(text)
        except InputError as error:
            raise InputError(f"{where}: {error} {NO_LABELS}") from error

    def base_of(self, values: Iterable[Any], where: str) -> int:
        """Whether numbers that follow no convention start at 0 or at 1. Only a first or last class settles it."""
        numbers = {as_number(str(value).strip()) for value in values} - {None, -1}
        if self.base is not None or not numbers or 0 in numbers:
            return self.base or 0
        if len(self.classes) in numbers:
            return 1
        raise InputError(
            f"{where} numbers its classes, and nothing shows whether from 0 or from 1. "
            f"Pass --label-base 0 or --label-base 1. {NO_LABELS}"
        )

    def of_sidecar(self, name: str, data: bytes, where: str) -> int | None:
        try:
            text = data.decode("utf-8-sig")
            if name.lower().endswith(".cls"):
                return self.index(text, where)
            fields = json.loads(text) if text.strip() else {}
        except (UnicodeDecodeError, json.JSONDecodeError, RecursionError) as error:
            raise InputError(f"{where} cannot be read: {error}. {NO_LABELS}") from error
        found = (fields[key] for key in LABEL_NAMES if isinstance(fields, dict) and key in fields)
        return self.index(next(found, None), where)

    def of_folders(self, folders: Iterable[str], where: str, numbered: bool = True) -> dict[str, int | None]:
        """A label for each folder, from the innermost part of its path that names a class.

        A WordNet id always counts. Names and numbers count only if most folders have one: a lone `fig/`
        among holiday photos, or `01/` under a year, is no label.
        """
        paths = {folder: folder.split("/")[::-1] for folder in folders}
        names = {f: next((part for part in parts if self.classes.matches(part)), None) for f, parts in paths.items()}
        if 2 * sum(name is not None for name in names.values()) > len(paths):
            return {folder: self._of_name(name, where) for folder, name in names.items()}
        numbers = {
            f: parts[0] for f, parts in paths.items() if parts[0].isdecimal() and int(parts[0]) <= len(self.classes)
        }
        dated = any(re.fullmatch(r"(19|20)\d\d", part) for parts in paths.values() for part in parts[1:])
        if numbered and not dated and 2 * len(numbers) > len(paths):
            base = self.base_of(numbers.values(), where)
            return {folder: self.index(numbers.get(folder), where, base) for folder in paths}
        return {
            f: self._of_name(name if name and WORDNET_ID.fullmatch(name) else None, where) for f, name in names.items()
        }

    def of_names(self, names: list[str], where: str) -> list[int | None]:
        """Our index for each of the input's own class names. None for a class that the job does not have."""
        if Classes.named(names) == self.classes:
            return list(range(len(names)))
        if all(name.isdecimal() for name in names) and not all(map(self.classes.matches, names)):
            return [self.index(name, where, self.base_of(names, where)) for name in names]
        found = [self._of_name(name if self.classes.matches(name) else None, where) for name in names]
        if 2 * sum(index is not None for index in found) <= len(names):
            raise InputError(
                f"{where} is labelled with {Classes(tuple(names))}, and the job has {self.classes}. {NO_LABELS}"
            )
        return found

    def _of_name(self, name: str | None, where: str) -> int | None:
        if name is not None and len(found := self.classes.matches(name)) == 1:
            return found[0]
        return self.index(name, where)


def labelling(classes: Classes, labels: str, base: int | None) -> Labelling | None:
    """From the options --labels and --label-base."""
    return (
        None if labels == "none" else Labelling(classes, base, None if labels == "auto" else storage.absolute(labels))
    )


def as_number(text: str) -> int | None:
    """A whole number, also as spreadsheets write one: 305.0, 305,0 or 3.05E+02."""
    value = float(text.replace(",", ".")) if _NUMBER.fullmatch(text) else None
    return int(value) if value is not None and value.is_integer() else None


def read_class_names(url: str) -> tuple[str, ...]:
    names = tuple(line.strip() for line in storage.read_text(url).strip().splitlines())
    if not names or not all(names):
        raise InputError(f"{storage.redacted(url)} must have one class name on each line, and has an empty one.")
    return names
