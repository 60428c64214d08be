"""Labels from a CSV file beside the images, such as NIPS-2017's."""

import csv
import io
import posixpath
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterator

from cgnc.errors import InputError
from pipeline import storage
from pipeline.sources.labels import LABEL_NAMES, NO_LABELS, Labelling

MAX_CSV_BYTES = 1 << 30
_FILE_COLUMNS = (
    "filename",
    "file",
    "filepath",
    "path",
    "imagepath",
    "image",
    "imagename",
    "imageid",
    "img",
    "id",
    "name",
)
_LABEL_COLUMNS = ("truelabel", *(name.replace("_", "") for name in LABEL_NAMES), "labels", "category", "classindex")
_HEADER_WITHIN_ROWS = 20


def read_labels(url: str, keys: list[str], labelling: Labelling, required: bool) -> dict[str, int | None] | None:
    """The label of each of `keys` that the file lists. None if it is some other table and not `required`."""
    name = storage.redacted(url)
    if (storage.info(url) or {}).get("size", 0) > MAX_CSV_BYTES:
        raise InputError(f"{name} is larger than the limit of {MAX_CSV_BYTES >> 20} MiB for a label file. {NO_LABELS}")
    images = _Images(keys)
    try:
        text = storage.read_text(url)
        table = _table(text)
    except (InputError, csv.Error) as error:
        raise InputError(f"{error} {NO_LABELS}" if isinstance(error, InputError) else f"{name}: {error}.") from error
    if table is None:
        if required or any(images.find(cell) for cell in re.split(r'[,;\t|"\r\n]', text[:4096]) if len(cell) > 3):
            raise InputError(
                f"{name} has no header row with a file column and a label column, such as filename,label. {NO_LABELS}"
            )
        return None
    rows, is_nips = table
    base = 1 if is_nips else labelling.base_of((label for _, _, label in rows), name)
    labels: dict[str, int | None] = {}
    for line, file, value in rows:
        where = f"{name}, line {line}"
        found = images.find(file)
        if len(found) > 1:
            raise InputError(f"{where} names {file!r}, which may be {found[0]} or {found[1]}. Write its whole path.")
        label = labelling.index(value, where, base) if found else None
        if found and labels.setdefault(found[0], label) != label:
            raise InputError(f"{where} gives {file!r} a second, different label.")
    if required and not labels:
        raise InputError(f"{name} names none of the images, such as {keys[0]}. {NO_LABELS}")
    return labels


def _table(text: str) -> tuple[list[tuple[int, str, str]], bool] | None:
    """Line, file and label of each row under the header, and whether that header is NIPS-2017's."""
    for delimiter in ",;\t|":
        reader = csv.reader(io.StringIO(text, newline=None), delimiter=delimiter, skipinitialspace=True)
        for _, row in zip(range(_HEADER_WITHIN_ROWS), reader):
            header = [re.sub(r"[\W_]", "", cell.lower()) for cell in row]
            file, label = (
                next((header.index(n) for n in names if n in header), None) for names in (_FILE_COLUMNS, _LABEL_COLUMNS)
            )
            if file is not None and label is not None:
                body = ((reader.line_num, cells) for cells in reader if cells != row)
                return list(_cells(body, file, label)), (header[file], header[label]) == ("imageid", "truelabel")
    return None


def _cells(rows: Iterator[tuple[int, list[str]]], file: int, label: int) -> Iterator[tuple[int, str, str]]:
    for line, cells in rows:
        if file < len(cells) and cells[file].strip():
            yield line, cells[file], cells[label] if label < len(cells) else ""


class _Images:
    """Finds an image by its path or any tail of it, with or without the suffix."""

    def __init__(self, keys: list[str]) -> None:
        self.exact = {self._plain(key): key for key in keys}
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
