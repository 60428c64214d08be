"""What training makes of each photo, and how the surrogate gets to see the result."""

import math
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from cgnc.classifiers.classifier import Classifier
from cgnc.devices import upload
from cgnc.training.recipe import Difficulty, Recipe
from cgnc.training.softening import SoftReLUs

SMALLEST_FOR_WINDOWS = 128
"""A part of a smaller image shows a classifier too little."""


@dataclass(frozen=True)
class View:
    images: Tensor
    """Floats in [0, 1], for the generator to perturb."""
    share: float = 1
    """The surrogate sees them at this share of its own input's side."""
    warp: Tensor | None = None
    """Per image, the affine map through which the surrogate sees it, [N, 2, 3]."""

    def logits(self, adversarial: Tensor, surrogate: Classifier, softness: float = 0) -> Tensor:
        side = round((surrogate.size or adversarial.shape[-1]) * self.share)
        if self.warp is not None:
            warp = self.warp.repeat(len(adversarial) // len(self.warp), 1, 1)  # A team has several of each image.
            grid = F.affine_grid(warp, [len(adversarial), 3, side, side], align_corners=False)
            adversarial = F.grid_sample(adversarial, grid, padding_mode="reflection", align_corners=False)
        with SoftReLUs(softness, side) if softness else nullcontext():
            return surrogate(adversarial, side)


def centre(photos: Tensor, size: int) -> Tensor:
    top, left = (round((side - size) / 2) for side in photos.shape[-2:])
    return photos[..., top : top + size, left : left + size]


def draw(
    photos: Tensor, size: int, recipe: Recipe, difficulty: Difficulty, whole: bool, zoom_draw: float
) -> Iterator[View]:
    """The recipe's views of square float photos, which are `size` or a little larger. Draws from torch's own stream.

    `whole` is for a surrogate that cannot take a window.
    """
    first, last = recipe.contrast
    contrast = first + (last - first) * difficulty.contrast
    if contrast != 1:
        # A faint photo lets the target's pattern form. One harsher than any real photo then makes it hold.
        photos = ((photos - 0.5) * contrast + 0.5).clamp(0, 1)
    for name in recipe.views:
        if name == "centre":
            yield View(centre(photos, size))
        elif name == "turned":
            yield View(torch.stack([image.rot90(int(torch.randint(4, ())), (1, 2)) for image in centre(photos, size)]))
        elif name == "jittered":
            yield View(torch.stack([*map(_jitter(size), photos)]))
        else:
            yield _windows(photos, size, recipe, difficulty.distortion, whole, zoom_draw)


def _jitter(size: int) -> Callable[[Tensor], Tensor]:
    from torchvision.transforms import v2  # Seconds to import.

    colours = v2.RandomApply([v2.ColorJitter(0.8, 0.8, 0.8, 0.2)], p=0.8)
    return v2.Compose([v2.RandomResizedCrop(size), v2.RandomHorizontalFlip(), colours, v2.RandomGrayscale(0.2)])


def _windows(photos: Tensor, size: int, recipe: Recipe, strength: float, whole: bool, zoom_draw: float) -> View:
    """A random part of each photo at its true scale. Half the side costs the surrogate a quarter."""
    share = 1 if whole or size < SMALLEST_FOR_WINDOWS else recipe.window
    low, high = map(math.log, recipe.zoom)
    zoom = math.exp((low + (high - low) * zoom_draw) * strength)
    # Few distinct shapes, since each costs the backend a new choice of kernels.
    wanted = max(16, 4 * round(size * share / zoom / 4))
    side = min(wanted, photos.shape[-1])
    corners = torch.randint(photos.shape[-1] - side + 1, (len(photos), 2)).tolist()
    windows = torch.stack([photo[:, y : y + side, x : x + side] for photo, (y, x) in zip(photos, corners)])
    angle, stretch = (2 * torch.rand(2, len(photos)) - 1) * recipe.warp * strength
    # A window that is larger than the photo is filled by reflection.
    return View(windows, share, upload(warps(angle, stretch) * (wanted / side), photos.device))


def warps(angle: Tensor, stretch: Tensor) -> Tensor:
    """Affine maps, [N, 2, 3], from angles in radians and the logs of stretches that keep the area."""
    cos, sin, wide, zero = angle.cos(), angle.sin(), stretch.exp(), torch.zeros_like(angle)
    return torch.stack([cos * wide, -sin * wide, zero, sin / wide, cos / wide, zero], 1).view(-1, 2, 3)
