"""An audit gives a true verdict, and never passes a model on the word of a generator that does not work."""

import json
import shutil
from collections import Counter
from dataclasses import replace

import pytest
import torch
import transformers
from PIL import Image
from playwright.sync_api import sync_playwright

import cgnc
import pipeline
from cgnc.errors import InputError
from pipeline.analysis.findings import Findings, gate
from pipeline.analysis.verdict import verdict
from pipeline.sources.discover import discover
from pipeline.sources.reader import read_shard
from pipeline.sources.spread import count_photos, spread
from schemas.manifest import VictimRecord
from tests.in_process import without_ray
from tests.support import RESNET, encoded, table, write, write_shards
from tests.support import cgnc as command
from tests.untrained import random_generator

COLOURS = ["red", "green", "<b>blue"]


class Tint(torch.nn.Module):
    """The brightest channel wins. In each photo one leads by 12 levels, which eps 4 cannot turn."""

    class_names, input_size = COLOURS, 32

    def forward(self, images):
        return 100 * images.mean((2, 3))


@pytest.fixture(scope="module")
def tints(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tints")
    for number in range(45):
        colour = tuple(90 + number + 12 * (channel == number % 3) for channel in range(3))
        write(folder / COLOURS[number % 3] / f"{number}.png", encoded(Image.new("RGB", (32, 32), colour)))
    return folder


@pytest.fixture(scope="module")
def audited(tints, tmp_path_factory):
    out = tmp_path_factory.mktemp("audit")
    with without_ray():
        return out, pipeline.audit(Tint(), tints, out, steps=60, eps="4,16", photos=18, fail_above=50)


def test_a_model_with_known_limits_gets_them_as_its_verdict(audited):
    out, result = audited
    assert result["rows"] == json.loads((out / "audit.json").read_text())
    assert " ".join(result["rows"][0]) == "victim attack eps samples success low high accuracy clean_accuracy"
    found = {(row["attack"], row["eps"]): (row["success"], row["accuracy"]) for row in result["rows"]}
    fooled = {("transfer", 16), ("white-box", 16)}
    assert found == {key: (1, 0) if key in fooled else (0, 1) for key in found} and len(found) == 6
    (sentences,) = result["verdicts"].values()
    assert sentences[0].startswith("It starts to fail at eps 16: 100% of samples")
    assert "was not black-box" in " ".join(sentences) and result["gate"] == "failed"
    assert pipeline.verify(out) == [] and cgnc.load(out).description.names == COLOURS
    assert pipeline.describe(out)["steps"] == 60
    assert len(table(out / "dataset", "sources")) == 9


def test_a_generator_that_does_not_work_makes_the_audit_inconclusive_and_the_gate_says_so(inputs, tmp_path):
    arguments = ["--data", inputs / "shards", "--generator", inputs / "parent.safetensors", "--out", tmp_path]
    with without_ray():
        pipeline.audit("resnet18.a1_in1k", arguments[1], tmp_path, generator=arguments[3], eps=[8, 16], photos=2)
    done = command("audit", "resnet18.a1_in1k", *arguments, "--eps", "16,8", "--photos", 2, "--fail-above", 99, code=4)
    assert "The audit is inconclusive" in done.stdout and "was black-box" in done.stdout
    assert (
        "safe" not in done.stdout + (tmp_path / "report.html").read_text().partition("<body>")[2].partition("<img")[0]
    )
    assert {row["victim"] for row in table(tmp_path / "dataset", "transfers")} == {RESNET, "resnet18.a1_in1k"}
    with pytest.raises(InputError, match="was started with other attacks"):  # Its figures would mix the two.
        pipeline.audit("resnet18.a1_in1k", arguments[1], tmp_path, generator=inputs / "child.safetensors", photos=2)


def test_a_model_with_no_gradients_has_no_ceiling_and_needs_a_surrogate_of_its_classes(
    in_process, audited, tints, tmp_path
):
    torch.onnx.export(Tint().eval(), (torch.zeros(1, 3, 32, 32),), tmp_path / "tint.onnx", verbose=False)
    file = write(tmp_path / "tint.toml", f'model = "tint.onnx"\nclasses = {COLOURS}')
    with pytest.raises(InputError, match=r"no gradients.*--surrogates"):
        pipeline.audit(file, tints, tmp_path / "out", steps=1)
    assert not (tmp_path / "out").exists()
    result = pipeline.audit(file, tints, tmp_path / "out", generator=audited[0], eps=4, photos=3, fail_above=1)
    assert [row["attack"] for row in result["rows"]] == ["transfer", "noise"] and result["gate"] == "passed"
    assert "does not show that it is robust" in result["verdicts"]["tint"][0]
    assert "no white-box attack" in result["verdicts"]["tint"][1]


def test_a_loss_of_accuracy_is_a_failure_also_without_a_success():
    def row(attack, eps, accuracy):
        rates = {"success": 0, "low": 0, "high": 0.02, "accuracy": accuracy, "clean_accuracy": 0.9}
        return {"attack": attack, "eps": eps, "samples": 200} | rates

    victim = VictimRecord(name="m", hash=None, precision="", size=1, mean=[], std=[], interpolation="", class_map=None)
    rows = [row("transfer", 8, 0.8), row("transfer", 16, 0.5), row("noise", 8, 0.85), row("noise", 16, 0.8)]
    found = Findings(victim, rows, 200, [], 1000, [RESNET], True, {8: 0.1, 16: 0.9}, 0.9)
    assert verdict(found)[0].startswith("It starts to fail at eps 16") and "Up to eps 8" in verdict(found)[0]
    assert (gate([found], 0), gate([found, replace(found, strength=None)], 0)) == ("passed", "inconclusive")


@pytest.mark.parametrize("packed", [False, True])
def test_a_sample_of_sorted_photos_has_every_class_and_lies_within_a_larger_one(packed, tints, tmp_path):
    shards = discover(write_shards(tmp_path, 3, 15) if packed else tints, None).shards

    def keys(sample):
        return {(shard.name, entry.key) for shard in sample for entry in read_shard(shard, None).entries}

    small, large = spread(shards, 12), spread(shards, 30)
    assert keys(small) == keys(spread(large, 12)) < keys(large) and keys(spread(shards, 99)) == keys(shards)
    assert len(keys(small)) == count_photos(small) == 12 and len(Counter(name for name, _ in keys(small))) == 3


def test_a_detector_is_judged_on_the_targets_that_it_knows_and_has_no_accuracy(in_process, inputs, tmp_path):
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 16}
    config = transformers.YolosConfig(**sizes, image_size=[64, 64], num_detection_tokens=3, id2label={0: "bird"})
    network = transformers.YolosForObjectDetection(config)
    network.class_labels_classifier.layers[-1].bias.data = torch.tensor([5.0, 0])  # Three birds in every image.
    for part in (network, transformers.YolosImageProcessor(size={"height": 64, "width": 64})):
        part.save_pretrained(tmp_path / "birds")
    name, out = f"transformers:{tmp_path}/birds", tmp_path / "out"
    with pytest.raises(InputError, match="detects none of the targets"):
        pipeline.generate(inputs / "shards", out, generator=inputs / "parent.safetensors", victims=name)
    with pytest.raises(InputError, match="is a detector"):
        pipeline.train(inputs / "shards", out, surrogates=name)
    random_generator(targets=(24, 426)).save(tmp_path / "owl.safetensors")
    pipeline.generate(inputs / "shards", out, generator=tmp_path / "owl.safetensors", victims=[name, RESNET])
    rows = pipeline.stats(out, by="victim,target", exclude_already_target=False).to_pylist()
    columns = ("target", "samples", "already_target", "success", "accuracy", "vanished")
    assert [[row[key] for key in columns] for row in rows if row["victim"] != RESNET] == [
        [24, 10, 10, 1, None, 0],
        [426, 0, 0, None, None, 0],
    ]
    assert all((row["accuracy"], row["vanished"]) == (0, None) for row in rows if row["victim"] == RESNET)
    assert pipeline.sql(out, "SELECT sum(clean_detections)::INT AS n FROM detections").to_pylist() == [{"n": 60}]
    assert pipeline.verify(out) == [] and pipeline.export(out, tmp_path / "kept", min_fooled=0)
    assert pipeline.evaluate(out)["transfers"] == 40
    pipeline.evaluate(out, drop=name)
    assert pipeline.verify(out) == [] and [file.name for file in (out / "detections").iterdir()] == ["empty.parquet"]


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("chromium"), reason="needs Chromium")
def test_the_page_opens_with_the_verdict_and_fits_any_width(audited):
    out, result = audited
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(
            executable_path=shutil.which("chromium"), args=["--disable-background-networking"]
        ).new_page()
        page.goto(f"file://{out}/report.html")
        assert [page.locator(".verdict p").all_inner_texts()] == list(result["verdicts"].values())
        assert page.evaluate("[...document.images].map(image => image.naturalWidth > 0)") == [True] * (2 + 3 * 6)
        for width in (1280, 375):
            page.set_viewport_size({"width": width, "height": 800})
            assert page.evaluate("document.documentElement.scrollWidth") <= width
