"""Find the labels of a tree of images, in a folder or an archive: in label files, or in the folders' names."""

import bisect
import json
import posixpath
import re
from collections import defaultdict
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache, partial
from typing import Any

from cgnc.errors import InputError
from pipeline.io import storage
from pipeline.sources.label_columns import Column, Header, header_kind, read_labels
from pipeline.sources.label_tables import ImageIndex, NoMatch, mentions_images, read_table
from pipeline.sources.labels import NO_LABELS, AmbiguousLabels, Labelling
from pipeline.sources.listing import is_hidden, printable
from pipeline.sources.table_files import MAX_JSON_BYTES, TABLE_SUFFIXES, UNREAD_SUFFIXES, TableFile, cell_text

SIDECARS = (".json", ".cls")
"""Files with the stem of an image. Where both have a label, the later one wins."""
_SURE_TABLES = (".csv", ".tsv", ".jsonl", ".ndjson")
"""A file of another kind may be anything, such as a README, and is read only if it mentions an image."""
_NEAR = (*_SURE_TABLES, ".txt")
_MOST_TABLES_NEAR = 50


@dataclass(frozen=True, slots=True)
class Label:
    index: int | None = None
    origin: str | None = None
    """Where it came from, in words."""


NO_LABEL = Label()


@dataclass
class Found:
    labels: dict[str, Label] = field(default_factory=dict)
    """By the image's path."""
    notes: list[str] = field(default_factory=list)
    """A sentence for each file that was left, with the reason."""


def stored_table(url: str, size: int | None = None) -> TableFile:
    if size is None and (size := (storage.info(url) or {}).get("size")) is None:
        raise InputError(f"There is no file {storage.redacted(url)}.")
    return TableFile(storage.redacted(printable(url)), size, partial(storage.opened, url))


def label_files(others: Iterable[str], images: Iterable[str]) -> list[str]:
    """Those of the files that are no images which may list labels. A file named after one image is about it alone."""
    candidates = [path for path in others if path.lower().endswith(TABLE_SUFFIXES + UNREAD_SUFFIXES)]
    stems = {sidecar_stem(posixpath.basename(path)) for path in images} if candidates else set()
    return [
        one
        for one in candidates
        if sidecar_stem(posixpath.basename(one)) not in stems or one.lower().endswith(_SURE_TABLES)
    ]


def sidecar_stem(path: str) -> str:
    """WebDataset's keys end at the first dot, so 0.json belongs to 0.input.jpg."""
    folder, name = posixpath.split(path)
    return posixpath.join(folder, name.partition(".")[0])


def find_labels(
    images: list[str],
    tables: list[tuple[str, TableFile]],
    labelling: Labelling,
    where: str,
    own_name: str = "",
    numbered: bool = True,
) -> Found:
    """Label `images`, which are sorted paths. Each of `tables` comes with the folder whose images it may list.

    A table wins over the folders' names, unless it can be read in two ways or contradicts most of them.
    `own_name` is that of the whole tree, which is a label if it is a WordNet id.
    """
    folders: dict[str, list[str]] = defaultdict(list)
    prefix = f"{own_name}/" if re.fullmatch(r"n\d{8}", own_name) else ""
    for path in images:
        folders[prefix + posixpath.dirname(path)].append(path)

    def spread(labels: dict[str, int]) -> dict[str, Label]:
        each = {folder: Label(index, "folder names") for folder, index in labels.items()}
        return {path: label for folder, label in each.items() for path in folders[folder]}

    if labelling.file:
        table = stored_table(labelling.file)
        if not (listed := _listed_in(table, ImageIndex(paths_below("", images)), labelling)):
            raise InputError(f"{table.name} has no column that names the images and one of labels. {NO_LABELS}")
        return Found(listed)

    @cache
    def by_name() -> dict[str, Label]:
        return spread(labelling.label_named_folders(folders, where))

    found = _from_tables(images, tables, labelling, by_name)
    if not found.labels:
        found.labels = by_name() or spread(labelling.label_numbered_folders(list(folders), where) if numbered else {})
    return found


def _from_tables(
    images: list[str],
    tables: list[tuple[str, TableFile]],
    labelling: Labelling,
    by_folder_name: Callable[[], dict[str, Label]],
) -> Found:
    # metadata.csv in train/ speaks of train/'s files, though test/ has the same names.
    found, unmatched, index_below = Found(), [], cache(lambda folder: ImageIndex(paths_below(folder, images)))
    for folder, table in tables:
        try:
            listed = _listed_in(table, index_below(folder if _below(folder, images) else ""), labelling)
            if _contradicts(listed, by_folder_name):
                raise _Left("it contradicts most of the folders' names. To use it, name it with --labels.")
        except (NoMatch, AmbiguousLabels, _Left) as error:
            if isinstance(error, AmbiguousLabels) and not by_folder_name():
                raise
            unmatched += [error] * (isinstance(error, NoMatch) and table.name.lower().endswith(_SURE_TABLES))
            reason = str(error).removesuffix(f" {NO_LABELS}").replace(table.name, "it")
            found.notes.append(f"{table.name} was left: {reason[0].lower()}{reason[1:]}")
            continue
        for path, label in listed.items():
            if (known := found.labels.setdefault(path, label)).index != label.index:
                raise InputError(
                    f"{known.origin} and {label.origin} disagree on the label of {printable(path)}. "
                    f"Name one file with --labels. {NO_LABELS}"
                )
    if unmatched and not found.labels and not by_folder_name():
        raise unmatched[0]
    return found


