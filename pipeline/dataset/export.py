"""`export`: samples as WebDataset shards or an image folder, shuffled, with their true labels."""

import itertools
import json
import random
from collections.abc import Iterator
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from cgnc.errors import InputError
from pipeline import escaping, storage
from pipeline.dataset.identity import in_validation
from pipeline.dataset.layout import Dataset, short_hash, unit_of
from pipeline.dataset.row_groups import RowGroup, row_groups
from pipeline.progress import counted, say
from pipeline.settings import check_folder, claim_folder, configure
from pipeline.shard_writer import write_index, write_shards
from pipeline.sources.reader import Spool
from schemas.configs import ExportConfig

GROUPS_AT_ONCE = 128
"""Row groups are taken in random order, and so many are shuffled together on local disk: about 1.4 GB at 224 px."""

Item = tuple[dict[str, Any], bytes]
"""A row with its `key`, and its image."""


def export(dataset: storage.Location, out: storage.Location, **options: Any) -> dict[str, Any]:
    """Image bytes are copied as they are. Samples without a label are left out: a target is never a label."""
    config = configure(ExportConfig, options)
    opened, url = Dataset.open(dataset), storage.absolute(out)
    names = opened.plan.class_names
    transfers = opened.undefended() if config.min_fooled else []
    settings = config.model_dump() | {"dataset": short_hash(opened.plan.settings, opened.names("samples"), transfers)}
    check_folder(url, settings)
    groups = row_groups(opened, ["samples", *["sources"] * bool(config.clean)])
    if not any(group.labelled for group in groups):
        raise InputError(f"Nothing to export: no sample of {opened} has a label, and training needs the true class.")
    random.Random(config.seed).shuffle(groups)
    fooled = _fooled(opened, transfers)

    splits = []
    for split in ["train", "validation"] if config.validation else ["train"]:
        items = _items(groups, config, fooled, split)
        if (first := next(items, None)) is None:
            raise InputError(f"Nothing to export as {split}. Lower --min-fooled, or change --validation.")
        claim_folder(url, settings, empty=True)
        items = itertools.chain([first], items)
        if config.format == "wds":
            splits.append(write_shards(map(_member, items), url, split, config.shard_size))
        else:
            splits.append({"name": split, "num_samples": _write_folder(items, storage.join(url, split), names)})
    if config.format == "wds":
        write_index(url, splits)
    else:
        # Loaders number the folders that they find. timm's --class-map takes this file and keeps our numbers.
        lines = (f"{_folder(label, names)}\n" for label in range(len(names)))
        storage.publish(storage.join(url, "class_map.txt"), "".join(lines).encode())
    if unlabelled := sum(group.rows - group.labelled for group in groups if group.table == "samples"):
        say(f"{unlabelled:,} samples have no label, and were left out.")
    return {"folder": storage.redacted(url)} | {split["name"]: split["num_samples"] for split in splits}


def _fooled(dataset: Dataset, transfers: list[str]) -> dict[str, Any]:
    """By unit, how many black-box victims each sample fooled. Transfers are stored in the samples' order."""

    def hits(name: str) -> Any:
        rows = pq.ParquetFile(pa.BufferReader(storage.read(dataset.file("transfers", name)))).read()
        return (rows["success"].to_numpy() & ~rows["is_surrogate"].to_numpy()).astype("uint16")

    fooled: dict[str, Any] = {}
    for name, own in zip(transfers, storage.in_parallel(hits, transfers)):
        fooled[unit_of(name)] = fooled.get(unit_of(name), 0) + own
    return fooled


def _items(groups: list[RowGroup], config: ExportConfig, fooled: dict[str, Any], split: str) -> Iterator[Item]:
    def keys(group: RowGroup, position: int, row: dict[str, Any]) -> list[str]:
        """One for each copy of the row that belongs in this split."""
        held_out = in_validation(row["source_id"], config.validation, config.seed)
        if row["label"] is None or held_out != (split == "validation"):
            return []
        if group.table == "sources":
            return [f"{row['source_id']}-{copy}" for copy in range(config.clean)]
        count = fooled[group.unit][position] if group.unit in fooled else 0
        return [row["sample_id"]] if count >= config.min_fooled else []

    for start in counted(range(0, len(groups), GROUPS_AT_ONCE), f"export {split}"):
        spool, order = Spool(), []
        for group in groups[start : start + GROUPS_AT_ONCE]:
            for position, row in enumerate(group.read(), group.first):
                if own := keys(group, position, row):
                    spool.add("", "", None, row.pop("image")["bytes"])
                    order += [(row | {"key": key}, spool.entries[-1]) for key in own]
        random.Random(f"{config.seed} {start}").shuffle(order)
        yield from ((row, spool.read(entry)) for row, entry in order)


def _member(item: Item) -> dict[str, Any]:
    row, image = item
    about = {name: row.get(name) for name in ("label", "source_id", "sample_id", "generator", "eps")}
    # Not "target": loaders take a key of that name for the training label.
    about["attack_target"] = row.get("target")
    return {"__key__": row["key"], "webp": image, "cls": str(row["label"]).encode(), "json": json.dumps(about).encode()}


def _folder(label: int, names: list[str]) -> str:
    return f"{label:0{len(str(len(names) - 1))}d}_{escaping.file_name(names[label])}"


def _write_folder(items: Iterator[Item], url: str, names: list[str]) -> int:
    def write(item: Item) -> None:
        storage.publish(storage.join(url, _folder(item[0]["label"], names), f"{item[0]['key']}.webp"), item[1])

    count = 0
    while chunk := list(itertools.islice(items, 256)):
        count += len(storage.in_parallel(write, chunk))
    return count
