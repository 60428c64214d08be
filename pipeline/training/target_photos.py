"""--target-photos: the tiles of new targets start from pictures of them."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from cgnc.classes import Classes
from cgnc.errors import InputError
from cgnc.generators.fast import FIRST_TILE, FastNetwork, tile_side
from cgnc.generators.generator import Description, Generator
from cgnc.training.pictures import best_picture
from cgnc.training.recipe import Preset
from pipeline.models.checked import CheckedModel
from pipeline.sources.class_photos import photos_of_classes
from pipeline.sources.discover import discover, listing_hash
from pipeline.sources.labels import Labelling

_MOST_PHOTOS = 4
"""Of each class. The surrogate looks at eight crops of each."""


class TargetPhotos(NamedTuple):
    by_class: dict[int, Tensor]
    listing: str

    @classmethod
    def read(
        cls, places: list[str], preset: Preset, classes: Classes, targets: tuple[int, ...], size: int
    ) -> TargetPhotos:
        if preset.architecture != "fast":
            raise InputError("--target-photos starts the tiles of the fast generator. This preset has none.")
        labelling = Labelling(classes)
        shards = discover(places, labelling).shards
        need = "--target-photos needs a folder for each target, named after it, and"
        return cls(photos_of_classes(shards, labelling, targets, size, _MOST_PHOTOS, need), listing_hash(shards))

    def pictures(self, own: Description, surrogate: CheckedModel) -> dict[int, Tensor]:
        """By target. They are chosen on the driver, so that every worker gets the same."""
        judge, share = surrogate.load_untuned().tuned(True, torch.device("cpu")), own.options.get("tile", FIRST_TILE)
        side = tile_side(own.size, share)
        return {target: best_picture(photos, target, judge, side, share) for target, photos in self.by_class.items()}


def started(create: Callable[[], Generator], pictures: dict[int, Tensor]) -> Generator:
    """The generator that `create` makes, with each tile begun from its target's picture."""
    generator = create()
    assert isinstance(generator.network, FastNetwork)
    generator.network.start_from(torch.stack([pictures[target] for target in generator.description.targets]))
    return generator
