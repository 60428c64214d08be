"""`pack`: turn any input into WebDataset shards."""

import json
from collections.abc import Iterator
from typing import Any

from cgnc.classes import Classes
from pipeline import storage
from pipeline.dataset.layout import short_hash
from pipeline.progress import counted
from pipeline.settings import claim_folder, configure
from pipeline.shard_writer import write_index, write_shards
from pipeline.sources.discover import Data, discover
from pipeline.sources.images import is_image
from pipeline.sources.labels import labelling, read_class_names
from pipeline.sources.reader import read_shard
from schemas.configs import PackConfig


def pack(data: Data, out: storage.Location, **options: Any) -> dict[str, Any]:
    """Images keep their bytes, so the shards give the same sources and the same skipped images as the input.

    Members are numbered, since WebDataset's keys end at the first dot. The first key and shard are in each `.json`.
    """
    config = configure(PackConfig, options)
    url = storage.absolute(out)
    classes = Classes.named(
        config.classes if config.classes == "imagenet" else read_class_names(storage.absolute(config.classes))
    )
    labels = labelling(classes, config.labels, config.label_base)
    shards = discover(data, labels)
    inputs = short_hash([(shard.name, shard.part, shard.stamp) for shard in shards])
    claim_folder(
        url,
        config.model_dump()
        | {"classes": short_hash(classes.names), "labels": config.labels != "none", "input": inputs},
        empty=True,
    )

    def samples() -> Iterator[dict[str, Any]]:
        spools = ((shard, read_shard(shard, labels)) for shard in counted(shards, "pack"))
        for number, (shard, spool, entry) in enumerate((*pair, entry) for pair in spools for entry in pair[1].entries):
            suffix = entry.suffix[1:] if is_image(entry.suffix) else "jpg"
            about = json.dumps({"key": entry.key, "shard": shard.name}).encode()
            label = {} if entry.label is None else {"cls": str(entry.label).encode()}
            yield {"__key__": f"{number:09d}", suffix: spool.read(entry), "json": about, **label}

    split = write_shards(samples(), url, "train", config.shard_size)
    write_index(url, [split])
    return {"folder": storage.redacted(url), "shards": len(split["filenames"]), "images": split["num_samples"]}
