"""`verify`: check a dataset's files, counts, joins and bound against what it says of itself."""

import tempfile
from collections import Counter, defaultdict
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from os import cpu_count
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from pipeline.dataset import files
from pipeline.dataset.doubles import doubled_sources
from pipeline.dataset.identity import distortion, sample_id
from pipeline.dataset.layout import Dataset
from pipeline.dataset.names import EMPTY, samples_name, transfer_name, units_of
from pipeline.io import storage
from pipeline.io.console import first_few, with_progress_bar
from pipeline.sources.images import decode_stored
from schemas.manifest import Scoring
from schemas.tables import ALL_SCHEMAS, COPIED_TO_TRANSFERS

_FAULTS_PER_UNIT = 10


def verify(dataset: storage.Location) -> list[str]:
    """Every fault found, each as a sentence that names its file. An empty list means that the dataset is sound."""
    opened = Dataset.open(dataset)
    scorings, parts = opened.scored(), range(len(opened.plan.all_parts()))
    units: dict[str, Counter[str]] = defaultdict(Counter)
    for shard in opened.shards():
        for unit, images in zip(units_of(shard), shard.units):
            units[unit][shard.name] += images
    samples = {samples_name(unit, part) for unit in units for part in parts}
    present = {table: set(opened.names(table)) for table in opened.tables}
    scores = {transfer_name(name, one) for name in samples for one in scorings}
    by_table = {"samples": samples, "transfers": scores, "detections": set(filter(opened.is_of_a_detector, scores))}
    faults = []
    for table in opened.tables:
        expected = by_table.get(table, set(units))
        faults += [
            f"{table}/{name}.parquet is no file of this dataset. If it is a copy, its rows count twice."
            for name in sorted(present[table] - expected)
        ]
        if table != "skipped":
            faults += [f"{table}/{name}.parquet is missing." for name in sorted(expected - present[table])]
        if not storage.exists(opened.file(table, EMPTY)):
            faults.append(f"{table}/{EMPTY}.parquet is missing.")

    totals: Counter[str] = Counter()
    with ThreadPoolExecutor(min(cpu_count() or 1, 8)) as pool:
        checks = pool.map(lambda unit: _UnitCheck(opened, unit, units[unit], present).run(scorings), units)
        for found, rows in with_progress_bar(checks, "verify", len(units)):
            faults += found
            totals += rows
    manifest = opened.manifest()
    if not manifest.get("complete"):
        gaps = " ".join(manifest.get("gaps") or ["Run generate, or evaluate, again."])
        faults.append(f"manifest.json does not say that the dataset is complete. {gaps}")
    with suppress(pa.ArrowException, OSError):  # A file that cannot be read is named above.
        faults += doubled_sources(opened)
    for table, count in (manifest.get("counts") or {}).items():
        if count != totals[table]:
            faults.append(f"manifest.json counts {count:,} rows in {table}, and its own files hold {totals[table]:,}.")
    return faults


