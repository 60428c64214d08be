"""Hardening returns the same architecture, harder to fool, and tests that on attacks and photos that it never saw."""

import itertools
import tomllib
from unittest.mock import patch

import pytest
import safetensors.torch
import timm
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from torchvision import tv_tensors
from torchvision.transforms import v2

import cgnc
import pipeline
from cgnc.classes import Classes
from cgnc.classifiers.classifier import Classifier
from cgnc.classifiers.loading import ModelSpec
from cgnc.errors import InputError
from cgnc.tensor_files import digest
from cgnc.training import steps
from cgnc.training.hardening import Hardening, HardeningRecipe
from cgnc.training.recipe import Budget
from pipeline.commands.harden import split_targets
from pipeline.models.checked import Demands, check_surrogates
from pipeline.models.model_files import model_file
from tests.in_process import without_ray
from tests.support import batch, encoded, table, write
from tests.untrained import fresh, random_generator

MODEL = """
import torch

class Gullible(torch.nn.Module):
    '''It tells colours apart by the mean of each channel, and is easily swayed by stripes, which no photo has.'''

    class_names, input_size = ["red", "green", "blue"], 16

    def __init__(self):
        super().__init__()
        self.trust = torch.nn.Parameter(torch.tensor(1.0))

    def forward(self, images):
        stripes = (images[..., 1:] - images[..., :-1]).abs().mean((2, 3))
        return 20 * images.mean((2, 3)) + 400 * self.trust * stripes
"""


@pytest.fixture
def task(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write(tmp_path / "models.py", MODEL)
    for number in range(36):
        colour = tuple(60 + number + 80 * (channel == number % 3) for channel in range(3))
        folder = tmp_path / ("train" if number < 24 else "test") / ["red", "green", "blue"][number % 3]
        write(folder / f"{number}.png", encoded(Image.new("RGB", (16, 16), colour)))
    return {"eval_data": "test", "attack_steps": 30, "recipe": {"batch": 8, "learning_rate": 0.05}}


def test_a_model_unlearns_what_fooled_it_and_its_test_says_so(in_process, task, tmp_path):
    result = pipeline.harden("models.py:Gullible", "train", "out", steps=120, **task)
    rows = {row["attack"]: row for row in result["rows"]}
    assert list(rows) == ["none", "fresh", "adaptive", "logit", "white-box"]
    assert (rows["none"]["accuracy_before"], rows["none"]["accuracy_after"]) == (1, 1)
    assert all(
        rows[one]["accuracy_before"] < 0.3 and rows[one]["accuracy_after"] > 0.9 for one in ("fresh", "adaptive")
    )
    assert list(safetensors.torch.load_file(tmp_path / "out/model.safetensors")) == ["trust"]
    assert tomllib.loads((tmp_path / "out/model.toml").read_text())["name"] == "models.py:Gullible-hardened"
    assert all(int(row["key"].split("/")[1][:-4]) >= 24 for row in table("out/tests/fresh", "sources"))
    assert "too few classes" in (tmp_path / "out/report.html").read_text()
    assert pipeline.harden("models.py:Gullible", "train", "out", steps=120, **task) == result
    with pytest.raises(InputError, match=r"budget\.steps: was 120"):
        pipeline.harden("models.py:Gullible", "train", "out", steps=121, **task)
    with pytest.raises(InputError, match="is in --data too"):
        pipeline.harden("models.py:Gullible", ".", "other", **task)
    write(tmp_path / "mine/model.safetensors", (tmp_path / "out/model.safetensors").read_bytes())
    with pytest.raises(InputError, match="is not empty"):
        pipeline.harden("models.py:Gullible", "train", "mine", **task)

    pipeline.generate("train", "stored", generator="out/attackers/adaptive-before", victims="out/model.toml")
    again = pipeline.harden(
        "models.py:Gullible", "stored", "again", steps=120, generator="out/attackers/adaptive-before", **task
    )
    assert again["rows"][1]["accuracy_after"] > 0.9


@pytest.mark.slow
def test_two_workers_harden_a_model_on_ray_and_an_interrupted_test_resumes(embedded, task, tmp_path):
    options = task | {"steps": 20, "workers": 2, "attack_steps": 2}
    with patch("pipeline.commands.harden.train_once", side_effect=KeyboardInterrupt), pytest.raises(KeyboardInterrupt):
        pipeline.harden("models.py:Gullible", "train", "out", **options)
    weights = (tmp_path / "out/model.safetensors").read_bytes()
    assert safetensors.torch.load(weights)["trust"] < 1
    with without_ray():
        assert len(pipeline.harden("models.py:Gullible", "train", "out", **options)["rows"]) == 5
    assert (tmp_path / "out/model.safetensors").read_bytes() == weights


@pytest.mark.parametrize("name", ["resnet18.tv_in1k", "vit_tiny_patch16_224.augreg_in21k_ft_in1k"])
def test_a_resumed_hardening_is_the_unbroken_one(name, monkeypatch, tmp_path):
    monkeypatch.setattr(steps, "REPORT_SECONDS", 0)
    unbroken, resumed = (
        Hardening(Classifier(ModelSpec(name, size=32)), fresh("fast"), HardeningRecipe(batch=2), Budget(steps=10))
        for _ in range(2)
    )
    before, photos = unbroken.weights(), itertools.repeat(batch(2, 36))
    for state in unbroken.run(photos):
        if state.step == 6:
            unbroken.checkpoint(tmp_path / "6")
    resumed.resume(tmp_path / "6", "checkpoint")
    list(resumed.run(photos))
    ours, theirs = resumed.weights(), unbroken.weights()
    assert all(torch.equal(ours[key], theirs[key]) for key in before)
    assert {key for key in before if not torch.equal(ours[key], before[key])} == dict(
        resumed.network.named_parameters()
    ).keys()


@pytest.mark.parametrize("kind", ["transformers", "pt2"])
def test_the_new_weights_fit_the_users_own_model_and_its_model_file(kind, tmp_path):
    config = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[8], depths=[1], id2label={0: "cat", 1: "dog"})
    network = transformers.ResNetForImageClassification(config).eval()
    if kind == "pt2":
        network = timm.create_model("test_resnet", num_classes=2).eval()
        torch.export.save(torch.export.export(network, (torch.zeros(2, 3, 32, 32),)), tmp_path / "m.pt2")
        name = write(tmp_path / "m.toml", 'model = "m.pt2"\nclasses = ["cat", "dog"]')
    else:
        for part in (network, transformers.ViTImageProcessor(size={"height": 32, "width": 32})):
            part.save_pretrained(tmp_path / "m")
        name = f"transformers:{tmp_path}/m"
    (checked,) = check_surrogates([str(name)], Demands())
    model, rival = checked.load_untuned(), random_generator(32, targets=(0, 1))
    hardening = Hardening(model, rival, HardeningRecipe(batch=2), Budget(steps=3))
    list(hardening.run(itertools.repeat(batch(2, 36))))
    network.load_state_dict(hardening.weights())
    safetensors.torch.save_file(hardening.weights(), tmp_path / "new.safetensors")
    file = write(tmp_path / "new.toml", model_file(checked, "new", "new.safetensors"))
    (loaded,) = check_surrogates([str(file)], Demands())
    assert loaded.record.hash == digest(hardening.network.state_dict()) != checked.record.hash


