"""A dataset that grows has the rows of one made at once, and a finished generator trains on."""

import shutil
from contextlib import suppress
from itertools import count
from unittest.mock import patch

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import cgnc
import pipeline
from cgnc.errors import InputError
from pipeline.io import storage
from tests.support import RESNET, contents, encoded, photo, table, write
from tests.untrained import TARGETS, random_generator

pytestmark = pytest.mark.usefixtures("in_process")
VICTIM = """
def brightest():
    predict = lambda images: (images.flatten(1).sum(1) % 1000).tolist()
    predict.class_names = "imagenet"
    return predict
"""


class Killed(BaseException):
    pass


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    """Two generators for the same targets, one for a single target, and a victim that tells any two images apart."""
    folder = tmp_path_factory.mktemp("made")
    for number, targets in enumerate([TARGETS, TARGETS, TARGETS[1:2]]):
        random_generator(targets=targets, seed=number).save(folder / f"{number}.safetensors")
    return [folder / f"{number}.safetensors" for number in range(3)], f"{write(folder / 'v.py', VICTIM)}:brightest"


def add_photos(folder, numbers):
    for number in numbers:
        write(folder / f"place{number % 3}" / f"{number}.png", encoded(photo(number)))
    return folder


def files(out):
    return {path: path.read_bytes() for path in [*out.rglob("*.parquet"), *out.rglob("*.safetensors")]}


def killed_at(number):
    writes, publish = count(), storage.publish

    def dying(*arguments, **options):
        if number is not None and next(writes) >= number:
            raise Killed
        return publish(*arguments, **options)

    return patch.object(storage, "publish", dying)


STEPS = st.lists(
    st.tuples(st.sampled_from(["photos", "generator", "eps", "targets", "share"]), st.none() | st.integers(0, 20)),
    min_size=2,
    max_size=5,
)


@given(STEPS, st.sampled_from([6, 4096]))
@settings(max_examples=12, suppress_health_check=[HealthCheck.function_scoped_fixture])
def test_grown_in_any_order_and_killed_on_the_way_it_has_the_rows_of_one_made_at_once(
    tmp_path_factory, made, steps, unit_samples
):
    folder, (generators, victim) = tmp_path_factory.mktemp("grown"), made
    size = {"photos": 4, "generator": 1, "eps": 1, "targets": 1, "share": 1}

    def generate(out):
        options = {"generator": generators[: size["generator"]], "eps": [16, 4, 8][: size["eps"]], "victims": victim}
        options |= {"targets": TARGETS[: size["targets"]], "score_share": min(1, 0.4 * size["share"])}
        pipeline.generate(add_photos(folder / "in", range(size["photos"])), out, unit_samples=unit_samples, **options)

    generate(out := folder / "grown")
    for kind, write_number in steps:
        before = files(out)
        size[kind] += 2 if kind == "photos" else 1
        with suppress(Killed), killed_at(write_number):
            generate(out)
        assert before.items() <= files(out).items()
    generate(out)
    generate(folder / "at-once")
    assert contents(out) == contents(folder / "at-once") and pipeline.verify(out) == []


def test_an_addition_needs_only_its_own_generator_and_stats_keeps_it_apart(made, tmp_path, capsys):
    (first, second, _), victim = made
    photos, out = add_photos(tmp_path / "in", range(4)), tmp_path / "out"
    pipeline.generate(photos, out, generator=first, victims=victim)
    assert pipeline.generate(photos, out, generator=second, victims=victim, dry_run=True)["samples, about"] == 12
    assert pipeline.generate(photos, out, generator=second, victims=victim)["samples"] == 24
    rows = pipeline.stats(out, by="victim").to_pylist()
    assert [(row["addition"], row["samples"]) for row in rows] == [(0, 12), (1, 12)]
    assert "multi-target, eps 16, addition 1" in storage.read_text(pipeline.report(out))

    assert pipeline.generate(add_photos(photos, [4]), out, generator=second, victims=victim)["samples"] == 27
    assert f"Some photos lack the samples of fast-{cgnc.load(first).hash[:10]} at eps 16" in capsys.readouterr().err
    shutil.rmtree(out / ".cgnc")  # As a copy may.
    assert pipeline.generate(photos, out, generator=first, victims=victim)["samples"] == 30
    assert pipeline.verify(out) == []


