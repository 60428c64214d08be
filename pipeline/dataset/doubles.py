"""Find photos that a dataset holds twice."""

import hashlib
from collections import Counter, defaultdict

from pipeline.dataset.files import read_column
from pipeline.dataset.layout import Dataset
from pipeline.dataset.names import units_of
from pipeline.dataset.row_groups import row_groups


def doubled_sources(dataset: Dataset) -> list[str]:
    """A sentence for each fault."""
    stored = set(dataset.names("sources"))
    units: dict[str, list[str]] = defaultdict(list)
    for shard in dataset.shards():
        units[shard.name] += [unit for unit in units_of(shard) if unit in stored]
    distinct = {unit for own in units.values() for unit in own}
    ids = Counter(one for unit in sorted(distinct) for one in read_column(dataset.file("sources", unit), "source_id"))
    repeated = [one for one, count in ids.items() if count > 1]
    faults = [f"{len(repeated):,} source ids occur twice in sources/, such as {repeated[0]}."] if repeated else []

    # Format 1 named a shard by its path below the root of the whole command line. Given again under a higher
    # root, it was stored again, under a name that ends with the first one.
    old = {shard.name for shard in dataset.shards() if shard.scope is None}
    photos: dict[str, set[tuple[str, bytes]]] = {}
    for longer in sorted(old - {"."}):
        parts = longer.split("/")
        for shorter in sorted({".", *("/".join(parts[start:]) for start in range(1, len(parts)))} & old):
            for name in {shorter, longer} - photos.keys():
                rows = (row for group in row_groups(dataset, ["sources"], units[name]) for row in group.read())
                photos[name] = {
                    (row["key"].rpartition("/")[2], hashlib.sha256(row["image"]["bytes"]).digest()) for row in rows
                }
            shared = len(photos[shorter] & photos[longer])
            # A photo or two may well lie in two folders.
            if shared and (
                shared == len(photos[shorter]) or 2 * shared > max(len(photos[shorter]), len(photos[longer]))
            ):
                faults.append(
                    f"{shared:,} photos are stored twice, as the shards {shorter!r} and {longer!r}, so their rows "
                    "are doubled. Generate the dataset again under another --out."
                )
    return faults
