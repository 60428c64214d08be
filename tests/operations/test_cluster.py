"""In order: the last test takes a node away."""

import os
import shutil
import subprocess
import sys

import pytest

from tests.operations.nodes import HEAD, RAY, Cluster
from tests.support import RESNET, ROOT, cgnc, same_rows

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(os.geteuid() != 0 or not shutil.which("ip"), reason="needs root and iproute2"),
]
ADDRESS = ["--address", f"{HEAD}:6379"]
MARK = {"views": 0, "loss": None, "held_out": None}
"""A point put into the checkpoint's curve. A run that started over would not have it."""


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with Cluster(tmp_path_factory.mktemp("cluster")) as nodes:
        nodes.start()
        nodes.call("write_shards('s3://bucket/in', shards=3, each=16, labelled=False)")
        yield nodes


def waiting_for(condition):
    return f"wait_for(lambda: time.sleep(0.1) or {condition})"


def test_a_local_path_that_other_nodes_cannot_see_is_caught_at_the_start(cluster, job):
    done = cgnc(*job[0], "--out", cluster.private / "out", *ADDRESS, prefix=cluster.on_head, env=cluster.env, code=2)
    assert f"cannot see {cluster.private}/out" in done.stderr


def test_run_goes_from_s3_to_s3_and_its_killed_training_resumes(cluster, start):
    options = ["--surrogates", RESNET, "--victims", RESNET, "--size", 32, "--targets", "fig,swing", "--limit", 4]
    options += ["--steps", 24, "--recipe.batch", 2, "--workers", 2, "--parallel", 2, "--checkpoint-seconds", 0]
    arguments = ["run", "s3://bucket/in", "--out", "s3://bucket/run", *map(str, options)]
    driver = start(*arguments, *ADDRESS, prefix=cluster.on_head, env=cluster.env)
    checkpoint = "s3://bucket/run/train/.cgnc/checkpoint.safetensors"
    cluster.call(waiting_for(f"storage.exists('{checkpoint}')"))
    driver.kill()
    assert 0 < cluster.call(f"add_to_curve({checkpoint!r}, {MARK!r})") < 24

    submit = [
        RAY,
        "job",
        "submit",
        "--address",
        "http://127.0.0.1:8265",
        "--working-dir",
        ".",
        "--",
        sys.executable,
        "-m",
        "jobs",
    ]
    done = subprocess.run(
        [*cluster.on_head, *submit, *arguments],
        cwd=ROOT,
        env=os.environ | cluster.env,
        capture_output=True,
        text=True,
        timeout=400,
    )
    assert done.returncode == 0 and "Report: s3://bucket/run/report.html" in done.stdout, done.stdout + done.stderr
    history, faults, samples = cluster.call(
        "(pipeline.load_generator('s3://bucket/run/train').description.history,"
        " pipeline.verify('s3://bucket/run'), len(table('s3://bucket/run/dataset', 'samples')))"
    )
    assert (history[-1]["step"], faults, samples) == (24, [], 4 * 2 * 2)
    assert history[0] == MARK


def test_a_lost_node_changes_no_row(cluster, job, start):
    (_, _, *options), undisturbed = job
    driver = start(
        "generate",
        "s3://bucket/in",
        *options,
        "--out",
        "s3://bucket/lost",
        *ADDRESS,
        prefix=cluster.on_head,
        env=cluster.env,
    )
    assert cluster.call(waiting_for("(count := len(storage.names('s3://bucket/lost/transfers'))) > 4 and count")) < 24
    cluster.kill(2)
    assert driver.wait(300) == 0, driver.stderr.read()
    rows, faults = cluster.call("(contents('s3://bucket/lost'), pipeline.verify('s3://bucket/lost'))")
    assert same_rows(rows, undisturbed) and faults == []
