import csv
import io
import json
from collections import defaultdict
from pathlib import Path

import numpy as np
import pytest

import pipeline
from cgnc.errors import InputError
from pipeline.analysis import stats
from pipeline.analysis.formats import RATES, render
from tests.synthetic import NAMES, write_dataset


def grouped(rows, *keys):
    groups = defaultdict(list)
    for row in rows:
        groups[tuple(row[key] for key in keys)].append(row)
    return groups


def counted(rows):
    return [row for row in rows if row["clean_pred"] != row["target"]]


def mean(values):
    values = [value for value in values if value is not None]
    return np.mean(values) if values else None


def bootstrap(rows, column):
    """A 95% interval from resampling whole sources."""
    sums = np.array([(sum(row[column] for row in own), len(own)) for own in grouped(rows, "source_id").values()])
    draws = sums[np.random.default_rng(0).integers(len(sums), size=(4000, len(sums)))].sum(1)
    return np.quantile(draws[:, 0] / draws[:, 1], [0.025, 0.975])


@pytest.mark.parametrize("by", [["victim", "target"], ["label"], ["generator", "surrogate", "eps", "defence"]])
@pytest.mark.parametrize("options", [{}, {"only_correct": True}, {"exclude_already_target": False}])
def test_the_numbers_equal_an_independent_computation(known, by, options, monkeypatch):
    monkeypatch.setattr(stats, "_FILES_AT_ONCE", 1)
    folder, rows = known
    kept = [r for r in rows if r["clean_pred"] == r["label"] or "only_correct" not in options]
    groups = grouped(kept, *by, "is_surrogate")
    result = pipeline.stats(folder, by=by, **options).to_pylist()
    assert len(result) == len(groups)
    for row in result:
        every = groups[tuple(row[key] for key in [*by, "is_surrogate"])]
        own = every if "exclude_already_target" in options else counted(every)
        expected = {
            "samples": len(own),
            "sources": len(grouped(own, "source_id")),
            "labelled": sum(r["label"] is not None for r in every),
            "already_target": len(every) - len(counted(every)),
            "success": mean(r["adv_pred"] == r["target"] for r in own),
            "top5": mean(r["target_rank"] and r["target_rank"] <= 5 for r in own),
            "fooling": mean(r["adv_pred"] != r["clean_pred"] for r in own),
            "clean_accuracy": mean(r["clean_pred"] == r["label"] for r in every if r["label"] is not None),
        }
        assert {key: row[key] for key in expected} == pytest.approx(expected)


def test_the_interval_respects_that_samples_share_sources(known):
    folder, rows = known
    black, white = pipeline.stats(folder, by="none").to_pylist()
    assert (black["is_surrogate"], white["is_surrogate"]) == (False, True)
    assert [black["low"], black["high"]] == pytest.approx(
        bootstrap([r for r in counted(rows) if not r["is_surrogate"]], "success"), abs=0.01
    )
    assert black["high"] - black["low"] > 1.3 * 2 * 1.96 * np.sqrt(
        black["success"] * (1 - black["success"]) / black["samples"]
    )


def test_a_paired_difference_takes_only_shared_pairs(known, tmp_path):
    rows = [
        row
        for row in counted(known[1])
        if not row["is_surrogate"] and (row["generator"] == "base" or int(row["source_id"]) < 45)
    ]
    pairs = [(*own,) for own in grouped(rows, "source_id", "target", "victim").values() if len(own) == 2]
    gains = [base | {"gain": mft["success"] - base["success"]} for base, mft in pairs]
    sources = len(grouped(gains, "source_id"))
    write_dataset(tmp_path / "both", NAMES, rows)
    for (name,), own in grouped(rows, "generator").items():
        write_dataset(tmp_path / name, NAMES, own)
    for datasets, compare in (
        (tmp_path / "both", "generator"),
        (tmp_path / "both", "kind"),
        ([tmp_path / "base", tmp_path / "mft"], "dataset"),
    ):
        (row,) = pipeline.stats(datasets, by="none", compare=compare).to_pylist()
        assert (row["first"], row["second"], row["pairs"], row["sources"]) == ("base", "mft", len(pairs), sources)
        assert row["difference"] == pytest.approx(mean(gain["gain"] for gain in gains))
        assert [row["low"], row["high"]] == pytest.approx(bootstrap(gains, "gain"), abs=0.01)
    assert pipeline.stats([tmp_path / "base", tmp_path / "mft"], by="none")["dataset"].to_pylist() == ["base", "mft"]


