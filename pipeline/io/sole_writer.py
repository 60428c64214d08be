"""One job at a time, on storage where the first writer of a file does not win."""

import threading
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from cgnc.errors import JobError
from pipeline.io import folders, storage
from pipeline.io.status import heartbeat, is_gone
from schemas.manifest import Heartbeat

_RENEW_SECONDS = 10


@contextmanager
def sole_writer(out: str) -> Iterator[None]:
    """Each job leaves a note, and then looks for the others'. Of two that start together, at least one gives way."""
    folder, stop = folders.hidden(out, "writers"), threading.Event()
    own = storage.join(folder, f"{uuid.uuid4().hex}.json")

    def write() -> None:
        storage.publish(own, heartbeat("", "running").model_dump_json().encode())

    def renew() -> None:
        while not stop.wait(_RENEW_SECONDS):
            with suppress(Exception):  # The job's own writes will name a storage fault.
                write()

    write()
    if storage.first_writer_wins(own):
        storage.remove(own)
        yield
        return
    (renewing := threading.Thread(target=renew, daemon=True)).start()
    try:
        for url in {storage.join(folder, name) for name in storage.names(folder) if name.endswith(".json")} - {own}:
            if (note := storage.read_json(url)) and not is_gone(other := Heartbeat(**note)):
                raise JobError(
                    f"Another job (process {other.pid} on {other.host}) is writing to {storage.redacted(out)}. That "
                    "storage has neither conditional writes nor hard links, so it takes one job at a time."
                )
            storage.remove(url)
        yield
    finally:
        stop.set()
        renewing.join()
        with suppress(Exception):  # A note that is left expires.
            storage.remove(own)
