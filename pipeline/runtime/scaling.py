"""Get the nodes that a job needs. An autoscaler does not say what it could start, so it is asked for it."""

import time
from collections.abc import Callable
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from cgnc.errors import InputError
from pipeline.io.console import say
from pipeline.runtime import ray_private
from pipeline.runtime.resources import CORES_PER_WORKER, Node

MOST_WAIT_SECONDS = 1200
_QUIET_SECONDS = 10


def nodes_up() -> dict[str, Node]:
    """By id, those that have cores to work on."""
    alive = {node["NodeID"]: node["Resources"] for node in ray.nodes() if node["Alive"]}
    return {key: Node(int(own["CPU"]), int(own.get("GPU", 0))) for key, own in alive.items() if own.get("CPU", 0) >= 1}


def pinned(function: Callable[..., Any], node_id: str, **options: Any) -> Any:
    """`function` as a Ray task that runs on that node and no other."""
    place = NodeAffinitySchedulingStrategy(node_id, soft=False)
    return ray.remote(scheduling_strategy=place, **options)(lambda *given: function(*given))


def nodes_for(device: str, workers: int) -> list[Node]:
    """The nodes to work on: those with GPUs, where there are any and `device` allows them.

    An autoscaler is asked for one node if none is up, and for more only if `workers` need them.
    """
    scales = ray_private.is_autoscaled()
    if device != "cpu" and not any(node.gpus for node in nodes_up().values()):
        if scales or (device == "cuda" and not nodes_up()):
            obtain([{"CPU": 1, "GPU": 1}])
        if device == "cuda" and not any(node.gpus for node in nodes_up().values()):
            raise InputError("--device cuda needs a GPU, and this Ray has none and can start none.")
    if not nodes_up() and not obtain([{"CPU": 1}]):
        raise InputError("This Ray has no node with cores to work on, and can start none.")
    first = _suitable(device)[0]
    each = {"CPU": 1, "GPU": 1} if first.gpus else {"CPU": min(first.cpus, CORES_PER_WORKER)}
    room = sum(node.gpus or node.cpus // each["CPU"] for node in _suitable(device))
    # It grants all of a request or none. What it cannot start, fewer nodes may still share.
    while scales and workers > room and not obtain([each] * workers):
        workers = (workers + room) // 2
    return _suitable(device)


def _suitable(device: str) -> list[Node]:
    nodes = list(nodes_up().values())
    if device == "cpu":
        return [node for node in nodes if not node.gpus] or [Node(node.cpus, 0) for node in nodes]
    return [node for node in nodes if node.gpus] or nodes


def obtain(bundles: list[dict[str, int]]) -> bool:
    """Wait until nodes with these resources are up. False if the autoscaler says that it cannot start them."""
    group, began, is_said = ray.util.placement_group(bundles), time.monotonic(), False
    try:
        while not ray_private.is_placed(group):
            if ray_private.is_autoscaled() and ray_private.is_refused(group):
                return False
            if (waited := time.monotonic() - began) > MOST_WAIT_SECONDS:
                raise InputError(f"No node with {bundles[0]} came up in {waited / 60:.0f} minutes. See `ray status`.")
            if waited > _QUIET_SECONDS and not is_said:
                is_said = True
                say(f"Waiting for nodes: {len(bundles)} x {bundles[0]}.")
            time.sleep(0.5)
        return True
    finally:
        ray.util.remove_placement_group(group)
