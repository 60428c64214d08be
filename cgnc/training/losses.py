"""What training minimises: from a surrogate's logits and the targets, one value per view."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

Loss = Callable[[Tensor, Tensor], Tensor]


def cross_entropy(logits: Tensor, targets: Tensor) -> Tensor:
    return F.cross_entropy(logits, targets, reduction="none")


def logit(logits: Tensor, targets: Tensor) -> Tensor:
    return -logits.gather(1, targets[:, None])[:, 0]


def margin(logits: Tensor, targets: Tensor) -> Tensor:
    """Raise the target's logit, and at half that weight lower its strongest rivals'.

    Cross-entropy has no gradient left once the surrogate is fooled, long before the victims are.
    """
    return logit(logits, targets) + 0.5 * logits.scatter(1, targets[:, None], -torch.inf).logsumexp(1)


LOSSES: dict[str, Loss] = {"cross-entropy": cross_entropy, "logit": logit, "margin": margin}
