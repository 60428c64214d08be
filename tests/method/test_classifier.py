import json

import pytest
import timm
import torch
import torchvision
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import save_file
from torch import nn

from cgnc.classes import Classes, imagenet
from cgnc.classifiers.class_map import OUTSIDE
from cgnc.classifiers.classifier import Classifier
from cgnc.classifiers.defences import defend
from cgnc.classifiers.folding import fold_batch_norm
from cgnc.classifiers.loading import ModelSpec
from cgnc.classifiers.winograd import WinogradConv
from cgnc.errors import InputError
from pipeline.models.checked import Demands, check_surrogates, check_victims
from tests.support import RESNET, batch, write

FACTORIES = """
import torch

class Brightest(torch.nn.Module):
    class_names = ["red", "green", "blue"]
    input_size = 16
    def forward(self, images):
        return 10 * images.view(len(images), 3, -1).mean(2)

def module():
    return Brightest()

def labels_only():
    def predict(images):
        assert images.dtype == torch.uint8
        return [Brightest.class_names[i] for i in images.float().mean((2, 3)).argmax(1)]
    predict.class_names = Brightest.class_names
    return predict

def nameless():
    return torch.nn.Flatten()
"""
COLOURS = Classes(("red", "green", "blue"))
PRIMARIES = (255 * torch.eye(3)).byte()[..., None, None].repeat(1, 1, 16, 16)


@pytest.fixture(autouse=True)
def own_code(tmp_path, monkeypatch):
    write(tmp_path / "mine.py", FACTORIES)
    monkeypatch.chdir(tmp_path)


def victim(name, classes, targets=()):
    return check_victims([name], Demands(classes, targets=targets))[0].load()


@pytest.mark.parametrize("name", ["densenet121.tv_in1k", "inception_v3.tv_in1k"])
def test_a_tuned_victim_gives_the_logits_of_plain_timm(name):
    plain, images = timm.create_model(name, pretrained=True).eval(), batch(2, 224) / 255
    config = plain.pretrained_cfg
    resized = nn.functional.interpolate(images, config["input_size"][1:], mode=config["interpolation"], antialias=True)
    tuned = Classifier(name).tuned(False, torch.device("cpu"))
    norms = [sum(isinstance(module, nn.BatchNorm2d) for module in model.modules()) for model in (tuned.network, plain)]
    assert norms[0] < 0.6 * norms[1]
    with torch.no_grad():
        expected = plain(torchvision.transforms.functional.normalize(resized, config["mean"], config["std"]))
        assert torch.allclose(tuned(images), expected, atol=1e-3)


def test_a_convolution_with_another_reader_is_not_folded():
    class Shortcut(nn.Sequential):
        def forward(self, x):
            return self[1](y := self[0](x)) + y

    model, x = Shortcut(nn.Conv2d(3, 3, 1), nn.BatchNorm2d(3)).eval(), torch.rand(1, 3, 4, 4, requires_grad=True)
    model[1].running_var.fill_(9)
    before = model(x)
    fold_batch_norm(model, lambda: model(x))
    assert torch.equal(model(x), before)


def test_a_factory_is_a_victim_and_a_surrogate():
    scores = victim("mine:module", COLOURS).score(PRIMARIES, torch.tensor([0, 0, 2]))
    assert (scores.prediction.tolist(), scores.target_rank.tolist()) == ([0, 1, 2], [1, 2, 1])
    assert check_surrogates(["mine.py:module"], Demands())[0].classes == COLOURS


def test_a_callable_that_returns_labels_is_only_a_victim():
    scores = victim("mine:labels_only", COLOURS).score(PRIMARIES, torch.zeros(3))
    assert (scores.prediction.tolist(), scores.target_probability, scores.target_rank) == ([0, 1, 2], None, None)
    with pytest.raises(InputError, match="victim but not a surrogate"):
        check_surrogates(["mine:labels_only"], Demands())


def test_other_label_spaces_need_a_class_map(tmp_path):
    job = Classes(("cold", "warm", "grey"))
    with pytest.raises(InputError, match="never compared index by index"):
        victim("mine:module", job)
    write(tmp_path / "mapped.toml", 'model = "mine:module"\n[class_map]\nred = "warm"\nblue = "cold"')
    mapped = victim("mapped.toml", job, (0, 1))
    scores = mapped.score(PRIMARIES, torch.tensor([1, 1, 1]))
    assert (scores.prediction.tolist(), scores.target_rank.tolist()) == ([1, OUTSIDE, 0], [1, 2, 2])
    assert mapped(PRIMARIES / 255).argmax(1).tolist() == [1, 3, 0]
    with pytest.raises(InputError, match="leads to no class 'grey'"):
        victim("mapped.toml", job, (2,))


