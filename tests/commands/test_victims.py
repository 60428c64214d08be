"""What a dataset keeps of victims that fail, change, or are the surrogate under another name."""

import shutil

import pytest
from PIL import Image

import pipeline
from cgnc.classifiers.classifier import Classifier
from cgnc.errors import InputError, JobError
from tests.in_process import without_ray
from tests.support import RESNET, encoded, photo, table, tar_bytes, write
from tests.untrained import random_generator

MODELS = f"""
import timm, torch

class Wrapped(torch.nn.Module):
    class_names, mean, std = "imagenet", (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)

    def __init__(self):
        super().__init__()
        self.inner = timm.create_model("{RESNET}", pretrained=True)

    def forward(self, images):
        return self.inner(images)

class Fussy(Wrapped):
    def forward(self, images):
        if images.mean((1, 2, 3)).min() < -1.5:
            raise ValueError("too dark")
        return self.inner(images)

def service():
    def predict(images):
        return images[:, 0, 0, 0].int() + 1
    predict.class_names = "imagenet"
    return predict
"""


@pytest.fixture
def generate(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, image in {"light": photo(), "night": Image.new("RGB", (32, 32))}.items():
        write(tmp_path / "photos" / f"{name}.png", encoded(image))
    write(tmp_path / "models.py", MODELS)
    random_generator(32, surrogates={RESNET: Classifier(RESNET).hash}).save(tmp_path / "g.safetensors")

    def run(victims, data="photos"):
        return pipeline.generate(
            tmp_path / data, tmp_path / "out", generator=tmp_path / "g.safetensors", victims=victims
        )

    return run


def test_a_victim_that_raises_is_named_with_the_photo_and_can_be_dropped(in_process, generate, tmp_path):
    with pytest.raises(JobError, match=r"photo night\.png, models\.py:Fussy raised ValueError: too dark"):
        generate(["models.py:Fussy", "models.py:Wrapped"])
    assert "models.py:Fussy has not scored" in "".join(pipeline.verify(tmp_path / "out"))
    with pytest.raises(InputError, match=r"no such victim. It has models\.py:Fussy"):
        pipeline.evaluate(tmp_path / "out", drop="Fusy")
    assert pipeline.evaluate(tmp_path / "out", drop="models.py:Fussy")["transfers"] == 6
    assert pipeline.verify(tmp_path / "out") == []
    assert {(row["victim"], row["is_surrogate"]) for row in table(tmp_path / "out", "transfers")} == {
        ("models.py:Wrapped", True)
    }


@pytest.mark.parametrize(
    ("factory", "change"), [("service", ("+ 1", "+ 2")), ("Wrapped", ("self.inner(images)", "self.inner(images) / 2"))]
)
def test_a_model_that_changed_with_the_same_weights_does_not_keep_its_old_scores(generate, tmp_path, factory, change):
    victim = f"models.py:{factory}"
    with without_ray():
        assert generate(victim) == pipeline.evaluate(tmp_path / "out")
        before = table(tmp_path / "out", "transfers")
        write(tmp_path / "models.py", MODELS.replace(*change) + "\n" * 3)
        with pytest.raises(InputError, match="no longer gives the answers"):
            generate(victim)
        pipeline.evaluate(tmp_path / "out", drop=f"models.py:{factory}", victims=victim)
    assert len(after := table(tmp_path / "out", "transfers")) == 6 and after != before


def test_evaluate_loads_the_datasets_own_victim_and_not_its_namesake(generate, tmp_path):
    with without_ray():
        generate(write(tmp_path / "resnet18.toml", f'model = "{RESNET}"\nsize = 32'))
        copy = shutil.copytree(tmp_path / "out", tmp_path / "copy", ignore=shutil.ignore_patterns(".*"))
        pipeline.evaluate(tmp_path / "out", defences="jpeg75")
        assert [row["victim"] for row in table(tmp_path / "out", "transfers")] == ["resnet18"] * 12
        with pytest.raises(InputError, match="Give --victims"):
            pipeline.evaluate(copy, defences="jpeg75")


def test_another_data_sets_numbers_stop_the_job_before_any_row(generate, tmp_path):
    members = {f"{n}.png": encoded(photo(n)) for n in range(30)} | {f"{n}.cls": b"%d" % (n % 10) for n in range(30)}
    write(tmp_path / "other.tar", tar_bytes(members))
    with pytest.raises(InputError, match=r"0 of 30 labelled photos.*--labels none"):
        generate(RESNET, "other.tar")
    assert not (tmp_path / "out").exists()
