import ast
import subprocess
import sys

import pytest

from tests.support import ROOT

OURS = {"cgnc", "schemas", "pipeline", "jobs"}
# NumPy and Pillow come with torchvision.
METHOD_LIBRARIES = {"torch", "torchvision", "timm", "safetensors", "open_clip", "numpy", "PIL"}


def imports(package):
    found = set()
    for path in (ROOT / package).rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                found |= {alias.name for alias in node.names}
            elif isinstance(node, ast.ImportFrom):
                found.add(node.module)
    return {name.partition(".")[0] for name in found} - sys.stdlib_module_names - {package}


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


def test_a_generator_runs_without_ray_clip_or_storage(inputs):
    code = f"""
sys.modules.update(dict.fromkeys("ray open_clip pyarrow pydantic duckdb pipeline schemas jobs".split()))
import cgnc, torch
images = torch.full((1, 3, 64, 64), 128, dtype=torch.uint8)
assert (cgnc.load({str(inputs / "parent.safetensors")!r}).perturb(images, "sea lion") != images).any()
import cgnc.training
"""
    assert "cgnc.baselines" not in loaded_by(code)


@pytest.mark.parametrize("arguments", [["--help"], ["stats", "DATASET"], ["sql", "DATASET", "FROM samples"]])
def test_questions_import_neither_torch_nor_ray(dataset, arguments):
    arguments = [str(dataset) if argument == "DATASET" else argument for argument in arguments]
    assert not loaded_by(f"sys.argv[1:] = {arguments!r}\nfrom jobs.cli import main\nmain()") & {"torch", "ray"}
