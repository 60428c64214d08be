import subprocess
import sys

import pytest

from tests.support import ROOT, table, write

# The embedded Ray, told that it has a GPU. Scheduling is then a GPU node's, whatever the hardware.
SCRIPT = """
import functools, os, sys
from pipeline import generate
from pipeline.runtime import connection
os.environ.update(connection._ONE_MACHINE)
import ray
ray.init = functools.partial(ray.init, num_gpus=1)
generate(sys.argv[1], sys.argv[2], generator=sys.argv[3], victims=sys.argv[4], workers=2)
"""
# It notes what each actor was given, and holds the first until the second is there.
VICTIM = """
import os, pathlib, time, ray

def victim():
    if "RAY_JOB_ID" in os.environ:
        here, share = pathlib.Path(__file__).parent, ray.get_runtime_context().get_assigned_resources()["GPU"]
        (here / f"{os.getpid()}.actor").write_text(f"{share} of GPU {os.environ['CUDA_VISIBLE_DEVICES']}")
        deadline = time.monotonic() + 60
        while len(list(here.glob("*.actor"))) < 2 and time.monotonic() < deadline:
            time.sleep(0.1)
    predict = lambda images: [0] * len(images)
    predict.class_names = "imagenet"
    return predict
"""


@pytest.mark.slow
def test_two_actors_share_one_logical_gpu(inputs, tmp_path):
    victim = f"{write(tmp_path / 'spy.py', VICTIM)}:victim"
    arguments = [inputs / "shards", tmp_path / "out", inputs / "child.safetensors", victim]
    done = subprocess.run(
        [sys.executable, "-c", SCRIPT, *arguments], cwd=ROOT, capture_output=True, text=True, timeout=200
    )
    assert done.returncode == 0, done.stderr
    assert [path.read_text() for path in tmp_path.glob("*.actor")] == ["0.5 of GPU 0"] * 2
    assert len(table(tmp_path / "out", "transfers")) == 10
