"""Storage with limited rights, or on which the first writer does not win."""

import errno
from contextlib import ExitStack

import pytest

import pipeline
from cgnc.errors import JobError
from pipeline.io import storage
from pipeline.io.sole_writer import sole_writer
from tests.support import write, write_shards


def test_keys_that_are_limited_to_a_prefix_do_for_a_job(in_process, inputs, bucket, proxy, monkeypatch):
    write_shards(f"{bucket}/in")
    monkeypatch.setattr(proxy, "prefix", f"{bucket.rpartition('/')[2]}/")
    counts = pipeline.generate(f"{bucket}/in", f"{bucket}/out", generator=inputs / "child.safetensors", victims="none")
    assert counts["samples"] == 10 and pipeline.verify(f"{bucket}/out") == []
    assert pipeline.sql(f"{bucket}/out", "SELECT count(*) AS n FROM samples").to_pylist() == [{"n": 10}]
    assert storage.info(bucket)["type"] == "directory"
    with pytest.raises(PermissionError):
        storage.require_folder("s3://bucket/elsewhere")


def test_two_jobs_may_share_storage_on_which_the_first_writer_wins(place):
    with sole_writer(place), sole_writer(place):
        assert storage.names(f"{place}/.cgnc/writers") == []


def test_on_other_storage_the_second_job_is_refused_and_no_file_is_replaced(place, proxy, monkeypatch):
    def no_links(*_):
        raise OSError(errno.EPERM, "Operation not permitted")

    monkeypatch.setattr("os.link", no_links)
    monkeypatch.setattr(proxy, "ignores_conditions", True)
    with sole_writer(place), pytest.raises(JobError, match="takes one job at a time"), ExitStack() as stack:
        stack.enter_context(sole_writer(place))
    with sole_writer(place):
        assert not storage.publish(write(f"{place}/file", "first"), b"second", replace=False)
        assert storage.read(f"{place}/file") == b"first"
