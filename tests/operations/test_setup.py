"""Getting from a fresh clone to a working environment."""

import os
import shutil
import subprocess
import sys
import tomllib

import pytest
from packaging.specifiers import SpecifierSet

from tests.support import ROOT, table, write

PYTHON = (ROOT / ".python-version").read_text().strip()
UV = shutil.which("uv", path=f"{ROOT}/.uv/bin{os.pathsep}{os.environ['PATH']}")
IMPORTS_RAY_FIRST = """
import signal, sys
import ray
import pipeline
signal.alarm(200)  # A timeout would kill uv, and leave this process waiting for its workers.
pipeline.generate(sys.argv[1], sys.argv[2], generator=sys.argv[3], victims="none")
"""


def test_every_file_asks_for_the_same_python():
    settings = tomllib.loads((ROOT / "pyproject.toml").read_text())
    allowed = SpecifierSet(settings["project"]["requires-python"])
    assert list(allowed.filter(f"3.{minor}" for minor in range(30))) == [PYTHON]
    assert settings["tool"]["mypy"]["python_version"] == PYTHON
    assert settings["tool"]["ruff"]["target-version"] == f"py{PYTHON.replace('.', '')}"
    assert f"FROM python:{PYTHON}-slim" in (ROOT / "jobs/cluster/Dockerfile").read_text()
    for name in ("Dockerfile", "kuberay.yaml", "ray-up.yaml"):
        assert f"cgnc:py{PYTHON}" in (ROOT / "jobs/cluster" / name).read_text()


@pytest.mark.parametrize(
    ("venv", "has_uv", "expected"),
    [
        (None, False, ["install uv", "new venv", "install cgnc"]),
        (None, True, ["new venv", "install cgnc"]),
        ("3.11.7", True, ["new venv", "install cgnc"]),
        (f"{PYTHON}.2", False, []),
    ],
)
def test_make_sets_up_what_is_missing_or_of_another_python(tmp_path, venv, has_uv, expected):
    for name in ("Makefile", "pyproject.toml", ".python-version"):
        shutil.copy(ROOT / name, tmp_path)
    # pyenv leaves a `uv` on the path that fails, where it belongs to another Python.
    write(tmp_path / "bin/uv", f"#!/bin/sh\nexit {0 if has_uv else 127}").chmod(0o755)
    if venv:
        write(tmp_path / ".venv/bin/python", f"#!/bin/sh\necho Python {venv}").chmod(0o755)
        write(tmp_path / ".venv/.installed", "")
    env = {"PATH": f"{tmp_path}/bin{os.pathsep}{os.environ['PATH']}"}
    planned = subprocess.check_output(["make", "--dry-run", "demo"], cwd=tmp_path, env=env, text=True)
    steps = {"install uv": "pip install --quiet uv", "new venv": "uv venv", "install cgnc": "--editable"}
    assert [step for line in planned.splitlines() for step, sign in steps.items() if sign in line] == expected


@pytest.mark.slow
@pytest.mark.skipif(not UV, reason="needs uv")
def test_under_uv_run_workers_keep_this_environment_though_ray_was_imported_first(inputs, tmp_path):
    """Left to itself, Ray uploads the current folder and has uv build each worker an environment from it."""
    write(tmp_path / "job.py", IMPORTS_RAY_FIRST)
    arguments = [tmp_path / "job.py", inputs / "shards", tmp_path / "out", inputs / "child.safetensors"]
    # Offline and with no cache, so that uv could not build one.
    env = os.environ | {"UV_OFFLINE": "1", "UV_CACHE_DIR": str(tmp_path / "cache")}
    done = subprocess.run(
        [UV, "run", "--no-sync", sys.executable, *arguments], cwd=ROOT, env=env, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    assert len(table(tmp_path / "out", "samples")) == 10


@pytest.mark.slow
def test_workers_start_from_an_environment_with_a_space_in_its_path(inputs, tmp_path):
    (environment := tmp_path / "my projects").symlink_to(sys.prefix)
    options = ["--generator", inputs / "child.safetensors", "--victims", "none", "--out", tmp_path / "out"]
    command = [environment / "bin/python", "-m", "jobs", "generate", inputs / "shards", *options]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=200)
    assert done.returncode == 0, done.stderr
    assert len(table(tmp_path / "out", "samples")) == 10