def test_datasets_come_in_the_order_given_and_unpaired_victims_are_named(known, tmp_path, capsys):
    rows = [row for row in known[1] if not row["is_surrogate"]]
    weak = [row | {"eps": 8, "success": False} for row in rows if row["victim"] == "black"]
    both = [write_dataset(tmp_path / "eps8", NAMES, weak), write_dataset(tmp_path / "eps16", NAMES, rows)]
    assert pipeline.stats(both, by="none").select(["dataset", "eps"]).to_pydict() == {
        "dataset": ["eps8", "eps16"],
        "eps": [8, 16],
    }
    (forward,), (backward,) = (
        pipeline.stats(one, by="none", compare="dataset").to_pylist() for one in (both, both[::-1])
    )
    assert (forward["first"], backward["first"]) == ("eps8", "eps16")
    assert forward["difference"] == pytest.approx(-backward["difference"]) and forward["difference"] > 0.3
    assert "labels_only" in capsys.readouterr().err
    assert pipeline.stats(both[::-1], by="none", compare="eps")["first"].to_pylist() == [8]


def test_an_attack_that_changes_no_prediction_has_no_success_and_four_classes_no_top5(known, tmp_path):
    rows = [row | {"adv_pred": row["clean_pred"], "success": row["clean_pred"] == row["target"]} for row in known[1]]
    table = pipeline.stats(write_dataset(tmp_path, NAMES[:4], rows), by="victim").to_pydict()
    assert (table["success"], table["top5"]) == ([0] * 3, [None] * 3)
    assert sum(table["already_target"]) == sum(row["success"] for row in rows) > 0


def test_the_report_calls_a_stuck_generator_inconclusive_and_a_working_one_not(known, tmp_path):
    stuck = write_dataset(tmp_path / "stuck", NAMES, [row | {"success": False} for row in known[1]])
    pages = [Path(pipeline.report(one, tmp_path / f"{one.name}.html")).read_text() for one in (stuck, known[0])]
    assert ["does not show that a victim is robust" in page for page in pages] == [True, False]
    assert "<b>0.0%</b>" not in pages[0]


def test_class_names_stay_text_in_every_format(known):
    table = pipeline.stats(known[0], by="target")
    assert {row["target_name"] for row in json.loads(render(table, "json"))} == set(NAMES[1:3])
    assert {row["target_name"] for row in csv.DictReader(io.StringIO(render(table, "csv")))} == {
        f"'{NAMES[1]}",
        NAMES[2],
    }
    assert r"\<img" in render(table, "markdown") and r"=cmd\|" in render(table, "markdown")
    assert r"\textbackslash{}input\{x\}\_50\%" in render(table, "latex", RATES)
    query = "SELECT DISTINCT name FROM transfers JOIN classes ON class = target ORDER BY class"
    assert pipeline.sql(known[0], query)["name"].to_pylist() == NAMES[1:3]


def test_sql_has_no_images_and_fetches_no_extension(dataset):
    assert pipeline.sql(
        dataset, "SELECT DISTINCT eps, kind FROM samples JOIN generators USING (generator) ORDER BY 2"
    ).to_pylist() == [
        {"eps": 16, "kind": "base"},
        {"eps": 16, "kind": "mft"},
    ]
    settings = pipeline.sql(dataset, "SELECT value FROM duckdb_settings() WHERE name LIKE 'auto%known_extensions'")
    assert settings["value"].to_pylist() == ["false"] * 2
    with pytest.raises(InputError, match="image"):
        pipeline.sql(dataset, "SELECT image FROM samples")
