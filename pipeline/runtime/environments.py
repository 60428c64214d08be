"""The environment variables that Ray and its workers run with."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager

QUIET = {
    # Ray Data's own actors set off a warning at the level of an error, on every job.
    "RAY_BACKEND_LOG_LEVEL": "fatal",
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_TRAIN_METRICS_ENABLED": "0",
}
_LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"
ONE_MACHINE = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "GLOO_SOCKET_IFNAME": _LOOPBACK,
    "NCCL_SOCKET_IFNAME": _LOOPBACK,
    # There is no API server. At this port Ray Train's helpers fail at once, where they would look for one.
    "RAY_API_SERVER_ADDRESS": "http://127.0.0.1:0",
    # A run ends at the first check after its workers have.
    "RAY_TRAIN_HEALTH_CHECK_INTERVAL_S": "0.25",
    # Nothing drains the only node, and the watcher is a process of 0.1 GiB.
    "RAY_TRAIN_ENABLE_PREEMPTION_WATCHER": "0",
}
# glibc hands large tensors back to the kernel and faults them in again on every step.
# These keep freed memory in one heap, Arrow's too.
ALLOCATOR = {
    "MALLOC_ARENA_MAX": "1",
    "MALLOC_MMAP_MAX_": "0",
    "MALLOC_TRIM_THRESHOLD_": str(1 << 30),
    "ARROW_DEFAULT_MEMORY_POOL": "system",
}


@contextmanager
def changed(values: dict[str, str]) -> Iterator[None]:
    """Set these variables, and afterwards leave the whole environment as it was: Ray sets some of its own."""
    before = dict(os.environ)
    os.environ.update(values)
    try:
        yield
    finally:
        for name in os.environ.keys() - before.keys():
            del os.environ[name]
        os.environ.update(before)
