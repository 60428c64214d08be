"""A job's progress: a bar on stderr, and a heartbeat file that `status` reads."""

import os
import socket
import threading
import time
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn, track

from cgnc.errors import InputError
from pipeline import storage
from schemas.manifest import Heartbeat

HEARTBEAT_SECONDS = 5
DEAD_AFTER_SECONDS = 60
_LOG_LINE_SECONDS = 30
_MOST_NOTES = 8
_FILE = ".cgnc/status.json"

console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)


def say(message: str) -> None:
    console.print(storage.redacted(message))


def say_notes(notes: Iterable[str]) -> None:
    """Many folders or shards may each have the same kind of note, so only the first few are shown."""
    distinct = list(dict.fromkeys(notes))
    for note in distinct[:_MOST_NOTES]:
        say(note)
    if distinct[_MOST_NOTES:]:
        say(f"{len(distinct) - _MOST_NOTES:,} more such notes are not shown.")


def counted[T](items: Iterable[T], command: str, total: int | None = None) -> Iterable[T]:
    """A bar for work that runs in this process."""
    return track(items, command, total, console=console, transient=True, disable=not console.is_terminal)


class Tally:
    """A Ray actor that workers tell how far they are. A retried piece of work overwrites its own figure."""

    def __init__(self) -> None:
        self.done: dict[str, float] = {}
        self.expected: dict[str, float] = {}
        self.failures: dict[str, str] = {}
        self.attempts: Counter[str] = Counter()
        self.unreadable: dict[str, str] = {}
        self.detail = ""

    def add_unreadable(self, reasons: dict[str, str]) -> None:
        self.unreadable |= reasons

    def read_unreadable(self) -> dict[str, str]:
        return self.unreadable

    def attempt(self, key: str) -> int:
        self.attempts[key] += 1
        return self.attempts[key]

    def fail(self, key: str, message: str) -> None:
        self.failures[key] = message

    def read_failures(self) -> dict[str, str]:
        return self.failures

    def update(self, key: str, done: float, detail: str = "") -> None:
        self.done[key], self.detail = done, detail or self.detail

    def expect(self, key: str, total: float) -> None:
        self.expected[key] = total

    def read(self, pieces: int) -> tuple[float, float | None, str]:
        """Done, total and a line of detail. Pieces whose size is not known yet count as the mean of the others."""
        total = sum(self.expected.values()) * pieces / len(self.expected) if self.expected else None
        return sum(self.done.values()), total, self.detail


@contextmanager
def tracked(command: str, out: str, unit: str, pieces: int) -> Iterator[Any]:
    """Show and record the progress of the job inside. Yields the Tally's handle, for the workers."""
    import ray
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

    here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
    tally = ray.remote(Tally).options(num_cpus=0, scheduling_strategy=here, max_restarts=-1).remote()
    stop = threading.Event()
    latest: tuple[float, float | None, str] = (0, None, "")
    columns = [TextColumn(command), BarColumn(20), TaskProgressColumn(), TimeRemainingColumn()]
    bar = Progress(
        *columns, TextColumn("{task.description}", markup=False), console=console, disable=not console.is_terminal
    )
    task = bar.add_task("starting", total=None)

    def beat(state: Any, detail: str) -> None:
        record = Heartbeat(
            **{"command": command, "state": state, "done": latest[0], "total": latest[1], "unit": unit},
            **{
                "detail": storage.redacted(detail),
                "host": socket.gethostname(),
                "pid": os.getpid(),
                "updated": time.time(),
            },
        )
        with suppress(Exception):  # The job's own writes will name a storage fault, and must not be hidden by this one.
            storage.publish(storage.join(out, _FILE), record.model_dump_json().encode())

    def watch() -> None:
        nonlocal latest
        beaten = logged = started = time.monotonic()
        while not stop.wait(0.5):
            with suppress(ray.exceptions.RayError):
                latest = ray.get(tally.read.remote(pieces), timeout=2)
            done, total, detail = latest
            now = time.monotonic()
            line = detail or f"{done:,.0f} {unit}, {done / (now - started):,.1f} a second"
            bar.update(task, completed=done, total=total, description=line)
            if now - beaten > HEARTBEAT_SECONDS:
                beaten = now
                beat("running", line)
            if not console.is_terminal and now - logged > _LOG_LINE_SECONDS and done and total:
                logged, left = now, bar.tasks[0].time_remaining
                say(f"{command}: {done / total:.0%}{f', {left:.0f} s left' if left else ''}, {line}")

    watcher = threading.Thread(target=watch, daemon=True)
    state, cause = "finished", ""
    beat("running", "starting")
    with bar:
        watcher.start()
        try:
            yield tally
            bar.update(task, completed=1, total=1)
        except BaseException as error:
            state, cause = ("interrupted", "") if isinstance(error, KeyboardInterrupt) else ("failed", str(error))
            raise
        finally:
            stop.set()
            watcher.join()
            beat(state, cause)
            with suppress(ray.exceptions.RayError):
                ray.kill(tally)


def last_heartbeat(url: str) -> Heartbeat | None:
    stored = storage.read_json(storage.join(url, _FILE))
    return Heartbeat(**stored) if stored else None


def status(folder: storage.Location) -> list[dict[str, Any]]:
    """The state of the job in `folder`, or of each stage of a run: running, finished, failed, interrupted or dead."""
    root = storage.absolute(folder)
    jobs = []
    for url in [root, *(storage.join(root, stage) for stage in ("train", "finetune", "dataset"))]:
        if beat := last_heartbeat(url):
            age = time.time() - beat.updated
            gone = age > DEAD_AFTER_SECONDS or (beat.host == socket.gethostname() and not _is_alive(beat.pid))
            share = 1.0 if beat.state == "finished" else min(beat.done / beat.total, 1) if beat.total else 0.0
            jobs.append(
                {"folder": storage.redacted(url), "command": beat.command}
                | {"state": "dead" if beat.state == "running" and gone else beat.state}
                | {"percent": round(100 * share, 1), "seconds_ago": round(age), "detail": beat.detail}
            )
    if not jobs:
        raise InputError(f"No cgnc job has run in {storage.redacted(root)}.")
    return jobs


def _is_alive(pid: int) -> bool:
    try:
        os.kill(pid, 0)
    except OSError as error:
        return isinstance(error, PermissionError)
    return True
