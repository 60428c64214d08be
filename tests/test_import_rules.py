import ast
import re
import subprocess
import sys

import pytest

from tests.support import ROOT, cgnc, write

OURS = {"cgnc", "schemas", "pipeline", "jobs"}
# NumPy and Pillow come with torchvision, and the hub's client with timm.
METHOD_LIBRARIES = {"torch", "torchvision", "timm", "safetensors", "open_clip", "numpy", "PIL", "huggingface_hub"}


# From the top down. A part imports only parts that come after it.
LAYERS = [
    "jobs",
    "pipeline.commands",
    "pipeline.runtime",
    "pipeline.reproduction",
    "pipeline.analysis",
    "pipeline.training",
    "pipeline.generation",
    "pipeline.models",
    "pipeline.dataset",
    "pipeline.sources",
    "pipeline.io",
    "schemas",
    "cgnc.baselines",
    "cgnc.training",
    "cgnc.generators",
    "cgnc.classifiers",
]
SOURCES = {path: ast.parse(path.read_text()) for package in OURS for path in (ROOT / package).rglob("*.py")}


def imported_by(part):
    """The full names of all that the files of a package or a folder import."""
    trees = (tree for path, tree in SOURCES.items() if path.is_relative_to(ROOT / part.replace(".", "/")))
    nodes = [node for tree in trees for node in ast.walk(tree) if isinstance(node, ast.Import | ast.ImportFrom)]
    return {".".join(filter(None, [getattr(node, "module", ""), alias.name])) for node in nodes for alias in node.names}


def imports(part):
    return {name.partition(".")[0] for name in imported_by(part)} - sys.stdlib_module_names - {part}


def loaded_by(code):
    done = subprocess.run(
        [sys.executable, "-c", f"import sys\n{code}\nprint(*sys.modules)"], capture_output=True, text=True, cwd=ROOT
    )
    assert done.returncode == 0, done.stderr
    return set(done.stdout.splitlines()[-1].split())


def test_each_package_imports_only_what_it_may():
    assert imports("cgnc") <= METHOD_LIBRARIES
    assert imports("schemas") <= {"pydantic", "pyarrow"}
    assert imports("pipeline") & OURS == {"cgnc", "schemas"}


@pytest.mark.parametrize("layer", LAYERS)
def test_imports_run_one_way(layer):
    above = tuple(f"{other}." for other in LAYERS[: LAYERS.index(layer)])
    assert not {name for name in imported_by(layer) if f"{name}.".startswith(above)}


def test_the_layers_are_the_folders_and_the_architecture_page_names_each():
    folders = {".".join(path.parent.relative_to(ROOT).parts) for path in SOURCES}
    assert folders == {*LAYERS, "cgnc", "pipeline"}
    rows = re.findall(r"^\| `([\w/]+)/` ", (ROOT / "docs/architecture.md").read_text(), re.MULTILINE)
    assert [row.replace("/", ".") for row in rows if row.replace("/", ".") in LAYERS] == LAYERS


def test_ray_stays_in_one_folder_its_private_names_in_one_file_and_mocks_in_the_tests():
    assert [layer for layer in LAYERS if "ray" in imports(layer)] == ["pipeline.runtime"]
    private = [path.name for path in SOURCES if re.search(r"\bray\._|context\._", path.read_text())]
    assert private == ["ray_private.py"]
    assert not any(name.startswith("unittest") for package in OURS for name in imported_by(package))


def test_the_command_runs_beside_a_users_own_modules_of_our_names(tmp_path):
    for name in ("pipeline.py", "jobs.py", "schemas/__init__.py"):
        write(tmp_path / name, "raise SystemExit('this one belongs to the user')")
    assert "No cgnc job has run" in cgnc("status", tmp_path, env={"PYTHONPATH": str(tmp_path)}, code=2).stderr


def test_a_generator_runs_without_ray_clip_or_storage(inputs):
    code = f"""
sys.modules.update(dict.fromkeys("ray open_clip pyarrow pydantic duckdb pipeline schemas jobs".split()))
import cgnc, torch
images = torch.full((1, 3, 64, 64), 128, dtype=torch.uint8)
assert (cgnc.load({str(inputs / "parent.safetensors")!r}).perturb(images, "sea lion") != images).any()
import cgnc.training.loop
"""
    assert "cgnc.baselines" not in loaded_by(code)


@pytest.mark.parametrize("arguments", [["--help"], ["stats", "DATASET"], ["sql", "DATASET", "FROM samples"]])
def test_questions_import_neither_torch_nor_ray(dataset, arguments):
    arguments = [str(dataset) if argument == "DATASET" else argument for argument in arguments]
    assert not loaded_by(f"sys.argv[1:] = {arguments!r}\nfrom jobs.cli import main\nmain()") & {"torch", "ray"}


def test_no_command_imports_timm_or_triton_before_it_runs():
    """Both take seconds. The command line also freezes what is imported by then, which triton reports as leaks."""
    assert not loaded_by("from pipeline import *") & {"timm", "triton"}
