"""Decide which of a command's photos a dataset already has, however they are named on the command line.

A shard is known by where it lies. One that was moved or copied is known by its photos. Each job adds its new shards
to the dataset's list of inputs before it reads them, so that the list also shows what an unfinished job lacks.
"""

import itertools
import os
import posixpath
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from functools import cache, lru_cache
from typing import NamedTuple
from urllib.parse import quote, unquote_to_bytes

import numpy as np

from cgnc.errors import InputError
from pipeline.dataset.files import read_table
from pipeline.dataset.identity import source_id
from pipeline.dataset.layout import Dataset
from pipeline.dataset.names import units_of
from pipeline.dataset.row_groups import images_where
from pipeline.io import storage
from pipeline.sources.discover import FILES_PER_PART, File, Kind, Shard
from pipeline.sources.images import UnreadableImage, decode
from pipeline.sources.labels import Labelling
from pipeline.sources.listing import printable
from pipeline.sources.reader import read_shard
from schemas.manifest import InputRecord

_WITNESSES = 3
"""So many photos of the same names are compared, to tell a copy of a shard from another shard."""


class Input(NamedTuple):
    shard: Shard
    """Under its name in the dataset."""
    record: InputRecord


class Matched(NamedTuple):
    inputs: list[Input]
    """The shards that this command can read whole."""
    others: list[InputRecord]
    """The dataset's other inputs."""
    notes: list[str]


def match_inputs(
    dataset: Dataset, known: list[InputRecord], shards: list[Shard], labelling: Labelling | None
) -> Matched:
    """Nothing is written. A photo or a label that changed since it was stored is refused."""
    return _Matcher(dataset, known, labelling).match(shards)


def _listed_name(file: File) -> str:
    """As JSON can hold it, whatever bytes it has."""
    return quote(os.fsencode(file.name))


def _location(url: str) -> str:
    return quote(os.fsencode(os.path.realpath(url))) if storage.is_local(url) else storage.redacted(url)


def _url(location: str, listed_name: str = "") -> str:
    url = os.fsdecode(unquote_to_bytes(location)) if storage.is_local(location) else location
    return storage.join(url, os.fsdecode(unquote_to_bytes(listed_name))) if listed_name else url


def _may_exist(url: str) -> bool:
    try:
        return storage.exists(url)
    except Exception:  # It is on storage that this job cannot reach.
        return True


