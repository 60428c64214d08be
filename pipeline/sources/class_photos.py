"""Find photos of given classes in labelled input."""

from contextlib import suppress

from torch import Tensor

from cgnc.errors import InputError
from pipeline.io.console import first_few
from pipeline.sources.discover import Shard
from pipeline.sources.images import Pixels, UnreadableImage, as_batch, decode
from pipeline.sources.labels import Labelling
from pipeline.sources.reader import read_shard


def photos_of_classes(
    shards: list[Shard],
    labelling: Labelling,
    classes: tuple[int, ...],
    size: int,
    most: int = 64,
    need: str = "This method learns from labelled images of its target, and the data",
) -> dict[int, Tensor]:
    """Up to `most` photos of each class. `need` begins the error for a class that has none."""
    found: dict[int | None, list[Pixels]] = {index: [] for index in classes}
    for shard in shards:
        if all(len(photos) >= most for photos in found.values()):
            break
        if shard.files and not any(file.sidecars or file.label.index in found for file in shard.files):
            continue
        spool = read_shard(shard, labelling)
        for entry in spool.entries:
            if entry.label.index in found and len(found[entry.label.index]) < most:
                with suppress(UnreadableImage):
                    found[entry.label.index].append(decode(spool.read(entry), size, crop=False))
    if missing := [labelling.classes.names[index] for index in classes if not found[index]]:
        raise InputError(f"{need} has none of {first_few(missing, 10)}.")
    return {index: as_batch(found[index]) for index in classes}
