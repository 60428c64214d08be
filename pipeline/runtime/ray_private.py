"""Every use of a name that Ray does not promise to keep. Check this file before raising the bound on Ray's version."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import ray
from ray._private import ray_constants, worker
from ray.core.generated.autoscaler_pb2 import GetClusterStatusReply

from cgnc.overrides import attribute_set


def without_uv_environments() -> AbstractContextManager[None]:
    """Under `uv run`, Ray would upload the current directory and build each worker an environment from it.

    Its environment variable for this is read at import, which the caller may have done. So is that for loopback.
    """
    return attribute_set(ray_constants, "RAY_ENABLE_UV_RUN_RUNTIME_ENV", False)


def on_loopback() -> AbstractContextManager[None]:
    return attribute_set(ray_constants, "ENABLE_RAY_CLUSTER", False)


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


def hand_on_each_block(context: ray.data.DataContext) -> None:
    """A task would otherwise hold several of its blocks before the next stage gets one."""
    context._max_num_blocks_in_streaming_gen_buffer = 1
