"""Run a function on Ray Train workers."""

import os
import signal
import tempfile
import threading
import uuid
from collections.abc import Callable
from typing import Any

from cgnc.errors import InputError, JobError
from pipeline import cluster
from pipeline.resources import Workers
from pipeline.stages.fanout import describe

MOST_FRUITLESS_STARTS = 3
_RESTARTS = 3
_WHOLE_JOB = "job"


def launch(work: Callable[[int, int], None], workers: Workers, together: bool, tally: Any) -> str | None:
    """Call `work(rank, count)` on each worker, in one process group if `together`. Returns why Ray gave up, if it did.

    Ray restarts a process group when a worker or its node dies, so `work` must resume from its own checkpoints.
    Independent workers return at once instead: Ray would wait for all the lost room, where fewer can go on.
    """
    import ray
    from ray.train import FailureConfig, RunConfig, ScalingConfig, TrainingFailedError
    from ray.train.v2.api.data_parallel_trainer import DataParallelTrainer

    grouped = together and workers.count > 1
    backend = None
    if grouped and not cluster.is_embedded():
        from ray.train.torch import TorchConfig

        backend = TorchConfig()
    # The name is new each time: Ray would resume a known one without comparing configs. Checkpoints are our own.
    with tempfile.TemporaryDirectory(prefix="cgnc-train-") as scratch:
        trainer = DataParallelTrainer(
            _on_worker,
            train_loop_config={
                "work": _Sealed(work),
                "workers": workers,
                "file_rendezvous": grouped and not backend,
                "tally": tally,
            },
            backend_config=backend,
            scaling_config=ScalingConfig(
                num_workers=workers.count,
                use_gpu=bool(workers.gpus),
                resources_per_worker={"CPU": workers.cpus} | ({"GPU": workers.gpus} if workers.gpus else {}),
            ),
            run_config=RunConfig(
                name=uuid.uuid4().hex,
                storage_path=scratch,
                failure_config=FailureConfig(max_failures=_RESTARTS if together else 0),
                worker_runtime_env={"env_vars": cluster.ALLOCATOR},
            ),
        )
        handler, gave_up = signal.getsignal(signal.SIGINT), None
        try:
            trainer.fit()
        except SystemExit:  # Ray Train answers Ctrl-C with exit status 0.
            raise KeyboardInterrupt from None
        except TrainingFailedError as error:
            gave_up = str(error).strip().splitlines()[-1]
        finally:
            if threading.current_thread() is threading.main_thread():
                signal.signal(signal.SIGINT, handler)
    if failure := ray.get(tally.read_failures.remote()).get(_WHOLE_JOB):
        raise JobError(failure)
    return gave_up


def until_done(start: Callable[[], str | None], progress: Callable[[], Any], patience: int) -> str | None:
    """Call `start` until `progress` is empty. If `patience` calls in a row leave it the same, return why Ray gave up.

    Ray restarts workers a few times. On preemptible nodes that runs out, so we go on while the work gets anywhere.
    """
    fruitless, before = 0, progress()
    while before:
        gave_up, now = start(), progress()
        fruitless, before = fruitless + 1 if now == before else 0, now
        if fruitless == patience:
            return gave_up or "no worker made progress"
    return None


class _Sealed:
    """Keeps the work pickled until a worker calls it, so that Ray Train's controller does not import torch."""

    def __init__(self, work: Callable[[int, int], None]) -> None:
        from ray import cloudpickle

        self.pickled = cloudpickle.dumps(work)

    def __call__(self, rank: int, count: int) -> None:
        from ray import cloudpickle

        cloudpickle.loads(self.pickled)(rank, count)


def _on_worker(config: dict[str, Any]) -> None:
    import ray.train
    import torch

    rank, workers = ray.train.get_context().get_world_rank(), config["workers"]
    torch.set_num_threads(workers.cpus)
    if workers.gpus and torch.cuda.is_available():
        from ray.train.torch import get_device

        torch.cuda.set_device(get_device())
    if config["file_rendezvous"]:
        from ray.train.collective import broadcast_from_rank_zero

        # torch's TCP rendezvous listens on every interface. On one machine a file does the same.
        meeting = broadcast_from_rank_zero(os.path.abspath(uuid.uuid4().hex))
        torch.distributed.init_process_group(init_method=f"file://{meeting}", rank=rank, world_size=workers.count)
    try:
        config["work"](rank, workers.count)
    except (InputError, JobError) as error:
        # Ray takes any exception for bad luck and starts over. These would only come again.
        ray.get(config["tally"].fail.remote(_WHOLE_JOB, describe(error)))
    if config["file_rendezvous"]:
        torch.distributed.destroy_process_group()
