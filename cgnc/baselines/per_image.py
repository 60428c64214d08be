"""Iterative attacks that need no generator: MIM, DIM and Logit."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from cgnc.baselines.limits import Noise, WhiteBox
from cgnc.classifiers.classifier import Classifier
from cgnc.classifiers.defences import resize_and_pad
from cgnc.devices import upload
from cgnc.generators.generator import bounded, require_pixels
from cgnc.training.losses import LOSSES

_DIVERSE_CHANCE = 0.7
_SMALLEST = 0.9


@dataclass(frozen=True)
class Method:
    loss: str
    iterations: int
    diverse: bool = False
    """Resize and pad the input at random, on most steps."""
    smoothed: bool = False
    """Blur the gradient with a 5x5 Gaussian."""
    step: float = 2
    """In 255ths."""


METHODS = {
    "mim": Method("cross-entropy", 20),
    "dim": Method("cross-entropy", 20, diverse=True),
    "logit": Method("logit", 300, diverse=True, smoothed=True),
}
ITERATIONS = {name: method.iterations for name, method in METHODS.items()} | {"pgd": 40, "noise": 0}
"""By default."""


class PerImageAttack:
    """Sign-gradient steps with momentum 1, behind the `perturb` of a generator."""

    def __init__(
        self, method: str, surrogates: Sequence[Classifier], iterations: int | None = None, seed: int = 0
    ) -> None:
        self.method, self.surrogates, self.seed = METHODS[method], surrogates, seed
        self.iterations = iterations or self.method.iterations
        self.device = surrogates[0].device

    def batch_size(self, images: Tensor) -> int:
        return min(surrogate.batch_size(images) for surrogate in self.surrogates)

    def perturb(
        self,
        images: Tensor,
        targets: Sequence[int],
        eps: int = 16,
        sources: Sequence[int] | None = None,
        memo: object = None,
        seed: int = 0,
    ) -> Tensor:
        require_pixels(images, eps)
        images = images if sources is None else images[list(sources)]
        batch = self.batch_size(images)
        parts = zip(images.split(batch), torch.tensor(targets).split(batch))
        made = [self._attack(upload(x, self.device), upload(y, self.device), eps).to(images) for x, y in parts]
        return torch.cat(made)

    def _attack(self, images: Tensor, targets: Tensor, eps: int) -> Tensor:
        pixels = images.float()
        method, random = self.method, torch.Generator().manual_seed(self.seed)
        delta, momentum = torch.zeros_like(pixels), torch.zeros_like(pixels)
        for _ in range(self.iterations):
            with torch.enable_grad():
                shown = (pixels + delta.requires_grad_()) / 255
                if method.diverse and torch.rand((), generator=random) < _DIVERSE_CHANCE:
                    shown = resize_and_pad(shown, _SMALLEST, random)
                loss = torch.stack([LOSSES[method.loss](surrogate(shown), targets) for surrogate in self.surrogates])
                (gradient,) = torch.autograd.grad(loss.sum(), delta)
            if method.smoothed:
                from torchvision.transforms.v2.functional import gaussian_blur  # Seconds to import.

                gradient = gaussian_blur(gradient, [5, 5], [1.0, 1.0])
            momentum += F.normalize(gradient.flatten(1), p=1, eps=1e-30).view(gradient.shape)
            delta = (pixels + (delta.detach() - method.step * momentum.sign()).clamp(-eps, eps)).clamp(0, 255) - pixels
        return bounded(images, delta, eps)


def per_image_attack(
    method: str, surrogates: Sequence[Classifier], iterations: int, seed: int
) -> PerImageAttack | WhiteBox | Noise:
    if method in METHODS:
        return PerImageAttack(method, surrogates, iterations, seed)
    return WhiteBox(surrogates, iterations) if method == "pgd" else Noise()
