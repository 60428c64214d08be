"""Our generator: a repeating tile for each target, over the image with its own detail damped.

That is most of what the paper's network learns to draw, and drawn directly it trains in minutes.
"""

from collections.abc import Callable, Sequence
from copy import deepcopy
from functools import cache, lru_cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from cgnc import text as clip_text
from cgnc.devices import best_dtype, upload
from cgnc.generators.layouts import enlarged, laid_out
from cgnc.generators.network import ONE_PER_IMAGE, ImageIndex, Network, per_sample

SCALES = (1, 2, 4)
"""A tile is the sum of parameters at these reductions, so that coarse shapes learn as fast as fine ones."""
DETAIL = {2: 8.0, 8: 16.0}
"""Detail is the image less its average over so many pixels. The values are the initial gains that damp it."""
NEIGHBOURS = 8
BLOCK = 4
WIDTH = 32
FIRST_TILE = 0.5
"""The tile's side in format 1, as a share of the image's."""
_MOST_ENLARGED_TILES = 256
_REFINER_RATE = 0.02
_FAINT = 0.1
"""Detail with much less contrast than this, such as a blurred background's, is not brought up to the rest."""
_BORDER = 1 / 8
"""Classifiers make little of what lies within about this share of the image's side from its border."""


class TileBank(nn.Module):
    """One entry per target. A target's text attends over the entries, so that related classes share what they learn."""

    neighbours: Tensor
    weights: Tensor
    places: Tensor
    """By how many rows and columns each tile is rolled outside training."""

    def __init__(self, text: Tensor, side: int, one_hot: bool) -> None:
        super().__init__()
        self.side = side
        self.entries = nn.Parameter(torch.zeros(len(text), sum(self._widths)))
        affinity = torch.eye(len(text))
        if not one_hot and len(text) > 1:
            affinity = self.affinity(text, text).fill_diagonal_(1)
        weights, neighbours = affinity.topk(min(1 if one_hot else NEIGHBOURS, len(text)))
        self.register_buffer("neighbours", neighbours)
        self.register_buffer("weights", F.normalize(weights))
        self.register_buffer("places", torch.zeros(len(text), 2, dtype=torch.long))

    @staticmethod
    def affinity(queries: Tensor, keys: Tensor) -> Tensor:
        # All prompts share most of their direction. What is left of them tells which classes are related.
        common = clip_text.common_direction().to(keys)
        return (F.normalize(queries - common) @ F.normalize(keys - common).T).clamp(min=0).square()

    @property
    def _widths(self) -> list[int]:
        return [3 * (self.side // scale) ** 2 for scale in SCALES]

    def mixed(self, slots: Tensor) -> Tensor:
        return F.embedding_bag(self.neighbours[slots], self.entries, mode="sum", per_sample_weights=self.weights[slots])

    def forward(self, slots: Tensor) -> Tensor:
        levels = zip(self.mixed(slots).split(self._widths, 1), SCALES)
        tiles, *coarser = (level.unflatten(1, (3, self.side // scale, -1)) for level, scale in levels)
        for level, scale in zip(coarser, SCALES[1:]):
            wrapped = F.interpolate(F.pad(level, (1, 1, 1, 1), mode="circular"), scale_factor=scale, mode="bilinear")
            tiles = tiles + wrapped[..., scale:-scale, scale:-scale]
        return tiles

    def placed(self, slots: Tensor) -> Tensor:
        return _rolled(self(slots), self.places[slots])

    @torch.no_grad()
    def place(self, size: int) -> None:
        """Choose each tile's shift so that its edges fall in the middle of a `size` px image, and not at its border.

        A tile mostly shows one object, at a random place in it. Repeated over the image, four whole objects fool
        a classifier more than one whole object and eight pieces do.
        """
        pixels = torch.arange(size, device=self.entries.device)
        # How much each row of the image counts: 0 at the border, rising to 1 inside. Columns count the same.
        weight = 1 - torch.exp(-(((torch.minimum(pixels, pixels.flip(0)) + 0.5) / (_BORDER * size)) ** 2))
        # tile_row[s, y] is the row of the tile that lands on row y of the image when the tile is shifted by s.
        tile_row = (pixels - torch.arange(self.side, device=pixels.device)[:, None]) % self.side
        # lines[s, r] is how much row r of the tile then counts, summed over all its repeats.
        lines = weight.new_zeros(self.side, self.side).scatter_add_(1, tile_row, weight.expand_as(tile_row))
        for slots in torch.arange(len(self.entries), device=pixels.device).split(64):
            tiles = self(slots)
            edges = torch.cat([tiles.roll(1, axis) - tiles.roll(-1, axis) for axis in (2, 3)], 1).square().sum(1)
            best = (lines @ edges @ lines.T).flatten(1).argmax(1)
            self.places[slots] = torch.stack([best // self.side, best % self.side], 1)


class Refiner(nn.Module):
    """Adapts the pattern to the image. It works on 4x4 blocks, and the condition shifts its features."""

    def __init__(self, condition_width: int) -> None:
        super().__init__()
        pixels = 3 * BLOCK**2
        self.condition = nn.Linear(condition_width, WIDTH)
        self.look = nn.Conv2d(pixels, WIDTH, 3, padding=1)
        self.enter = nn.Conv2d(pixels, WIDTH, 3, padding=1, bias=False)
        self.middle = nn.Conv2d(WIDTH, WIDTH, 3, padding=1)
        self.shift, self.gain = nn.Conv2d(WIDTH, pixels, 1), nn.Conv2d(WIDTH, pixels, 1)
        for layer in (self.condition, self.shift, self.gain):
            nn.init.zeros_(layer.weight)
            nn.init.zeros_(layer.bias)  # type: ignore[arg-type]

    def forward(
        self, image: Tensor, image_index: ImageIndex, drawn: Tensor, condition: Tensor
    ) -> tuple[Tensor, Tensor]:
        """What to add to the drawing, and how much more of the pattern."""
        x = (
            self.enter(drawn)
            .add_(per_sample(self.look(image), image_index))
            .add_(self.condition(condition)[..., None, None])
            .relu_()
        )
        x = x + self.middle(x).relu_()
        return self.shift(x), self.gain(x)


class FastNetwork(Network):
    enlarged_tile: Callable[[int], Tensor]
    """By slot. Only a frozen copy has it."""

    def __init__(
        self,
        text: Tensor,
        conditions: Tensor,
        size: int,
        one_hot: bool = False,
        varied: bool = False,
        tile: float = FIRST_TILE,
    ) -> None:
        """With `varied`, each sample lays the tile out in its own way. `tile` is its side, as a share of `size`.

        The defaults are format 1's.
        """
        super().__init__(text, conditions, one_hot)
        self.size, self.varied, self.tile = size, varied, tile
        self.side = tile_side(size, tile)
        self.bank = TileBank(text, self.side, one_hot)
        self.gains = nn.Parameter(torch.tensor([*DETAIL.values()])[:, None].repeat(1, 3))
        self.refiner = Refiner(conditions.shape[1])

    def parameter_groups(self, rate: float, decay: float, steps_per_two_views: float) -> list[dict[str, Any]]:
        # Adam takes a larger step for a parameter that seldom gets a gradient. Among many classes a tile seldom
        # does, so its rate is lowered until one view moves it as far as it would among few.
        slowing = steps_per_two_views**-0.5
        # Weight decay keeps the tiles away from where tanh is flat, and they would stop learning.
        return [
            {"params": [self.bank.entries], "lr": rate * slowing, "weight_decay": decay / slowing},
            {"params": [self.gains], "lr": rate},
            {"params": list(self.refiner.parameters()), "lr": rate * _REFINER_RATE},
        ]

    def forward(self, images: Tensor, slots: Tensor, image_index: ImageIndex = ONE_PER_IMAGE) -> Tensor:
        return self.draw(self.prepare(images), slots, image_index)[..., : images.shape[2], : images.shape[3]]

    def prepare(self, images: Tensor) -> Sequence[Tensor]:
        """The refiner's input and the image's fine and coarse detail, each cut into 4x4 blocks."""
        x = F.pad(images, (0, -images.shape[3] % BLOCK, 0, -images.shape[2] % BLOCK), mode="replicate").contiguous()
        details = [x - _local_mean(x, side) for side in DETAIL]
        parts = [x.mul(2).sub_(1).add_(details[-1], alpha=4), *details]
        return [_blocks(part.to(self.gains.dtype)) for part in parts]

    def draw(
        self,
        prepared: Sequence[Tensor],
        slots: Tensor,
        image_index: ImageIndex = ONE_PER_IMAGE,
        seeds: Sequence[str] = (),
    ) -> Tensor:
        seen, fine, coarse = prepared
        rows, columns = seen.shape[1:3]
        if self.varied and seeds:
            ys, xs = _block_places(rows, columns, seen.device)
            tiles = [*map(self.enlarged_tile, slots.tolist())]
            pattern = laid_out(tiles, seeds, ys, xs, self.size // 2).flatten(3)
        else:
            pattern = self.tiles(slots)
            for axis, count in ((1, rows), (2, columns)):
                pattern = torch.cat([pattern] * -(-count * BLOCK // self.side), axis).narrow(axis, 0, count)
        gains = self.gains.repeat(1, BLOCK**2)
        drawn = pattern - per_sample((gains[0] * fine).addcmul_(gains[1], coarse), image_index)
        condition = self.condition(slots).to(pattern.dtype)
        changes = self.refiner(seen.permute(0, 3, 1, 2), image_index, drawn.clamp(-1, 1).permute(0, 3, 1, 2), condition)
        shift, gain = (change.permute(0, 2, 3, 1) for change in changes)
        return _pixels(_tanh(drawn.add(shift, alpha=2).addcmul_(gain, pattern)))

    def tiles(self, slots: Tensor) -> Tensor:
        slots = upload(slots, self.text.device)
        if self.training:  # The tile lies anywhere, so that it has to work wherever the photo's subject is.
            tiles = _rolled(self.bank(slots), torch.randint(self.side, (len(slots), 2)))
            if self.varied:  # Half of the layouts are mirrored.
                tiles = tiles.where(upload(torch.randint(2, (len(slots), 1, 1, 1)) == 0, tiles.device), tiles.flip(3))
            return _blocks(tiles)
        return _blocks(self.bank.placed(slots))

    def store_derived(self) -> None:
        self.bank.place(self.size)

    def frozen(self) -> Network:
        # The bank can be large, and is read once for each slot, so the copy shares it.
        network: Any = deepcopy(self, {id(self.bank): None}).eval().requires_grad_(False)
        dtype, bank = best_dtype(device := self.text.device), self.bank
        network.refiner.to(dtype, memory_format=torch.channels_last)
        network.gains.data = network.gains.data.to(dtype)

        def placed(slot: int) -> Tensor:
            return bank.placed(upload(torch.tensor([slot]), device)).detach()

        # The closure must not refer to `network`: that would be a reference cycle, and its memory is freed late.
        tile = cache(lambda slot: _blocks(placed(slot)).to(dtype))
        network.tiles = lambda slots: torch.cat([*map(tile, slots.tolist())])
        network.enlarged_tile = lru_cache(_MOST_ENLARGED_TILES)(lambda slot: enlarged(placed(slot)[0]).to(dtype))
        return network

    @torch.no_grad()
    def start_from(self, pictures: Tensor) -> None:
        """Begin each tile as the detail of a uint8 picture of its target, [targets, 3, side, side], at even contrast.

        That alone fools next to nothing, but training then has the object's shape, and need only strengthen it.
        """
        for entry, picture in zip(self.bank.entries.zero_(), pictures[:, None]):
            detail = picture / 255 - _local_mean(picture / 255, self.side // 4)
            contrast = _local_mean(detail.square().mean(1, keepdim=True), self.side // 8).sqrt()
            entry[: detail.numel()] = (detail / (contrast + _FAINT)).flatten()
        # Mixed with its neighbours' tiles, the shape would be lost.
        self.bank.neighbours[:] = torch.arange(len(pictures))[:, None]
        self.bank.weights.zero_()[:, 0] = 1

    def for_slot(self, slot: int) -> Network:
        child = self._with_tile(self.text[[slot]], self.conditions[[slot]], self.bank.mixed(torch.tensor([slot])))
        child.bank.places.copy_(self.bank.places[slot])
        return child

    def for_text(self, text: Tensor) -> Network:
        self.require_text()
        text = text.to(self.text)
        weights, slots = self.bank.affinity(text, self.text)[0].topk(min(NEIGHBOURS, len(self.text)))
        return self._with_tile(text, text, weights[None] @ self.bank.mixed(slots))

    def _with_tile(self, text: Tensor, condition: Tensor, entry: Tensor) -> "FastNetwork":
        with torch.random.fork_rng(devices=[]):
            network = FastNetwork(text, condition, self.size, self.one_hot, self.varied, self.tile)
        own = {name: tensor for name, tensor in self.state_dict().items() if name.startswith(("gains", "refiner"))}
        network.load_state_dict(own | {"bank.entries": entry}, strict=False)
        return network.to(text.device)


def tile_side(size: int, share: float) -> int:
    # In a small image, a part of it would leave no room for an object.
    return -(-(int(size * share + 1e-6) if size >= 128 else size) // BLOCK) * BLOCK


def _rolled(tiles: Tensor, shifts: Tensor) -> Tensor:
    return torch.stack([tile.roll(shift, (1, 2)) for tile, shift in zip(tiles, shifts.tolist())])


def _blocks(pixels: Tensor) -> Tensor:
    """[N, 3, H, W] to [N, H/4, W/4, 48], in the order that makes the way back to interleaved pixels cheap."""
    return pixels.unflatten(3, (-1, BLOCK)).unflatten(2, (-1, BLOCK)).permute(0, 2, 4, 3, 5, 1).flatten(3)


def _block_places(rows: int, columns: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """The y and the x of each pixel, in the order of `_blocks`: [rows, 1, 16] and [1, columns, 16]."""
    inside = torch.arange(BLOCK**2, dtype=torch.int32, device=device)
    ys, xs = (BLOCK * torch.arange(count, dtype=torch.int32, device=device) for count in (rows, columns))
    return ys[:, None, None] + inside // BLOCK, xs[None, :, None] + inside % BLOCK


def _pixels(blocks: Tensor) -> Tensor:
    count, rows, columns, _ = blocks.shape
    lines = blocks.unflatten(3, (BLOCK, -1)).transpose(2, 3)
    return lines.reshape(count, rows * BLOCK, columns * BLOCK, 3).permute(0, 3, 1, 2)


def _tanh(x: Tensor) -> Tensor:
    """Overwrites `x`. On a CPU this takes half the time of tanh itself."""
    return x.mul_(2).sigmoid_().mul(2).sub_(1)


def _local_mean(x: Tensor, side: int) -> Tensor:
    smooth = F.interpolate(F.avg_pool2d(x, side, ceil_mode=True), scale_factor=side, mode="bilinear")
    return smooth[..., : x.shape[2], : x.shape[3]]
