"""`status`: what a job's heartbeat file says of it."""

import os
import socket
import time
from typing import Any

import psutil

from cgnc.errors import InputError
from pipeline.io import folders, storage
from schemas.manifest import Heartbeat, JobState

DEAD_AFTER_SECONDS = 60


def write_heartbeat(out: str, command: str, state: JobState, done: float, total: float | None, detail: str) -> None:
    beat = Heartbeat(
        command=command,
        state=state,
        done=done,
        total=total,
        detail=storage.redacted(detail),
        host=socket.gethostname(),
        pid=os.getpid(),
        updated=time.time(),
    )
    storage.publish(folders.hidden(out, "status.json"), beat.model_dump_json().encode())


def last_heartbeat(out: str) -> Heartbeat | None:
    stored = storage.read_json(folders.hidden(out, "status.json"))
    return Heartbeat(**stored) if stored else None


def status(folder: storage.Location) -> list[dict[str, Any]]:
    """The state of the job in `folder`, or of each stage of a run: running, finished, failed, interrupted or dead."""
    root = storage.absolute(folder)
    jobs = []
    for url in [root, *(storage.join(root, stage) for stage in folders.STAGES)]:
        if beat := last_heartbeat(url):
            age = time.time() - beat.updated
            gone = age > DEAD_AFTER_SECONDS or (beat.host == socket.gethostname() and not psutil.pid_exists(beat.pid))
            share = 1.0 if beat.state == "finished" else min(beat.done / beat.total, 1) if beat.total else 0.0
            jobs.append(
                {"folder": storage.redacted(url), "command": beat.command}
                | {"state": "dead" if beat.state == "running" and gone else beat.state}
                | {"percent": round(100 * share, 1), "seconds_ago": round(age), "detail": beat.detail}
            )
    if not jobs:
        raise InputError(f"No cgnc job has run in {storage.redacted(root)}.")
    return jobs
