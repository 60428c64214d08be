"""Make a generator's samples stronger, by a few gradient steps on the surrogates for each."""

import random
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from cgnc.classifiers.classifier import Classifier
from cgnc.devices import upload
from cgnc.generators.generator import Generator, bounded
from cgnc.generators.layouts import layout_seeds
from cgnc.training.losses import margin
from cgnc.training.views import View, warps

_VIEWS = 2
"""Of the whole sample, in each step."""
_WARP = 0.15
_ZOOM = 0.25
"""The log of the largest magnification, in or out."""
_SHIFT = 0.1
_SOFTNESS = 0.33
_FIRST_STEP = 0.3
"""As a share of eps. Later steps shrink towards zero."""


class OneByOne:
    """An attack on single images, behind the `perturb` of a generator."""

    device: torch.device

    def attack(self, clean: Tensor, target: int, eps: int, seed: str) -> Tensor:
        """From one uint8 image on `device`, [1, 3, H, W], to its sample. Every draw follows from `seed`."""
        raise NotImplementedError

    def batch_size(self, images: Tensor) -> int:
        """Steps magnify rounding, which depends on a batch's shape. Alone, a sample always gets the same bytes."""
        return 1

    def perturb(
        self,
        images: Tensor,
        targets: Sequence[int],
        eps: int,
        sources: Sequence[int] | None = None,
        memo: object = None,
        seed: int = 0,
    ) -> Tensor:
        rows = list(range(len(images)) if sources is None else sources)
        wanted = zip(rows, targets, layout_seeds(images, rows, list(targets), seed))
        made = [self.attack(upload(images[[row]], self.device), target, eps, own) for row, target, own in wanted]
        return torch.cat(made).to(images)


class Refined(OneByOne):
    """A generator's sample under `seed`, followed by `steps` steps, against `surrogates` in turn."""

    def __init__(self, generator: Generator, surrogates: Sequence[Classifier], steps: int, seed: int = 0) -> None:
        self.generator, self.surrogates, self.steps, self.seed = generator, surrogates, steps, seed
        self.device = surrogates[0].device

    def attack(self, clean: Tensor, target: int, eps: int, seed: str) -> Tensor:
        start = self.generator.perturb(clean, target, eps, seed=self.seed)
        draws = torch.Generator().manual_seed(random.Random(seed).getrandbits(63))
        lowest, highest = ((clean.float() + bound).clamp(0, 255) for bound in (-eps, eps))
        sample, momentum = start.float(), torch.zeros_like(lowest)
        for step in range(self.steps):
            momentum += self._direction(sample, target, self.surrogates[step % len(self.surrogates)], draws)
            size = eps * _FIRST_STEP * (1 - step / self.steps)
            sample = (sample - size * momentum.sign()).clamp(lowest, highest)
        return bounded(clean, sample - clean, eps)

    @torch.enable_grad()
    def _direction(self, sample: Tensor, target: int, surrogate: Classifier, draws: torch.Generator) -> Tensor:
        """The gradient of the loss over a few random views, at length 1 so that each surrogate counts the same."""
        turn, stretch, zoom, right, down = 2 * torch.rand(5, _VIEWS, generator=draws) - 1
        warp = warps(turn * _WARP, stretch * _WARP) * (zoom * _ZOOM).exp()[:, None, None]
        warp[:, :, 2] = torch.stack([right, down], 1) * _SHIFT
        shown = (sample / 255).requires_grad_()
        view = View(shown, warp=upload(warp, self.device))
        logits = view.logits(shown.expand(_VIEWS, -1, -1, -1), surrogate, _SOFTNESS)
        (gradient,) = torch.autograd.grad(
            margin(logits, logits.new_full([_VIEWS], target, dtype=torch.long)).sum(), shown
        )
        return F.normalize(gradient, dim=(1, 2, 3), eps=1e-30)
