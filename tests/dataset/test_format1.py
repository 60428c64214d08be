"""Generators and a dataset that version 0.1.0 wrote. tests/data/README.md has the command."""

import shutil

import numpy as np
import pytest
import torch

import cgnc
import pipeline
from tests.in_process import without_ray
from tests.support import RESNET, ROOT, contents, encoded, photo, pixels, table, write, write_shards

GENERATORS = {
    "fast-dae7e8c85a": "train/generator.safetensors",
    "fast-mft150-57f72ee3c8": "finetune/generators/150.safetensors",
    "fast-mft952-7429f1c585": "finetune/generators/952.safetensors",
}


@pytest.fixture
def run(tmp_path):
    shutil.unpack_archive(ROOT / "tests/data/format1.tar.xz", tmp_path)
    return tmp_path / "run"


def test_the_dataset_opens_whole(run):
    counts = {name: len(rows) for name, rows in contents(run / "dataset").items()}
    assert counts == {"sources": 4, "samples": 14, "transfers": 14, "skipped": 1}
    assert pipeline.verify(run) == []
    assert pipeline.sql(run, "SELECT count(*) AS n FROM transfers WHERE success").to_pylist() == [{"n": 10}]
    assert sum(len(labels) for _, labels in pipeline.AdversarialDataset(run, batch_size=1)) == 10


def test_the_generators_keep_their_hashes_and_make_the_stored_samples(run):
    generators = {name: cgnc.load(run / file, "cpu") for name, file in GENERATORS.items()}
    assert all(name.endswith(generator.hash[:10]) for name, generator in generators.items())
    sources = {row["source_id"]: pixels(row["image"]) for row in table(run / "dataset", "sources")}
    for row in table(run / "dataset", "samples"):
        source = torch.tensor(sources[row["source_id"]]).permute(2, 0, 1)
        (made,) = generators[row["generator"]].perturb(source[None], row["target"])
        # They were made in fp32. A CPU with bf16 rounds some pixels the other way.
        assert (np.abs(made.permute(1, 2, 0).int().numpy() - pixels(row["image"])) <= 1).mean() >= 0.99


def test_the_command_that_made_the_run_finds_nothing_left_to_do(run):
    shards, before = run.parent / "shards", contents(run / "dataset")
    pipeline.run(
        shards, run, eval_data=shards, surrogates=RESNET, victims=RESNET, size=32, steps=40, targets="sea lion,fig"
    )
    assert contents(run / "dataset") == before


def test_its_generators_train_on_and_their_samples_join_the_dataset(in_process, run):
    shards, stored = run.parent / "shards", {path: path.read_bytes() for path in run.rglob("*.safetensors")}
    options = {"surrogates": RESNET, "victims": RESNET, "size": 32, "targets": "sea lion,fig", "eval_data": shards}
    done = pipeline.run(shards, run, steps=42, **options)
    assert (done["train"]["steps"], done["generate"]["samples"]) == (42, 28) and pipeline.verify(run) == []
    assert all(path.read_bytes() == content for path, content in stored.items())


def test_a_new_shard_extends_the_dataset_and_leaves_its_files(in_process, run):
    stored = {path: path.read_bytes() for path in run.rglob("*.parquet")}
    shards = write_shards(run.parent / "shards", shards=1, each=1, first=2)
    counts = pipeline.generate(shards, run / "dataset", generator=run, victims=RESNET)
    assert (counts["sources"], counts["samples"], counts["transfers"]) == (5, 18, 18)
    assert pipeline.verify(run) == [] and all(path.read_bytes() == content for path, content in stored.items())


def test_it_resumes_from_a_moved_input_and_pairs_with_a_new_dataset(run):
    whole, options = contents(run / "dataset"), {"generator": run, "victims": RESNET}
    min((run / "dataset/samples").glob("*-*")).unlink()
    with without_ray():
        pipeline.generate(run.parent / "shards", run.parent / "new", **options)
        shutil.move(run.parent / "shards", run.parent / "all/moved")
        pipeline.generate(run.parent / "all", run / "dataset", **options)
    assert [row["sample_id"] for row in table(run / "dataset", "samples")] == [r["sample_id"] for r in whole["samples"]]
    assert pipeline.verify(run) == []
    assert pipeline.stats([run, run.parent / "new"], by="none", compare="dataset")["sources"].to_pylist() == [4]


@pytest.fixture
def folders(tmp_path):
    shutil.unpack_archive(ROOT / "tests/data/format1-folders.tar.xz", tmp_path)
    return tmp_path


def test_verify_reports_the_rows_that_format_1_doubled(folders):
    (fault,) = pipeline.verify(folders / "doubled")
    assert "2 photos are stored twice, as the shards '.' and 'mon'" in fault
    assert pipeline.verify(folders / "monday") == []


@pytest.mark.parametrize("data", [["photos"], ["photos/mon", "photos/tue"], ["photos/tue"]])
def test_a_dataset_of_one_folder_extends_under_another_root(run, folders, data):
    with without_ray():
        options = {"generator": run / "train", "victims": "none"}
        assert pipeline.generate([folders / one for one in data], folders / "monday", **options)["sources"] == 4
    assert pipeline.verify(folders / "monday") == []


def test_it_grows_by_a_photo_in_a_folder_that_it_read_and_by_an_eps(in_process, run, folders, capsys):
    stored = {path: path.read_bytes() for path in folders.glob("monday/*/*.parquet")}
    photos, options = folders / "photos/mon", {"generator": run / "train", "victims": "none"}
    first = min(photos.iterdir())
    write(photos / "!sorts first.png", encoded(photo(9)))
    counts = pipeline.generate(photos, folders / "monday", eps="8,16", **options)
    assert (counts["sources"], counts["samples"]) == (3, 3 * 2 * 2) and pipeline.verify(folders / "monday") == []
    assert all(path.read_bytes() == content for path, content in stored.items())
    first.unlink()
    assert pipeline.generate(photos, folders / "monday", **options) == counts
    assert f"{first} is no longer there" in capsys.readouterr().err


def test_evaluate_does_not_call_a_dataset_complete_that_lacks_a_broken_shard(folders):
    with without_ray():
        pipeline.evaluate(folders / "broken", victims=RESNET)
    assert "lacks samples" in "".join(pipeline.verify(folders / "broken"))
