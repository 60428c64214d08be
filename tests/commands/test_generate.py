import io
import json
import shutil
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest.mock import Mock

import duckdb
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import timm
import torch
from hypothesis import given
from hypothesis import strategies as st
from torchvision.transforms.functional import normalize

import pipeline
from cgnc.classifiers.defences import defend
from cgnc.errors import InputError, JobError
from pipeline.dataset.files import writer_options
from pipeline.dataset.layout import Dataset
from pipeline.generation.attacks import choose_attacks
from pipeline.generation.sampling import Sampler
from pipeline.generation.targets import draw_targets
from pipeline.generation.units import MAX_UNIT_BYTES, cut
from pipeline.io import storage
from pipeline.io.options import configure
from schemas.configs import GenerateConfig
from tests.support import (
    RESNET,
    contents,
    encoded,
    label_of,
    photo,
    pixels,
    same_rows,
    table,
    tar_bytes,
    write,
    write_shards,
)
from tests.untrained import TARGETS, random_generator


def plain_timm(name, images):
    model = timm.create_model(name, pretrained=True).eval()
    config = model.pretrained_cfg
    resized = torch.nn.functional.interpolate(
        images / 255, config["input_size"][1:], mode=config["interpolation"], antialias=True
    )
    with torch.no_grad():
        return model(normalize(resized, config["mean"], config["std"]))


def stacked(rows):
    return torch.from_numpy(np.stack([pixels(row["image"]) for row in rows])).permute(0, 3, 1, 2)


def test_every_sample_is_within_eps_of_its_stored_source(dataset):
    sources = {row["source_id"]: pixels(row["image"]).astype(int) for row in table(dataset, "sources")}
    samples = table(dataset, "samples")
    assert len(samples) == 10 * 4 - 2
    for row in samples:
        change = pixels(row["image"]) - sources[row["source_id"]]
        assert 0 < np.abs(change).max() == row["linf"] <= row["eps"] == 16
        assert row["psnr"] == pytest.approx(10 * np.log10(255**2 / np.mean(change**2)), abs=1e-3)


def test_labels_are_the_inputs_and_never_a_target(dataset):
    sources = {row["source_id"]: row for row in table(dataset, "sources")}
    assert {(r["shard"], r["key"]): r["label"] for r in sources.values()} == {
        (f"0{n // 5}.tar", str(n)): label_of(n) for n in range(10)
    }
    for row in table(dataset, "samples") + table(dataset, "transfers"):
        assert row["target"] != row["label"] == sources[row["source_id"]]["label"]


@pytest.mark.parametrize("victim", [RESNET, "resnet18.a1_in1k"])
def test_plain_timm_on_the_stored_pixels_gives_the_stored_predictions(dataset, victim):
    sources, samples = table(dataset, "sources"), table(dataset, "samples")
    clean = dict(zip([row["source_id"] for row in sources], plain_timm(victim, stacked(sources)).argmax(1).tolist()))
    transfers = [row for row in table(dataset, "transfers") if row["victim"] == victim]
    assert [row["sample_id"] for row in transfers] == [row["sample_id"] for row in samples]
    for row, logits in zip(transfers, plain_timm(victim, stacked(samples))):
        assert (row["clean_pred"], row["adv_pred"]) == (clean[row["source_id"]], logits.argmax())
        assert row["target_prob"] == pytest.approx(logits.softmax(0)[row["target"]].item(), rel=1e-3)
        assert abs(row["target_rank"] - 1 - (logits > logits[row["target"]]).sum()) <= 1
        assert (row["success"], row["is_surrogate"]) == (row["adv_pred"] == row["target"], victim == RESNET)


def test_plain_duckdb_reads_every_table_and_the_manifest_counts_them(dataset, tmp_path):
    copy = shutil.copytree(dataset, tmp_path / "copy")
    counts = {
        name: duckdb.sql(f"SELECT count(*) FROM '{copy}/{name}/*.parquet'").fetchall()[0][0] for name in contents(copy)
    }
    assert counts == json.loads((copy / "manifest.json").read_text())["counts"]
    assert counts == {"sources": 10, "samples": 38, "transfers": 76, "skipped": 0}


