"""Connect to Ray: a cluster, or an embedded one that stays on this machine."""

import logging
import os
import re
import signal
import socket
import threading
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, chdir, contextmanager, nullcontext
from typing import Any

from cgnc.errors import InputError
from pipeline.io import storage
from pipeline.runtime import embedded, environments
from pipeline.runtime.tracking import worker_output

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
    with environments.changed(environments.QUIET | ({} if address else environments.ONE_MACHINE)), _quiet_logs():
        import ray

        # The caller's own Ray is left running.
        with nullcontext() if ray.is_initialized() else _initialised(address):
            import ray.data

            # Ray Data's default settings, which Ray Train reads too, set off its own deprecation warnings once.
            with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
                ray.data.DataContext.get_current()
            yield


@contextmanager
def _initialised(address: str | None) -> Iterator[None]:
    global _embedded
    import ray

    from pipeline.runtime import ray_private

    with ExitStack() as stack:
        options: dict[str, Any] = {"logging_level": logging.CRITICAL}
        stack.enter_context(ray_private.without_uv_environments())
        stack.enter_context(ray_private.worker_output_to(worker_output.append))
        stack.callback(ray_private.forget_token)
        stack.callback(ray.shutdown)
        # Ray puts the current directory on its workers' import path, where a user's pipeline.py would hide ours.
        with chdir(embedded.PACKAGE_ROOT), _no_native_stderr(), handler_kept(signal.SIGTERM):
            if address:
                try:
                    _knock(address)
                    ray.init(address=address, **options)
                except (OSError, ValueError, ray.exceptions.AuthenticationError) as error:
                    raise InputError(
                        f"No Ray cluster takes this job at {storage.redacted(address)}: {error}"
                    ) from error
            else:
                stack.enter_context(embedded.started(options))
        _embedded = not address
        try:
            yield
        finally:
            _embedded = False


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
