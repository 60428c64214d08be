"""Classifiers as people hand them over: each gives the right scores, or an error that names the cause."""

import argparse
from dataclasses import replace
from pathlib import PurePosixPath
from types import SimpleNamespace

import pytest
import timm
import torch
from safetensors.torch import save_file
from torch import nn

from cgnc.classes import Classes, imagenet
from cgnc.classifiers.classifier import Classifier
from cgnc.classifiers.loading import ModelSpec
from cgnc.classifiers.probe import is_same_function
from cgnc.errors import InputError
from cgnc.training.loop import Training
from cgnc.training.recipe import PRESETS, Budget
from pipeline.models.accuracy import Exam, check_accuracy
from pipeline.models.checked import Demands, check_surrogates, check_victims
from pipeline.sources.preview import LabelledPhoto
from tests.support import RESNET, batch, encoded, photo
from tests.untrained import random_generator

MEAN, STD = torch.tensor([0.485, 0.456, 0.406]), torch.tensor([0.229, 0.224, 0.225])
IMAGES, TARGETS = batch(3, 64), torch.tensor([1, 150, 426])


def normalised(images):
    return (images - MEAN.view(3, 1, 1)) / STD.view(3, 1, 1)


def unchanged(value):
    return value


class Wrapped(nn.Module):
    class_names, input_size = "imagenet", 64

    def __init__(self, before=normalised, after=unchanged, **attributes):
        super().__init__()
        self.inner, self.before, self.after = timm.create_model(RESNET, pretrained=True), before, after
        vars(self).update(attributes)

    def forward(self, images):
        return self.after(self.inner(self.before(images)))


def small(channels, outputs, shape, names, *last):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(channels, 2, 1), nn.Flatten(), nn.Linear(2 * shape[0] * shape[1], outputs), *last)
    model.class_names, model.input_size = names, (channels, *shape)
    return model


@pytest.fixture
def load(monkeypatch):
    """Loads a module, or a function, as a factory would give it."""

    def loaded(network):
        monkeypatch.setattr("tests.support.factory", lambda: network, raising=False)
        return Classifier("tests.support:factory")

    return loaded


@pytest.fixture(scope="module")
def plain():
    return Classifier(ModelSpec(RESNET, size=64, interpolation="bilinear"))


@pytest.mark.parametrize(
    "options",
    [
        {"after": lambda logits: logits.softmax(1)},
        {"after": lambda logits: logits.log_softmax(1)[..., None, None]},
        {"after": lambda logits: (logits, None)},
        {"after": lambda logits: {"logits": logits, "features": None}},
        {"after": lambda logits: SimpleNamespace(logits=logits)},
        {"before": unchanged, "mean": MEAN.view(1, 3, 1, 1), "std": STD.numpy()},
        {"mean": MEAN, "std": STD},
        {"mean": MEAN.tolist(), "std": STD.tolist()},
    ],
    ids=range(8),
)
def test_other_outputs_and_statistics_give_the_plain_scores_and_count_as_the_same_model(load, plain, options):
    model = load(Wrapped(**options))
    assert plain.hash in model.weight_hashes() and is_same_function(model.fingerprint(), plain.fingerprint())
    ours, theirs = model.tuned(low_precision=False).score(IMAGES, TARGETS), plain.score(IMAGES, TARGETS)
    assert torch.equal(ours.prediction, theirs.prediction) and torch.equal(ours.target_rank, theirs.target_rank)
    assert torch.allclose(ours.target_probability, theirs.target_probability, rtol=1e-3)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"after": lambda logits: logits * torch.nan}, "not finite"),
        ({"after": lambda logits: nn.functional.pad(logits, (1, 0))}, "1001 outputs.*background class"),
        ({"after": lambda logits: logits.argmax(1)}, "returns torch.int64"),
        ({"after": lambda logits: logits[0]}, "not one row each"),
        ({"before": unchanged, "mean": 255 * MEAN, "std": 255 * STD}, "255ths"),
        ({"mean": 0.5, "std": 0.5}, "twice"),
        ({"before": lambda images: images.to("meta")}, "factory raised"),
    ],
)
def test_a_model_that_cannot_be_used_is_refused_with_the_cause(load, options, message):
    with pytest.raises(InputError, match=message):
        load(Wrapped(**options))


def test_a_model_without_gradients_is_no_surrogate(load):
    with pytest.raises(InputError, match="no finite gradient"):
        load(Wrapped(after=torch.Tensor.detach)).require_gradients()


def test_a_copy_with_no_torch_weights_is_recognised_and_other_weights_are_not(load):
    surrogate = Classifier(RESNET)

    def predict(images):
        return surrogate(images / 255).argmax(1).numpy()

    predict.class_names = "imagenet"
    assert is_same_function(load(predict).fingerprint(), surrogate.fingerprint())
    assert not is_same_function(Classifier("resnet18.a1_in1k").fingerprint(), surrogate.fingerprint())


def test_one_logit_speaks_for_the_second_class_with_or_without_a_sigmoid(load):
    images, network = batch(4, 16), small(3, 1, (16, 16), ["real", "fake"])
    expected = network(images / 255).sigmoid()[:, 0]
    for model in (network, small(3, 1, (16, 16), ["real", "fake"], nn.Sigmoid())):
        assert torch.allclose(load(model).score(images, torch.ones(4)).target_probability, expected, atol=1e-5)


