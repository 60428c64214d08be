"""Fit workers onto the cores and GPUs of some nodes."""

from dataclasses import dataclass

from cgnc.errors import InputError

CORES_PER_WORKER = 4
DEFAULT_WORKERS = f"one per GPU, or per {CORES_PER_WORKER} cores"
MAX_CORES_PER_WORKER = 16
MAX_WORKERS_PER_GPU = 8


@dataclass(frozen=True)
class Node:
    cpus: int
    gpus: int


@dataclass(frozen=True)
class Workers:
    count: int
    cpus: int
    """For each worker, as is `gpus`."""
    gpus: float

    def __str__(self) -> str:
        gpu = "" if not self.gpus else " and a GPU" if self.gpus == 1 else f" and 1/{round(1 / self.gpus)} of a GPU"
        return f"{self.count} worker{'s' * (self.count > 1)} with {self.cpus} core{'s' * (self.cpus > 1)}{gpu}"


def fit(nodes: list[Node], wanted: int | None, most: int, share_gpus: bool = True) -> Workers:
    """`wanted` workers or else as many as suit the nodes, and at most `most`, each as large as then fits.

    Ray waits for ever on a request that it can never meet, so that is refused here. Workers in one process group
    cannot share a GPU: NCCL refuses two ranks on one.
    """
    gpus = sum(node.gpus for node in nodes if node.cpus)
    natural = gpus or sum(max(1, node.cpus // CORES_PER_WORKER) for node in nodes if node.cpus)
    count = max(1, min(wanted or natural, most))
    per_gpu = min(-(-count // gpus), MAX_WORKERS_PER_GPU if share_gpus else 1) if gpus else 0

    def room(cpus: int) -> int:
        return sum(min(node.cpus // cpus, node.gpus * per_gpu) if gpus else node.cpus // cpus for node in nodes)

    for cpus in range(MAX_CORES_PER_WORKER, 0, -1):
        if room(cpus) >= count:
            # Ray counts in ten-thousandths: three shares rounded up would not fit one GPU.
            return Workers(count, cpus, 10_000 // per_gpu / 10_000 if gpus else 0)
    raise InputError(
        f"{count} workers can never start: the cluster has room for {room(1)}, "
        f"with {sum(node.cpus for node in nodes)} cores and {gpus} GPUs. Ask for fewer."
    )