class _Matcher:
    def __init__(self, dataset: Dataset, known: list[InputRecord], labelling: Labelling | None) -> None:
        self.dataset, self.labelling = dataset, labelling
        self.read = {(record.name, record.part): record for record in dataset.shards()}
        self.with_rows = set(dataset.names("sources"))
        self.known: dict[str, list[InputRecord]] = defaultdict(list)
        for record in known:
            self.known[record.name].append(record)
        self.notes: list[str] = []
        self._spool = lru_cache(1)(lambda shard: read_shard(shard, None))
        self._stored_keys, self._keys_by_shard = cache(self._read_keys), lru_cache(16)(self._read_unit)

    def match(self, shards: list[Shard]) -> Matched:
        given: dict[str, Shard] = {}
        for url, parts in itertools.groupby(shards, lambda shard: shard.url):
            first, *rest = parts
            whole = replace(first, files=first.files + tuple(file for part in rest for file in part.files))
            given.setdefault(_location(url), whole)
        names = {own[0].location: name for name, own in self.known.items() if own[0].location in given}
        names |= self._copies(
            {location: one for location, one in given.items() if location not in names}, set(names.values())
        )

        inputs, others = [], []
        for name in self.known.keys() - names.values():
            own = [record for record in self.known[name] if not self._is_void(record)]
            if not own and self.known[name][0].location:
                self.notes.append(f"{name} was never read and is no longer there, so the dataset does without it.")
            elif (place := own and own[0].location) and storage.is_local(place) and not _may_exist(_url(place)):
                self.notes.append(f"{printable(_url(place))} is no longer there. The dataset keeps its rows.")
            others += own
        taken = {*names.values(), *(record.name for record in others)}
        for location, shard in given.items():
            name = names.get(location) or _free_name(shard, taken)
            taken.add(name)
            before = self.known[name] if location in names else []
            if before and before[0].location and self._files_of(name) > {*map(_listed_name, shard.files)}:
                location = before[0].location if _may_exist(_url(before[0].location)) else location  # A part of a copy.
            own_inputs, left = self._parts(replace(shard, name=name), location, before)
            inputs += own_inputs
            others += left
        return Matched(_with_scopes(inputs, others), sorted(others, key=lambda one: (one.name, one.part)), self.notes)

    def _files_of(self, name: str) -> set[str]:
        return {file for record in self.known[name] for file in record.files or ()}

    def _is_void(self, record: InputRecord, missing_file: str = "") -> bool:
        """Whether it was never read and never can be, as when the user deleted a broken shard."""
        if (record.name, record.part) in self.read:
            return False
        return not (record.location and _may_exist(_url(record.location, missing_file)))

    def _parts(self, shard: Shard, location: str, before: list[InputRecord]) -> tuple[list[Input], list[InputRecord]]:
        """Deal a folder's files to the parts that have them, and the new ones to new parts. An archive is one part."""
        files = {_listed_name(file): file for file in shard.files}
        parts: list[tuple[Shard, InputRecord | None]] = []
        left = []
        for record in before:
            listed = list(record.files or self._unlisted_files(shard, record))
            missing = [name for name in listed if name not in files]
            moved = record.model_copy(update={"location": location})
            if missing and self._is_void(moved, missing[0]):
                continue
            own = {name: files.pop(name) for name in listed if name in files}
            changed = [file for name, file in own.items() if record.files and file.size != record.files[name]]
            if changed and (record.name, record.part) in self.read:
                way_out = "Use another --out, or give the new photo a new name."
                raise InputError(f"{shard.key_of(changed[0])} has changed since {self.dataset} stored it. {way_out}")
            if gone := next((name for name in missing[:_WITNESSES] if not _may_exist(_url(location, name))), None):
                self.notes.append(f"{printable(_url(location, gone))} is no longer there. The dataset keeps its rows.")
            if shard.files and (missing or not own):
                left.append(moved)
            else:
                parts.append((shard.with_files(own.values(), record.part) if shard.files else shard, record))
        numbers = itertools.count(1 + max((record.part for record in before), default=-1))
        parts += [
            (shard.with_files(own, next(numbers)), None) for own in itertools.batched(files.values(), FILES_PER_PART)
        ]
        if not shard.files and not before:
            parts.append((shard, None))
        return [self._checked(part, location, record) for part, record in parts], left

    def _unlisted_files(self, shard: Shard, record: InputRecord) -> list[str]:
        """Format 1 lists no files, but its rows name them. Without rows, the digest tells whether these are they."""
        stored = self.read.get((record.name, record.part))
        if not (shard.files and stored and self.with_rows.issuperset(units := units_of(stored))):
            return [*map(_listed_name, shard.files[record.part * FILES_PER_PART :][:FILES_PER_PART])]
        keys = {key for unit in units for key in self._keys_by_shard(unit)[shard.name]}
        for url in filter(storage.exists, (self.dataset.file("skipped", unit) for unit in units)):
            keys |= {row["key"] for row in read_table(url).to_pylist() if row["shard"] == shard.name}
        there = {shard.key_of(file): _listed_name(file) for file in shard.files}
        return [name for key, name in there.items() if key in keys] + [
            quote(key.rpartition("/")[2]) for key in keys - there.keys()
        ]

    def _checked(self, shard: Shard, location: str, before: InputRecord | None) -> Input:
        stored = self.read.get((shard.name, shard.part))
        if stored and before and (before.stamp != shard.stamp or before.location not in (None, location)):
            self.dataset.require_same_shard(stored, read_shard(shard, self.labelling).digest())
        record = InputRecord(
            name=shard.name,
            part=shard.part,
            location=location,
            stamp=shard.stamp,
            size=shard.size,
            files={_listed_name(file): file.size for file in shard.files} or None,
            scope=stored.scope if stored else None,
        )
        return Input(shard, record)

    def _copies(self, unknown: dict[str, Shard], matched: set[str]) -> dict[str, str]:
        """By location, the stored shard that each is a copy of. A stored shard stands for one of them at most."""
        by_clue: dict[object, list[str]] = defaultdict(list)
        for name in sorted(self.known.keys() - matched) if unknown else ():
            first = self.known[name][0]
            for clue in {posixpath.basename(name), posixpath.basename(_url(first.location or ""))}:
                by_clue[clue].append(name)
            for record in self.known[name]:
                for name_and_size in (record.files or {}).items():
                    by_clue[name_and_size].append(name)
            if first.files is None and next(iter(unknown.values())).files:
                for key in self._stored_keys(name):
                    by_clue[key, None].append(name)
        found: dict[str, str] = {}
        # Those that kept their name choose first, so that a twin does not take their place.
        for location, shard in sorted(unknown.items(), key=lambda item: item[1].name not in self.known):
            clues: list[object] = [
                clue for f in shard.files for clue in ((_listed_name(f), f.size), (printable(f.name), None))
            ]
            candidates = {name for clue in clues or [shard.url.rpartition("/")[2]] for name in by_clue.get(clue, ())}
            candidates |= {shard.name} & self.known.keys()
            ordered = sorted(candidates - matched, key=lambda name: (name != shard.name, name))
            if original := next((name for name in ordered if self._is_copy(shard, name)), None):
                matched.add(original)
                found[location] = original
        if moved := [name for name in found.values() if self.known[name][0].location]:
            self.notes.append(f"Taken for copies of what the dataset has: {len(moved):,} shards, such as {moved[0]!r}.")
        return found

    def _read_keys(self, name: str) -> dict[str, tuple[str, str]]:
        """The unit and the key of each stored source of a shard, by its name inside that shard."""
        records = [self.read[name, one.part] for one in self.known[name] if (name, one.part) in self.read]
        units = [unit for record in records for unit in units_of(record) if unit in self.with_rows]
        return {key.removeprefix(f"{name}/"): (unit, key) for unit in units for key in self._keys_by_shard(unit)[name]}

    def _read_unit(self, unit: str) -> dict[str, list[str]]:
        keys = defaultdict(list)
        for row in read_table(self.dataset.file("sources", unit), ["shard", "key"]).to_pylist():
            keys[row["shard"]].append(row["key"])
        return keys

    def _is_copy(self, shard: Shard, name: str) -> bool:
        first = self.known[name][0]
        if first.location is None and (shard.name, shard.stamp) == (name, first.stamp):
            return True
        ours, theirs = {*map(_listed_name, shard.files)}, self._files_of(name)
        if ours - theirs and theirs - ours and first.location and _may_exist(_url(first.location)):
            return False  # Two folders that each have photos of their own, whatever they share.
        stored = self._stored_keys(name)
        try:
            if not stored:  # Its job ended before it wrote a row.
                record = self.read.get((name, 0))
                renamed = replace(shard, name=name, files=shard.files[:FILES_PER_PART])
                return record is not None and record.digest == read_shard(renamed, self.labelling).digest()
            for own_key, content in itertools.islice(self._shared(shard, stored), _WITNESSES):
                unit, key = stored[own_key]
                pixels = images_where(self.dataset, "sources", [unit], "key", {key})[key]
                # Another version of a decoder may round differently.
                if np.abs(decode(content, len(pixels)).astype(int) - pixels).max() <= 2:
                    return True
        except InputError, UnreadableImage:
            return False
        return False

    def _shared(self, shard: Shard, stored: dict[str, tuple[str, str]]) -> Iterator[tuple[str, bytes]]:
        if shard.files:
            return ((key, storage.read(file.url)) for file in shard.files if (key := printable(file.name)) in stored)
        spool = self._spool(shard)
        return ((entry.key, spool.read(entry)) for entry in spool.entries if entry.key in stored)


