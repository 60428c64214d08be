"""A dataset whose transfers are given, so that its statistics are known."""

from collections import defaultdict

import pyarrow as pa
import pyarrow.parquet as pq

from pipeline.dataset.layout import Dataset
from pipeline.dataset.names import transfer_name
from schemas.manifest import GeneratorRecord, Plan, Scoring

NAMES = ["plain", "=cmd|'/c calc'!A0", r"<img src=x onerror=alert(1)> \input{x}_50% '); DROP TABLE t;--", "other"]
NAMES += ["fifth", "sixth"]


def begin_dataset(folder, names, eps=16):
    records = [
        GeneratorRecord(name=kind, hash=kind, kind=kind, targets=[1, 2], eps=eps, surrogates={"white": None})
        for kind in ("base", "mft")
    ]
    dataset = Dataset(folder)
    dataset.begin(Plan(settings={"size": 32}, class_names=names, generators=records), [], [])
    return dataset


def write_dataset(folder, names, rows):
    dataset, files = begin_dataset(folder, names, rows[0]["eps"]), defaultdict(list)
    for row in rows:
        files[transfer_name(f"{int(row['source_id']) % 3}-00000", Scoring(row["victim"], row["defence"]))].append(row)
    for name, own in files.items():
        pq.write_table(pa.Table.from_pylist(own, dataset.schema("transfers")), dataset.file("transfers", name))
    dataset.summarise()
    return folder
