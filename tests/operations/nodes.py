"""Ray clusters with an S3 server, in network namespaces that reach nothing else."""

import json
import os
import pickle
import secrets
import subprocess
import sys
import tempfile
from contextlib import ExitStack, suppress
from pathlib import Path

import psutil
from ray.autoscaler._private.fake_multi_node.node_provider import (
    FAKE_HEAD_NODE_ID,
    FAKE_HEAD_NODE_TYPE,
    FakeMultiNodeProvider,
)

from tests import s3
from tests.support import ROOT, wait_for, write

HEAD = "10.213.0.1"
RAY = str(Path(sys.executable).with_name("ray"))
_COMMAND_LISTS = ("initialization", "setup", "head_setup", "worker_setup", "head_start_ray", "worker_start_ray")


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
        self._start_network()
        self._start_nodes()
        self.call("storage.retrying(storage.locate('s3://bucket')[0].mkdir)('bucket')")

    def _start_network(self):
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

    def _start_nodes(self):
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
        self._wait_for_nodes(3)

    def _wait_for_nodes(self, count):
        logs = [self.folder / f"{number}.log" for number in range(count)]
        wait_for(lambda: all("Ray runtime started" in log.read_text() for log in logs))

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

    def _spawn(self, name, command, cwd=None, env=None):
        with (self.folder / f"{name}.log").open("w") as log:
            environment = os.environ | (env or self.env) | {"PYTHONUNBUFFERED": "1"}
            self.processes[name] = psutil.Popen(
                command, env=environment, cwd=cwd or self.folder, stdout=log, stderr=log
            )
        self.callback(self.kill, name)


class ScalingCluster(Cluster):
    """A head with no cores, whose real autoscaler starts nodes beside it. `groups` has each kind's resources.

    Ray's own AutoscalingCluster does the same, but it ends every Ray on the machine first.
    """

    def __init__(self, folder, groups, most):
        super().__init__(folder)
        self.groups, self.most = groups, most

    def _start_nodes(self):
        self._spawn("s3", [*self.on_head, *s3.server_command(self.folder, HEAD, 8333)])
        # The nodes' keys are those of a proxy that lets them into one prefix alone.
        self._spawn("proxy", [*self.on_head, sys.executable, "-m", "tests.s3", HEAD, "8333", "8334", "team/"], ROOT)
        self.limited = self.env | {"AWS_ENDPOINT_URL": "http://127.0.0.1:8334"}
        kinds = {
            name: {"resources": own | {"object_store_memory": 200 << 20}, "node_config": {}, "max_workers": self.most}
            for name, own in self.groups.items()
        }
        config = {
            "cluster_name": "test",
            # By its own name, this provider wants a file of defaults that Ray's wheel lacks.
            "provider": {"type": "external", "module": f"{FakeMultiNodeProvider.__module__}.FakeMultiNodeProvider"}
            | {"head_node_id": FAKE_HEAD_NODE_ID, "gcs_address": f"{HEAD}:6379"}
            | dict.fromkeys(["launch_multiple", "use_node_id_as_ip", "disable_node_updaters"], True)
            | {"disable_launch_config_check": True},
            "available_node_types": kinds
            | {FAKE_HEAD_NODE_TYPE: {"resources": {}, "node_config": {}, "max_workers": 0}},
            "head_node_type": FAKE_HEAD_NODE_TYPE,
            "max_workers": self.most * len(kinds),
            "idle_timeout_minutes": 10,
            "upscaling_speed": 1.0,
            "auth": {},
            "docker": {},
            "file_mounts": {},
            "cluster_synced_files": [],
        } | {f"{kind}_commands": [] for kind in _COMMAND_LISTS}
        file = write(self.folder / "scaling.yaml", json.dumps(config))
        own = dict.fromkeys(["RAY_CLOUD_INSTANCE_ID", "RAY_OVERRIDE_NODE_ID_FOR_TESTING"], FAKE_HEAD_NODE_ID)
        own |= dict.fromkeys(["RAY_enable_autoscaler_v2", "RAY_FAKE_CLUSTER", "AUTOSCALER_UPDATE_INTERVAL_S"], "1")
        options = ["--head", "--port=6379", "--num-cpus=0", "--disable-usage-stats", "--include-dashboard=false"]
        self._spawn(
            0, [*self.on_head, *self._node(0), *options, f"--autoscaling-config={file}"], env=self.limited | own
        )
        self._wait_for_nodes(1)
