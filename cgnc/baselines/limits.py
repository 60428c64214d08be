"""The two limits that a transfer attack lies between: random noise, and an attacker who has the model's weights."""

import random
from collections.abc import Sequence

import torch
from torch import Tensor

from cgnc.classifiers.classifier import Classifier
from cgnc.devices import upload
from cgnc.generators.generator import bounded
from cgnc.training.refining import OneByOne

_SAFE_LEAD = 0.5
"""In logits. The search may run in bf16, and its result must also hold in fp32."""
_MOMENTUM = 0.75


class Noise(OneByOne):
    """Every value goes up or down by the whole bound, at random."""

    device = torch.device("cpu")

    def attack(self, clean: Tensor, target: int, eps: int, seed: str) -> Tensor:
        draws = torch.Generator().manual_seed(random.Random(seed).getrandbits(63))
        return bounded(clean, (torch.randint(2, clean.shape, generator=draws) * 2.0 - 1) * eps, eps)


class WhiteBox(OneByOne):
    """Targeted PGD with momentum and a shrinking step. It stops as soon as every one of `models` is fooled."""

    def __init__(self, models: Sequence[Classifier], steps: int) -> None:
        self.models, self.steps, self.device = models, steps, models[0].device

    @torch.enable_grad()
    def attack(self, clean: Tensor, target: int, eps: int, seed: str) -> Tensor:
        targets = upload(torch.tensor([target]), self.device)
        lowest, highest = ((clean.float() + bound).clamp(0, 255) for bound in (-eps, eps))
        sample, momentum = clean.float(), torch.zeros_like(lowest)
        best, best_lead = sample, -float("inf")
        for step in range(self.steps + 1):
            stored = sample.round().requires_grad_()
            lead = torch.cat([model.lead(stored / 255, targets) for model in self.models]).min()
            if lead > best_lead:
                best, best_lead = stored.detach(), lead.item()
            if best_lead > _SAFE_LEAD or step == self.steps:
                break
            (gradient,) = torch.autograd.grad(lead, stored)
            momentum = _MOMENTUM * momentum + gradient / gradient.abs().mean().clamp(min=1e-30)
            size = max(0.25, min(eps / 2, 2 + eps / 16) * (1 - step / self.steps))
            sample = (sample + size * momentum.sign()).clamp(lowest, highest)
        return bounded(clean, best - clean, eps)