@given(st.integers(2, 60), st.sets(st.integers(0, 59), max_size=3), st.integers(0, 9))
def test_the_test_has_targets_of_its_own_wherever_there_are_enough_classes(count, seen, seed):
    own, tested = split_targets(Classes(tuple(map(str, range(count)))), seen, seed)
    assert len(own) >= 2 <= len(tested) and max(own + tested) < count
    assert set(tested).isdisjoint([*own, *seen]) == (count >= 6)


def test_random_perturbation_fits_in_a_v2_pipeline_and_keeps_its_bound():
    generators = [random_generator(32), random_generator(32, targets=(3,), seed=1, eps=4)]
    attack = cgnc.RandomPerturbation(generators, share=1, seed=0)
    photo = batch(1, 32)[0]
    chain = v2.Compose([v2.ToImage(), v2.ToDtype(torch.float32, scale=True), attack, v2.Normalize([0.5], [0.5])])
    changes = [((chain(photo) + 1) * 127.5 - photo).abs().max().round().item() for _ in range(8)]
    assert set(changes) == {4, 16} and isinstance(attack(tv_tensors.Image(photo)), tv_tensors.Image)
    image, label = v2.Compose([attack])(photo, 150)
    assert label == 150 and not torch.equal(image, photo)
    with pytest.raises(InputError, match="before Normalize"):
        attack(photo / 100)


def test_varied_samples_differ_far_more_than_those_of_one_pattern():
    def likeness(vary):
        grey = torch.full((16, 3, 32, 24), 128, dtype=torch.uint8)
        attack = cgnc.RandomPerturbation(random_generator(32, targets=(3,)), share=1, seed=0, vary=vary)
        return (attack(grey).float() - 128).mean(0).abs().mean()

    assert likeness(vary=True) < 0.8 * likeness(vary=False)
