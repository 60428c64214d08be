import json
import shutil
from unittest.mock import Mock

import numpy as np
import pytest
import timm
import torch
from PIL import Image
from safetensors.torch import save_file

import cgnc
import pipeline
from cgnc.classifiers.classifier import Classifier
from cgnc.classifiers.loading import ModelSpec
from cgnc.errors import InputError, JobError
from cgnc.training.recipe import PRESETS
from cgnc.training.team import Team
from pipeline.io import storage
from pipeline.runtime.resources import Node, Workers, fit
from pipeline.sources.discover import discover
from pipeline.sources.reader import read_shard
from tests.support import RESNET, batch, encoded, table, write, write_shards
from tests.untrained import random_generator


@pytest.fixture
def small(tmp_path):
    """ResNet-18 at 32 px, where a step takes milliseconds."""
    return str(write(tmp_path / "small.toml", f'model = "{RESNET}"\nsize = 32'))


SPY = f"""
import os, timm, torch

def surrogate():
    model = timm.create_model("{RESNET}", pretrained=True)
    model.input_size = 32

    def note(_, inputs):
        if torch.distributed.is_initialized() and inputs[0].requires_grad:
            with open(f"{{os.path.dirname(__file__)}}/rank{{torch.distributed.get_rank()}}", "a") as file:
                print(len(inputs[0]), file=file)

    model.register_forward_pre_hook(note)
    return model
"""


@pytest.mark.slow
def test_two_workers_share_each_batch_and_give_one_usable_generator(embedded, bucket, tmp_path):
    options = {
        "surrogates": f"{write(tmp_path / 'spy.py', SPY)}:surrogate",
        "targets": "barometer,swing",
        "minutes": 0.1,
        "recipe": {"batch": 5, "contrast": (1, 1), "zoom": (1, 1), "warp": 0, "softness": 0},
    }
    shards = write_shards(f"{bucket}/in")
    result = pipeline.train(shards, f"{bucket}/out", workers=2, **options)
    generator = pipeline.load_generator(f"{bucket}/out")
    history = [json.loads(line) for line in storage.read(f"{bucket}/out/metrics.jsonl").splitlines()]
    assert history == generator.description.history and result["views"] == 5 * result["steps"]
    assert history[-1]["seconds"] >= 6 and history[-1]["held_out"] is not None
    # After one image to fold BatchNorm, each rank took its part of every step's batch.
    parts = [(tmp_path / f"rank{rank}").read_text().split()[1:] for rank in range(2)]
    assert parts == [["2"] * result["steps"], ["3"] * result["steps"]]
    images = batch(4, 32)
    victim = Classifier(ModelSpec(RESNET, size=32))
    ranks = [
        victim.score(x, torch.full((4,), 426)).target_rank.float().mean()
        for x in (images, generator.perturb(images, "barometer"))
    ]
    assert ranks[1] < 0.8 * ranks[0]

    assert pipeline.train(shards, f"{bucket}/out", **options) == result
    with pytest.raises(InputError, match="eps: was 16, now 8"):
        pipeline.train(shards, f"{bucket}/out", eps=8, **options)


def test_a_long_run_goes_on_with_the_recipe_of_fine_tuning(in_process, inputs, small, tmp_path):
    def trained(steps):
        options = {"surrogates": small, "targets": "swing", "recipe": {"batch": 2, "most_steps": 2}}
        return cgnc.load(pipeline.train(inputs / "shards", tmp_path / str(steps), steps=steps, **options)["generator"])

    formed, further = trained(2), trained(3)
    moved = (further.network.bank.entries - formed.network.bank.entries).abs().max().item()
    later = further.description.recipe["later"]
    assert (later["batch"], later["learning_rate"]) == (2, PRESETS["fast"].finetune.learning_rate)
    # Adam's first step moves a weight by at most the learning rate.
    assert moved == pytest.approx(later["learning_rate"], rel=0.02)


