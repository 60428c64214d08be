"""`stats` and `report` on 50 million transfer rows, in the files that `generate` would write for them."""

import tempfile
import time
from pathlib import Path

import duckdb
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks.commands import cgnc
from cgnc.classes import imagenet
from pipeline.dataset.files import writer_options
from pipeline.dataset.layout import Dataset
from pipeline.dataset.names import transfer_name
from pipeline.io.hashing import short_hash
from schemas.configs import GenerateConfig
from schemas.manifest import GeneratorRecord, Plan, Scoring

ROWS = 50_000_000
VICTIMS = ["a", "b", "c", "d"]


def random_ids(draw, count):
    return pa.array(np.frombuffer(draw.bytes(16 * count).hex().encode(), "S32")).cast(pa.string())


def write(dataset):
    targets, per_unit, draw = imagenet().select("N8"), GenerateConfig().unit_samples, np.random.default_rng(0)
    record = GeneratorRecord(name="fast", hash="0", kind="base", targets=targets, eps=16, surrogates={"a": None})
    dataset.begin(Plan(settings={"size": 224}, class_names=imagenet().names, generators=[record]), [], [])
    schema, source = dataset.schema("transfers"), np.arange(per_unit) // 8
    constant = {
        name: pa.repeat(value, per_unit)
        for name, value in {"generator": "fast", "surrogate": "a", "eps": 16, "defence": "none"}.items()
    }
    for unit in range(-(-ROWS // (per_unit * len(VICTIMS)))):
        label, target = draw.integers(1000, size=per_unit // 8)[source], np.tile(targets, per_unit // 8)
        shared = {"sample_id": random_ids(draw, per_unit), "source_id": random_ids(draw, per_unit // 8).take(source)}
        for victim in VICTIMS:
            hit = draw.random(per_unit) < draw.random(per_unit // 8)[source]
            own = {
                "victim": pa.repeat(victim, per_unit),
                "is_surrogate": pa.repeat(victim == "a", per_unit),
                "success": hit,
            }
            own |= {
                "clean_pred": label,
                "adv_pred": np.where(hit, target, label),
                "target_prob": draw.random(per_unit, "f"),
            }
            own |= {"target_rank": np.where(hit, 1, draw.integers(2, 50, per_unit)), "label": label, "target": target}
            path = dataset.file("transfers", transfer_name(f"{short_hash(unit)}-00000", Scoring(victim, "none")))
            pq.write_table(pa.table(shared | constant | own, schema), path, **writer_options(schema))


def main():
    with tempfile.TemporaryDirectory() as folder:
        write(Dataset(folder))
        start = time.perf_counter()
        duckdb.sql(
            f"SELECT victim, target, avg(success::INT) FROM '{folder}/transfers/*.parquet' GROUP BY ALL"
        ).fetchall()
        print(f"plain DuckDB, means without intervals: {time.perf_counter() - start:.1f} s")
        for by in ("victim,target", "victim"):
            cost = cgnc("stats", folder, "--by", by, memory=True)
            print(f"stats --by {by}: {cost.seconds:.1f} s, {cost.gib:.2f} GiB", flush=True)
        cost = cgnc("report", folder)
        print(f"report: {cost.seconds:.1f} s, {Path(folder, 'report.html').stat().st_size / 1e6:.2f} MB, no gallery")
