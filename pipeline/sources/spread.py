"""A sample of an input's photos that does not depend on their order: the first few of a sorted input are all alike."""

from collections import defaultdict
from dataclasses import replace

from pipeline.io.hashing import short_hash
from pipeline.sources.discover import Shard
from pipeline.sources.reader import read_shard

_MOST_ARCHIVES = 16
"""An archive is read whole, however few photos are taken from it."""


def spread(shards: list[Shard], photos: int) -> list[Shard]:
    """Shards that have at most so many photos. A smaller sample lies within a larger one."""
    if shards[0].kind == "folder":
        files = [
            (short_hash(shard.key_of(file)), number, file)
            for number, shard in enumerate(shards)
            for file in shard.files
        ]
        chosen = defaultdict(list)
        for _, number, file in sorted(files)[:photos]:
            chosen[number].append(file)
        return [shards[number].with_files(sorted(own), shards[number].part) for number, own in sorted(chosen.items())]
    archives = sorted(shards, key=lambda shard: short_hash(shard.name))[:_MOST_ARCHIVES]
    keys = [
        (short_hash(shard.name, entry.key), shard.name)
        for shard in archives
        for entry in read_shard(shard, None).entries
    ]
    counts: dict[str, int] = defaultdict(int)
    for _, name in sorted(keys)[:photos]:
        counts[name] += 1
    return [replace(shard, most=counts[shard.name]) for shard in shards if shard.name in counts]


def count_photos(sample: list[Shard]) -> int:
    return sum(shard.most or len(shard.files) for shard in sample)
