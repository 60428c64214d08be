"""Our generator: a repeating tile for each target, over the image with its own detail damped.

That is most of what the paper's network learns to draw, and drawn directly it trains in minutes.
"""

from collections.abc import Callable
from functools import cache, partial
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
        self.levels = nn.ParameterList(torch.zeros(len(text), 3, side // scale, side // scale) for scale in SCALES)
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

    def mixed(self, slots: Tensor) -> list[Tensor]:
        weights = self.weights[slots, :, None, None, None]
        return [(level[self.neighbours[slots]] * weights).sum(1) for level in self.levels]

    def forward(self, slots: Tensor) -> Tensor:
        tiles, *coarser = self.mixed(slots)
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
        height, width = (-(-side // BLOCK) * BLOCK for side in images.shape[2:])
        tiles = self.bank(upload(slots, images.device)).repeat(1, 1, height // self.side + 2, width // self.side + 2)
        # In training the tile lies anywhere, so that it has to work wherever the photo's subject is.
        corners = torch.randint(self.side if self.training else 1, (len(slots), 2)).tolist()
        pattern = torch.stack([tile[:, y : y + height, x : x + width] for tile, (y, x) in zip(tiles, corners)])
        return self._draw(images, _blocks(pattern), slots, of)

    def frozen(self) -> Callable[..., Tensor]:
        network: Any = super().frozen()
        dtype = best_dtype(self.text.device)
        network.refiner.to(dtype, memory_format=torch.channels_last)
        tile = cache(lambda slot: _blocks(network.bank(upload(torch.tensor([slot]), self.text.device))).to(dtype))
        return partial(network._from_tiles, tile)

    def of_slot(self, slot: int) -> Network:
        return self._with_tile(self.text[[slot]], self.conditions[[slot]], self.bank.mixed(torch.tensor([slot])))

    def of_text(self, text: Tensor) -> Network:
        self.require_text()
        text = text.to(self.text)
        weights, slots = self.bank.affinity(text, self.text)[0].topk(min(NEIGHBOURS, len(self.text)))
        return self._with_tile(
            text, text, [torch.tensordot(weights, level, 1)[None] for level in self.bank.mixed(slots)]
        )

    def _with_tile(self, text: Tensor, condition: Tensor, levels: list[Tensor]) -> Network:
        with torch.random.fork_rng(devices=[]):
            network = FastNetwork(text, condition, self.size, self.one_hot)
        own = {name: tensor for name, tensor in self.state_dict().items() if name.startswith(("gains", "refiner"))}
        network.load_state_dict(
            own | {f"bank.levels.{number}": level for number, level in enumerate(levels)}, strict=False
        )
        return network.to(text.device)

    def _from_tiles(self, tile: Callable[[int], Tensor], images: Tensor, slots: Tensor, of: Index = EACH) -> Tensor:
        rows, columns = (-(-side // BLOCK) for side in images.shape[2:])
        tiles = torch.cat([tile(slot) for slot in slots.tolist()]).permute(0, 2, 3, 1)
        pattern = tiles.repeat(1, -(-rows // tiles.shape[1]), -(-columns // tiles.shape[2]), 1)[:, :rows, :columns]
        return self._draw(images, pattern.permute(0, 3, 1, 2), slots, of)

    def _draw(self, images: Tensor, pattern: Tensor, slots: Tensor, of: Index) -> Tensor:
        height, width = images.shape[2:]
        with torch.autocast(images.device.type, enabled=False):
            x = F.pad(images, (0, -width % BLOCK, 0, -height % BLOCK), mode="replicate").contiguous()
            details = [
                x
                - F.interpolate(F.avg_pool2d(x, k, ceil_mode=True), scale_factor=k, mode="bilinear")[
                    ..., : x.shape[2], : x.shape[3]
                ]
                for k in DETAIL
            ]
        damping = _blocks(torch.stack([gain * detail for gain, detail in zip(self.gains, details)]).sum(0))
        seen = _blocks(2 * x - 1 + 4 * details[-1])
        drawn = pattern - damping.to(pattern.dtype)[of]
        condition = self.condition(slots).to(pattern.dtype)
        shift, gain = self.refiner(seen.to(pattern.dtype)[of], drawn.tanh(), condition).chunk(2, 1)
        blocks = torch.addcmul(drawn.add(shift, alpha=2), gain, pattern).tanh()
        return F.pixel_shuffle(blocks, BLOCK)[..., :height, :width].float()


def _blocks(pixels: Tensor) -> Tensor:
    return F.pixel_unshuffle(pixels, BLOCK).contiguous(memory_format=torch.channels_last)
