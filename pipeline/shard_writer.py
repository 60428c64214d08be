"""Write WebDataset shards, and the index that timm's loader needs."""

import itertools
import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from pipeline import storage


def write_shards(samples: Iterable[dict[str, Any]], out: str, split: str, shard_size: int) -> dict[str, Any]:
    """Each sample is a dict of bytes by suffix, with `__key__`. Returns the split's entry for `_info.json`."""
    from webdataset import TarWriter

    names, lengths = [], []
    samples = iter(samples)
    with tempfile.TemporaryDirectory(prefix="cgnc-") as folder:
        draft = Path(folder, "shard.tar")
        for number, first in enumerate(samples):
            # A fixed time, so that the same samples give the same bytes.
            with draft.open("wb") as file, TarWriter(file, encoder=False, mtime=0, user="", group="") as tar:
                written = [
                    tar.write(sample) for sample in itertools.chain([first], itertools.islice(samples, shard_size - 1))
                ]
            names.append(f"{split}-{number:05d}.tar")
            lengths.append(len(written))
            storage.publish(storage.join(out, names[-1]), draft)
    return {"name": split, "num_samples": sum(lengths), "filenames": names, "shard_lengths": lengths}


def write_index(out: str, splits: list[dict[str, Any]]) -> None:
    index = {"name": "cgnc", "splits": {split["name"]: split for split in splits if split["num_samples"]}}
    storage.publish(storage.join(out, "_info.json"), storage.to_json(index))