def test_own_weights_load_by_architecture_and_from_a_folder(tmp_path, bucket):
    network = timm.create_model("resnet10t", num_classes=3).eval()
    (tmp_path / "hub").mkdir()
    save_file(network.state_dict(), tmp_path / "hub/model.safetensors")
    config = {
        "architecture": "resnet10t",
        "num_classes": 3,
        "label_names": COLOURS.names,
        "pretrained_cfg": network.pretrained_cfg,
    }
    write(tmp_path / "hub/config.json", json.dumps(config))
    write(f"{bucket}/w.safetensors", (tmp_path / "hub/model.safetensors").read_bytes())
    write(f"{bucket}/names.txt", "\ufeffred\r\ngreen\r\nblue\r\n")
    write(f"{bucket}/own.toml", 'model = "resnet10t"\nweights = "w.safetensors"\nclasses = "names.txt"\nsize = 32')
    folder, file = check_surrogates(["local-dir:hub", f"{bucket}/own.toml"], Demands())
    assert folder.classes == COLOURS and folder.record.hash == file.record.hash
    assert (folder.record.name, file.record.name, file.record.size) == ("local-dir:hub", "own", 32)


def test_googlenet_loads_from_a_weights_file(tmp_path):
    network = torchvision.models.googlenet(init_weights=False, transform_input=True).eval()
    torch.save(network.state_dict(), tmp_path / "g.pth")
    loaded = Classifier(ModelSpec("torchvision:googlenet", weights=str(tmp_path / "g.pth"), classes="imagenet"))
    images = batch(1, 224) / 255
    normalised = torchvision.transforms.functional.normalize(images, [0.485, 0.456, 0.406], [0.229, 0.224, 0.225])
    assert torch.allclose(loaded(images), network(normalised), atol=1e-5)


def test_a_hub_name_is_the_same_model():
    assert Classifier(f"hf-hub:timm/{RESNET}").hash == Classifier(RESNET).hash


def test_zero_shot_clip_classifies_and_gives_gradients():
    clip = Classifier("clip", Classes(("astronaut", "cat", "cup of coffee"))).tuned(low_precision=True)
    images = (batch(3, 224) / 255).to(clip.device).requires_grad_()
    logits = clip(images)
    logits[:, 0].sum().backward()
    assert logits.argmax(1).tolist() == [0, 1, 2] and images.grad.abs().sum() > 0


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("resnet5O.tv_in1k", "Did you mean 'resnet50.tv_in1k'"),
        ("resnet18.nope", "cannot be loaded"),
        ("mine:absent", "has no attribute 'absent'"),
        ("mine:nameless", "does not name its classes"),
        ("absent.toml", "There is no file"),
    ],
)
def test_a_bad_model_is_named(name, message):
    with pytest.raises(InputError, match=message):
        victim(name, imagenet())


def test_defences_do_what_they_say():
    images, spike = batch(2, 32), torch.zeros(1, 3, 16, 16, dtype=torch.uint8)
    spike[..., 8, 8] = 90
    assert defend("bits2", images, [0, 0]).unique().tolist() == [0, 85, 170, 255]
    assert [defend(name, spike, [0]).max() for name in ("median3", "mean3", "gaussian3", "none")] == [0, 10, 25, 90]
    harm = [(defend(f"jpeg{quality}", images, [0, 0]).float() - images).abs().mean() for quality in (20, 90)]
    assert harm[0] > harm[1] > 0
    padded = defend("resize50", images, [1, 2])
    assert torch.equal(padded[1:], defend("resize50", images[1:], [2])) and not torch.equal(
        padded, defend("resize50", images, [3, 4])
    )
    with pytest.raises(InputError, match="no defence 'median4'"):
        defend("median4", images, [0, 0])


def test_a_vision_transformer_sees_a_window_at_its_true_scale():
    name = "deit_tiny_patch16_224.fb_in1k"
    surrogate, windows = Classifier(name).tuned(low_precision=False), batch(2, 112) / 255
    plain = timm.create_model(name, pretrained=True, dynamic_img_size=True).eval()
    mean, std = (torch.tensor(plain.pretrained_cfg[key]).view(3, 1, 1) for key in ("mean", "std"))
    whole = surrogate(windows)
    assert surrogate.takes_window(0.5)
    assert torch.allclose(surrogate(windows, 112), plain((windows - mean) / std), atol=1e-3)
    assert torch.equal(surrogate(windows), whole)


@given(st.integers(1, 3), st.integers(1, 13), st.integers(1, 9), st.booleans())
def test_a_winograd_convolution_is_the_direct_one(count, height, width, bias):
    direct = nn.Conv2d(5, 7, 3, padding=1, bias=bias).requires_grad_(False)
    x = torch.randn(count, 5, height, width)
    assert torch.allclose(WinogradConv(direct)(x), direct(x), atol=1e-5)
