"""Run units of work on a pool of Ray Data actors."""

import pickle
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from cgnc.errors import JobError
from pipeline.io.progress import Progress, log_error
from pipeline.runtime.resources import Workers
from pipeline.runtime.site import Site

UNITS_AT_ONCE_ON_A_GPU = 2
_UNITS_AHEAD = 2
_READ_AHEAD_BYTES = 256 << 20


def fan_out(
    site: Site,
    items: Sequence[Any],
    split: Callable[[Any], Iterator[Any]] | None,
    start: Callable[[ThreadPoolExecutor], Callable[[Any], None]],
    wanted: int | None,
    most: int,
    progress: Progress,
) -> list[str]:
    """Split each item into units, in Ray tasks, and hand each unit to a worker that `start` makes once per actor.

    Workers publish their own files, so only errors come back: a unit that Ray runs again after a lost process or
    node changes nothing. An item that cannot be split does not stop the others, and its message is returned.
    An error in a worker, such as a full disk, would meet every unit, so it ends the job.
    """
    import ray.data

    from pipeline.runtime import ray_private

    workers = site.fit(wanted, most)
    # While one unit is read, encoded or stored, another keeps the GPU at work.
    at_once = UNITS_AT_ONCE_ON_A_GPU if workers.gpus else 1
    rows = ray.data.from_items([_row(item) for item in items], override_num_blocks=len(items))
    context = rows.context
    context.enable_progress_bars = context.enable_operator_progress_bars = context.print_on_execution_start = False
    # One unit to a block, so that a large shard's units spread over the actors as soon as they are read.
    context.target_max_block_size = context.target_min_block_size = 1
    ray_private.hand_on_each_block(context)
    # Reading is much faster than perturbing, and would otherwise fill the object store with shards.
    limits = context.execution_options.resource_limits
    context.execution_options.resource_limits = limits.copy(object_store_memory=workers.count * _READ_AHEAD_BYTES)
    if split:
        # Reading waits on storage, so it reserves no core: actors may hold them all.
        readers = ray.data.TaskPoolStrategy(size=1 + workers.count // 4)
        rows = rows.map_batches(_split, fn_args=(split, progress), batch_size=None, compute=readers, num_cpus=0)
    rows = rows.map_batches(
        _Actor,
        fn_constructor_args=(site, workers, start, progress),
        batch_size=1,
        # A minimum of one lets the job start while nodes come up, and go on when some are lost.
        compute=ray.data.ActorPoolStrategy(
            min_size=1,
            max_size=workers.count,
            initial_size=workers.count,
            max_tasks_in_flight_per_actor=max(at_once, 1 if workers.count > 1 else _UNITS_AHEAD),
            max_concurrent_calls_per_actor=at_once,
            enable_true_multi_threading=at_once > 1,
        ),
        num_cpus=workers.cpus,
        num_gpus=workers.gpus,
        runtime_env={"env_vars": site.environment(workers)},
    )
    failures = []
    try:
        for batch in rows.iter_batches(batch_size=None, prefetch_batches=0):
            for error, fatal in zip(batch["error"], batch["fatal"]):
                if fatal:
                    raise JobError(f"{error}\nWhat is finished is kept: run the same command again to go on.")
                failures += [str(error)] if error else []
    except ray.exceptions.RayError as error:
        raise JobError(f"Ray gave up on a worker: {error}\nRun the same command again to go on.") from error
    return sorted(set(failures))


def _row(unit: Any = None, error: str = "") -> dict[str, Any]:
    return {"unit": pickle.dumps(unit), "error": error}


def _split(
    batch: dict[str, Any], split: Callable[[Any], Iterator[Any]], progress: Progress
) -> Iterator[dict[str, Any]]:
    for item in batch["unit"]:
        try:
            for unit in split(pickle.loads(item)):
                yield {key: [value] for key, value in _row(unit).items()}
        except Exception as error:
            yield {key: [value] for key, value in _row(error=log_error(progress, error)).items()}


class _Actor:
    def __init__(
        self,
        site: Site,
        workers: Workers,
        start: Callable[[ThreadPoolExecutor], Callable[[Any], None]],
        progress: Progress,
    ) -> None:
        self.site, self.workers, self.start, self.progress = site, workers, start, progress
        self._starting = threading.Lock()
        self.worker: Callable[[Any], None] | None = None

    def __call__(self, batch: dict[str, Any]) -> dict[str, Any]:
        try:
            for unit, error in zip(batch["unit"], batch["error"]):
                if not error:
                    self._started()(pickle.loads(unit))
        except Exception as error:
            return {"error": [log_error(self.progress, error)], "fatal": [True]}
        return {"error": batch["error"], "fatal": [False] * len(batch["error"])}

    def _started(self) -> Callable[[Any], None]:
        # Not in the constructor, whose errors Ray would answer with endless restarts.
        with self._starting:
            if self.worker is None:
                import torch

                # This thread's operators use every core, and each of the pool's threads uses one. torch fixes a
                # thread's count when it is first read, to the one that any thread set last.
                self.site.settle(self.workers, self.progress)
                torch.get_num_threads()
                pool = ThreadPoolExecutor(self.workers.cpus, initializer=torch.set_num_threads, initargs=(1,))
                self.worker = self.start(pool)
        return self.worker
