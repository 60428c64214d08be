"""Each photo is stored once, however the commands that fill a dataset name it."""

import json
import shutil

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import pipeline
from cgnc.errors import InputError, JobError
from tests.in_process import without_ray
from tests.support import encoded, photo, table, tar_bytes, write
from tests.untrained import random_generator

BITMAPS = [encoded(photo(number, (16, 16)), "BMP") for number in range(9)]
"""All of one size, so that only their bytes tell them apart."""
FILES = ["mon/a.bmp", "mon/b.bmp", "tue/a.bmp", "tue/images/a.bmp", "wed/images/a.bmp"]
SHARDS = ["x/0.tar", "x/1.tar", "y/0.tar"]
PHOTOS_OF = {
    "photos": {0, 1, 2, 3, 4},
    "photos/mon": {0, 1},
    "link": {0, 1},
    "photos/mon/b.bmp": {1},
    "photos/tue/": {2, 3},
    "photos/*/a.bmp": {0, 2},
    "photos/wed/images": {4},
    "shards": {5, 6, 7},
    "shards/x": {5, 6},
    "shards/x/1.tar": {6},
    "shards/{x,y}/0.tar": {5, 7},
}
VICTIMS = """
import torch

def linear(seed):
    torch.manual_seed(seed)
    model = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(768, 1000))
    model.class_names = "imagenet"
    return model

def first():
    return linear(0)

def second():
    return linear(1)
"""


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    folder = tmp_path_factory.mktemp("overlap")
    for name, content in zip(FILES, BITMAPS):
        write(folder / "photos" / name, content)
    for name, content in zip(SHARDS, BITMAPS[5:]):
        write(folder / "shards" / name, tar_bytes({"0.bmp": content}))
    (folder / "link").symlink_to(folder / "photos/mon")
    write(folder / "victims.py", VICTIMS)
    random_generator(16).save(folder / "generator.safetensors")
    return folder


def generate(home, data, out, victims="none", **options):
    with without_ray():
        return pipeline.generate(data, out, generator=home / "generator.safetensors", victims=victims, **options)


def ids(dataset, name="sources"):
    return [row["source_id" if name == "sources" else "sample_id"] for row in table(dataset, name)]


def commands(kind):
    data = st.lists(st.sampled_from([name for name in PHOTOS_OF if name.startswith("shards") == kind]), min_size=1)
    return st.tuples(data, st.sampled_from([None, "first", "second"]))


@given(st.lists(commands(True) | commands(False) | st.sampled_from(["first", "second"]), min_size=2, max_size=5))
@settings(max_examples=30)
def test_any_sequence_of_commands_keeps_ids_unique_and_counts_true(home, tmp_path_factory, sequence):
    out, photos = tmp_path_factory.mktemp("out"), set()
    for command in [(["photos/mon/b.bmp"], None), *sequence]:
        data, victim = ([], command) if isinstance(command, str) else command
        victims = f"{home}/victims.py:{victim}" if victim else "none"
        photos = photos.union(*(PHOTOS_OF[name] for name in data))
        with without_ray():
            paths = [f"{home}/{name}" for name in data]
            counts = generate(home, paths, out, victims) if data else pipeline.evaluate(out, victims=victims)
        scored = [(row["sample_id"], row["victim"]) for row in table(out, "transfers")]
        assert counts["sources"] == len(photos) == len(set(ids(out))) == len(ids(out))
        assert counts["samples"] == 3 * len(photos) == len(set(ids(out, "samples"))) == len(ids(out, "samples"))
        assert counts["transfers"] == len(scored) == len(set(scored))
        assert len({(row["shard"], row["key"]) for row in table(out, "sources")}) == len(photos)
        is_whole = len(scored) == counts["samples"] * len({victim for _, victim in scored})
        assert json.loads((out / "manifest.json").read_text())["complete"] == is_whole == (not pipeline.verify(out))


@pytest.mark.slow
def test_monday_is_stored_once_on_real_ray(embedded, home, tmp_path, capsys):
    for days in (["mon"], ["mon", "tue"]):
        data = [home / "photos" / day for day in days]
        counts = pipeline.generate(data, tmp_path, generator=home / "generator.safetensors", victims="none")
    assert counts["sources"] == 4 and pipeline.verify(tmp_path) == []
    assert "0 of 4 sources have a label." in capsys.readouterr().err


@pytest.mark.parametrize(("part", "whole"), [("photos/wed/images", "photos"), ("shards/y/0.tar", "shards")])
def test_ids_and_targets_do_not_depend_on_what_else_is_read(home, tmp_path, part, whole):
    for name in (part, whole):
        generate(home, home / name, tmp_path / name.replace("/", "-"), targets_per_image=1)
    assert set(ids(tmp_path / part.replace("/", "-"), "samples")) < set(ids(tmp_path / whole, "samples"))


def test_a_moved_folder_is_recognised_also_with_a_new_photo_and_a_changed_photo_is_refused(home, tmp_path):
    generate(home, shutil.copytree(home / "photos/mon", tmp_path / "mon"), tmp_path / "out")
    moved = shutil.move(tmp_path / "mon", tmp_path / "monday")
    write(moved / "0-new.bmp", BITMAPS[8])
    assert generate(home, moved, tmp_path / "out")["sources"] == 3
    write(moved / "b.bmp", BITMAPS[7])
    with pytest.raises(InputError, match="have changed"):
        generate(home, moved, tmp_path / "out")


def test_true_copies_in_one_command_are_all_kept_under_ids_of_their_own(home, tmp_path):
    for folder in ("a", "b", "c"):
        write(tmp_path / "in" / folder / "images/0.bmp", BITMAPS[0])
    for _ in range(2):
        generate(home, tmp_path / "in", tmp_path / "out")
        assert len(set(ids(tmp_path / "out"))) == 3 and pipeline.verify(tmp_path / "out") == []


@pytest.mark.parametrize(("second", "alone"), [("a", 2), ("abc", 3), ("ac", 4)])
def test_folders_that_share_a_photo_never_give_more_rows_than_they_have_files(home, tmp_path, second, alone):
    for folder, names in {"first": "ab", "second": second}.items():
        for name in names:
            write(tmp_path / folder / f"{name}.bmp", BITMAPS["abc".index(name)])
    commands = (["first"], ["second"], ["first", "second"])
    counts = [generate(home, [tmp_path / one for one in data], tmp_path / "out")["sources"] for data in commands]
    assert counts == [2, alone, 2 + len(second)] and pipeline.verify(tmp_path / "out") == []


def test_a_broken_shard_is_a_gap_until_it_is_repaired_or_deleted(home, tmp_path):
    shards = shutil.copytree(home / "shards/x", tmp_path / "in")
    write(shards / "2.tar", b"<html>")
    with pytest.raises(JobError, match=r"2\.tar is cut short"):
        generate(home, shards, tmp_path / "out")
    generate(home, home / "photos", tmp_path / "out")
    assert "lacks samples of 2.tar" in "".join(pipeline.verify(tmp_path / "out"))
    (shards / "2.tar").unlink()
    generate(home, shards, tmp_path / "out")
    assert pipeline.verify(tmp_path / "out") == []
