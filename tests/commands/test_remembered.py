import os
import shutil

import pytest
from huggingface_hub import constants

from cgnc.classifiers.loading import ModelSpec
from pipeline.models.checked import CheckedModel, Demands, check_surrogates
from pipeline.models.remembered import remembered
from tests.support import RESNET


@pytest.fixture
def asked(tmp_path, monkeypatch):
    """Asks about a model in a cache of its own, and says whether that took a new look at it."""
    (model,) = check_surrogates([RESNET], Demands())
    folder = f"models--timm--{RESNET}"
    shutil.copytree(f"{constants.HF_HUB_CACHE}/{folder}", tmp_path / folder, symlinks=True)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr("huggingface_hub.utils._cache_assets.HF_ASSETS_CACHE", str(tmp_path / "assets"))

    def ask(spec=None, question="bf16"):
        looks = []
        found = remembered(CheckedModel, spec or ModelSpec(RESNET), question, lambda: looks.append(1) or model)
        assert found == model and found.classes.is_imagenet
        return bool(looks)

    return ask


def test_a_check_is_done_again_only_for_other_weights_another_question_or_a_damaged_note(asked, tmp_path):
    assert [asked(), asked(), asked(question="fp32")] == [True, False, True]
    for note in tmp_path.glob("assets/**/*.json"):
        note.write_text("{")
    assert [asked(), asked()] == [True, False]
    for weights in tmp_path.glob("*/snapshots/*/model.safetensors"):
        os.utime(weights)
    assert [asked(), asked()] == [True, False]


@pytest.mark.parametrize(
    "spec", [ModelSpec(RESNET, mean=(0.5,)), ModelSpec("my models/net.py:make"), ModelSpec("clip")]
)
def test_a_users_own_model_is_always_checked(asked, spec):
    assert [asked(spec), asked(spec)] == [True, True]


def test_a_cache_that_cannot_be_written_changes_no_answer(asked, tmp_path):
    (tmp_path / "assets").touch()
    assert [asked(), asked()] == [True, True]