@pytest.mark.slow
def test_s3_with_two_workers_and_a_failing_server_gives_the_same_dataset(dataset, options, bucket, proxy):
    shards = write_shards(f"{bucket}/in")
    proxy.faults += [("GET", "00.tar", "error")] * 7 + [("GET", "01.tar", "cut")] * 2
    proxy.faults += [
        ("PUT", "samples/e", "error"),
        ("PUT", "-00000.parquet", "cut"),
        ("PUT", "-00001.parquet", "lost reply"),
    ]
    proxy.faults += [("PUT", "-00002.parquet", "error")] * 7 + [("GET", "samples", "error")]
    pipeline.generate(shards, f"{bucket}/out", workers=2, **options)
    assert not proxy.faults
    assert same_rows(contents(f"{bucket}/out"), contents(dataset))
    assert pipeline.verify(f"{bucket}/out") == []
    pipeline.report(f"{bucket}/out")
    assert not any(
        b"test-secret-key" in storage.read(f"{bucket}/out/{name}")
        for name in ("manifest.json", "README.md", "report.html")
    )

    assert pipeline.stats(f"{bucket}/out") == pipeline.stats(dataset)
    assert pipeline.sql(f"{bucket}/out", "FROM samples JOIN sources USING (source_id)").num_rows == 38


def test_a_query_on_s3_reads_no_image_bytes(dataset, bucket, proxy):
    for path in dataset.rglob("*.*"):
        if path.is_file() and path.parent.name != "samples":
            write(f"{bucket}/{path.relative_to(dataset)}", path.read_bytes())
    rows = pq.ParquetFile(min((dataset / "samples").glob("*-*"))).read()
    large, schema = io.BytesIO(), rows.schema
    pq.write_table(pa.concat_tables([rows] * 200), large, row_group_size=100, **writer_options(schema))
    write(f"{bucket}/samples/large.parquet", large.getvalue())
    proxy.bytes_sent = 0
    assert pipeline.sql(bucket, "FROM samples").num_rows == 200 * len(rows)
    assert 0 < proxy.bytes_sent < len(large.getvalue()) / 20


def test_a_rerun_does_only_what_is_missing_and_new_shards_extend(in_process, dataset, inputs, options, tmp_path):
    copy, shards = (
        shutil.copytree(dataset, tmp_path / "copy"),
        shutil.copytree(inputs / "shards", tmp_path / "in", copy_function=shutil.copy),
    )
    lost = [min((copy / name).glob("*-*.parquet")) for name in ("samples", "transfers")] + [
        max((copy / "transfers").glob("*-*"))
    ]
    kept = {path: path.stat().st_mtime_ns for path in copy.rglob("*.parquet") if path not in lost}
    for path in lost:
        path.unlink()
    assert pipeline.generate(write_shards(shards, 1, first=2), copy, **options)["sources"] == 15
    assert {path: path.stat().st_mtime_ns for path in kept} == kept
    assert all(path.read_bytes() == (dataset / path.relative_to(copy)).read_bytes() for path in lost)
    assert pipeline.verify(copy) == []


def test_other_settings_victims_or_contents_are_refused(dataset, inputs, options, tmp_path):
    for change, message in [
        ({"seed": 8}, "seed: was 0, now 8"),
        ({"size": 48}, "size: was 64, now 48"),
        ({"precision": "bf16"}, 'precision: was "fp32", now "bf16"'),
    ]:
        with pytest.raises(InputError, match=message):
            pipeline.generate(inputs / "shards", dataset, **options | change)
    write(tmp_path / "00.tar", tar_bytes({"0.png": encoded(photo(0)), "1.png": encoded(photo(9))}))
    with pytest.raises(InputError, match=r"other contents of 00\.tar"):
        pipeline.generate(tmp_path, dataset, **options)