class _UnitCheck:
    def __init__(self, dataset: Dataset, unit: str, images: Counter[str], present: dict[str, set[str]]) -> None:
        """`images` has how many it takes from each shard."""
        self.dataset, self.unit, self.images, self.present = dataset, unit, images, present
        self.generators = {generator.name: generator for generator in dataset.plan.generators}
        self.faults: list[str] = []
        self.rows: Counter[str] = Counter()

    def run(self, scorings: list[Scoring]) -> tuple[list[str], Counter[str]]:
        sources = {row["source_id"]: row for row in self._read("sources", self.unit)}
        skipped = list(self._read("skipped", self.unit))
        if self.unit in self.present["sources"] and len(sources) + len(skipped) != self.images.total():
            self.faults.append(
                f"sources/{self.unit}.parquet and skipped hold {len(sources) + len(skipped)} "
                f"of {self.images.total()} images of {first_few(list(self.images), 3)}."
            )
        for part in range(len(self.dataset.plan.all_parts())):
            self._check_part(part, sources, scorings)
        more = len(self.faults) - _FAULTS_PER_UNIT
        return self.faults[:_FAULTS_PER_UNIT] + [f"Unit {self.unit} has {more} more faults."] * (more > 0), self.rows

    def _check_part(self, part: int, sources: dict[str, dict[str, Any]], scorings: list[Scoring]) -> None:
        file, samples = samples_name(self.unit, part), []
        attacks = {(name, eps, one) for name, eps, targets in self.dataset.plan.all_parts()[part] for one in targets}
        for row in self._read("samples", file):
            samples.append({name: row[name] for name in COPIED_TO_TRANSFERS})
            fault = self._sample_fault(row, sources.get(row["source_id"])) if sources else None
            if fault or (row["generator"], row["eps"], row["target"]) not in attacks:
                self.faults.append(
                    f"samples/{file}.parquet: sample {row['sample_id']} {fault or 'is not of its part'}."
                )
        if len({row["sample_id"] for row in samples}) < len(samples):
            self.faults.append(f"samples/{file}.parquet has a sample twice.")
        for scoring in scorings:
            transfers = list(self._read("transfers", name := transfer_name(file, scoring)))
            covered = Counter(tuple(row.values()) for row in samples if scoring.covers(row["source_id"]))
            scored = Counter(tuple(row[key] for key in COPIED_TO_TRANSFERS) for row in transfers)
            if samples and transfers and scored != covered:
                self.faults.append(f"transfers/{name}.parquet does not have one matching row for each sample.")
            detections = [row["sample_id"] for row in self._read("detections", name)]
            if detections and transfers and detections != [row["sample_id"] for row in transfers]:
                self.faults.append(f"detections/{name}.parquet does not have one matching row for each sample.")
            if any(bool(row["success"]) != (row["adv_pred"] == row["target"]) for row in transfers):
                self.faults.append(f"transfers/{name}.parquet has a success that its prediction contradicts.")

    def _sample_fault(self, row: dict[str, Any], source: dict[str, Any] | None) -> str | None:
        generator = self.generators.get(row["generator"])
        if source is None or generator is None:
            return "has no source" if source is None else "has a generator that the manifest lacks"
        if row["label"] != source["label"] or row["label"] == row["target"]:
            return "has another label than its source, or its own label as target"
        if row["sample_id"] != sample_id(row["source_id"], generator.hash, row["target"], row["eps"]):
            return "has an id that does not follow from its columns"
        try:
            linf, psnr = distortion(decode_stored(source["image"]["bytes"]), decode_stored(row["image"]["bytes"]))
        except (OSError, ValueError) as error:
            return f"or its source cannot be decoded ({error})"
        if linf > row["eps"]:
            return f"differs from its source by {linf}, past its eps of {row['eps']}"
        if linf != row["linf"] or abs(psnr - row["psnr"]) > 1e-3:
            return "has other pixels than its linf and psnr describe"
        return None

    def _read(self, table: str, name: str) -> Iterator[dict[str, Any]]:
        if name not in self.present.get(table, ()):
            return
        with tempfile.TemporaryDirectory(prefix="cgnc-") as folder:
            path = storage.local_copy(self.dataset.file(table, name), Path(folder, table))
            digest = files.RowDigest()
            try:
                for rows in files.batches(path, 100 if "image" in ALL_SCHEMAS[table].names else 10_000):
                    digest.update(rows)
                    self.rows[table] += len(rows)
                    yield from rows.to_pylist()
                if (pq.read_metadata(path).metadata or {}).get(files.DIGEST.encode()) != str(digest).encode():
                    self.faults.insert(
                        0, f"{table}/{name}.parquet was changed after it was written: its digest differs."
                    )
            except (pa.ArrowException, OSError) as error:
                self.faults.append(f"{table}/{name}.parquet cannot be read: {error}")
