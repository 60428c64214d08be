"""From DATA, as users write it, to the files that it names."""

import glob
import itertools
import math
import os
import posixpath
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from braceexpand import braceexpand

from cgnc.errors import InputError
from pipeline.io import storage

Data = storage.Location | Iterable[storage.Location]

MAX_BRACE_NAMES = 1_000_000


class Stat(NamedTuple):
    size: int
    version: str
    """Its ETag or the time of its last change."""


class Listing(NamedTuple):
    root: str
    """The deepest folder that holds all of the input."""
    folders: list[str]
    """For each argument, the folder that it names or that its pattern starts in."""
    files: dict[str, Stat]
    """By path below `root`, sorted, so that nothing depends on the order in which storage lists them."""


def list_files(data: Data) -> Listing:
    patterns = [storage.absolute(one) for one in ([data] if isinstance(data, str | os.PathLike) else data)]
    if not patterns:
        raise InputError("No input was given.")
    folders, found = zip(*map(_expand, patterns))
    root = "/".join(os.path.commonprefix([folder.split("/") for folder in folders]))  # type: ignore[arg-type]
    if not all(map(storage.is_local, patterns)) and root.count("/") < 2:
        raise InputError("The inputs lie on different storage. Give them to separate commands with the same --out.")
    files = {url[len(root) + 1 :]: _stat(entry) for entries in found for url, entry in entries.items()}
    return Listing(root, list(dict.fromkeys(folders)), dict(sorted(files.items())))


def is_hidden(path: str) -> bool:
    """Dot files, and the resource forks and thumbnails that macOS and NAS boxes leave."""
    return any(part in ("__MACOSX", "@eaDir") or (part.startswith(".") and part.strip(".")) for part in path.split("/"))


def printable(name: str) -> str:
    """A file name that is not UTF-8 keeps its odd bytes as escapes, so that Arrow can store it."""
    return name.encode(errors="surrogateescape").decode(errors="backslashreplace")


def describe_suffixes(names: Iterable[str]) -> str:
    counts = Counter(posixpath.splitext(name)[1].lower() or "(none)" for name in names)
    listed = ", ".join(f"{suffix} ({count})" for suffix, count in counts.most_common(8))
    return f"Suffixes found: {listed}." if counts else "It is empty."


def _stat(entry: dict[str, Any]) -> Stat:
    version = next((entry[key] for key in ("ETag", "etag", "mtime", "LastModified") if key in entry), "")
    return Stat(entry["size"] or 0, str(version))


def _expand(pattern: str) -> tuple[str, dict[str, dict[str, Any]]]:
    """The folder that names are relative to, and the files by URL. A path that exists is never a pattern."""
    if (entry := storage.info(pattern)) is not None:
        if entry["type"] == "directory":
            return pattern.rstrip("/"), dict(_walk(pattern))
        return pattern.rpartition("/")[0], {pattern: entry}
    root = pattern
    while re.search(r"[*?\[{]", root) and not storage.exists(root):
        root = root.rpartition("/")[0]
    if root == pattern:
        raise InputError(f"{storage.redacted(pattern)} does not exist.")
    names = _expand_braces(pattern[len(root) + 1 :], storage.redacted(pattern))
    found: dict[str, dict[str, Any]] = {}
    for name, matched in zip(names, storage.for_each(root, lambda name: _match(root, name), names)):
        # A typo, or a gap in a brace range, would otherwise lose a shard in silence.
        if not matched:
            raise InputError(f"Nothing matches {storage.redacted(root)}/{name}.")
        for url, entry in matched.items():
            found |= dict(_walk(url)) if entry["type"] == "directory" else {url: entry}
    return root, found


def _expand_braces(pattern: str, shown: str) -> list[str]:
    too_many = InputError(f"{shown} names more than the limit of {MAX_BRACE_NAMES:,} files.")
    # braceexpand lists a whole range before it yields the first name, so ranges are counted first.
    ranges = re.findall(r"\{(-?\d+)\.\.(-?\d+)(?:\.\.-?(\d+))?\}", pattern)
    lengths = (abs(int(last) - int(first)) // max(1, int(step or 1)) + 1 for first, last, step in ranges)
    if math.prod(lengths) > MAX_BRACE_NAMES:
        raise too_many
    try:
        names = list(itertools.islice(braceexpand(pattern, escape=False), MAX_BRACE_NAMES + 1))
    except ValueError as error:
        raise InputError(f"{shown} does not exist, and its braces do not pair up.") from error
    if len(names) > MAX_BRACE_NAMES:
        raise too_many
    return names


@storage.retrying
def _match(root: str, name: str) -> dict[str, dict[str, Any]]:
    if (entry := storage.info(f"{root}/{name}")) is not None:
        return {f"{root}/{name}": entry}
    fs, path = storage.locate(root or "/")
    path = path.rstrip("/")
    found = fs.glob(f"{glob.escape(path)}/{name}", detail=True)
    return {root + key[len(path) :]: entry for key, entry in found.items() if not is_hidden(key[len(path) :])}


def _walk(url: str) -> Iterator[tuple[str, dict[str, Any]]]:
    if not storage.is_local(url):
        fs, path = storage.locate(url)
        for key, entry in storage.retrying(fs.find)(path, detail=True).items():
            if not key.endswith("/") and not is_hidden(key[len(path) :]):
                yield url + key[len(path) :], entry
        return
    # fsspec's own walk does not enter linked folders, which is how people make subsets of ImageNet.
    waiting = [(url, {os.path.realpath(url)})]
    while waiting:
        folder, above = waiting.pop()
        for item in os.scandir(folder):
            if is_hidden(item.name):
                continue
            if not item.is_dir():
                stat = item.stat(follow_symlinks=item.is_file())
                yield item.path, {"size": stat.st_size, "mtime": stat.st_mtime}
            elif (real := os.path.realpath(item.path)) not in above:
                waiting.append((item.path, above | {real}))