@pytest.mark.slow
def test_a_broken_shard_is_named_and_other_work_is_kept(embedded, inputs, tmp_path, capsys):
    shards, options = write_shards(tmp_path / "in"), {"generator": inputs / "child.safetensors", "victims": "none"}
    write(tmp_path / "in/02.tar", tar_bytes({"good.png": encoded(photo()), "bad.jpg": b"<html>"}))
    whole = (tmp_path / "in/00.tar").read_bytes()
    write(tmp_path / "in/00.tar", whole[: len(whole) // 2])
    with pytest.raises(JobError, match=r"00\.tar is cut short"):
        pipeline.generate(shards, tmp_path / "out", **options)
    assert {row["shard"] for row in table(tmp_path / "out", "sources")} == {"01.tar", "02.tar"}
    assert pipeline.status(tmp_path / "out")[0]["state"] == "failed"
    copy = shutil.copytree(tmp_path / "out", tmp_path / "copy", ignore=shutil.ignore_patterns(".*"))
    pipeline.evaluate(copy, victims=RESNET)
    assert not json.loads((copy / "manifest.json").read_text())["complete"]
    for ask in (pipeline.stats, pipeline.report, lambda dataset: pipeline.export(dataset, tmp_path / "shards")):
        capsys.readouterr()
        ask(copy)
        assert "is incomplete. It lacks samples of 00.tar" in capsys.readouterr().err
    assert "lacks samples of 00.tar" in (copy / "report.html").read_text()
    write(tmp_path / "in/00.tar", whole)
    assert pipeline.generate(shards, tmp_path / "out", **options) | {"dataset": 0} == {
        "dataset": 0,
        "sources": 11,
        "samples": 11,
        "skipped": 1,
        "transfers": 0,
    }
    assert [(row["key"], row["reason"][:12]) for row in table(tmp_path / "out", "skipped")] == [("bad", "not an image")]
    assert pipeline.verify(tmp_path / "out") == []


def test_a_run_that_skips_most_images_fails(in_process, inputs, tmp_path):
    write(tmp_path / "in/a.tar", tar_bytes({f"{n}.jpg": b"" for n in range(3)} | {"good.png": encoded(photo())}))
    with pytest.raises(JobError, match="3 of 4 images could not be read"):
        pipeline.generate(tmp_path / "in", tmp_path / "out", generator=inputs / "child.safetensors", victims="none")


def test_a_per_image_method_writes_the_same_dataset_under_a_limit(in_process, inputs, tmp_path):
    options = {"method": "mim", "surrogates": RESNET, "victims": RESNET, "size": 64, "iterations": 2, "eps": 3}
    pipeline.generate(inputs / "shards", tmp_path, limit=6, targets_per_image=1, **options)
    assert [(row["linf"], row["generator"][:4]) for row in table(tmp_path, "samples")] == [(3, "mim-")] * 6
    assert all(row["is_surrogate"] for row in table(tmp_path, "transfers")) and pipeline.verify(tmp_path) == []


def test_evaluate_adds_only_the_missing_pairs(dataset, tmp_path):
    copy = shutil.copytree(dataset, tmp_path / "copy", ignore=shutil.ignore_patterns(".*"))
    options = {"victims": RESNET, "defences": "none,jpeg50"}
    assert pipeline.evaluate(copy, dry_run=True, **options)["files to write"] == 6
    assert pipeline.evaluate(copy, **options)["transfers"] == 3 * 38
    assert pipeline.evaluate(copy, dry_run=True, **options)["files to write"] == 0
    sources, defended = table(copy, "sources"), [row for row in table(copy, "transfers") if row["defence"] == "jpeg50"]
    clean, adversarial = (
        plain_timm(RESNET, defend("jpeg50", stacked(rows), [0] * 38)).argmax(1).tolist()
        for rows in (sources, table(copy, "samples"))
    )
    assert [row["adv_pred"] for row in defended] == adversarial
    assert {row["source_id"]: row["clean_pred"] for row in defended} == dict(
        zip([row["source_id"] for row in sources], clean)
    )
    assert pipeline.verify(copy) == []


def test_a_sampler_loads_each_generator_once_for_all_its_units(dataset, options):
    attacks, stored = choose_attacks(configure(GenerateConfig, options)), Dataset.open(dataset)
    loaders, made = {name: Mock(wraps=load) for name, load in attacks.loaders.items()}, []
    with ThreadPoolExecutor(2) as pool:
        sampler = Sampler(stored.plan, loaders, pool)
        for name in stored.names("sources"):
            sources = Path(stored.file("sources", name))
            made += [one for chunk in sampler.chunks(0, sources, None) for one in chunk["sample_id"]]
    assert len(made) == 38 and [load.call_count for load in loaders.values()] == [1, 1]


def test_varied_samples_follow_from_the_seed_and_not_from_the_units(in_process, inputs, tmp_path):
    random_generator(32, options={"size": 32, "varied": True}).save(file := tmp_path / "varied.safetensors")

    def made(name, **options):
        pipeline.generate(inputs / "shards", tmp_path / name, generator=file, victims="none", **options)
        return stacked(table(tmp_path / name, "samples")).int()

    first = made("first")
    assert (first - made("small units", unit_samples=3)).abs().max() <= 1 < (first - made("other", seed=1)).abs().max()


def test_a_dry_run_plans_and_writes_nothing(inputs, options, tmp_path):
    plan = pipeline.generate(inputs / "shards", tmp_path / "out", dry_run=True, **options | {"victims": "none"})
    assert (plan["shards"], plan["samples, about"], plan["units, about"]) == (2, 40, 6)
    assert not (tmp_path / "out").exists()


def test_an_impossible_request_fails_at_once(embedded, inputs, tmp_path):
    with pytest.raises(InputError, match="can never start"):
        pipeline.train(inputs / "shards", tmp_path, surrogates=RESNET, workers=4096, recipe={"batch": 4096})


@given(st.integers(1, 30), st.integers(1, 30), st.none() | st.integers(0, 30), st.integers(0, 10**6))
def test_drawn_targets_are_distinct_and_never_the_label(count, wanted, label, position):
    drawn = draw_targets(list(range(count)), wanted, label, "seed", position)
    assert label not in drawn and len(set(drawn)) == len(drawn) == min(wanted, count - (label in range(count)))


def test_drawn_targets_are_balanced_and_follow_no_period():
    drawn = [draw_targets(list(range(200)), 8, None, "seed", position) for position in range(100)]
    assert set(Counter(target for targets in drawn for target in targets).values()) == {4}
    assert drawn[0] != drawn[25] and draw_targets(list(TARGETS), None, 150, "seed", 0) == [426, 843]


@given(st.lists(st.integers(0, MAX_UNIT_BYTES), max_size=40), st.integers(1, 9))
def test_units_cover_a_shard_and_are_bounded(sizes, per_unit):
    counts, rest = cut(sizes, per_unit), iter(sizes)
    assert sum(counts) == len(sizes)
    assert all(0 < count <= per_unit and sum(next(rest) for _ in range(count)) <= MAX_UNIT_BYTES for count in counts)


def test_several_bounds_give_the_rows_of_each_alone(in_process, inputs, tmp_path):
    options = {"generator": inputs / "parent.safetensors", "victims": "none", "targets_per_image": 1}
    for name, eps in {"both": "16,4", "4": 4, "16": None}.items():
        pipeline.generate(inputs / "shards", tmp_path / name, eps=eps, **options)
    apart = table(tmp_path / "4", "samples") + table(tmp_path / "16", "samples")
    assert table(tmp_path / "both", "samples") == sorted(apart, key=lambda row: row["sample_id"])
    assert pipeline.verify(tmp_path / "both") == [] and len(pipeline.sql(tmp_path / "both", "FROM generators")) == 1


def test_refining_fools_the_surrogate_within_the_bound_whatever_the_units(in_process, inputs, tmp_path):
    small = write(tmp_path / "small.toml", f'model = "{RESNET}"\nsize = 64')
    options = {"generator": inputs / "parent.safetensors", "victims": small, "limit": 3, "targets": 426}
    pipeline.generate(inputs / "shards", tmp_path / "plain", **options)
    for name, unit_samples in {"refined": 8, "again": 1}.items():
        pipeline.generate(
            inputs / "shards", tmp_path / name, refine=15, surrogates=small, unit_samples=unit_samples, **options
        )
    plain, refined = (table(tmp_path / name, "transfers") for name in ("plain", "refined"))
    assert all(row["success"] and row["is_surrogate"] for row in refined) and not any(row["success"] for row in plain)
    assert {row["sample_id"] for row in plain}.isdisjoint(row["sample_id"] for row in refined)
    assert table(tmp_path / "refined", "samples") == table(tmp_path / "again", "samples")
    assert pipeline.verify(tmp_path / "refined") == []
