"""Follow a running job from the driver: a progress bar, a heartbeat file, and a log of what its workers print."""

import os
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, cast

from rich import progress as rich

from cgnc.errors import JobError
from pipeline.io import folders, storage
from pipeline.io.console import console, say
from pipeline.io.progress import Progress
from pipeline.io.status import heartbeat, write_heartbeat
from schemas.manifest import JobState

_HEARTBEAT_SECONDS = 5
_PLAIN_LINE_SECONDS = 30
"""Between lines of progress, where stderr is no terminal."""
_MOST_LOG_ENTRIES = 20_000

worker_output: deque[str] = deque(maxlen=_MOST_LOG_ENTRIES)
"""Lines that Ray has brought to the driver, and that are not yet in a log."""


class _RemoteProgress:
    """Forwards each call to the job's `Progress`, which is a Ray actor."""

    def __init__(self, actor: Any) -> None:
        self.actor = actor

    def __reduce__(self) -> tuple[Any, ...]:
        return _RemoteProgress, (self.actor,)

    def __getattr__(self, method: str) -> Callable[..., Any]:
        import ray

        remote = getattr(self.actor, method).remote
        return lambda *arguments: ray.get(remote(*arguments), timeout=60)


@contextmanager
def tracked(command: str, out: str, unit: str, pieces: int, verbose: bool) -> Iterator[Progress]:
    """Yields the `Progress` that the job's workers report to. A `JobError` that leaves the block names the log."""
    import ray
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

    here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
    actor = (
        ray.remote(Progress)
        .options(num_cpus=0, scheduling_strategy=here, max_restarts=-1, max_task_retries=-1)
        .remote()
    )
    progress = cast(Progress, _RemoteProgress(actor))
    log_url = folders.hidden(out, "logs", f"{command}-{time.strftime('%Y%m%d-%H%M%S')}-{os.getpid()}.log")
    log: deque[str] = deque(maxlen=_MOST_LOG_ENTRIES)
    stop, has_news = threading.Event(), False
    latest: tuple[float, float | None, str] = (0, None, "")
    columns = [rich.TextColumn(command), rich.BarColumn(20), rich.TaskProgressColumn(), rich.TimeRemainingColumn()]
    detail_column = rich.TextColumn("{task.description}", markup=False)
    bar = rich.Progress(*columns, detail_column, console=console, disable=not console.is_terminal)
    task = bar.add_task("starting", total=None)

    def poll(seconds: float) -> None:
        nonlocal latest, has_news
        entries = [worker_output.popleft() for _ in range(len(worker_output))]
        with suppress(ray.exceptions.RayError):
            latest = ray.get(actor.read.remote(pieces), timeout=seconds)
            entries += progress.take_log()
            for place in progress.take_announcements():
                say(f"{command} runs as {place}.")
        log.extend(entries)
        has_news |= bool(entries)
        for entry in entries if verbose else ():
            say(entry)

    def record(state: JobState, detail: str) -> None:
        nonlocal has_news
        with suppress(Exception):  # The job's own writes will name a storage fault, and must not be hidden by this one.
            write_heartbeat(out, heartbeat(command, state, latest[0], latest[1], detail))
            if has_news:
                storage.publish(log_url, storage.redacted("\n".join(log) + "\n").encode(errors="backslashreplace"))
                has_news = False

    def watch() -> None:
        recorded = printed = started = time.monotonic()
        while not stop.wait(0.5):
            poll(seconds=2)
            (done, total, detail), now = latest, time.monotonic()
            line = detail or f"{done:,.0f} {unit}, {done / (now - started):,.1f} a second"
            bar.update(task, completed=done, total=total, description=line)
            if now - recorded > _HEARTBEAT_SECONDS:
                recorded = now
                record("running", line)
            if not console.is_terminal and now - printed > _PLAIN_LINE_SECONDS and done and total:
                printed, left = now, bar.tasks[0].time_remaining
                say(f"{command}: {done / total:.0%}{f', {left:.0f} s left' if left else ''}, {line}")

    watcher = threading.Thread(target=watch, daemon=True)
    failure: BaseException | None = None
    record("running", "starting")
    with bar:
        watcher.start()
        try:
            yield progress
            bar.update(task, completed=1, total=1)
        except BaseException as error:
            failure = error
        stop.set()
        watcher.join()
        is_interrupted = isinstance(failure, KeyboardInterrupt)
        if not is_interrupted:
            time.sleep(0.5 if failure else 0)  # Ray needs a moment to bring a dead worker's last words.
            poll(seconds=2)
        record("interrupted" if is_interrupted else "failed" if failure else "finished", str(failure or ""))
        with suppress(ray.exceptions.RayError):
            ray.kill(actor)
    if isinstance(failure, JobError) and log and not has_news:
        raise JobError(f"{failure}\nThe workers' log is {storage.redacted(log_url)}.") from failure
    if failure:
        raise failure
