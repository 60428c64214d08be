"""A cluster that starts with no workers, with S3 keys that are limited to a prefix. In order."""

import os
import shutil

import pytest

from tests.operations.nodes import HEAD, ScalingCluster
from tests.support import RESNET, cgnc

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(os.geteuid() != 0 or not shutil.which("ip"), reason="needs root and iproute2"),
]
TRAINING = ["s3://bucket/team/in", "--surrogates", RESNET, "--size", 32, "--targets", "fig", "--steps", 2]


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    groups = {"cpu": {"CPU": 2}, "gpu": {"CPU": 2, "GPU": 1}}
    with ScalingCluster(tmp_path_factory.mktemp("scaling"), groups, most=1) as nodes:
        nodes.start()
        nodes.call("write_shards('s3://bucket/team/in', labelled=False)")
        yield nodes


def on(cluster, *arguments, code=0):
    return cgnc(*arguments, "--address", f"{HEAD}:6379", prefix=cluster.on_head, env=cluster.limited, code=code)


def test_run_starts_a_node_and_goes_from_s3_to_s3(cluster):
    done = on(cluster, "run", *TRAINING, "--victims", RESNET, "--out", "s3://bucket/team/run", "--device", "cpu")
    assert all(f"{stage} runs as 1 worker with 2 cores, on the CPU" in done.stderr for stage in ("train", "generate"))
    stored = "(pipeline.verify('s3://bucket/team/run'), len(table('s3://bucket/team/run/dataset', 'transfers')))"
    assert cluster.call(stored) == ([], 2)


def test_a_gpu_node_is_started_and_refused_when_torch_cannot_use_its_gpu(cluster):
    done = on(cluster, "train", *TRAINING, "--out", "s3://bucket/team/gpu", code=1)
    assert "has a GPU that cannot be used" in done.stderr and "--device cpu" in done.stderr
    done = on(cluster, "train", *TRAINING, "--out", "s3://bucket/team/two", "--workers", 2, code=2)
    assert "2 workers can never start" in done.stderr


def test_doctor_checks_each_kind_of_node_and_names_what_to_fix(cluster):
    done = on(cluster, "doctor", "--surrogate", RESNET, "--out", "s3://bucket/others/run", code=1)
    assert "1 x (2 cores, 0 GPUs):\n  a worker: 2 cores, on the CPU" in done.stdout and "views a second" in done.stdout
    faults = done.stdout.partition("To fix:")[2].strip().splitlines()
    assert len(faults) == 2 and {"GPU that cannot be used" in one for one in faults} == {True, False}
    assert any("s3://bucket/others/run cannot be written" in one for one in faults)
