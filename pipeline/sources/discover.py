"""From DATA, as users write it, to a sorted list of shards. Only listings and label tables are read."""

import glob
import hashlib
import itertools
import os
import posixpath
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from braceexpand import braceexpand

from cgnc.classes import WORDNET_ID
from cgnc.errors import InputError
from pipeline import storage
from pipeline.sources.images import is_image
from pipeline.sources.label_csv import read_labels
from pipeline.sources.labels import NO_LABELS, SIDECARS, Labelling

Data = storage.Location | Iterable[storage.Location]

TAR_SUFFIXES = {".tar": None, ".tar.gz": "gzip", ".tgz": "gzip", ".tar.bz2": "bz2", ".tar.xz": "xz"}
FILES_PER_PART = 1024
MAX_BRACE_NAMES = 1_000_000


class File(NamedTuple):
    key: str
    """Its path below the input's root."""
    size: int
    label: int | None
    sidecars: tuple[str, ...]


@dataclass(frozen=True)
class Shard:
    """A tar file, a Parquet file, or some of one folder's images."""

    kind: Literal["tar", "parquet", "folder"]
    name: str
    url: str
    """For a folder, the root that its files' keys are relative to."""
    size: int
    stamp: str
    part: int = 0
    files: tuple[File, ...] = ()


def discover(data: Data, labelling: Labelling | None) -> list[Shard]:
    patterns = [storage.absolute(one) for one in ([data] if isinstance(data, str | os.PathLike) else data)]
    if not patterns:
        raise InputError("No input was given.")
    expanded = [_expand(pattern) for pattern in patterns]
    root = "/".join(os.path.commonprefix([folder.split("/") for folder, _ in expanded]))  # type: ignore[arg-type]
    if not all(map(storage.is_local, patterns)) and root.count("/") < 2:
        raise InputError("The inputs lie on different storage. Give them to separate commands with the same --out.")
    # Sorted by name, so that nothing depends on the order of a listing.
    files = dict(sorted({url[len(root) + 1 :]: entry for _, found in expanded for url, entry in found.items()}.items()))
    shown = storage.redacted(", ".join(patterns[:3]))

    tars = [name for name in files if name.lower().endswith(tuple(TAR_SUFFIXES))]
    images = [name for name in files if is_image(name)]
    # img2dataset writes a Parquet of metadata beside each tar, and people keep one beside their images.
    tables = [] if tars or images else [name for name in files if name.lower().endswith(".parquet")]
    if tars and images:
        raise InputError(
            f"{shown} has both shards ({tars[0]}) and loose images ({images[0]}). "
            "Say which with a glob, such as 'DIR/*.tar' or 'DIR/**/*.jpg'."
        )
    if images:
        return _folders(root, files, images, labelling)
    if not tars and not tables:
        raise InputError(f"{shown} has no images, tar shards or Parquet files. {describe_suffixes(files)}")
    if labelling and labelling.csv:
        raise InputError("--labels FILE labels a folder of images. Shards and Parquet files carry their own labels.")
    kind: Any = "tar" if tars else "parquet"
    return [Shard(kind, printable(n), f"{root}/{n}", files[n]["size"] or 0, _stamp(files[n])) for n in tars or tables]


def roots(shards: list[Shard]) -> list[str]:
    """A few of the paths that a worker must see."""
    ends = (shards[0], shards[-1])
    return [storage.join(shard.url, shard.files[0].key) if shard.files else shard.url for shard in ends]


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
    try:
        names = list(itertools.islice(braceexpand(pattern[len(root) + 1 :], escape=False), MAX_BRACE_NAMES + 1))
    except ValueError as error:
        raise InputError(f"{storage.redacted(pattern)} does not exist, and its braces do not pair up.") from error
    if len(names) > MAX_BRACE_NAMES:
        raise InputError(f"{storage.redacted(pattern)} names more than the limit of {MAX_BRACE_NAMES:,} files.")
    found: dict[str, dict[str, Any]] = {}
    matches = (
        [_match(root, name) for name in names]
        if storage.is_local(root)
        else storage.in_parallel(lambda n: _match(root, n), names)
    )
    for name, matched in zip(names, matches):
        # A typo, or a gap in a brace range, would otherwise lose a shard in silence.
        if not matched:
            raise InputError(f"Nothing matches {storage.redacted(root)}/{name}.")
        for url, entry in matched.items():
            found |= dict(_walk(url)) if entry["type"] == "directory" else {url: entry}
    return root, found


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


def _stamp(entry: dict[str, Any]) -> str:
    version = next((entry[key] for key in ("ETag", "etag", "mtime", "LastModified") if key in entry), "")
    return f"{entry['size']}:{version}"


def _folders(
    root: str, files: dict[str, dict[str, Any]], images: list[str], labelling: Labelling | None
) -> list[Shard]:
    by_folder: dict[str, list[str]] = defaultdict(list)
    for key in images:
        by_folder[posixpath.dirname(key)].append(key)
    labels = _labels(root, files, by_folder, labelling) if labelling else {}
    shards = []
    for folder, keys in sorted(by_folder.items()):
        for part, own_keys in enumerate(itertools.batched(keys, FILES_PER_PART)):
            members = []
            for key in own_keys:
                beside = (key.rpartition(".")[0] + suffix for suffix in SIDECARS if labelling)
                members.append(File(key, files[key]["size"], labels.get(key), tuple(n for n in beside if n in files)))
            state = [(file, [_stamp(files[name]) for name in (file.key, *file.sidecars)]) for file in members]
            stamp = hashlib.sha256(ascii(state).encode()).hexdigest()[:16]
            size = sum(file.size for file in members)
            shards.append(Shard("folder", printable(folder) or ".", root, size, stamp, part, tuple(members)))
    return shards


def _labels(
    root: str, files: dict[str, Any], by_folder: dict[str, list[str]], labelling: Labelling
) -> dict[str, int | None]:
    """A CSV that lists the images wins over the names of their folders."""
    keys = [key for members in by_folder.values() for key in members]
    parent, _, own_name = root.rpartition("/")
    if labelling.csv:
        return read_labels(labelling.csv, keys, labelling, required=True) or {}
    tables = [f"{root}/{name}" for name in files if name.lower().endswith((".csv", ".tsv"))]
    # NIPS-2017 keeps images.csv beside the folder images/.
    if not tables and not parent.endswith(":/") and storage.exists(beside := f"{parent}/{own_name}.csv"):
        tables = [beside]
    labels: dict[str, int | None] = {}
    for url in tables:
        folder = posixpath.dirname(url)[len(root) + 1 :]
        # metadata.csv in train/ speaks of train/'s files, though test/ has the same names.
        below = {key[len(folder) + 1 :]: key for key in keys if folder and key.startswith(f"{folder}/")}
        for name, label in (read_labels(url, list(below) or keys, labelling, required=False) or {}).items():
            if labels.setdefault(key := below.get(name, name), label) != label:
                raise InputError(
                    f"The CSV files disagree on the label of {key}. Name one with --labels FILE. {NO_LABELS}"
                )
    if labels:
        return labels
    prefix = f"{own_name}/" if WORDNET_ID.fullmatch(own_name) else ""
    named = labelling.of_folders([prefix + folder for folder in by_folder], storage.redacted(root))
    return {key: named[prefix + folder] for folder, members in by_folder.items() for key in members}
