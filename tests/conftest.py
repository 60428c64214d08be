import os
import time
import uuid

import pytest
from hypothesis import settings

import pipeline
from pipeline.runtime.connection import Connection
from tests import s3
from tests.in_process import without_ray
from tests.support import RESNET, write_shards
from tests.untrained import random_generator

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("seeded")
# Before anything makes a client: without these it would ask the cloud's metadata address for credentials.
os.environ.update(s3.CREDENTIALS)
os.environ.pop("RAY_ADDRESS", None)
DEADLINE = time.monotonic() + float(os.environ.get("CGNC_TEST_SECONDS", "inf"))


def pytest_runtest_setup(item):
    if time.monotonic() > DEADLINE:
        pytest.skip(f"CGNC_TEST_SECONDS had passed before {item.name}")


@pytest.fixture(scope="session")
def proxy(tmp_path_factory):
    with s3.server(tmp_path_factory.mktemp("s3")) as port:
        relay = s3.Proxy(port)
        os.environ["AWS_ENDPOINT_URL"] = f"http://127.0.0.1:{relay.server_port}"
        yield relay
        relay.shutdown()


@pytest.fixture
def bucket(proxy):
    return f"s3://{s3.BUCKET}/{uuid.uuid4().hex}"


@pytest.fixture(params=["disk", "s3"])
def place(request, tmp_path):
    """An empty folder on each kind of storage."""
    return str(tmp_path) if request.param == "disk" else request.getfixturevalue("bucket")


@pytest.fixture(scope="session")
def embedded(proxy):
    """One embedded Ray for all the tests that call the Python API. Its workers know the S3 server."""
    with Connection(None):
        yield


@pytest.fixture(scope="session")
def inputs(tmp_path_factory):
    """Two shards of five photos, a generator for three targets, and a per-class child of it."""
    folder = tmp_path_factory.mktemp("inputs")
    write_shards(folder / "shards")
    parent = random_generator()
    parent.save(folder / "parent.safetensors")
    random_generator(targets=(426,), seed=1, parent=parent.hash).save(folder / "child.safetensors")
    return folder


@pytest.fixture(scope="session")
def options(inputs):
    """What `dataset` was made with."""
    generators = [inputs / "parent.safetensors", inputs / "child.safetensors"]
    return {"generator": generators, "victims": [RESNET, "resnet18.a1_in1k"], "unit_samples": 8}


@pytest.fixture(scope="session")
def dataset(embedded, inputs, options, tmp_path_factory):
    """Tests that change it work on a copy. Its path would mislead a glob, SQL and Hive partitioning."""
    out = tmp_path_factory.mktemp("dataset") / "eps=3" / "it's [1] é"
    pipeline.generate(inputs / "shards", out, **options)
    return out


@pytest.fixture
def in_process():
    with without_ray():
        yield
