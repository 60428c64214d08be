import os
import subprocess
from contextlib import suppress

import psutil
import pytest

import pipeline
from tests.support import CGNC, RESNET, contents, write_shards


@pytest.fixture(scope="session")
def job(embedded, inputs, tmp_path_factory):
    """The arguments of a job of 24 units, less its --out, and the rows that it gives when nothing disturbs it."""
    folder = tmp_path_factory.mktemp("job")
    shards, generator = write_shards(folder / "in", shards=3, each=16, labelled=False), inputs / "parent.safetensors"
    pipeline.generate(shards, folder / "out", generator=generator, victims=RESNET, unit_samples=6)
    return ["generate", shards, "--generator", generator, "--victims", RESNET, "--unit-samples", 6], contents(
        folder / "out"
    )


@pytest.fixture
def start():
    """Start the command in the background, in a process group of its own, as a shell would."""
    started = []

    def begin(*arguments, prefix=(), env=None):
        command = [*prefix, CGNC, *map(str, arguments)]
        options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True, "start_new_session": True}
        started.append(psutil.Popen(command, env=os.environ | (env or {}), **options))
        return started[-1]

    yield begin
    for process in started:
        with suppress(psutil.NoSuchProcess):
            for member in [*process.children(recursive=True), process]:
                member.kill()
