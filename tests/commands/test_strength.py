"""The attack works: a floor on black-box success, well under what it reaches and far above chance."""

import pytest

import pipeline
from benchmarks import published, weaves
from pipeline.commands import demo


@pytest.mark.slow
def test_a_short_training_fools_a_model_that_it_never_saw(in_process, tmp_path):
    training, scored = demo.write_photos(str(tmp_path))
    pipeline.train(training, tmp_path / "train", surrogates="resnet18.tv_in1k", targets="barometer,swing", steps=250)
    victims = "resnet50.tv_in1k,densenet121.tv_in1k"
    pipeline.generate(scored, tmp_path / "dataset", generator=tmp_path / "train", victims=victims)
    (row,) = pipeline.stats(tmp_path / "dataset", by="none").to_pylist()
    assert (row["is_surrogate"], row["samples"]) == (False, 24) and row["success"] >= 0.25, row


@pytest.mark.slow
def test_the_papers_network_learns_each_target_of_a_small_task(in_process, tmp_path):
    weaves.write_task(tmp_path)
    _, black_box, worst_target = published.scored(tmp_path, "paper", [published.trained(tmp_path, "paper", 120)])
    # A network that ignored its condition could reach one of the four targets, which is 0.25.
    assert black_box >= 0.4 and worst_target > 0, (black_box, worst_target)
