import subprocess
import sys

from tests.support import ROOT, table

# The embedded Ray, told that it has a GPU. Scheduling is then a GPU node's, whatever the hardware.
SCRIPT = """
import functools, os, sys
from pipeline import cluster, generate
os.environ.update(cluster._ONE_MACHINE)
import ray
ray.init = functools.partial(ray.init, num_gpus=1)
generate(sys.argv[1], sys.argv[2], generator=sys.argv[3], victims="none", workers=2)
"""


def test_two_actors_share_one_logical_gpu(inputs, tmp_path):
    arguments = [inputs / "shards", tmp_path, inputs / "child.safetensors"]
    done = subprocess.run(
        [sys.executable, "-c", SCRIPT, *arguments], cwd=ROOT, capture_output=True, text=True, timeout=200
    )
    assert done.returncode == 0, done.stderr
    assert len(table(tmp_path, "samples")) == 10
