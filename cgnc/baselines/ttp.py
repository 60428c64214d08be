"""The loss of TTP (Naseer et al. 2021), which matches the surrogate's view of real images of the target."""

from collections.abc import Mapping, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from cgnc.classifiers.classifier import Classifier
from cgnc.devices import upload
from cgnc.training.views import centre


def symmetric_kl(first: Tensor, second: Tensor) -> Tensor:
    """Between the softmaxes of two sets of rows, per row."""
    first, second = first.log_softmax(1), second.log_softmax(1)
    return ((first.exp() - second.exp()) * (first - second)).sum(1)


class DistributionLoss:
    """Symmetric KL to the outputs on photos of the target, plus the same between the batches' similarities."""

    def __init__(self, surrogates: Sequence[Classifier], exemplars: Mapping[int, Tensor], size: int) -> None:
        """`exemplars` has uint8 photos of each target."""
        device = surrogates[0].device
        with torch.no_grad():
            batches = (upload(centre(torch.cat(list(exemplars.values())), size), device) / 255).split(8)
            self.real = torch.stack([torch.cat([*map(surrogate, batches)]) for surrogate in surrogates]).mean(0)
        self.classes = upload(torch.tensor([target for target, own in exemplars.items() for _ in own]), device)

    def __call__(self, logits: Tensor, targets: Tensor) -> Tensor:
        # For each view, a random one of its own target's photos.
        draws = upload(1 + torch.rand(len(logits), len(self.real)), logits.device)
        real = self.real[(draws * (self.classes == targets[:, None])).argmax(1)]
        ours, theirs = F.normalize(logits), F.normalize(real)
        return symmetric_kl(logits, real) + symmetric_kl(ours @ ours.T, theirs @ theirs.T)
