"""A shard's images, held on local disk so that memory does not grow with the shard."""

import hashlib
import json
import os
import tempfile
from dataclasses import dataclass, replace

from pipeline.sources.images import MAX_IMAGE_BYTES
from pipeline.sources.label_search import NO_LABEL, Label
from pipeline.sources.listing import printable

TOO_LARGE = f"it is larger than the limit of {MAX_IMAGE_BYTES >> 20} MiB"


@dataclass(frozen=True)
class Entry:
    key: str
    suffix: str
    offset: int
    size: int
    label: Label = NO_LABEL
    problem: str | None = None
    """Why its bytes could not be had."""


class Spool:
    """Images, still encoded, in a temporary file that threads may read at once."""

    def __init__(self) -> None:
        self.entries: list[Entry] = []
        self.notes: list[str] = []
        """A sentence for each kind of member that was left."""
        self._file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115

    def store(self, key: str, suffix: str, data: bytes | str, label: Label = NO_LABEL) -> Entry:
        """`data` is the image, or the reason why there is none. The caller decides whether it joins `entries`."""
        content, problem = (b"", data) if isinstance(data, str) else (data, None)
        entry = Entry(printable(key), suffix.lower(), self._file.tell(), len(content), label, problem)
        view = memoryview(content)
        while view:
            view = view[self._file.write(view) :]
        return entry

    def read(self, entry: Entry) -> bytes:
        return os.pread(self._file.fileno(), entry.size, entry.offset)

    def distinguish_keys(self) -> None:
        taken: set[str] = set()
        for position, entry in enumerate(self.entries):
            key = entry.key
            while key in taken:
                key = f"{key}#{position}"
            taken.add(key)
            self.entries[position] = replace(entry, key=key)

    def digest(self) -> str:
        """A hash of the images' bytes, keys and labels."""
        whole = hashlib.sha256()
        for entry in self.entries:
            whole.update(self.read(entry))
        whole.update(json.dumps([(entry.key, entry.label.index, entry.size) for entry in self.entries]).encode())
        return whole.hexdigest()[:16]

    def __del__(self) -> None:
        self._file.close()
