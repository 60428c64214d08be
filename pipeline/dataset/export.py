"""`export`: samples as WebDataset shards or an image folder, shuffled, with their true labels."""

import itertools
import json
import random
from collections.abc import Iterator
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
from PIL import Image

from cgnc.errors import InputError
from pipeline.dataset.files import read_column, read_table
from pipeline.dataset.layout import Dataset
from pipeline.dataset.names import samples_of
from pipeline.dataset.row_groups import RowGroup, row_groups
from pipeline.io import storage
from pipeline.io.claims import check_folder, claim_folder
from pipeline.io.console import say, with_progress_bar
from pipeline.io.hashing import short_hash
from pipeline.io.options import configure, output_url
from pipeline.io.shard_writer import write_index, write_shards
from pipeline.sources.images import decode_stored, file_bytes
from pipeline.sources.labels import class_folder
from pipeline.sources.spool import Spool
from schemas.configs import ExportConfig

GROUPS_AT_ONCE = 128
"""Row groups are taken in random order, and so many are shuffled together on local disk: about 1.4 GB at 224 px."""

Item = tuple[dict[str, Any], bytes]
"""A row with its `key`, and its image."""


def export(dataset: storage.Location, out: storage.Location | None = None, **options: Any) -> dict[str, Any]:
    """Pixels stay as they are. Samples without a label are left out: a target is never a label."""
    config = configure(ExportConfig, options | {"out": out})
    opened, url = Dataset.open(dataset), output_url(config)
    names = opened.plan.class_names
    transfers = opened.undefended() if config.min_fooled else []
    settings = config.model_dump() | {"dataset": short_hash(opened.plan.settings, opened.names("samples"), transfers)}
    # An export of an earlier version split and stored its images in another way, and must not be added to.
    settings |= {"version": 2 if config.validation or config.min_fooled or config.format == "imagefolder" else None}
    check_folder(url, settings)
    opened.warn_if_incomplete()
    groups = row_groups(opened, ["samples", *["sources"] * bool(config.clean)])
    if not any(group.labelled for group in groups):
        raise InputError(f"Nothing to export: no sample of {opened} has a label, and training needs the true class.")
    random.Random(config.seed).shuffle(groups)
    fooled = _fooled(opened, transfers)

    held_out = _held_out(opened, config, fooled)

    splits = []
    for split in ["train", "validation"] if config.validation else ["train"]:
        items = _items(groups, config, fooled, held_out, split)
        if (first := next(items, None)) is None:
            raise InputError(f"Nothing to export as {split}. Lower --min-fooled, or change --validation.")
        claim_folder(url, settings, must_be_empty=True)
        items = itertools.chain([first], items)
        if config.format == "wds":
            splits.append(write_shards(map(_member, items), url, split, config.shard_size))
        else:
            splits.append({"name": split, "num_samples": _write_folder(items, storage.join(url, split), names)})
    if config.format == "wds":
        write_index(url, splits)
    else:
        # Loaders number the folders that they find. timm's --class-map takes this file and keeps our numbers.
        lines = (f"{class_folder(label, names)}\n" for label in range(len(names)))
        storage.publish(storage.join(url, "class_map.txt"), "".join(lines).encode())
    if unlabelled := sum(group.rows - group.labelled for group in groups if group.table == "samples"):
        say(f"{unlabelled:,} samples have no label, and were left out.")
    return {"folder": storage.redacted(url)} | {split["name"]: split["num_samples"] for split in splits}


def _fooled(dataset: Dataset, transfers: list[str]) -> dict[str, Any]:
    """By file, how many black-box victims each sample fooled. A sample that was not scored fooled none."""

    def hits(name: str) -> Any:
        columns = ["success", "is_surrogate", "clean_pred", "target"]
        rows = read_table(dataset.file("transfers", name), ["sample_id", *columns])
        success, white_box, clean, target = (
            one.fill_null(pa.scalar(0).cast(one.type)).to_numpy() for one in rows.select(columns)
        )
        winners = rows["sample_id"].filter(success & ~white_box & (clean != target))
        ids = read_table(dataset.file("samples", samples_of(name)), ["sample_id"])["sample_id"]
        return pc.is_in(ids, winners.combine_chunks()).to_numpy().astype("uint16")

    fooled: dict[str, Any] = {}
    for name, own in zip(transfers, storage.in_parallel(hits, transfers)):
        fooled[samples_of(name)] = fooled.get(samples_of(name), 0) + own
    return fooled


def _held_out(dataset: Dataset, config: ExportConfig, fooled: dict[str, Any]) -> set[str]:
    """That share of the sources that are exported, to the nearest one. No photo is then on both sides."""
    if not config.validation:
        return set()

    def exported(unit: str) -> set[str]:
        url = dataset.file("sources" if config.clean else "samples", unit)
        counts = itertools.repeat(config.min_fooled) if config.clean else fooled.get(unit, itertools.repeat(0))
        rows = zip(read_column(url, "source_id"), read_column(url, "label"), counts)
        return {source for source, label, count in rows if label is not None and count >= config.min_fooled}

    sources = set().union(*storage.in_parallel(exported, dataset.names("sources" if config.clean else "samples")))
    count = min(max(1, round(config.validation * len(sources))), len(sources) - 1)
    return set(sorted(sources, key=lambda source: short_hash(source, config.seed))[:count])


def _items(
    groups: list[RowGroup], config: ExportConfig, fooled: dict[str, Any], held_out: set[str], split: str
) -> Iterator[Item]:
    def keys(group: RowGroup, position: int, row: dict[str, Any]) -> list[str]:
        """One for each copy of the row that belongs in this split."""
        if row["label"] is None or (row["source_id"] in held_out) != (split == "validation"):
            return []
        if group.table == "sources":
            return [f"{row['source_id']}-{copy}" for copy in range(config.clean)]
        count = fooled[group.unit][position] if group.unit in fooled else 0
        return [row["sample_id"]] if count >= config.min_fooled else []

    for start in with_progress_bar(range(0, len(groups), GROUPS_AT_ONCE), f"export {split}"):
        spool, order = Spool(), []
        for group in groups[start : start + GROUPS_AT_ONCE]:
            for position, row in enumerate(group.read(), group.first):
                if own := keys(group, position, row):
                    entry = spool.store("", "", row.pop("image")["bytes"])
                    order += [(row | {"key": key}, entry) for key in own]
        random.Random(f"{config.seed} {start}").shuffle(order)
        yield from ((row, spool.read(entry)) for row, entry in order)


def _member(item: Item) -> dict[str, Any]:
    row, image = item
    about = {name: row.get(name) for name in ("label", "source_id", "sample_id", "generator", "eps")}
    # Not "target": loaders take a key of that name for the training label.
    about["attack_target"] = row.get("target")
    return {"__key__": row["key"], "webp": image, "cls": str(row["label"]).encode(), "json": json.dumps(about).encode()}


def _write_folder(items: Iterator[Item], url: str, names: list[str]) -> int:
    def write(item: Item) -> None:
        row, stored = item
        png = file_bytes(Image.fromarray(decode_stored(stored)), "PNG", compress_level=1)  # timm finds no WebP files.
        storage.publish(storage.join(url, class_folder(row["label"], names), f"{row['key']}.png"), png)

    return sum(len(storage.in_parallel(write, chunk)) for chunk in itertools.batched(items, 256))
