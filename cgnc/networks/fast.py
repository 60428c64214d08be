"""Our generator: a repeating tile for each target, over the image with its own detail damped.

That is most of what the paper's network learns to draw, and drawn directly it trains in minutes.
"""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from cgnc import text as clip_text
from cgnc.devices import best_dtype, upload
from cgnc.networks.base import EACH, Index, Network

SCALES = (1, 2, 4)
"""A tile is the sum of parameters at these reductions, so that coarse shapes learn as fast as fine ones."""
DETAIL = {2: 8.0, 8: 16.0}
"""Detail is the image less its average over so many pixels. The values are the initial gains that damp it."""
NEIGHBOURS = 4
BLOCK = 4
WIDTH = 32
_REFINER_RATE = 0.02


class TileBank(nn.Module):
    """One entry per target. A target's text attends over the entries, so that related classes share what they learn."""

    neighbours: Tensor
    weights: Tensor

    def __init__(self, text: Tensor, side: int, one_hot: bool) -> None:
        super().__init__()
        self.side = side
        self.entries = nn.Parameter(torch.zeros(len(text), sum(self._widths)))
        affinity = torch.eye(len(text))
        if not one_hot and len(text) > 1:
            affinity = (0.5 * self.affinity(text, text)).fill_diagonal_(1)
        weights, neighbours = affinity.topk(min(1 if one_hot else NEIGHBOURS, len(text)))
        self.register_buffer("neighbours", neighbours)
        self.register_buffer("weights", F.normalize(weights))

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


class Refiner(nn.Module):
    """Adapts the pattern to the image. It works on 4x4 blocks, and the condition shifts its features."""

    def __init__(self, condition_width: int) -> None:
        super().__init__()
        pixels = 3 * BLOCK**2
        self.condition = nn.Linear(condition_width, WIDTH)
        self.enter = nn.Conv2d(2 * pixels, WIDTH, 3, padding=1)
        self.middle = nn.Conv2d(WIDTH, WIDTH, 3, padding=1)
        self.leave = nn.Conv2d(WIDTH, 2 * pixels, 1)
        for layer in (self.condition, self.leave):
            nn.init.zeros_(layer.weight)
            nn.init.zeros_(layer.bias)  # type: ignore[arg-type]

    def forward(self, image: Tensor, drawn: Tensor, condition: Tensor) -> Tensor:
        x = F.relu(self.enter(torch.cat([image, drawn], 1)) + self.condition(condition)[..., None, None])
        return self.leave(x + F.relu(self.middle(x)))


class FastNetwork(Network):
    def __init__(self, text: Tensor, conditions: Tensor, size: int, one_hot: bool = False) -> None:
        super().__init__(text, conditions, one_hot)
        self.size = size
        # Half the image, as long as that leaves room for an object.
        self.side = -(-(size // 2 if size >= 128 else size) // BLOCK) * BLOCK
        self.bank = TileBank(text, self.side, one_hot)
        self.gains = nn.Parameter(torch.tensor([*DETAIL.values()]).view(-1, 1, 1, 1).repeat(1, 3, 1, 1))
        self.refiner = Refiner(conditions.shape[1])

    def parameter_groups(self, learning_rate: float, weight_decay: float) -> list[dict[str, Any]]:
        # Decay keeps the tiles out of tanh's flat ends, where they would stop learning.
        return [
            {"params": list(self.bank.parameters()), "lr": learning_rate, "weight_decay": weight_decay},
            {"params": [self.gains], "lr": learning_rate},
            {"params": list(self.refiner.parameters()), "lr": learning_rate * _REFINER_RATE},
        ]

    def forward(self, images: Tensor, slots: Tensor, of: Index = EACH) -> Tensor:
        tiles = self.bank(upload(slots, images.device))
        if self.training:  # The tile lies anywhere, so that it has to work wherever the photo's subject is.
            shifts = torch.randint(self.side, (len(slots), 2)).tolist()
            tiles = torch.stack([tile.roll(shift, (1, 2)) for tile, shift in zip(tiles, shifts)])
        return self._draw(images, _blocks(tiles), slots, of)

    def frozen(self) -> Callable[..., Tensor]:
        network: Any = super().frozen()
        dtype = best_dtype(self.text.device)
        network.refiner.to(dtype, memory_format=torch.channels_last)
        tile = cache(lambda slot: _blocks(network.bank(upload(torch.tensor([slot]), self.text.device))).to(dtype))
        return lambda images, slots, of: network._draw(images, torch.cat([*map(tile, slots.tolist())]), slots, of)

    def of_slot(self, slot: int) -> Network:
        return self._with_tile(self.text[[slot]], self.conditions[[slot]], self.bank.mixed(torch.tensor([slot])))

    def of_text(self, text: Tensor) -> Network:
        self.require_text()
        text = text.to(self.text)
        weights, slots = self.bank.affinity(text, self.text)[0].topk(min(NEIGHBOURS, len(self.text)))
        return self._with_tile(text, text, weights[None] @ self.bank.mixed(slots))

    def _with_tile(self, text: Tensor, condition: Tensor, entry: Tensor) -> Network:
        with torch.random.fork_rng(devices=[]):
            network = FastNetwork(text, condition, self.size, self.one_hot)
        own = {name: tensor for name, tensor in self.state_dict().items() if name.startswith(("gains", "refiner"))}
        network.load_state_dict(own | {"bank.entries": entry}, strict=False)
        return network.to(text.device)

    def _draw(self, images: Tensor, tiles: Tensor, slots: Tensor, of: Index) -> Tensor:
        height, width = images.shape[2:]
        pattern = tiles.permute(0, 2, 3, 1)
        for axis, side in ((1, height), (2, width)):
            pattern = torch.cat([pattern] * -(-side // self.side), axis).narrow(axis, 0, -(-side // BLOCK))
        pattern = pattern.permute(0, 3, 1, 2)
        x = F.pad(images, (0, -width % BLOCK, 0, -height % BLOCK), mode="replicate").contiguous()
        details = [x - _local_mean(x, side) for side in DETAIL]
        damping = _blocks(torch.addcmul(self.gains[0] * details[0], self.gains[1], details[1]))
        seen = _blocks(2 * x - 1 + 4 * details[-1])
        drawn = pattern - damping.to(pattern.dtype)[of]
        condition = self.condition(slots).to(pattern.dtype)
        shift, gain = self.refiner(seen.to(pattern.dtype)[of], drawn.tanh(), condition).chunk(2, 1)
        blocks = torch.addcmul(drawn.add(shift, alpha=2), gain, pattern).tanh()
        return F.pixel_shuffle(blocks, BLOCK)[..., :height, :width].float()


def _blocks(pixels: Tensor) -> Tensor:
    return F.pixel_unshuffle(pixels, BLOCK).contiguous(memory_format=torch.channels_last)


def _local_mean(x: Tensor, side: int) -> Tensor:
    smooth = F.interpolate(F.avg_pool2d(x, side, ceil_mode=True), scale_factor=side, mode="bilinear")
    return smooth[..., : x.shape[2], : x.shape[3]]
