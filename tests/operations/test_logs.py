"""What a user gets to see when a worker fails."""

import re
from pathlib import Path

import pytest

from tests.support import cgnc, write

pytestmark = pytest.mark.slow

MODEL = """
import os, torch

class Breaks(torch.nn.Module):
    class_names, input_size = "imagenet", 16

    def forward(self, images):
        if "RAY_JOB_ID" in os.environ:
            print("about to break", flush=True)
            raise KeyError("only on a worker")
        return images.flatten(1).repeat(1, 2)[:, :1000]
"""


@pytest.mark.parametrize(("command", "verbose"), [("train", False), ("generate", True)])
def test_the_error_names_a_log_with_the_workers_output_and_traceback(inputs, tmp_path, command, verbose):
    model = f"{write(tmp_path / 'mine.py', MODEL)}:Breaks"
    options = {
        "train": ["--surrogates", model, "--steps", 2],
        "generate": ["--generator", inputs / "child.safetensors", "--victims", model],
    }[command]
    said = cgnc(
        command, inputs / "shards", "--out", tmp_path / "out", *options, *["--verbose"] * verbose, code=1
    ).stderr
    log = Path(re.search(r"The workers' log is (\S+)\.$", said, re.MULTILINE)[1])
    assert log.is_relative_to(tmp_path / "out") and "KeyError: 'only on a worker'" in said
    for part in ("about to break", 'mine.py", line 10, in forward'):
        assert part in log.read_text() and (part in said) == verbose
