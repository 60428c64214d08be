"""Write WebDataset shards, and the index that timm's loader needs."""

import itertools
from collections.abc import Iterable
from typing import Any

from pipeline.io import storage


def write_shards(samples: Iterable[dict[str, Any]], out: str, split: str, shard_size: int) -> dict[str, Any]:
    """Each sample is a dict of bytes by suffix, with `__key__`. Returns the split's entry for `_info.json`."""
    from webdataset import TarWriter

    names, lengths = [], []
    samples = iter(samples)
    for number, first in enumerate(samples):
        names.append(f"{split}-{number:05d}.tar")
        with (
            storage.drafted(storage.join(out, names[-1])) as draft,
            draft.open("wb") as file,
            # A fixed time, so that the same samples give the same bytes.
            TarWriter(file, encoder=False, mtime=0, user="", group="") as tar,
        ):
            lengths.append(len([*map(tar.write, itertools.chain([first], itertools.islice(samples, shard_size - 1)))]))
    return {"name": split, "num_samples": sum(lengths), "filenames": names, "shard_lengths": lengths}


def write_index(out: str, splits: list[dict[str, Any]]) -> None:
    index = {"name": "cgnc", "splits": {split["name"]: split for split in splits if split["num_samples"]}}
    storage.publish(storage.join(out, "_info.json"), storage.to_json(index))
