"""The loss of TTP (Naseer et al. 2021), which matches the surrogate's view of real images of the target."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from cgnc.classifier import Classifier
from cgnc.devices import upload
from cgnc.views import centre


def symmetric_kl(first: Tensor, second: Tensor) -> Tensor:
    """Between the softmaxes of two sets of rows, per row."""
    first, second = first.log_softmax(1), second.log_softmax(1)
    return ((first.exp() - second.exp()) * (first - second)).sum(1)


class DistributionLoss:
    """Symmetric KL to the outputs on photos of the target, plus the same between the batches' similarities."""

    def __init__(self, surrogates: Sequence[Classifier], exemplars: Tensor, size: int) -> None:
        with torch.no_grad():
            batches = (upload(centre(exemplars, size), surrogates[0].device) / 255).split(8)
            self.real = torch.stack([torch.cat([*map(surrogate, batches)]) for surrogate in surrogates]).mean(0)

    def __call__(self, logits: Tensor, targets: Tensor) -> Tensor:
        real = self.real[upload(torch.randint(len(self.real), (len(logits),)), logits.device)]
        ours, theirs = F.normalize(logits), F.normalize(real)
        return symmetric_kl(logits, real) + symmetric_kl(ours @ ours.T, theirs @ theirs.T)