def _free_name(shard: Shard, taken: set[str]) -> str:
    """Its name below the input's root, or else as much of its path as tells it from the dataset's other shards."""
    path = printable(storage.redacted(shard.url)).rpartition("://")[2].strip("/").split("/")
    longer = ("/".join(path[-count:]) for count in range(shard.name.count("/") + 1, len(path) + 1))
    numbered = (f"{shard.name}#{number}" for number in itertools.count(2))
    return next(name for name in itertools.chain([shard.name], longer, numbered) if name not in taken)


def _with_scopes(inputs: list[Input], others: list[InputRecord]) -> list[Input]:
    """Give each shard the scope of its ids: its own name, and for an archive its size.

    Two photos then share an id only if their shards' names, their own names and their bytes are all the same. The
    listing shows where that may be. Only those shards are read, and a true twin gets a scope of its own.
    """

    def clues(record: InputRecord) -> list[object]:
        return [(record.scope, *file) for file in record.files.items()] if record.files else [record.scope]

    def ids(shard: Shard, record: InputRecord) -> set[str]:
        spool = read_shard(shard, None)
        return {source_id(record.scope, shard.name, entry.key, spool.read(entry)) for entry in spool.entries}

    if all(record.scope for _, record in inputs):
        return inputs
    holders: dict[object, list[Input]] = defaultdict(list)
    for one in [*(Input(_as_shard(record), record) for record in others if record.scope), *inputs]:
        for clue in clues(one.record) if one.record.scope else ():
            holders[clue].append(one)
    result, opened, taken = [], set(), set()
    for shard, record in inputs:
        if not record.scope:
            own_name = printable(shard.url.rpartition("/")[2])
            record = record.model_copy(update={"scope": own_name if shard.files else f"{own_name} {shard.size}"})
            if shared := [clue for clue in clues(record) if clue in holders]:
                try:
                    for clue in shared:
                        while holders[clue]:
                            if (key := ((rival := holders[clue][-1]).shard.name, rival.shard.part)) not in opened:
                                taken |= ids(*rival)
                                opened.add(key)
                            holders[clue].pop()
                    is_twin = not taken.isdisjoint(ids(shard, record))
                except InputError:  # One of them cannot be read now, so they may be twins.
                    is_twin = True
                if is_twin:
                    record = record.model_copy(update={"scope": f"{record.scope}/{shard.name}"})
            for clue in clues(record):
                holders[clue].append(Input(shard, record))
        result.append(Input(shard, record))
    return result


def _as_shard(record: InputRecord) -> Shard:
    url = _url(record.location or "")
    files = tuple(File(_url(record.location or "", name), size) for name, size in (record.files or {}).items())
    is_parquet = posixpath.splitext(record.name)[1].lower() == ".parquet"
    kind: Kind = "folder" if files else "parquet" if is_parquet else "archive"
    return Shard(kind, record.name, url, record.size, record.stamp, record.part, files)