@pytest.mark.slow
def test_200_classes_finish_though_one_fails_and_the_rerun_does_that_one(embedded, inputs, small, tmp_path):
    random_generator(32, targets=tuple(range(199))).save(tmp_path / "parent.safetensors")
    options = {
        "generator": tmp_path / "parent.safetensors",
        "surrogates": small,
        "steps": 1,
        "targets": range(200),
        "recipe": {"batch": 2},
    }
    blocker = write(tmp_path / "out/.cgnc/checkpoints/7-0.2.safetensors", b"damaged")
    with pytest.raises(JobError, match=r"1 of 200 generators failed.*\n  7 \(cock\): .*7-0\.2\.safetensors"):
        pipeline.finetune(inputs / "shards", tmp_path / "out", parallel=2, mask_ratio=0.2, **options)
    before = {path: path.stat().st_mtime_ns for path in (tmp_path / "out/generators").iterdir()}
    assert len(before) == 199
    blocker.unlink()
    assert pipeline.finetune(inputs / "shards", tmp_path / "out", mask_ratio=0.2, **options)["trained now"] == 1
    assert {path: path.stat().st_mtime_ns for path in before} == before
    assert [cgnc.load(tmp_path / f"out/generators/{n}.safetensors").description.targets for n in (7, 199)] == [
        (7,),
        (199,),
    ]


def test_finetune_loads_the_parents_own_surrogate_and_not_its_namesake(in_process, inputs, tmp_path):
    model = write(tmp_path / "resnet18.toml", f'model = "{RESNET}"\nsize = 32')
    options = {"targets": "fig", "steps": 1, "recipe": {"batch": 2}}
    parent = pipeline.train(inputs / "shards", tmp_path / "train", surrogates=model, **options)["generator"]
    pipeline.finetune(inputs / "shards", tmp_path / "out", generator=parent, **options)
    assert list(pipeline.load_generator(tmp_path / "out").description.surrogates) == ["resnet18"]
    with pytest.raises(InputError, match="Give --surrogates"):
        pipeline.finetune(inputs / "shards", tmp_path / "alone", generator=shutil.copy(parent, tmp_path), **options)


def test_run_makes_samples_only_of_photos_that_it_did_not_train_on(in_process, inputs, small, tmp_path):
    pipeline.run(inputs / "shards", tmp_path / "out", surrogates=small, victims="none", targets="fig", steps=2)
    trained_on = discover(inputs / "shards", None, "train").shards
    keys = {entry.key for shard in trained_on for entry in read_shard(shard, None).entries}
    assert json.loads((tmp_path / "out/train/.cgnc/settings.json").read_text())["data"]["split"] == "train"
    assert (
        {row["key"] for row in table(tmp_path / "out/dataset", "sources")} == set(map(str, range(10))) - keys != set()
    )


def test_run_with_a_generator_trains_nothing_unless_it_has_a_budget(in_process, inputs, tmp_path):
    parent = inputs / "parent.safetensors"
    options = {"generator": parent, "victims": RESNET, "targets": "barometer", "limit": 2}
    assert list(pipeline.run(inputs / "shards", tmp_path / "plain", **options)) == ["generate", "report"]
    tuned = pipeline.run(inputs / "shards", tmp_path / "tuned", steps=1, **options)
    assert (tuned["finetune"]["trained now"], tuned["generate"]["sources"], tuned["generate"]["samples"]) == (1, 1, 2)
    assert not (tmp_path / "tuned/train").exists()


def stripes(kind, seed):
    random = np.random.default_rng(seed)
    y, x = np.mgrid[:32, :32]
    wave = np.sin([x, y, x + y][kind] * random.uniform(0.6, 1.2) + random.uniform(0, 6))
    return (128 + 8 * wave[..., None] + random.normal(0, 4, (32, 32, 3)) + random.uniform(-40, 40, 3)).astype(np.uint8)


