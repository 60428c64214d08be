"""The masks of masked fine-tuning (MFT)."""

import torch
from torch import Tensor

PATCH = 32


def patch_side(size: int) -> int:
    """The paper's 32 px. Images under its 224 px keep its 7 by 7 grid, or they would have a single patch."""
    return min(PATCH, max(1, size // 7))


def patch_mask(count: int, height: int, width: int, ratio: float, patch: int) -> Tensor:
    """[count, 1, height, width] of ones, with floor(ratio * n) of each image's n whole patches set to zero."""
    rows, columns = height // patch, width // patch
    dropped = torch.rand(count, rows * columns).argsort(1)[:, : int(ratio * rows * columns + 1e-9)]
    grid = torch.ones(count, rows * columns).scatter_(1, dropped, 0).view(count, 1, rows, columns)
    mask = torch.ones(count, 1, height, width)
    mask[..., : rows * patch, : columns * patch] = grid.repeat_interleave(patch, 2).repeat_interleave(patch, 3)
    return mask
