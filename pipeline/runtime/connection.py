"""Connect to Ray: a cluster, or an embedded one that stays on this machine."""

import logging
import os
import re
import secrets
import shlex
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, chdir, contextmanager
from pathlib import Path
from typing import Any

from cgnc.errors import InputError
from pipeline.io import storage
from pipeline.runtime.tracking import worker_output

_QUIET = {
    # Ray Data's own actors set off a warning at the level of an error, on every job.
    "RAY_BACKEND_LOG_LEVEL": "fatal",
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_TRAIN_METRICS_ENABLED": "0",
}
_LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"
_ONE_MACHINE = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "GLOO_SOCKET_IFNAME": _LOOPBACK,
    "NCCL_SOCKET_IFNAME": _LOOPBACK,
    # Nothing drains the only node, and the watcher is a process of 0.1 GiB.
    "RAY_TRAIN_ENABLE_PREEMPTION_WATCHER": "0",
}
_PACKAGE_ROOT = Path(__file__).parents[2]
_embedded = False


def is_embedded() -> bool:
    return _embedded


class Connection(ExitStack):
    """Holds Ray for as long as it is open, and starts it only when a stage has work for it.

    Commands that chain stages open one, and the stages' own then share it.
    """

    _outermost: Connection | None = None

    def __init__(self, address: str | None) -> None:
        super().__init__()
        self.address = address or os.environ.get("RAY_ADDRESS")
        self.started = False

    def __enter__(self) -> Connection:
        if Connection._outermost is None:
            Connection._outermost = self
            self.callback(setattr, Connection, "_outermost", None)
        return Connection._outermost

    def start(self) -> None:
        if not self.started:
            self.enter_context(_connected(None if self.address == "local" else self.address))
            self.started = True


@contextmanager
def _connected(address: str | None) -> Iterator[None]:
    global _embedded
    with ExitStack() as stack:
        stack.enter_context(_environment(_QUIET if address else _QUIET | _ONE_MACHINE))
        import ray.data

        from pipeline.runtime import ray_private

        stack.enter_context(_quiet_logs())
        # Ray Data's default settings, which Ray Train reads too, set off its own deprecation warnings once.
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
            ray.data.DataContext.get_current()
        if ray.is_initialized():  # The caller's own Ray, which we leave running.
            yield
            return
        options: dict[str, Any] = {"logging_level": logging.CRITICAL}
        stack.enter_context(ray_private.without_uv_environments())
        stack.enter_context(ray_private.worker_output_to(worker_output.append))
        stack.callback(ray_private.forget_token)
        stack.callback(ray.shutdown)
        # Ray puts the current directory on its workers' import path, where a user's pipeline.py would hide ours.
        with chdir(_PACKAGE_ROOT), _no_native_stderr(), handler_kept(signal.SIGTERM):
            if address:
                try:
                    _knock(address)
                    ray.init(address=address, **options)
                except (OSError, ValueError, ray.exceptions.AuthenticationError) as error:
                    raise InputError(
                        f"No Ray cluster takes this job at {storage.redacted(address)}: {error}"
                    ) from error
            else:
                stack.enter_context(ray_private.on_loopback())
                _start_embedded(stack, options)
        _embedded = not address
        try:
            yield
        finally:
            _embedded = False


@contextmanager
def _environment(values: dict[str, str]) -> Iterator[None]:
    """Set these variables, and afterwards leave the whole environment as it was: Ray sets some of its own."""
    before = dict(os.environ)
    os.environ.update(values)
    try:
        yield
    finally:
        for name in os.environ.keys() - before.keys():
            del os.environ[name]
        os.environ.update(before)


@contextmanager
def handler_kept(number: signal.Signals) -> Iterator[None]:
    """Ray sets signal handlers of its own, and leaves them. The one for SIGTERM prints a native stack trace."""
    handler = signal.getsignal(number)
    try:
        yield
    finally:
        if threading.current_thread() is threading.main_thread():
            signal.signal(number, handler)


def _knock(address: str) -> None:
    """Ray tries a wrong address for minutes before it says so."""
    if place := re.fullmatch(r"([\w.-]+):(\d+)", address):
        socket.create_connection((place[1], int(place[2])), timeout=10).close()


def _start_embedded(stack: ExitStack, options: dict[str, Any]) -> None:
    import ray

    # Not TMPDIR, which may be too long for the paths of Ray's sockets.
    home = tempfile.mkdtemp(prefix="cgnc-", dir=os.environ.get("RAY_TMPDIR", "/tmp"))
    scratch = tempfile.mkdtemp(prefix="cgnc-")  # For the workers' temporary files, which a killed worker leaves.
    janitor = [sys.executable, "-P", str(Path(__file__).with_name("janitor.py")), home, scratch]
    process = subprocess.Popen(janitor, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL, start_new_session=True)
    # A line, since a forked child of ours may hold the pipe open.
    stack.callback(process.communicate, b"\n")
    stack.callback(ray.shutdown)
    # Ray starts its workers through a shell and does not quote Python's path, which may have a space in it.
    # Only then is it stated, since the workers that Ray starts in advance are of no use to a job that states one.
    workers = {} if (quoted := shlex.quote(sys.executable)) == sys.executable else {"py_executable": quoted}
    with _environment(_private_home(Path(home)) | {"TMPDIR": scratch}):
        context = ray.init(address="local", include_dashboard=False, runtime_env=workers, num_gpus=_gpus(), **options)
    # Ray Train's helpers look up "the" cluster here. In the shared folder they would find the last `ray start`.
    Path(home, "ray/ray_current_cluster").write_text(context.address_info["gcs_address"])


def _gpus() -> int:
    """Those that torch can use, within CUDA_VISIBLE_DEVICES. Ray also counts a Mac's, or one with an old driver."""
    import torch

    return torch.cuda.device_count() if torch.cuda.is_available() else 0


def _private_home(home: Path) -> dict[str, str]:
    """The environment of an embedded Ray.

    Ray asks cloud metadata addresses about the machine unless its HOME has a bootstrap config. Everything
    else in this HOME links to the real one, so that workers find credentials and caches where they are.
    """
    real = Path.home()
    (home / "ray_bootstrap_config.yaml").write_text("{}")
    (home / ".ray").mkdir(0o700)
    (home / ".ray/auth_token").touch(0o600)
    (home / ".ray/auth_token").write_text(secrets.token_hex(32))
    for entry in real.glob(".*"):
        if entry.name != ".ray":
            (home / entry.name).symlink_to(entry)
    return {
        "HOME": str(home),
        "RAY_TMPDIR": str(home),
        "XDG_CACHE_HOME": os.environ.get("XDG_CACHE_HOME", str(real / ".cache")),
    }


@contextmanager
def _quiet_logs() -> Iterator[None]:
    # A filter on Ray's loggers would be lost: Ray Data and Ray Train configure theirs again as they start.
    before = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        yield
    finally:
        logging.disable(before)


@contextmanager
def _no_native_stderr() -> Iterator[None]:
    """Ray's C++ core announces its log level there, whatever that level is."""
    saved = os.dup(2)
    with open(os.devnull, "w") as nowhere:
        os.dup2(nowhere.fileno(), 2)
    try:
        yield
    finally:
        os.dup2(saved, 2)
        os.close(saved)
