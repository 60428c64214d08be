"""A Ray of the command's own, which stays on this machine and leaves nothing behind."""

import os
import secrets
import shlex
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from pipeline.runtime import environments, fork_client

PACKAGE_ROOT = Path(__file__).parents[2]
FORKS_WORKERS = sys.platform == "linux"
"""On macOS, system libraries may crash in a fork."""
_DETACHED: dict[str, Any] = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL, "start_new_session": True}
_prepared: dict[str, str] = {}


@contextmanager
def prepared(needs_timm: bool) -> Iterator[dict[str, str]]:
    """Make Ray's folders, and start the janitor and the fork server. Yields the variables that lead Ray to them.

    The command line enters this first, so that the server's imports run beside its own. `started` then shares it.
    """
    if _prepared:
        yield _prepared
        return
    # Not TMPDIR, which may be too long for the paths of Ray's sockets.
    home = tempfile.mkdtemp(prefix="cgnc-", dir=os.environ.get("RAY_TMPDIR", "/tmp"))
    scratch = tempfile.mkdtemp(prefix="cgnc-")  # For the workers' temporary files, which a killed worker leaves.
    forks = os.path.join(home, "forks")
    with ExitStack() as stack:
        if FORKS_WORKERS:
            stack.enter_context(_fork_server(forks, needs_timm))
        janitor = [sys.executable, "-P", str(Path(__file__).with_name("janitor.py")), home, scratch, forks]
        # A line, since a forked child of ours may hold the pipe open.
        stack.callback(subprocess.Popen(janitor, stdin=subprocess.PIPE, **_DETACHED).communicate, b"\n")
        stack.callback(_prepared.clear)
        _prepared.update(_private_home(Path(home)) | {"TMPDIR": scratch, fork_client.SERVER_VARIABLE: forks})
        yield _prepared


@contextmanager
def started(options: dict[str, Any]) -> Iterator[None]:
    """`options` are those of `ray.init`."""
    import ray

    from pipeline.runtime import ray_private

    with prepared(needs_timm="timm" in sys.modules) as variables, ExitStack() as stack:
        stack.enter_context(ray_private.on_loopback())
        stack.enter_context(ray_private.lean_node(fork_client.__file__ if FORKS_WORKERS else None))
        stack.callback(ray.shutdown)
        # Ray starts its workers through a shell and does not quote Python's path, which may have a space in it.
        # Only then is it stated, since the workers that Ray starts in advance are of no use to a job that states one.
        workers = {} if (quoted := shlex.quote(sys.executable)) == sys.executable else {"py_executable": quoted}
        with environments.changed(variables | {fork_client.OTHERWISE_VARIABLE: ray_private.WORKER_STARTER}):
            ray.init(address="local", include_dashboard=False, runtime_env=workers, num_gpus=_gpus(), **options)
        yield


@contextmanager
def _fork_server(address: str, needs_timm: bool) -> Iterator[None]:
    command = [sys.executable, "-m", "pipeline.runtime.fork_server", address, *["timm"] * needs_timm]
    # These are read as a process starts or imports, so a fork cannot set them. Each worker raises torch's threads.
    variables = environments.QUIET | environments.ONE_MACHINE | environments.ALLOCATOR | {"OMP_NUM_THREADS": "1"}
    with subprocess.Popen(command, env=os.environ | variables, cwd=PACKAGE_ROOT, **_DETACHED) as server:
        try:
            yield
        finally:
            server.kill()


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
