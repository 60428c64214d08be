"""`pack`: turn any input into WebDataset shards."""

import json
from collections import Counter
from collections.abc import Iterator
from typing import Any

from cgnc.classes import Classes
from cgnc.errors import JobError
from pipeline.io import storage
from pipeline.io.claims import claim_folder
from pipeline.io.console import say, say_notes, with_progress_bar
from pipeline.io.hashing import short_hash
from pipeline.io.options import configure, output_url
from pipeline.io.shard_writer import write_index, write_shards
from pipeline.sources.discover import discover
from pipeline.sources.images import describe_unreadable, is_image, too_many_unreadable
from pipeline.sources.labels import labelling, read_class_names
from pipeline.sources.listing import Data
from pipeline.sources.preview import describe_labels
from pipeline.sources.reader import read_shard
from schemas.configs import PackConfig


def pack(data: Data, out: storage.Location | None = None, **options: Any) -> dict[str, Any]:
    """Images keep their bytes, so the shards give the same sources as the input.

    Members are numbered, since WebDataset's keys end at the first dot. The first key and shard are in each `.json`.
    """
    config = configure(PackConfig, options | {"out": out})
    url = output_url(config)
    classes = Classes.named(
        config.classes if config.classes == "imagenet" else read_class_names(storage.absolute(config.classes))
    )
    labels = labelling(classes, config)
    shards, notes = discover(data, labels)
    inputs = short_hash([(shard.name, shard.part, shard.stamp) for shard in shards])
    claim_folder(
        url,
        config.model_dump()
        | {"classes": short_hash(classes.names), "labels": config.labels != "none", "input": inputs},
        must_be_empty=True,
    )

    say_notes(notes)
    origins: Counter[str | None] = Counter()
    skipped: dict[str, str] = {}

    def samples() -> Iterator[dict[str, Any]]:
        for shard in with_progress_bar(shards, "pack"):
            spool = read_shard(shard, labels)
            say_notes(spool.notes)
            for entry in spool.entries:
                if entry.problem or not entry.size:
                    skipped[f"{entry.key} in {shard.name}"] = entry.problem or "the file is empty"
                    continue
                suffix = entry.suffix[1:] if is_image(entry.suffix) else "jpg"
                about = json.dumps({"key": entry.key, "shard": shard.name}).encode()
                label = {} if entry.label.index is None else {"cls": str(entry.label.index).encode()}
                yield {"__key__": f"{origins.total():09d}", suffix: spool.read(entry), "json": about, **label}
                origins[entry.label.origin if label else None] += 1

    split = write_shards(samples(), url, "train", config.shard_size)
    write_index(url, [split])
    packed = split["num_samples"]
    say(describe_labels(packed - origins[None], packed, origins, "images"))
    if skipped:
        message = describe_unreadable(skipped, f"{packed + len(skipped):,} images") + "\nThey were left out."
        if too_many_unreadable(len(skipped), packed + len(skipped)):
            raise JobError(message)
        say(message)
    return {"folder": storage.redacted(url), "shards": len(split["filenames"]), "images": packed}
