"""Ray is told that it has GPUs, so that scheduling is a GPU node's, whatever the hardware."""

import os
import subprocess
import sys

import pytest

from tests.support import ROOT, table, write

SCRIPT = """
import os, sys
import pipeline
from pipeline.runtime import connection, embedded, environments
os.environ.update(environments.ONE_MACHINE)
import ray

def pretend():
    from pipeline.runtime import site
    site.require_cuda = lambda: None

embedded._gpus, init = lambda: 1, ray.init
ray.init = lambda runtime_env, **rest: init(runtime_env=runtime_env | {"worker_process_setup_hook": pretend}, **rest)
data, out, parent, spy = sys.argv[1:]
with connection.Connection(None):
    pipeline.finetune(data, f"{out}/tuned", generator=parent, surrogates=f"{spy}:surrogate", steps=1, parallel=2)
    pipeline.generate(data, f"{out}/set", generator=parent, victims=f"{spy}:victim", workers=2, unit_samples=6)
    pipeline.evaluate(f"{out}/set", victims=f"{spy}:other", device="cpu")
"""
# Each notes which GPUs its worker sees. The victim holds the first worker until the second is there.
SPY = """
import os, pathlib, time, timm

HERE = pathlib.Path(__file__).parent

def note(stage):
    if "RAY_JOB_ID" in os.environ:
        (HERE / f"{os.getpid()}.{stage}").write_text(os.environ["CUDA_VISIBLE_DEVICES"])
        return True

def surrogate():
    note("finetune")
    return timm.create_model("resnet18.tv_in1k", pretrained=True)

def victim(stage="generate"):
    deadline = time.monotonic() + 60 * (stage == "generate")
    while note(stage) and len(list(HERE.glob("*.generate"))) < 2 and time.monotonic() < deadline:
        time.sleep(0.1)
    predict = lambda images: [0] * len(images)
    predict.class_names = "imagenet"
    return predict

def other():
    return victim("evaluate")
"""


@pytest.mark.slow
def test_workers_share_the_gpu_that_the_user_allows_and_device_cpu_hides_it(inputs, tmp_path):
    arguments = [inputs / "shards", tmp_path, inputs / "parent.safetensors", write(tmp_path / "spy.py", SPY)]
    done = subprocess.run(
        [sys.executable, "-c", SCRIPT, *arguments],
        cwd=ROOT,
        env=os.environ | {"CUDA_VISIBLE_DEVICES": "5"},
        capture_output=True,
        text=True,
        timeout=400,
    )
    assert done.returncode == 0, done.stderr
    seen = [
        [path.read_text() for path in tmp_path.glob(f"*.{stage}")] for stage in ("finetune", "generate", "evaluate")
    ]
    assert seen == [["5", "5"], ["5", "5"], [""]]
    assert "generate runs as 2 workers with 1 core and 1/2 of a GPU" in done.stderr
    assert len(table(tmp_path / "set", "transfers")) == 2 * len(table(tmp_path / "set", "samples")) > 0
