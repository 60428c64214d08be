import os
import re
import shutil
import signal
import subprocess
import threading
from contextlib import contextmanager, suppress

import duckdb
import psutil
import pytest

import pipeline
from tests.support import RESNET, cgnc, contents, wait_for, write

pytestmark = pytest.mark.slow


def published(out, table):
    return len(list((out / table).glob("*-*.parquet")))


def news(stderr):
    """Without the lines of progress, of which a slow machine prints more."""
    return [line for line in stderr.splitlines() if not re.match(r"\w+( runs as |: \d+%)", line)]


def none_alive(processes):
    def alive(process):
        with suppress(psutil.NoSuchProcess):
            return process.is_running() and process.status() != psutil.STATUS_ZOMBIE

    return not any(map(alive, processes))


def busy_actors(drivers):
    found = []
    for process in (child for driver in drivers for child in driver.children(recursive=True)):
        with suppress(psutil.NoSuchProcess):
            found += [process] * ("_Actor)).submit" in " ".join(process.cmdline()))
    return found


@contextmanager
def reader(out):
    """Queries the tables all the while. None may fail, hold a row twice, or hold a row whose parent is missing."""
    stop, answers = threading.Event(), []
    samples, transfers, sources = (f"'{out}/{name}/*.parquet'" for name in ("samples", "transfers", "sources"))

    def read():
        database = duckdb.connect(config={"threads": 1})
        while not stop.wait(0.2):
            if (out / "manifest.json").exists():
                try:
                    # Children are read before their parents, which are published before them.
                    for name, files in (("t", transfers), ("s", samples), ("o", sources)):
                        database.execute(f"CREATE OR REPLACE TABLE {name} AS FROM {files}")
                    faults = [f"count(*) - count(DISTINCT sample_id) FROM {name}" for name in "st"]
                    faults += ["count(*) FROM t ANTI JOIN s USING (sample_id)"]
                    faults += ["count(*) FROM s ANTI JOIN o USING (source_id)"]
                    answers.extend(database.sql(f"SELECT {fault}").fetchall()[0][0] for fault in faults)
                except duckdb.Error as error:
                    answers.append(error)

    thread = threading.Thread(target=read)
    thread.start()
    try:
        yield
    finally:
        stop.set()
        thread.join()
    assert set(answers) == {0}


def test_each_sample_is_written_once_through_kills_interrupts_and_a_rival_job(job, start, tmp_path, tmp_path_factory):
    (arguments, undisturbed), scratch = job, tmp_path_factory.mktemp("scratch")
    stops = [
        (signal.SIGKILL, "sources", 1, "dead"),
        (signal.SIGINT, "transfers", 3, "interrupted"),
        (signal.SIGTERM, "transfers", 7, "interrupted"),
        (signal.SIGKILL, "samples", 12, "dead"),
    ]
    with reader(tmp_path):
        for number, table, count, state in stops:
            driver = start(*arguments, "--out", tmp_path, env={"TMPDIR": str(scratch)})
            wait_for(lambda: published(tmp_path, table) >= count)  # noqa: B023
            assert pipeline.status(tmp_path)[0]["state"] == "running"
            family = driver.children(recursive=True)
            (os.killpg if number == signal.SIGINT else os.kill)(driver.pid, number)
            assert driver.wait(60) == (-number if number == signal.SIGKILL else 128 + number)
            wait_for(lambda: none_alive(family), 60)  # noqa: B023
            assert pipeline.status(tmp_path)[0]["state"] == state
            assert not list(scratch.glob("cgnc-*")) and len(news(driver.stderr.read())) < 3

        # Two jobs at once on the one output, and one of them loses its actor.
        drivers, before = [start(*arguments, "--out", tmp_path) for _ in range(2)], published(tmp_path, "samples")
        wait_for(lambda: published(tmp_path, "samples") > before)
        wait_for(lambda: busy_actors(drivers))[0].kill()
        for driver in drivers:
            _, log = driver.communicate(timeout=200)
            assert driver.returncode == 0 and len(news(log)) < 3, log
    assert contents(tmp_path) == undisturbed and pipeline.verify(tmp_path) == []


def test_a_full_disk_is_named_and_the_rerun_finishes(job, tmp_path):
    (_, shards, _, generator, *_), undisturbed = job
    options = {"generator": generator, "victims": RESNET, "unit_samples": 6}
    if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=600k", "tmpfs", tmp_path], capture_output=True).returncode:
        pytest.skip("needs the right to mount a small disk")
    try:
        with pytest.raises(Exception, match="No space left"):
            pipeline.generate(shards, tmp_path, **options)
        assert 0 < published(tmp_path, "samples") < 24
        subprocess.run(["mount", "-o", "remount,size=50m", tmp_path], check=True)
        pipeline.generate(shards, tmp_path, **options)
        assert contents(tmp_path) == undisturbed and pipeline.verify(tmp_path) == []
    finally:
        subprocess.run(["umount", "--lazy", tmp_path], check=True)


@pytest.mark.skipif(not shutil.which("strace"), reason="needs strace")
def test_an_embedded_run_stays_on_loopback_beside_a_users_own_pipeline_py(job, tmp_path):
    for name in ("pipeline.py", "jobs/__init__.py", "schemas/__init__.py"):
        write(tmp_path / name, "raise SystemExit('this one belongs to the user')")
    strace = [
        "strace",
        "--seccomp-bpf",
        "-f",
        "-qq",
        "-e",
        "trace=connect",
        "-e",
        "signal=none",
        "-o",
        tmp_path / "trace",
    ]
    options = [
        "--surrogates",
        RESNET,
        "--victims",
        RESNET,
        "--size",
        32,
        "--steps",
        4,
        "--targets",
        "fig",
        "--limit",
        2,
    ]
    done = cgnc(
        "run", job[0][1], "--out", "out", *options, prefix=strace, cwd=tmp_path, env={"PYTHONPATH": str(tmp_path)}
    )
    assert f"Report: {tmp_path}/out/report.html" in done.stdout and len(news(done.stderr)) < 7
    calls = re.findall(r'sin6?_port=htons\((\d+)\).*?"([^"]+)"', (tmp_path / "trace").read_text())
    assert {address.removeprefix("::ffff:") for port, address in calls if port != "53"} - {"::1"} == {"127.0.0.1"}
