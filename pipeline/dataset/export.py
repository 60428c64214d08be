"""`export`: samples as WebDataset shards or an image folder, shuffled, with their true labels."""

import itertools
import json
import random
import tempfile
from collections import Counter, defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from cgnc.errors import InputError
from pipeline import escaping, storage
from pipeline.dataset import files
from pipeline.dataset.identity import in_validation
from pipeline.dataset.layout import Dataset, short_hash, unit_of
from pipeline.progress import counted, say
from pipeline.settings import check_folder, claim_folder, configure
from pipeline.shard_writer import write_index, write_shards
from pipeline.sources.reader import Spool
from schemas.configs import ExportConfig

UNITS_AT_ONCE = 16
"""Units are taken in random order, and so many are shuffled together on local disk."""


def export(dataset: storage.Location, out: storage.Location, **options: Any) -> dict[str, Any]:
    """Image bytes are copied as they are. Samples without a label are left out: a target is never a label."""
    config = configure(ExportConfig, options)
    opened, url = Dataset.open(dataset), storage.absolute(out)
    units = opened.names("samples")
    transfers: dict[str, list[str]] = defaultdict(list)
    for name in opened.names("transfers") if config.min_fooled else ():
        transfers[unit_of(name)] += [name] * name.endswith("-none")
    settings = config.model_dump() | {"dataset": short_hash(opened.plan.settings, units, sorted(transfers.items()))}
    check_folder(url, settings)
    random.Random(config.seed).shuffle(units)
    selection = _Selection(opened, config, transfers)

    splits = []
    for split in ["train", "validation"] if config.validation else ["train"]:
        items = selection.items(units, split)
        if (first := next(items, None)) is None:
            why = (
                "no label, and training needs the true class"
                if selection.unlabelled
                else "failed the filters, or lies in the other split"
            )
            raise InputError(f"Nothing to export as {split}: every sample has {why}.")
        claim_folder(url, settings, empty=True)
        items = itertools.chain([first], items)
        if config.format == "wds":
            splits.append(write_shards(map(_member, items), url, split, config.shard_size))
        else:
            splits.append(
                {"name": split, "num_samples": _write_folder(items, storage.join(url, split), opened.plan.class_names)}
            )
    if config.format == "wds":
        write_index(url, splits)
    else:
        # Loaders number the folders that they find. timm's --class-map takes this file and keeps our numbers.
        folders = (_folder(label, opened.plan.class_names) for label in range(len(opened.plan.class_names)))
        storage.publish(storage.join(url, "class_map.txt"), "".join(f"{name}\n" for name in folders).encode())
    if selection.unlabelled:
        say(f"{selection.unlabelled:,} samples have no label, and were left out.")
    return {"folder": storage.redacted(url)} | {split["name"]: split["num_samples"] for split in splits}


class _Selection:
    def __init__(self, dataset: Dataset, config: ExportConfig, transfers: dict[str, list[str]]) -> None:
        self.dataset, self.config, self.transfers = dataset, config, transfers
        self.unlabelled = 0

    def items(self, units: list[str], split: str) -> Iterator[tuple[dict[str, Any], bytes]]:
        for start in counted(range(0, len(units), UNITS_AT_ONCE), f"export {split}"):
            spool, order = Spool(), []
            for unit in units[start : start + UNITS_AT_ONCE]:
                for copies, row in self._rows(unit, split):
                    spool.add("", "", None, row.pop("image")["bytes"])
                    order += [
                        (row | {"key": row.get("sample_id") or f"{row['source_id']}-{copy}"}, spool.entries[-1])
                        for copy in range(copies)
                    ]
            random.Random(f"{self.config.seed} {start}").shuffle(order)
            yield from ((row, spool.read(entry)) for row, entry in order)

    def _rows(self, unit: str, split: str) -> Iterator[tuple[int, dict[str, Any]]]:
        config, fooled = self.config, self._fooled(unit)
        for table, copies in {"samples": 1, "sources": config.clean}.items():
            with tempfile.TemporaryDirectory(prefix="cgnc-") as folder:
                path = files.local_copy(self.dataset.file(table, unit), Path(folder, table)) if copies else None
                for row in (row for rows in (files.batches(path, 100) if path else ()) for row in rows.to_pylist()):
                    if in_validation(row["source_id"], config.validation, config.seed) != (split == "validation"):
                        continue
                    if row["label"] is None:
                        self.unlabelled += table == "samples"
                    elif table == "sources" or fooled[row["sample_id"]] >= config.min_fooled:
                        yield copies, row

    def _fooled(self, unit: str) -> Counter[str]:
        fooled: Counter[str] = Counter()
        for name in self.transfers.get(unit, ()):
            content = pa.BufferReader(storage.read(self.dataset.file("transfers", name)))
            rows = pq.read_table(content, columns=["sample_id", "success", "is_surrogate"]).to_pylist()
            fooled.update(row["sample_id"] for row in rows if row["success"] and not row["is_surrogate"])
        return fooled


def _member(item: tuple[dict[str, Any], bytes]) -> dict[str, Any]:
    row, image = item
    about = {name: row.get(name) for name in ("label", "source_id", "sample_id", "generator", "eps")}
    # Not "target": loaders take a key of that name for the training label.
    about["attack_target"] = row.get("target")
    return {"__key__": row["key"], "webp": image, "cls": str(row["label"]).encode(), "json": json.dumps(about).encode()}


def _folder(label: int, names: list[str]) -> str:
    return f"{label:0{len(str(len(names) - 1))}d}_{escaping.file_name(names[label])}"


def _write_folder(items: Iterator[tuple[dict[str, Any], bytes]], url: str, names: list[str]) -> int:
    def write(item: tuple[dict[str, Any], bytes]) -> None:
        storage.publish(storage.join(url, _folder(item[0]["label"], names), f"{item[0]['key']}.webp"), item[1])

    count = 0
    while chunk := list(itertools.islice(items, 256)):
        count += len(storage.in_parallel(write, chunk))
    return count