def _contradicts(listed: dict[str, Label], by_folder_name: Callable[[], dict[str, Label]]) -> bool:
    try:
        same = [label.index == own.index for path, label in listed.items() if (own := by_folder_name().get(path))]
    except InputError:  # The folders' names are ambiguous, which the table settles.
        return False
    return 2 * sum(same) < len(same)


class _Left(InputError):
    """Why a file that may hold labels was not used."""


def _listed_in(table: TableFile, index: ImageIndex, labelling: Labelling) -> dict[str, Label]:
    name = table.name.lower()
    if name.endswith(UNREAD_SUFFIXES):
        raise _Left("its format is not read. If it has labels, save it as CSV.")
    if not labelling.file and name.endswith((".txt", ".json")):
        if not mentions_images(table, index):
            if re.search("label|truth|annot", posixpath.basename(name)):
                raise _Left("its first lines name none of the images.")
            return {}
        if name.endswith(".json") and table.size > MAX_JSON_BYTES:
            raise _Left("it is too large for JSON. If it has labels, save it as CSV or JSON Lines.")
    try:
        read = read_table(table, index, labelling)
    except InputError as error:
        raise error if NO_LABELS in str(error) else InputError(f"{error} {NO_LABELS}") from None
    if read is None and not labelling.file:
        raise _Left("it has no column that names the images and one of labels.")
    origin = f"{table.name.rpartition('/')[2]} (column {read and read.column})"
    return {path: Label(label, origin) for path, label in read.labels.items()} if read else {}


def _below(folder: str, images: list[str]) -> list[str]:
    # "0" is the character after "/".
    return images[bisect.bisect(images, f"{folder}/") : bisect.bisect(images, f"{folder}0")] if folder else []


def paths_below(folder: str, images: list[str]) -> dict[str, str]:
    """The sorted `images` that lie below `folder`, by their path from there. All of them, if none does."""
    return {path[len(folder) + 1 :]: path for path in _below(folder, images)} or {path: path for path in images}


def tables_near(
    folder: str, images: list[str], list_folder: Callable[[str], dict[str, dict[str, Any]]]
) -> tuple[list[TableFile], list[str]]:
    """Label files that a glob such as '*.jpg' leaves out of `folder`, or that lie in its parent.

    Returns those that belong to it, and a note for each other that may. One in the parent belongs to it if it is
    named after it, as images.csv is after images/, or if there is no other folder for it to be about.
    """
    parent, _, own = folder.rpartition("/")
    index, tables, notes = cache(lambda: ImageIndex(paths_below("", images))), [], []
    for place in [folder, *([parent] if parent and not parent.endswith(":/") else [])]:
        with suppress(PermissionError):  # Credentials may end at the input's own prefix.
            entries = {name: entry for name, entry in list_folder(place).items() if not is_hidden(name)}
            folders = {name for name, entry in entries.items() if entry["type"] == "directory"}
            names = [name for name in label_files(entries.keys() - folders, images) if name.lower().endswith(_NEAR)]
            for name in sorted(names, key=lambda name: (name.lower().endswith(".txt"), name))[:_MOST_TABLES_NEAR]:
                table = stored_table(f"{place}/{name}", entries[name]["size"])
                is_named_after = re.search(rf"(^|[\W_]){re.escape(own)}[\W_]", name, re.IGNORECASE)
                if is_named_after or ((place == folder or folders <= {own}) and mentions_images(table, index())):
                    tables.append(table)
                elif mentions_images(table, index()):
                    notes.append(f"{table.name} was left: it lies outside the input. To use it, name it with --labels.")
    return tables, notes


def sidecar_fields(name: str, content: bytes, where: str, labelling: Labelling) -> dict[str, str]:
    """The fields of one image's `.cls` or `.json` that may hold its label."""
    try:
        text = content.decode("utf-8-sig")
        fields = {"label": text} if name.lower().endswith(".cls") else json.loads(text.strip() or "{}")
    except (UnicodeDecodeError, json.JSONDecodeError, RecursionError) as error:
        raise InputError(f"{where} cannot be read: {error}. {NO_LABELS}") from error
    return {
        key: cell_text(value)
        for key, value in (fields.items() if isinstance(fields, dict) else ())
        if (header_kind(key) <= Header.LIKELY or key == labelling.column) and cell_text(value).strip()
    }


def sidecar_labels(
    records: list[dict[str, str]], others: list[Label], labelling: Labelling, where: str, row: Callable[[int], str]
) -> list[Label]:
    """Each image's label from its sidecars' fields, or else the one in `others`, from a table or its folder."""
    headers = dict.fromkeys(key for record in records for key in record)
    columns = [Column(key, [record.get(key, "") for record in records], first_number=0) for key in headers]
    if labelling.column and labelling.column not in headers:
        return others
    if not (chosen := read_labels(columns, labelling, where, row)):
        return others
    return [other if own is None else Label(own, ".cls or .json files") for own, other in zip(chosen[1], others)]
