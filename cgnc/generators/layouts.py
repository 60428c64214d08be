"""Lay a repeating tile over an image in a way of its own for each sample: turned, zoomed, mirrored and shifted.

With one fixed layout, all samples of a target carry the same pattern, which their mean gives away.
"""

import math
import random
import zlib
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from cgnc.devices import upload

MOST_TURN = 0.15
"""In radians."""
MOST_ZOOM = 0.12
"""The log of the largest factor, in or out."""
MOST_SHIFT = 0.25
"""As a share of the tile's side. More would move the tile's object from its place, and into the image's border."""
FINER = 2
"""Pixels are taken from a tile that is enlarged so many times, since the nearest of its own would make edges ragged."""
_BITS = 16
"""A position in the tile is a fraction of its side, of so many bits. In integers, all devices find the same pixel."""


def layout_seeds(images: Tensor, rows: list[int], targets: list[int], seed: int) -> list[str]:
    """One for each sample. It follows from the sample's image, its target and `seed`, and not from its batch."""
    distinct = sorted(set(rows))
    checksums = dict(zip(distinct, map(zlib.crc32, images[:, :, ::4, ::4][distinct].contiguous().cpu().numpy())))
    return [f"{seed} {checksums[row]} {target}" for row, target in zip(rows, targets)]


def enlarged(tile: Tensor) -> Tensor:
    """[3, side, side] as `laid_out` takes it: `FINER` times as large, with its channels last."""
    wrapped = F.interpolate(F.pad(tile[None], (2,) * 4, mode="circular"), scale_factor=FINER, mode="bicubic")
    return wrapped[0, :, 2 * FINER : -2 * FINER, 2 * FINER : -2 * FINER].permute(1, 2, 0).contiguous()


def laid_out(tiles: Sequence[Tensor], seeds: Sequence[str], ys: Tensor, xs: Tensor, middle: int) -> Tensor:
    """For each sample, the colour of its enlarged tile at each place. `ys` and `xs` are int32, and broadcast.

    A tile is turned, zoomed and mirrored about the pixel whose row and column are `middle`.
    """
    side = len(tiles[0])
    drawn = upload(torch.tensor([_layout(seed, side, middle) for seed in seeds], dtype=torch.int32), ys.device)
    cos, sin, mirror, top, left = drawn.T.reshape(5, len(seeds), *[1] * max(ys.ndim, xs.ndim))
    ys, xs = ys - middle, (xs - middle) * mirror
    down, across = (ys * cos + top) + xs * sin, (left - ys * sin) + xs * cos
    row, column = (part.bitwise_and_(2**_BITS - 1).mul_(side).bitwise_right_shift_(_BITS) for part in (down, across))
    colours = tiles[0].new_empty(*row.shape, 3)
    for tile, places, own in zip(tiles, column.add_(row, alpha=side).flatten(1), colours.view(len(seeds), -1, 3)):
        torch.index_select(tile.view(-1, 3), 0, places, out=own)
    return colours


def _layout(seed: str, side: int, middle: int) -> tuple[int, ...]:
    """A pixel's step through the tile as a cosine and a sine, 1 or -1 for the mirror, and where `middle` lies."""
    draw, whole = random.Random(seed), 2**_BITS
    turn, zoom = draw.uniform(-MOST_TURN, MOST_TURN), math.exp(draw.uniform(-MOST_ZOOM, MOST_ZOOM))
    mirror, step = draw.choice((-1, 1)), whole * FINER / side / zoom
    top, left = (round(whole * (middle * FINER / side + draw.uniform(-MOST_SHIFT, MOST_SHIFT))) for _ in range(2))
    return round(step * math.cos(turn)), round(step * math.sin(turn)), mirror, top, left
