"""Run `doctor`'s checks on the nodes."""

from collections.abc import Callable
from typing import Any

import ray

from pipeline.runtime import ray_private, scaling
from pipeline.runtime.resources import Node, Workers, fit
from pipeline.runtime.site import Site

_MOST_SECONDS = 300


def nodes_to_check(device: str) -> dict[str, Node]:
    """By id. An autoscaler is asked for a node to work on, and for one without a GPU beside it."""
    scaling.nodes_for(device, 1)
    if device == "auto" and ray_private.is_autoscaled() and all(node.gpus for node in scaling.nodes_up().values()):
        scaling.obtain([{"CPU": 1}] * (1 + sum(node.cpus for node in scaling.nodes_up().values())))
    return scaling.nodes_up()


def on_every_node(look: Callable[[], Any]) -> dict[str, Any]:
    """By each node's address and the start of its id, what `look` gives there, or the error."""
    nodes = [node for node in ray.nodes() if node["Alive"]]
    started = [scaling.pinned(look, node["NodeID"], num_cpus=0, max_retries=0).remote() for node in nodes]
    return {f"{node['NodeManagerAddress']} ({node['NodeID'][-6:]})": _answer(one) for node, one in zip(nodes, started)}


def as_a_worker(site: Site, node_id: str, node: Node, work: Callable[[Workers], Any]) -> Any:
    """What `work` gives on that node, with the resources of one of a job's workers. Or the error."""
    workers = fit([Node(node.cpus, 0) if site.device == "cpu" else node], None, node.cpus)
    options = {"num_cpus": workers.cpus, "num_gpus": workers.gpus, "max_retries": 0}
    return _answer(
        scaling.pinned(work, node_id, runtime_env={"env_vars": site.environment(workers)}, **options).remote(workers)
    )


def _answer(started: Any) -> Any:
    try:
        return ray.get(started, timeout=_MOST_SECONDS)
    except ray.exceptions.GetTimeoutError:
        ray.cancel(started)
        return TimeoutError(f"No answer came in {_MOST_SECONDS} s. Other jobs may hold its cores or GPUs.")
    except ray.exceptions.RayError as error:
        return getattr(error, "cause", error)