def test_drawn_targets_hold_for_a_further_generator_and_are_not_added_to(made, tmp_path):
    photos, options = add_photos(tmp_path / "in", range(6)), {"victims": "none", "targets_per_image": 1}
    for out, generators in [("grown", made[0][:1]), ("grown", made[0][1:]), ("at-once", made[0])]:
        pipeline.generate(photos, tmp_path / out, generator=generators, targets=TARGETS[:2], **options)
    assert contents(tmp_path / "grown") == contents(tmp_path / "at-once")
    with pytest.raises(InputError, match="further targets would change that draw"):
        pipeline.generate(photos, tmp_path / "grown", generator=made[0], **options)


def test_a_share_is_of_whole_sources_and_holds_for_later_commands(made, tmp_path):
    photos, out = add_photos(tmp_path / "in", range(40)), tmp_path / "out"
    counts = pipeline.generate(photos, out, generator=made[0][0], victims=made[1], score_share=0.25)
    scored = {row["source_id"] for row in table(out, "transfers")}
    assert 3 < len(scored) < 20 and counts["transfers"] == 3 * len(scored)
    assert pipeline.evaluate(out, defences="none,bits4")["transfers"] == 6 * len(scored)
    assert pipeline.evaluate(out, defences="none,bits4", score_share=1)["transfers"] == 6 * 40
    assert pipeline.verify(out) == []


def test_small_folders_share_files_and_a_broken_one_stops_no_other(made, tmp_path):
    for number in range(30):
        write(tmp_path / f"in/place{number}/a.png", encoded(photo(number)))
    broken, options = write(tmp_path / "in/place7/a.json", "{"), {"generator": made[0][2], "victims": "none"}
    with pytest.raises(cgnc.errors.JobError, match=r"place7/a\.json cannot be read(.|\n)*29 samples"):
        pipeline.generate(tmp_path / "in", tmp_path / "out", **options)
    broken.unlink()
    assert pipeline.generate(tmp_path / "in", tmp_path / "out", **options)["samples"] == 30
    assert len(list((tmp_path / "out/samples").iterdir())) == 3 and pipeline.verify(tmp_path / "out") == []
    moved = (tmp_path / "in").rename(tmp_path / "moved")
    assert pipeline.generate(moved, tmp_path / "out", **options)["samples"] == 30


def test_a_larger_budget_trains_only_the_rest_into_new_files(inputs, tmp_path):
    options = {"surrogates": RESNET, "victims": "none", "size": 32, "targets": "fig", "recipe": {"batch": 2}}
    pipeline.run(inputs / "shards", tmp_path, steps=2, **options)
    before, first = files(tmp_path), cgnc.load(tmp_path).hash
    assert (
        pipeline.train(
            inputs / "shards",
            tmp_path / "train",
            steps=6,
            split="train",
            dry_run=True,
            **{key: options[key] for key in options.keys() - {"victims"}},
        )["budget"]
        == "4 steps"
    )
    done = pipeline.run(inputs / "shards", tmp_path, steps=6, **options)
    longer = cgnc.load(tmp_path)
    assert done["train"]["generator"] == str(tmp_path / "train/generator.longer1.safetensors")
    assert (longer.description.recipe["continues"], done["train"]["steps"], done["train"]["views"]) == (first, 6, 12)
    assert longer.hash != first and before.items() <= files(tmp_path).items()
    assert list(pipeline.describe(tmp_path)) == [
        "train/generator.longer1.safetensors",
        "finetune.longer1/generators/952.safetensors",
    ]
    assert pipeline.sql(tmp_path, "SELECT addition FROM generators ORDER BY 1")["addition"].to_pylist() == [0, 0, 1, 1]
    with pytest.raises(InputError, match="steps: was 2, now 4"):
        pipeline.run(inputs / "shards", tmp_path, steps=4, **options)

    tuning = {"generator": tmp_path / "train", "recipe": {"batch": 2}}
    for steps in (2, 5):
        pipeline.finetune(inputs / "shards", tmp_path / "tuned", steps=steps, **tuning)
    child = pipeline.load_generator(tmp_path / "tuned").description
    assert (child.parent, child.history[-1]["step"], child.recipe["steps"]) == (longer.hash, 5, 3)
