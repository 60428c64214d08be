"""A Ray head, two workers and an S3 server, in network namespaces that reach nothing else."""

import os
import pickle
import secrets
import subprocess
import sys
import tempfile
from contextlib import ExitStack, suppress
from pathlib import Path

import psutil

from tests import s3
from tests.support import ROOT, wait_for, write

HEAD = "10.213.0.1"
RAY = str(Path(sys.executable).with_name("ray"))


def _ip(*arguments):
    subprocess.run(["ip", *arguments], check=True, capture_output=True)


class Cluster(ExitStack):
    """`private` is a folder that the head has, and in whose place each worker has an empty disk of its own."""

    def __init__(self, folder):
        super().__init__()
        self.folder, self.private, self.processes = folder, folder / "private", {}
        self.spaces = [f"cgnc-{os.getpid()}-{number}" for number in range(3)]
        self.on_head = ["ip", "netns", "exec", self.spaces[0]]
        # The bootstrap config keeps Ray from asking the cloud's metadata addresses.
        write(folder / "home/ray_bootstrap_config.yaml", "{}")
        self.env = {
            "HOME": str(folder / "home"),
            "HF_HOME": os.environ.get("HF_HOME", str(Path.home() / ".cache/huggingface")),
            "AWS_ENDPOINT_URL": f"http://{HEAD}:8333",
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": secrets.token_hex(16),
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "1",
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:9",
            "RAY_health_check_period_ms": "1000",
            "GLOO_SOCKET_IFNAME": "eth0",
        }

    def start(self):
        self.private.mkdir()
        self.env["RAY_TMPDIR"] = self.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True))
        head = self.spaces[0]
        for space in self.spaces:
            _ip("netns", "add", space)
            self.callback(_ip, "netns", "delete", space)
            _ip("-n", space, "link", "set", "lo", "up")
        _ip("-n", head, "link", "add", "eth0", "type", "bridge")
        for number, space in enumerate(self.spaces):
            if number:
                _ip("-n", head, "link", "add", f"to{number}", "type", "veth", "peer", "eth0", "netns", space)
                _ip("-n", head, "link", "set", f"to{number}", "master", "eth0", "up")
            _ip("-n", space, "address", "add", f"10.213.0.{number + 1}/24", "dev", "eth0")
            _ip("-n", space, "link", "set", "eth0", "up")
        self._spawn("s3", [*self.on_head, *s3.server_command(self.folder, HEAD, 8333)])
        self._spawn(
            0, [*self.on_head, *self._node(0), "--head", "--port=6379", "--num-cpus=0", "--disable-usage-stats"]
        )
        for number in (1, 2):
            # Ray's own folder too, or the nodes would race for the names of its sockets.
            mounts = 'mount -t tmpfs tmpfs "$RAY_TMPDIR" && mount -t tmpfs tmpfs "$0" && exec "$@"'
            own_disk = ["sh", "-c", mounts, self.private]
            join = [*self._node(number), f"--address={HEAD}:6379", "--num-cpus=1"]
            self._spawn(number, ["ip", "netns", "exec", self.spaces[number], *own_disk, *join])
        wait_for(
            lambda: all("Ray runtime started" in (self.folder / f"{number}.log").read_text() for number in range(3))
        )
        self.call("storage.retrying(storage.locate('s3://bucket')[0].mkdir)('bucket')")

    def call(self, expression):
        """Evaluate on the head, where the S3 server can be reached."""
        code = "import pickle, sys, pipeline\nfrom tests.support import *\n"
        code += f"sys.stdout.buffer.write(pickle.dumps({expression}))"
        done = subprocess.run(
            [*self.on_head, sys.executable, "-c", code], capture_output=True, cwd=ROOT, env=os.environ | self.env
        )
        assert done.returncode == 0, done.stderr.decode()
        return pickle.loads(done.stdout)

    def kill(self, name):
        with suppress(psutil.NoSuchProcess):
            for process in [*self.processes[name].children(recursive=True), self.processes[name]]:
                with suppress(psutil.NoSuchProcess):
                    process.kill()
        self.processes[name].wait()

    def _node(self, number):
        return [
            RAY,
            "start",
            "--block",
            f"--node-ip-address=10.213.0.{number + 1}",
            f"--object-store-memory={200 << 20}",
        ]

    def _spawn(self, name, command):
        with (self.folder / f"{name}.log").open("w") as log:
            environment = os.environ | self.env | {"PYTHONUNBUFFERED": "1"}
            self.processes[name] = psutil.Popen(command, env=environment, cwd=self.folder, stdout=log, stderr=log)
        self.callback(self.kill, name)
