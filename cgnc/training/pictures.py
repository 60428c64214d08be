"""Choose the part of a target's photos that its tile starts from."""

import torch
import torch.nn.functional as F
from torch import Tensor

from cgnc.classifiers.classifier import Classifier
from cgnc.devices import upload
from cgnc.training.losses import margin
from cgnc.training.views import SMALLEST_FOR_WINDOWS

_CENTRED = [(side, 1 / 2, 1 / 2) for side in (1, 0.78, 0.625, 0.44)]
_CROPS = _CENTRED + [(0.625, down, across) for down in (0.1, 0.9) for across in (0.1, 0.9)]
"""Each is a share of the photo's side, and how far down and across it lies, from 0 to 1."""


@torch.no_grad()
def best_picture(photos: Tensor, target: int, judge: Classifier, side: int, share: float) -> Tensor:
    """Of some crops of square uint8 photos, the one that `judge` most takes for the target, at `side` px.

    `share` is how much of an image's side the picture will cover. The judge sees it at that scale if it can.
    """
    whole, crops = photos.shape[-1], []
    for size, down, across in _CROPS:
        kept = round(size * whole)
        top, left = round(down * (whole - kept)), round(across * (whole - kept))
        crop = photos[..., top : top + kept, left : left + kept] / 255
        crops.append(F.interpolate(crop, side, mode="bilinear", antialias=True))
    pictures = torch.cat(crops)
    is_part = judge.size and judge.size >= SMALLEST_FOR_WINDOWS and judge.takes_window(share)
    seen_at = round(share * (judge.size or 0)) if is_part else None
    logits = judge(upload(pictures, judge.device), seen_at)
    best = margin(logits, logits.new_full([len(logits)], target, dtype=torch.long)).argmin()
    return (pictures[int(best)] * 255).round().byte()
