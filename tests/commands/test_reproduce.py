import pytest

import pipeline
from cgnc.errors import InputError
from pipeline.reproduction import plan
from tests.support import RESNET, write

TABLES = ["multi-target", "single-target", "robust", "ablation", "defences", "cross-domain", "class-count"]


@pytest.mark.parametrize("name", TABLES)
def test_a_dry_run_lists_methods_models_and_cost(name, inputs, tmp_path):
    result = pipeline.reproduce(
        name, tmp_path / "out", data=inputs / "shards", eval_data=inputs / "shards", budget=0.5, dry_run=True
    )
    views = {(row["method"], row["targets"]): row["training_views"] for row in result.table.to_pylist()}
    assert name == "single-target" or views["CGNC", "N8"] == pytest.approx(0.5 * 38.4e6, rel=0.01)
    assert any("50% of its training" in note for note in result.notes) and not (tmp_path / "out").exists()
    table = plan.table_named(name, None)
    assert all(len(row.published) in (0, len(table.victims) * len(table.defences)) for row in table.rows)


@pytest.mark.slow
def test_minutes_give_each_method_the_same_time_on_one_trainer(embedded, inputs, tmp_path):
    small = str(write(tmp_path / "small.toml", f'model = "{RESNET}"\nsize = 32'))
    options = {"data": inputs / "shards", "eval_data": inputs / "shards", "surrogates": small, "victims": small}
    options |= {"minutes": 0.05, "methods": "after DGTA-PI", "targets": "fig,swing", "limit": 2}
    (row,) = pipeline.reproduce("single-target", tmp_path, **options).table.to_pylist()
    halves = [pipeline.load_generator(folder).description for folder in (tmp_path / "train").iterdir()]
    assert sorted(own.names for own in halves) == [["fig"], ["swing"]]
    assert [own.recipe["seconds"] for own in halves] == [1.5, 1.5] and row["training_seconds"] >= 3
    assert row["samples"] == 4 and row["seconds_per_sample"] > 0
    with pytest.raises(InputError, match="not both"):
        pipeline.reproduce("single-target", tmp_path, budget=0.5, **options)


@pytest.mark.slow
def test_a_table_runs_end_to_end_and_names_its_gaps(in_process, inputs, tmp_path):
    options = {"data": inputs / "shards", "eval_data": inputs / "shards", "surrogates": RESNET, "size": 32, "limit": 2}
    options |= {"budget": 1e-6, "methods": "cgnc", "targets": "fig", "victims": ["vgg16.tv_in1k", "R50-SIN"]}
    result = pipeline.reproduce("defences", tmp_path, **options)
    cells = {(row["method"], row["victim"], row["defence"]): row for row in result.table.to_pylist()}
    assert len(cells) == 2 * 10 and cells["CGNC", "VGG-16", "jpeg75"]["published"] == pytest.approx(0.553)
    assert (cells["CGNC", "VGG-16", "jpeg75"]["samples"], cells["CGNC", "R50-SIN", "jpeg75"]["published"]) == (2, None)
    assert cells["CGNC", "R50-SIN", "none"]["success"] is None
    notes = " ".join(result.notes)
    assert all(part in notes for part in ("Gap: R50-SIN", "Another surrogate", "Not at the paper's scale", "2 photos"))
    assert pipeline.reproduce("defences", tmp_path, **options) == result
    with pytest.raises(InputError, match="no row 'mim'"):
        pipeline.reproduce("defences", tmp_path, **options | {"methods": "MIM"})