@pytest.mark.slow
def test_a_classifier_with_its_own_classes_is_attacked_through_run(embedded, tmp_path):
    names = ["upright", "level", "slanted"]
    labels = torch.arange(96) % 3
    images = torch.from_numpy(np.stack([stripes(kind, seed) for seed, kind in enumerate(labels.tolist())])).permute(
        0, 3, 1, 2
    )
    for seed in range(2):
        torch.manual_seed(seed)
        model = timm.create_model("test_resnet", num_classes=3)
        optimiser = torch.optim.Adam(model.parameters(), 3e-3)
        for _ in range(50):
            optimiser.zero_grad()
            torch.nn.functional.cross_entropy(model(images / 127.5 - 1), labels).backward()
            optimiser.step()
        save_file(model.state_dict(), tmp_path / f"{seed}.safetensors")
        write(
            tmp_path / f"mine{seed}.toml",
            f'model = "test_resnet"\nweights = "{seed}.safetensors"\nclasses = {names}\n'
            "size = 32\nmean = [0.5, 0.5, 0.5]\nstd = [0.5, 0.5, 0.5]",
        )
    for seed in range(100, 124):
        write(
            tmp_path / ("train" if seed < 118 else "eval") / names[seed % 3] / f"{seed}.png",
            encoded(Image.fromarray(stripes(seed % 3, seed))),
        )

    first, second = (str(tmp_path / f"mine{seed}.toml") for seed in range(2))
    options = {
        "surrogates": first,
        "victims": [first, second],
        "mask_ratio": "auto",
        "validation_model": second,
        "steps": 120,
    }
    pipeline.run(tmp_path / "train", tmp_path / "out", eval_data=tmp_path / "eval", **options)
    rows = pipeline.stats(tmp_path / "out", by="victim,target").to_pylist()
    assert [(row["victim"], row["target_name"], row["is_surrogate"]) for row in rows] == [
        (f"mine{n}", name, not n) for n in range(2) for name in names
    ]
    assert all(row["clean_accuracy"] >= 0.75 for row in rows) and sum(row["success"] for row in rows[:3]) > 2
    assert len({row["generator"] for row in table(tmp_path / "out/dataset", "samples")}) == 4
    child = cgnc.load(tmp_path / "out/finetune/generators/1.safetensors").description
    scores = child.recipe["auto"]["success"]
    assert child.prompts == ("a photo of a level",) and scores[str(child.recipe["mask_ratio"])] == max(scores.values())
    assert "slanted" in (tmp_path / "out/report.html").read_text()


@pytest.mark.parametrize(
    ("nodes", "wanted", "share", "expected"),
    [
        ([Node(2, 0)], None, True, Workers(1, 2, 0)),
        ([Node(2, 0)], 2, False, Workers(2, 1, 0)),
        ([Node(0, 0), Node(16, 0), Node(6, 0)], None, True, Workers(5, 4, 0)),
        ([Node(4, 0), Node(32, 4)], None, True, Workers(4, 8, 1)),
        ([Node(8, 1)] * 2, 6, True, Workers(6, 2, 0.3333)),
    ],
)
def test_workers_are_packed_onto_the_devices_there_are(nodes, wanted, share, expected):
    assert fit(nodes, wanted, 200, share) == expected


def test_two_ranks_never_share_a_gpu():
    with pytest.raises(InputError, match="room for 1"):
        fit([Node(8, 1)], 2, 2, share_gpus=False)


def test_classes_are_fine_tuned_as_a_team_and_one_with_a_damaged_checkpoint_stops_no_other(
    in_process, inputs, small, tmp_path, monkeypatch
):
    monkeypatch.setattr("pipeline.training.worker.batch_size", lambda *_, on_cpu: 4)  # As on a GPU: teams of two.
    teams = Mock(wraps=Team)
    monkeypatch.setattr("pipeline.training.worker.Team", teams)
    random_generator(32, targets=(0, 1, 2, 3)).save(parent := tmp_path / "parent.safetensors")
    write(tmp_path / "out/.cgnc/checkpoints/3-0.1.safetensors", b"damaged")
    options = {"generator": parent, "surrogates": small, "steps": 2, "recipe": {"batch": 2}}
    with pytest.raises(JobError, match=r"1 of 4 generators failed.*\n  3 "):
        pipeline.finetune(inputs / "shards", tmp_path / "out", **options)
    assert [len(call.args[0]) for call in teams.call_args_list] == [2]
    children = [cgnc.load(tmp_path / f"out/generators/{target}.safetensors").description for target in range(3)]
    assert [(child.targets, child.history[-1]["step"]) for child in children] == [((n,), 2) for n in range(3)]