def trains(surrogate, size):
    generator = random_generator(size, (1,))
    recipe = PRESETS["fast"].train
    before, run = (
        generator.hash,
        Training(generator, [surrogate.tuned(True)], replace(recipe, batch=1), Budget(steps=1)),
    )
    list(run.run(iter([batch(1, size)])))
    return generator.hash != before


@pytest.mark.parametrize(("channels", "outputs", "shape"), [(1, 2, (28, 28)), (3, 1, (32, 32)), (3, 2, (64, 32))])
def test_one_channel_one_logit_and_oblong_models_are_surrogates(load, channels, outputs, shape):
    assert trains(load(small(channels, outputs, shape, ["a", "b"])), 64)


@pytest.mark.parametrize("name", ["hrnet_w18_small", "dla34", "halonet26t"])
def test_a_model_that_cannot_take_a_window_is_shown_whole_views(load, name):
    assert trains(load(timm.create_model(name)), 224)


def test_a_transformer_takes_another_size():
    assert Classifier(ModelSpec("deit_tiny_patch16_224.fb_in1k", size=112)).score(batch(2, 224)).prediction[1] == 285


class Options(dict):
    """As Lightning's hyper-parameters are."""


@pytest.mark.parametrize(
    "saved",
    [
        lambda state: {"model_state_dict": state, "epoch": 3, "loss": torch.ones(())},
        lambda state: {f"module.{key}": value for key, value in state.items()},
        lambda state: {
            "state_dict": {f"net._orig_mod.{key}": value for key, value in state.items()} | {"loss.weight": STD},
            "hyper_parameters": Options(data=PurePosixPath("/data"), arguments=argparse.Namespace(rate=0.1)),
        },
    ],
)
def test_checkpoints_load_as_training_scripts_save_them(tmp_path, saved):
    state = timm.create_model("test_resnet", num_classes=2).state_dict()
    save_file(state, tmp_path / "plain.safetensors")
    torch.save(saved(state), tmp_path / "last.ckpt")
    plain, other = (
        Classifier(ModelSpec("test_resnet", weights=str(path), classes=("a", "b"))) for path in tmp_path.iterdir()
    )
    assert plain.hash == other.hash
    with pytest.raises(InputError, match="another architecture"):
        Classifier(ModelSpec("resnet18", weights=str(tmp_path / "last.ckpt"), classes=("a", "b")))


def test_a_checkpoint_runs_no_code(tmp_path):
    class Payload:
        def __reduce__(self):
            return (tmp_path / "ran").touch, ()

    torch.save({"state_dict": Payload()}, tmp_path / "a.pt")
    with pytest.raises(InputError):
        Classifier(ModelSpec("test_resnet", weights=str(tmp_path / "a.pt"), classes=("a", "b")))
    assert not (tmp_path / "ran").exists()


def test_two_swapped_names_are_not_imagenets_list():
    names = list(imagenet().names)
    assert Classes.named([*names[:744], "missile", "a spelling of our own", *names[746:]]).is_imagenet
    names[1], names[2] = names[2], names[1]
    assert not Classes.named(names).is_imagenet


def test_clip_loads_by_architecture_takes_prompts_and_hashes_its_image_tower():
    classes = Classes(("first", "second"))
    usual = check_surrogates(["clip"], Demands(classes))[0]
    prompts = {0: "a photo of a cat", 1: "a photo of an astronaut"}
    (prompted,) = check_victims(["clip:ViT-B-16"], Demands(classes, prompts=tuple(prompts.items())))
    assert prompted.record.hash == usual.record.hash
    assert prompted.load().score(batch(2, 224)).prediction.tolist() == [1, 0]


@pytest.fixture(scope="module")
def exam(plain):
    """Photos, model-labelled by the plain model."""
    labels = plain.score(batch(32, 64)).prediction.tolist()
    return Exam(tuple(LabelledPhoto(f"{n}.png", encoded(photo(n, (64, 64))), labels[n]) for n in range(32)))


@pytest.mark.parametrize(
    ("before", "advice"), [(unchanged, r"need mean = \[0.485"), (lambda x: normalised(normalised(x)), "twice")]
)
def test_a_wrong_normalisation_shows_on_labelled_photos(load, exam, before, advice):
    check_accuracy(load(Wrapped()), exam, 64, is_as_published=False)
    with pytest.raises(InputError, match=f"with another normalisation.*{advice}"):
        check_accuracy(load(Wrapped(before)), exam, 64, is_as_published=False)


@pytest.mark.parametrize(
    ("wrong", "cause"), [(lambda label: label % 10, "another data set"), (lambda label: label - 1, "off by one")]
)
def test_labels_that_a_victim_never_gets_right_are_refused_if_there_are_enough(plain, exam, wrong, cause):
    photos = tuple(one._replace(label=wrong(one.label)) for one in exam.photos)
    check_accuracy(plain, Exam(photos[:12]), 64, is_as_published=True)
    with pytest.raises(InputError, match=f"0 of 32 labelled photos.*{cause}"):
        check_accuracy(plain, Exam(photos), 64, is_as_published=True)
