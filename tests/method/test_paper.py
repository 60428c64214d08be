import io

import numpy as np
import pytest
import torch

import cgnc
import pipeline
from cgnc import text
from cgnc.errors import InputError
from cgnc.generators import paper
from tests.support import ROOT, authors_checkpoint, batch, write

GOLDEN = np.load(ROOT / "tests/data/golden.npz")


def saved(value):
    buffer = io.BytesIO()
    torch.save(value, buffer)
    return buffer.getvalue()


@pytest.fixture(scope="module")
def imported(tmp_path_factory):
    folder = tmp_path_factory.mktemp("authors")
    checkpoint = write(folder / "model.pth", saved(authors_checkpoint()))
    pipeline.import_checkpoint(checkpoint, folder / "g.safetensors", surrogates="resnet152.tv_in1k")
    return folder / "g.safetensors"


@pytest.mark.parametrize("size", [64, 43])
def test_the_network_matches_the_authors_in_fp32(imported, size):
    network = cgnc.load(imported, "cpu").network
    network.conditions[:2] = torch.from_numpy(GOLDEN["text"])
    delta = network(torch.from_numpy(GOLDEN[f"images_{size}"]) / 255, torch.arange(2)) * 16 / 255
    assert (delta - torch.from_numpy(GOLDEN[f"delta_{size}"])).abs().max() < 1e-5


def test_the_default_path_is_within_one_level_of_fp32(imported):
    images, reference = batch(1, 224), cgnc.load(imported, "cpu").network
    with torch.no_grad():
        exact = (images + 16 * reference(images / 255, torch.tensor([0]))).round().clamp(0, 255)
    assert (exact != images).float().mean() > 0.5
    assert ((cgnc.load(imported).perturb(images, "sea lion") - exact).abs() <= 1).float().mean() >= 0.99


def test_an_import_rebuilds_the_authors_prompts(imported):
    generator = cgnc.load(imported, "cpu")
    assert generator.description.prompts[0] == "a photo of a sea_lion"
    assert generator.description.surrogates == {"resnet152.tv_in1k": None}
    live = text.encode(generator.description.prompts)
    assert (live * generator.network.text).sum(1).min() > 0.9999


class Payload:
    def __reduce__(self):
        return print, ("this ran",)


@pytest.mark.parametrize("content", [b"", b"<html>", saved({"weight": torch.ones(1)}), saved(Payload())], ids=range(4))
def test_other_files_are_refused_and_never_run(tmp_path, capsys, content):
    with pytest.raises(InputError, match=r"other\.pth is not a"):
        pipeline.import_checkpoint(
            write(tmp_path / "other.pth", content), tmp_path / "g.safetensors", surrogates="resnet152.tv_in1k"
        )
    assert "this ran" not in capsys.readouterr().out


def test_attention_in_runs_has_the_gradients_of_attention_at_once(monkeypatch):
    block, text = paper.Attention(512), torch.randn(2, 512)
    torch.nn.init.normal_(block.leave.weight, std=0.1)
    x = torch.randn(2, paper.WIDTH, 5, 6, requires_grad=True)
    (whole,) = torch.autograd.grad(block(x, text).square().sum(), x)
    monkeypatch.setattr(paper, "_PIXELS_AT_ONCE", 7)
    monkeypatch.setattr(paper, "_MOST_PIXELS_WITH_SCORES_KEPT", 0)
    assert torch.allclose(torch.autograd.grad(block(x, text).square().sum(), x)[0], whole, atol=1e-4)
