"""Where a stage runs: its nodes and devices, and what each of its workers must find there."""

import os
import uuid
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

from cgnc.errors import InputError
from pipeline.io import folders, storage
from pipeline.io.progress import Progress
from pipeline.io.sole_writer import sole_writer
from pipeline.runtime import environments, resources
from pipeline.runtime.connection import Connection, is_embedded
from schemas.configs import RayOptions


@dataclass(frozen=True)
class Site:
    device: str
    paths: dict[str, str]
    """The local paths that every node must see, each with the name that the user knows it by."""

    def fit(self, wanted: int | None, most: int, share_gpus: bool = True) -> resources.Workers:
        from pipeline.runtime import scaling

        return resources.fit(scaling.nodes_for(self.device, min(wanted or 1, most)), wanted, most, share_gpus)

    def environment(self, workers: resources.Workers) -> dict[str, str]:
        """Ray limits a worker to the GPU that it reserved, but leaves all in view of one that reserved none."""
        return environments.ALLOCATOR | ({} if workers.gpus else {"CUDA_VISIBLE_DEVICES": ""})

    def settle(self, workers: resources.Workers, progress: Progress) -> None:
        """On a worker, before its work. Its node may have come up after the job started."""
        import torch

        from cgnc.devices import best_device, device_name

        self.require_paths()
        torch.set_num_threads(workers.cpus)
        if workers.gpus:
            require_cuda()
        progress.announce(f"{workers}, on {device_name(best_device())}")

    def require_paths(self) -> None:
        if missing := [name for path, name in self.paths.items() if not os.path.exists(path)]:
            raise InputError(
                f"The node {node_address()} cannot see {missing[0]}. "
                "On a cluster, use object storage (s3://...) or a disk that every node mounts."
            )


def node_address() -> str:
    import ray

    return ray.util.get_node_ip_address()


def require_cuda() -> None:
    from cgnc.devices import why_no_cuda

    if reason := why_no_cuda():
        raise InputError(
            f"The node {node_address()} has a GPU that cannot be used: {reason}. "
            "Give it a driver that fits torch, and in a container NVIDIA_VISIBLE_DEVICES. Or use --device cpu."
        )


@contextmanager
def working_in(out: str, inputs: Iterable[str], config: RayOptions) -> Iterator[Site]:
    """Connect to Ray for a stage that writes to `out`, and check that the nodes suit it."""
    if config.device == "cuda" and not Connection(config.address).address:
        from cgnc.devices import why_no_cuda

        if reason := why_no_cuda():
            raise InputError(f"--device cuda needs a GPU, and {reason}.")
    with Connection(config.address) as connection, ExitStack() as stack:
        connection.start()
        stack.enter_context(sole_writer(out))
        paths = {} if is_embedded() else {path: path for path in inputs if storage.is_local(path)}
        if storage.is_local(out) and not is_embedded():
            # Another node may have a folder of the same name on its own disk. Only a new file shows that it is this.
            storage.publish(marker := folders.hidden(out, f"{uuid.uuid4().hex}.probe"), b"")
            stack.callback(storage.remove, marker)
            paths[marker] = out
        site = Site(config.device, paths)
        if paths:
            _check_nodes(site)
        yield site


def _check_nodes(site: Site) -> None:
    import ray

    from pipeline.runtime import scaling

    scaling.nodes_for(site.device, 1)  # With no node up, there would be nothing to check.
    try:
        ray.get([scaling.pinned(site.require_paths, node, num_cpus=0).remote() for node in scaling.nodes_up()])
    except InputError as error:
        raise error.cause from None  # type: ignore[attr-defined]
