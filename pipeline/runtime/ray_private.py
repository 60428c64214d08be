"""Every use of a name that Ray does not promise to keep. Check this file before raising the bound on Ray's version."""

import json
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from importlib import import_module
from typing import Any

import ray
from ray._private import node, parameter, ray_constants, utils, worker
from ray._private.workers import setup_worker
from ray.core.generated.autoscaler_pb2 import GetClusterStatusReply

from cgnc.overrides import attribute_set

WORKER_STARTER = setup_worker.__file__
"""The script to which Ray itself gives a worker's command line."""


def without_uv_environments() -> AbstractContextManager[None]:
    """Under `uv run`, Ray would upload the current directory and build each worker an environment from it.

    Its environment variable for this is read at import, which the caller may have done. So is that for loopback.
    """
    return attribute_set(ray_constants, "RAY_ENABLE_UV_RUN_RUNTIME_ENV", False)


def on_loopback() -> AbstractContextManager[None]:
    return attribute_set(ray_constants, "ENABLE_RAY_CLUSTER", False)


@contextmanager
def lean_node(worker_starter: str | None) -> Iterator[None]:
    """For an embedded Ray: it has no autoscaler and no API server, and ends without waiting for its processes.

    `worker_starter` is a script that gets each worker's command line.
    """
    parameters = partial(parameter.RayParams, no_monitor=True, setup_worker_path=worker_starter)
    start, kill = node.Node.start_ray_processes, node.Node.kill_all_processes

    def start_and_import(one: node.Node) -> None:
        start(one)
        import_module("ray.data")  # Ray would only wait for the node now.
        for _ in range(100):  # And it would look for it only once a second.
            if one.get_gcs_client().get_all_node_info(timeout=10):
                break
            time.sleep(0.02)

    with (
        attribute_set(parameter, "RayParams", parameters),
        # As if only plain `ray` were installed, its agent then loads no modules and serves no metrics.
        attribute_set(utils, "get_dashboard_dependency_error", ImportError),
        attribute_set(node.Node, "start_api_server", lambda *_, **__: None),
        attribute_set(node.Node, "start_ray_processes", start_and_import),
        attribute_set(node.Node, "kill_all_processes", lambda one, **_: kill(one, check_alive=False, wait=True)),
    ):
        yield


def apply_runtime_environment(arguments: list[str]) -> list[str]:
    """Set the variables that a worker's command line asks for, and return the rest of it. Ours ask for nothing else."""
    known, rest = setup_worker.parser.parse_known_args(arguments)
    utils.update_envs(json.loads(known.serialized_runtime_env_context or "{}").get("env_vars", {}))
    return rest


def worker_output_to(write: Callable[[str], None]) -> AbstractContextManager[None]:
    """Ray would print what workers print, and its news of dead workers, on the driver's own streams."""

    def forward(batch: dict[str, Any], ignore_prefix: bool) -> None:
        for line in batch.get("lines", ()):
            if not line.startswith((":task_name:", ":actor_name:", ":job_id:")):
                write(f"({batch.get('pid')}) {line}")

    return attribute_set(worker, "print_to_stdstream", forward)


def forget_token() -> None:
    """Ray keeps the first token that it reads, which would be the wrong one for the next connection."""
    ray._raylet.AuthenticationTokenLoader.instance().reset_cache()  # type: ignore[attr-defined]


def _cluster_status() -> Any:
    return GetClusterStatusReply.FromString(worker.global_worker.gcs_client.get_cluster_status(timeout_s=30))


def is_autoscaled() -> bool:
    """Whether an autoscaler of version 2 runs the cluster. It gives each node the id of its machine."""
    return any(node.instance_id for node in _cluster_status().cluster_resource_state.node_states)


def is_placed(group: Any) -> bool:
    """A placement group's own `wait` starts a process on its node."""
    return ray.util.placement_group_table(group)["state"] == "CREATED"


def is_refused(group: Any) -> bool:
    """Whether the autoscaler has found that no nodes that it may start would hold this placement group."""
    refused = _cluster_status().autoscaling_state.infeasible_gang_resource_requests
    return any(request.details.startswith(group.id.hex()) for request in refused)


def hand_on_each_block(context: Any) -> None:
    """A task would otherwise hold several of its blocks before the next stage gets one."""
    context._max_num_blocks_in_streaming_gen_buffer = 1
