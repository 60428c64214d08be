"""bf16 first and fp32 for close calls. A CPU without bf16 emulates it, slowly, with the same rounding."""

import pytest
import torch

import pipeline
from cgnc.classifiers import close_calls
from cgnc.classifiers.classifier import Classifier
from cgnc.classifiers.loading import ModelSpec
from pipeline.dataset.layout import Dataset
from tests.support import RESNET, batch, table, write, write_shards


@pytest.fixture(autouse=True)
def with_bf16(monkeypatch):
    monkeypatch.setattr("cgnc.classifiers.classifier.best_dtype", lambda _: torch.bfloat16)
    monkeypatch.setattr(close_calls, "hardware_gains", lambda: True)


def test_the_predictions_are_fp32s_where_bf16_alone_changes_some():
    spec, images = ModelSpec(RESNET, size=32), batch(200, 32)
    exact, rough = Classifier(spec).tuned(low_precision=False), close_calls.rough_copy(Classifier(spec))
    wanted = exact.score(images).prediction
    assert (rough.score(images).prediction != wanted).any()
    exact.first_look, repeated = close_calls.FirstLook(rough, close_calls.margin(rough, exact, images[::4])), []
    with exact.network.register_forward_pre_hook(lambda _, inputs: repeated.append(len(inputs[0]))):
        assert torch.equal(exact.score(images).prediction, wanted)
    assert 0 < sum(repeated) < len(images) / 2


def test_a_dataset_records_each_margin_and_takes_either_precision_later(in_process, inputs, tmp_path):
    shards = write_shards(tmp_path / "in", shards=1, each=44, labelled=False)
    small = write(tmp_path / "small.toml", f'model = "{RESNET}"\nsize = 32')
    options = {"generator": inputs / "parent.safetensors", "victims": small}
    for precision in ("auto", "fp32"):
        pipeline.generate(shards, tmp_path / precision, precision=precision, **options)
    auto, exact = (table(tmp_path / precision, "transfers") for precision in ("auto", "fp32"))
    assert auto != exact and all(
        (a["adv_pred"], a["clean_pred"]) == (b["adv_pred"], b["clean_pred"]) for a, b in zip(auto, exact)
    )
    assert Dataset(tmp_path / "auto").manifest()["margins"]["small"] > 0
    assert Dataset(tmp_path / "fp32").manifest()["margins"] == {}
    assert pipeline.evaluate(tmp_path / "auto", precision="fp32")["transfers"] == 132
