"""`status`: what a job's heartbeat file says of it."""

import os
import socket
import time
from typing import Any

import psutil

from cgnc.errors import InputError
from cgnc.generators.rounds import latest
from pipeline.io import folders, storage
from schemas.manifest import Heartbeat, JobState

DEAD_AFTER_SECONDS = 60


def heartbeat(
    command: str, state: JobState, done: float = 0, total: float | None = None, detail: str = ""
) -> Heartbeat:
    return Heartbeat(
        command=command,
        state=state,
        done=done,
        total=total,
        detail=storage.redacted(detail),
        host=socket.gethostname(),
        pid=os.getpid(),
        updated=time.time(),
    )


def is_gone(beat: Heartbeat) -> bool:
    is_old = time.time() - beat.updated > DEAD_AFTER_SECONDS
    return is_old or (beat.host == socket.gethostname() and not psutil.pid_exists(beat.pid))


def write_heartbeat(out: str, beat: Heartbeat) -> None:
    storage.publish(folders.hidden(out, "status.json"), beat.model_dump_json().encode())


def last_heartbeat(out: str) -> Heartbeat | None:
    stored = storage.read_json(folders.hidden(out, "status.json"))
    return Heartbeat(**stored) if stored else None


def status(folder: storage.Location) -> list[dict[str, Any]]:
    """The state of the job in `folder`, or of each stage of a run: running, finished, failed, interrupted or dead."""
    root = storage.absolute(folder)
    jobs = []
    names = latest(storage.names(root))
    for url in [root, *(storage.join(root, names.get(stage, stage)) for stage in folders.STAGES)]:
        if beat := last_heartbeat(url):
            age = time.time() - beat.updated
            share = 1.0 if beat.state == "finished" else min(beat.done / beat.total, 1) if beat.total else 0.0
            jobs.append(
                {"folder": storage.redacted(url), "command": beat.command}
                | {"state": "dead" if beat.state == "running" and is_gone(beat) else beat.state}
                | {"percent": round(100 * share, 1), "seconds_ago": round(age), "detail": beat.detail}
            )
    if not jobs:
        raise InputError(f"No cgnc job has run in {storage.redacted(root)}.")
    return jobs
