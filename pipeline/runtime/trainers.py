"""Run training tasks on Ray Train workers until each has stored its result or failed."""

import os
import signal
import tempfile
import uuid
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from cgnc.errors import InputError, JobError
from pipeline.io import storage
from pipeline.io.console import first_few, say
from pipeline.io.progress import Progress
from pipeline.runtime import connection, resources
from pipeline.runtime.site import Site
from pipeline.runtime.tracking import tracked
from pipeline.sources.images import describe_unreadable

if TYPE_CHECKING:  # Ray Train's controller imports this file, and should not spend seconds on torch.
    from pipeline.training.tasks import AnyTask

_MOST_FRUITLESS_STARTS = 3


def run_tasks(
    site: Site, command: str, out: str, tasks: Sequence[AnyTask], wanted: int | None, share_batch: bool, verbose: bool
) -> None:
    """With `share_batch`, all workers train each task together. Otherwise each takes tasks of its own.

    A task that fails stops no other. After a lost worker or node, the rest starts again from its checkpoints, for
    as long as the starts get anywhere.
    """

    def fit(count: int) -> resources.Workers:
        # Ranks of one process group cannot share a GPU: NCCL refuses.
        most = wanted if share_batch and wanted else count
        return site.fit(wanted, most, share_gpus=not share_batch)

    def state() -> dict[int, list[Any]]:
        """For each task that is left, the versions of its checkpoints."""
        failed = progress.failures()
        left = {n: task for n, task in enumerate(tasks) if task.name not in failed and not storage.exists(task.result)}
        return {number: [*map(storage.info, task.checkpoints)] for number, task in left.items()}

    workers = fit(len(tasks))
    with tracked(command, out, "models" if command == "harden" else "generators", 1, verbose) as progress:
        progress.expect(command, len(tasks))
        before, fruitless, cause = state(), 0, ""
        while before and fruitless < _MOST_FRUITLESS_STARTS:
            # A shared batch waits for all its workers. Separate tasks are packed onto the nodes that are left.
            workers = workers if share_batch else fit(len(before))
            left = [tasks[number] for number in before]
            cause = _launch(site, left, workers, share_batch and workers.count > 1, progress)
            now = state()
            before, fruitless = now, fruitless + 1 if now == before else 0
        if reasons := progress.unreadable():
            say(describe_unreadable(reasons, "the training images") + "\nOther photos took their turns.")
        failures = {tasks[number].name: f"its worker kept dying: {cause}" for number in before} | progress.failures()
        if len(tasks) == 1 and failures:
            raise JobError(f"Training stopped: {failures[tasks[0].name]}\nThe same command goes on from a checkpoint.")
        if failures:
            lines = first_few([f"{name}: {why}" for name, why in failures.items()], 20, "\n  ")
            raise JobError(
                f"{len(failures)} of {len(tasks)} generators failed. The same command does those.\n  {lines}"
            )


def _launch(site: Site, tasks: list[AnyTask], workers: resources.Workers, is_group: bool, progress: Progress) -> str:
    """One start of Ray Train. Returns why it ended early, if it did."""
    from ray import cloudpickle
    from ray.train import RunConfig, ScalingConfig, TrainingFailedError
    from ray.train.v2.api.data_parallel_trainer import DataParallelTrainer

    backend = None
    if is_group and not connection.is_embedded():
        from ray.train.torch import TorchConfig

        backend = TorchConfig()
    # The tasks stay pickled until a worker needs them, again so that the controller does not import torch.
    config = {
        "tasks": cloudpickle.dumps(tasks),
        "workers": workers,
        "is_group": is_group,
        "progress": progress,
        "site": site,
    }
    with tempfile.TemporaryDirectory(prefix="cgnc-train-") as scratch:
        trainer = DataParallelTrainer(
            _on_worker,
            train_loop_config=config,
            backend_config=backend,
            scaling_config=ScalingConfig(
                num_workers=workers.count,
                use_gpu=bool(workers.gpus),
                resources_per_worker={"CPU": workers.cpus} | ({"GPU": workers.gpus} if workers.gpus else {}),
            ),
            # The name is new each time: Ray would resume a known one without comparing configs.
            run_config=RunConfig(
                name=uuid.uuid4().hex, storage_path=scratch, worker_runtime_env={"env_vars": site.environment(workers)}
            ),
        )
        try:
            with connection.handler_kept(signal.SIGINT):
                trainer.fit()
        except SystemExit:  # Ray Train answers Ctrl-C with exit status 0.
            raise KeyboardInterrupt from None
        except TrainingFailedError as error:
            progress.log(str(error))
            return str(error).strip().splitlines()[-1]
    return "no worker made progress"


def _on_worker(config: dict[str, Any]) -> None:
    import ray.train
    import torch
    from ray import cloudpickle

    from pipeline.training.worker import train_tasks

    tasks, workers, progress = cloudpickle.loads(config["tasks"]), config["workers"], config["progress"]
    rank = ray.train.get_context().get_world_rank()
    try:
        config["site"].settle(workers, progress)
    except InputError as error:  # Another start would meet the same node.
        progress.failures({task.name: str(error) for task in tasks})
        raise
    if workers.gpus and torch.cuda.device_count() > 1:  # The ranks on one node see each other's GPUs.
        from ray.train.torch import get_device

        torch.cuda.set_device(get_device())
    if not config["is_group"]:
        train_tasks(tasks[rank :: workers.count], progress)
        return
    if not torch.distributed.is_initialized():
        from ray.train.collective import broadcast_from_rank_zero

        # torch's TCP rendezvous listens on every interface. On one machine a file does the same.
        meeting = broadcast_from_rank_zero(os.path.abspath(uuid.uuid4().hex))
        torch.distributed.init_process_group(init_method=f"file://{meeting}", rank=rank, world_size=workers.count)
    train_tasks(tasks, progress, rank, workers.count)
