"""Files by URL, through fsspec. A file is published whole or not at all."""

import errno
import json
import os
import re
import shutil
import tempfile
import time
import uuid
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import IO, Any

import fsspec
import tenacity
from fsspec.implementations.local import LocalFileSystem

from cgnc.errors import InputError

Location = str | os.PathLike[str]

_SCHEME = re.compile(r"[a-zA-Z][a-zA-Z0-9+.-]+://")
_PERMANENT = (errno.ENOSPC, errno.EDQUOT, errno.EROFS, errno.ENAMETOOLONG)
_STALE_SECONDS = 600


def is_transient(error: BaseException) -> bool:
    """Whether it looks like the network or the server, so that another try may work."""
    if isinstance(
        error, FileNotFoundError | FileExistsError | PermissionError | IsADirectoryError | NotADirectoryError
    ):
        return False
    if isinstance(error, OSError):
        return error.errno not in _PERMANENT
    library = type(error).__module__.partition(".")[0]
    return library in ("aiohttp", "botocore", "aiobotocore") and "Credentials" not in type(error).__name__


retrying = tenacity.retry(
    retry=tenacity.retry_if_exception(is_transient),
    wait=tenacity.wait_exponential(0.5, max=10),
    stop=tenacity.stop_after_attempt(5),
    reraise=True,
)


def absolute(location: Location) -> str:
    """A URL or an absolute path, which means the same to a worker in another directory."""
    text = os.fspath(location).removeprefix("file://")
    return text.rstrip("/") if _SCHEME.match(text) else os.path.abspath(os.path.expanduser(text))


def is_local(url: str) -> bool:
    return not _SCHEME.match(url)


def join(url: str, *names: str) -> str:
    return "/".join([url.rstrip("/"), *names])


def redacted(text: str) -> str:
    """`text` without the passwords and signed queries of any URLs in it."""
    text = re.sub(r"(://)[^/\s]*@", r"\1", text)
    return re.sub(r"(https?://[^\s?]*)\?\S+", r"\1", text)


def locate(url: str, **options: Any) -> tuple[fsspec.AbstractFileSystem, str]:
    if is_local(url):
        return LocalFileSystem(), url
    try:
        # Other workers write too, so a cached listing would be wrong.
        if url.startswith("s3://"):
            from pipeline.io.s3 import S3  # Slow to import.

            return S3(use_listings_cache=False, **options), S3._strip_protocol(url)
        return fsspec.url_to_fs(url, use_listings_cache=False, **options)
    except (ImportError, ValueError) as error:
        raise InputError(f"{redacted(url)} cannot be opened: {error}") from error


def exists(url: str) -> bool:
    return info(url) is not None


@retrying
def info(url: str) -> dict[str, Any] | None:
    """None if it is not there. Unlike fsspec's `exists`, a server's error is not taken for that."""
    fs, path = locate(url)
    try:
        return fs.info(path)
    except FileNotFoundError, NotADirectoryError:
        return None


@retrying
def read(url: str) -> bytes:
    fs, path = locate(url)
    return fs.cat_file(path)


def read_text(url: str) -> str:
    """A text file that the user named."""
    try:
        return read(url).decode("utf-8-sig")
    except (FileNotFoundError, IsADirectoryError) as error:
        raise InputError(f"There is no file {redacted(url)}.") from error
    except UnicodeDecodeError as error:
        raise InputError(f"{redacted(url)} is not UTF-8 text (byte {error.start}). Save it as UTF-8.") from error


@contextmanager
def opened(url: str, **options: Any) -> Iterator[IO[bytes]]:
    fs, path = locate(url)
    with fs.open(path, "rb", **options) as file:
        yield file


@retrying
def local_copy(url: str, to: Path) -> Path:
    """The file itself if it is local, or else a download of it."""
    if is_local(url):
        return Path(url)
    with opened(url) as source, to.open("wb") as copy:
        shutil.copyfileobj(source, copy, 1 << 23)
    return to


@contextmanager
def on_disk(url: str) -> Iterator[Path]:
    """The file itself, or a copy with the same suffix that lasts as long as the block."""
    with tempfile.TemporaryDirectory(prefix="cgnc-") as folder:
        yield local_copy(url, Path(folder, "copy" + Path(url).suffix))


@retrying
def entries(url: str) -> dict[str, dict[str, Any]]:
    """What a folder holds, by name, as `info` describes each. Nothing if it is not there."""
    fs, path = locate(url)
    try:
        return {entry["name"].rstrip("/").rpartition("/")[2]: entry for entry in fs.ls(path, detail=True)}
    except FileNotFoundError, NotImplementedError:
        return {}


