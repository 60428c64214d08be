"""Input transformations that stand in front of a victim: uint8 NCHW in and out."""

import io
import re
from collections.abc import Callable, Sequence

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from cgnc.errors import InputError

NONE = "none"


def _jpeg(image: Tensor, quality: int, seed: int) -> Tensor:
    buffer = io.BytesIO()
    Image.fromarray(image.permute(1, 2, 0).numpy()).save(buffer, "JPEG", quality=quality)
    return torch.from_numpy(np.array(Image.open(buffer))).permute(2, 0, 1)


def _bits(image: Tensor, bits: int, seed: int) -> Tensor:
    levels = 2**bits - 1
    return (image * (levels / 255)).round() * (255 / levels)


def _gaussian(image: Tensor, side: int, seed: int) -> Tensor:
    from torchvision.transforms.v2.functional import gaussian_blur  # Seconds to import.

    return gaussian_blur(image.float(), [side, side])


def _windows(image: Tensor, side: int) -> Tensor:
    return F.pad(image.float(), (side // 2,) * 4, mode="reflect").unfold(1, side, 1).unfold(2, side, 1).flatten(3)


def _median(image: Tensor, side: int, seed: int) -> Tensor:
    return _windows(image, side).median(3).values


def _mean(image: Tensor, side: int, seed: int) -> Tensor:
    return _windows(image, side).mean(3)


def resize_and_pad(images: Tensor, smallest: float, random: torch.Generator) -> Tensor:
    """Shrink float NCHW images by one random factor down to `smallest`, and put them somewhere on black."""
    factor, across, down = torch.rand(3, generator=random).tolist()
    height, width = (round(side * (smallest + (1 - smallest) * factor)) for side in images.shape[2:])
    spare_y, spare_x = images.shape[2] - height, images.shape[3] - width
    top, left = int(down * (spare_y + 1)), int(across * (spare_x + 1))
    return F.pad(F.interpolate(images, (height, width), mode="bilinear"), (left, spare_x - left, top, spare_y - top))


def _resize(image: Tensor, percent: int, seed: int) -> Tensor:
    return resize_and_pad(image[None].float(), percent / 100, torch.Generator().manual_seed(seed))[0]


DEFENCES: dict[str, tuple[Callable[[Tensor, int, int], Tensor], range]] = {
    "jpeg": (_jpeg, range(1, 101)),
    "bits": (_bits, range(1, 8)),
    "gaussian": (_gaussian, range(3, 16, 2)),
    "median": (_median, range(3, 16, 2)),
    "mean": (_mean, range(3, 16, 2)),
    "resize": (_resize, range(10, 100)),
}
"""By name, a function of an image, a strength and a seed, and the strengths that it takes."""


def parse(name: str) -> tuple[Callable[[Tensor, int, int], Tensor], int]:
    match = re.fullmatch(r"([a-z]+)([1-9]\d*)", name)
    if match and match[1] in DEFENCES and int(match[2]) in DEFENCES[match[1]][1]:
        return DEFENCES[match[1]][0], int(match[2])
    known = ", ".join(f"{kind}{own[0]}, {kind}{own[1]} ... {kind}{own[-1]}" for kind, (_, own) in DEFENCES.items())
    raise InputError(f"There is no defence {name!r}. There are none, {known}.")


def defend(name: str, images: Tensor, seeds: Sequence[int]) -> Tensor:
    """Apply a defence such as "jpeg75". A random one draws from each image's own seed, whatever the batch."""
    if name == NONE or not len(images):
        return images
    apply, strength = parse(name)
    return torch.stack([apply(image, strength, seed).float().round().byte() for image, seed in zip(images, seeds)])
