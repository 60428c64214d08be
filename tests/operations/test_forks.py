"""An embedded Ray's workers are forks of one server."""

import os
import subprocess
import sys

import pytest

from pipeline.runtime.connection import Connection
from pipeline.runtime.embedded import FORKS_WORKERS
from tests.support import ROOT, table, wait_for

pytestmark = pytest.mark.skipif(not FORKS_WORKERS, reason="only Linux forks them")
IMPORTS_WITHOUT_CUDA = """
import importlib, sys, torch
torch._C._cuda_getDeviceCount = torch._C._cuda_init = lambda: sys.exit("An import started CUDA.")
from pipeline.runtime.fork_server import MODULES
for name in (*MODULES, "timm"):
    importlib.import_module(name)
"""


def test_a_worker_has_its_imports_done_and_its_own_variables_and_draws(embedded):
    with Connection(None) as connection:
        connection.start()
    import ray

    def look():
        is_imported = "pipeline.generation.worker" in sys.modules
        import numpy as np
        import torch

        return is_imported, os.environ["WHO"], torch.rand(()).item(), np.random.rand()

    started = [ray.remote(runtime_env={"env_vars": {"WHO": who}})(look).remote() for who in "ab"]
    first, second = ray.get(started)
    assert (first[:2], second[:2]) == ((True, "a"), (True, "b"))
    assert first[2] != second[2] and first[3] != second[3]


def test_the_servers_imports_leave_cuda_alone():
    done = subprocess.run([sys.executable, "-c", IMPORTS_WITHOUT_CUDA], cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


@pytest.mark.slow
def test_a_job_goes_on_without_the_server(inputs, start, tmp_path):
    options = ["--generator", inputs / "child.safetensors", "--victims", "none", "--out", tmp_path]
    driver = start("generate", inputs / "shards", *options)

    def servers():
        return [child for child in driver.children() if "pipeline.runtime.fork_server" in child.cmdline()]

    wait_for(servers)
    servers()[0].kill()
    errors = driver.communicate(timeout=200)[1]
    assert driver.returncode == 0, errors
    assert len(table(tmp_path, "samples")) == 10