@retrying
def names(url: str) -> list[str]:
    """What a folder holds, sorted. Nothing if it is not there."""
    fs, path = locate(url)
    try:
        return sorted(entry.rstrip("/").rpartition("/")[2] for entry in fs.ls(path, detail=False))
    except FileNotFoundError:
        return []


@retrying
def remove(url: str) -> None:
    fs, path = locate(url)
    with suppress(FileNotFoundError):
        fs.rm_file(path)


@retrying
def publish(url: str, content: bytes | Path, replace: bool = True) -> bool:
    """Make the whole file appear at once. Without `replace` the first writer wins, and the others get False.

    A `content` that is a path may be moved away.
    """
    if is_local(url):
        return _publish_local(Path(url), content, replace)
    if not replace and exists(url):  # Some servers ignore the condition.
        return False
    try:
        _upload(url, content, "overwrite" if replace else "create")
    except OSError as error:
        if replace:
            raise
        # Servers name a failed If-None-Match in different ways.
        if exists(url):
            return False
        if error.errno != errno.ENOSYS:
            raise
        _upload(url, content, "overwrite")
    return True


def _upload(url: str, content: bytes | Path, mode: str) -> None:
    fs, path = locate(url)
    if isinstance(content, Path):
        fs.put_file(str(content), path, mode=mode)
    else:
        fs.pipe_file(path, content, mode=mode)


def first_writer_wins(url: str) -> bool:
    """Whether the storage itself refuses to create a file twice. `url` is a small file of ours to try it with."""
    try:
        if is_local(url):
            os.link(url, f"{url}.link")
            os.unlink(f"{url}.link")
            return True
        _upload(url, read(url), "create")
    except OSError as error:
        # For other stores, fsspec only looks before it writes.
        is_checked = url.startswith(("s3://", "gs://", "gcs://", "az://", "abfs://"))
        return is_checked and (isinstance(error, FileExistsError) or "precondition" in repr(error.__cause__).lower())
    return False


@contextmanager
def drafted(url: str) -> Iterator[Path]:
    """A path to write to, for a file that should not be held in memory. It is published if the block ends well."""
    with tempfile.TemporaryDirectory(prefix="cgnc-") as folder:
        yield (draft := Path(folder, "draft"))
        publish(url, draft)


def _publish_local(path: Path, content: bytes | Path, replace: bool) -> bool:
    path.parent.mkdir(parents=True, exist_ok=True)
    # DuckDB's *.parquet also matches hidden files, so the suffix must differ.
    draft = path.with_name(f".{uuid.uuid4().hex}.draft")
    try:
        if isinstance(content, Path):
            draft.touch()
            usual = draft.stat().st_mode  # A scratch file may be readable by its owner alone.
            shutil.move(content, draft, shutil.copyfile)
            if draft.stat().st_mode != usual:
                draft.chmod(usual)
        else:
            draft.write_bytes(content)
        with draft.open("rb+") as file:
            os.fsync(file.fileno())
        if not replace:
            try:
                os.link(draft, path)
                return True
            except OSError:  # It is there, or this file system has no hard links.
                if path.exists():
                    return False
        os.replace(draft, path)
        return True
    finally:
        draft.unlink(missing_ok=True)


def sweep_drafts(url: str) -> None:
    """Delete what killed writers left. A young draft may belong to another job."""
    for draft in Path(url).rglob(".*.draft") if is_local(url) else ():
        with suppress(FileNotFoundError):
            if time.time() - draft.stat().st_mtime > _STALE_SECONDS:
                draft.unlink()


def require_folder(url: str) -> None:
    """Refuse an output that can never be written: a file in its place, or a bucket that is not there."""
    if (found := info(url)) and found["type"] == "file":
        raise InputError(f"{redacted(url)} is a file. The output must be a folder.")
    if url.startswith(("s3://", "gs://", "gcs://")):
        fs, path = locate(url)
        bucket, _, prefix = path.partition("/")
        is_there = partial(fs.has_bucket, prefix=prefix) if url.startswith("s3") else fs.exists
        if not (found or retrying(is_there)(bucket)):
            raise InputError(f"The bucket {bucket} does not exist, or these credentials cannot see it.")


def read_json(url: str) -> Any:
    """None if it is not there."""
    try:
        return json.loads(read(url))
    except FileNotFoundError, NotADirectoryError:
        return None


def to_json(value: Any) -> bytes:
    return json.dumps(value, indent=1).encode()


def for_each[T, R](url: str, function: Callable[[T], R], items: Iterable[T]) -> list[R]:
    """Many small requests to the storage that `url` is on. On a local disk, threads would only slow them."""
    return list(map(function, items)) if is_local(url) else in_parallel(function, items)


def in_parallel[T, R](function: Callable[[T], R], items: Iterable[T]) -> list[R]:
    """For many small requests, whose time is all latency."""
    with ThreadPoolExecutor(16) as pool:
        return list(pool.map(function, items))
