"""fp32's predictions at nearly bf16's speed: look at every image in bf16, and at the close calls again in fp32."""

from copy import deepcopy
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from cgnc.classifiers.classifier import Classifier, ModelFailure
from cgnc.devices import best_device, best_dtype

CALIBRATION_IMAGES = 64
_RIVALS = 4
_SAFETY = 2
"""The margin is so many times the worst error that was seen."""
_MOST_REPEATED = 0.5
"""With more close calls than this share, fp32 alone is as fast."""


def hardware_gains() -> bool:
    return best_dtype(best_device()) == torch.bfloat16


@dataclass(frozen=True)
class FirstLook:
    """For `Classifier.first_look`."""

    rough: Classifier
    margin: float
    """A prediction that leads by less, in logits, is a close call."""

    def __call__(self, images: Tensor) -> tuple[Tensor, Tensor] | None:
        """Logits, and which of them to compute again. None if bf16 cannot answer for these images."""
        try:
            logits = self.rough.logits(images)
        except ModelFailure:
            return None
        return logits, (_leads(logits) < self.margin).cpu()


def rough_copy(model: Classifier) -> Classifier:
    """`model`, as it was loaded, in bf16. timm's last layer stays in fp32: a logit of 16 would be good to 0.06."""
    network: Any = model.network
    head = network.get_classifier() if hasattr(network, "pretrained_cfg") else None
    exact = deepcopy(head)
    model.tuned(low_precision=True)
    if isinstance(head, torch.nn.Linear) and exact:
        exact.to(model.device)
        head.register_forward_hook(lambda _, inputs, __: exact(inputs[0].float()))
    return model


def margin(rough: Classifier, exact: Classifier, images: Tensor) -> float | None:
    """From bf16's errors in the best class's lead over its nearest rivals. None if bf16 would not pay."""
    ours, theirs = exact.logits(images), rough.logits(images)
    errors = (theirs - ours).gather(1, ours.topk(min(1 + _RIVALS, ours.shape[1])).indices)
    found = _SAFETY * (errors[:, :1] - errors).abs().max().item()
    return found if (_leads(theirs) < found).float().mean() <= _MOST_REPEATED else None


def _leads(logits: Tensor) -> Tensor:
    best = logits.topk(min(2, logits.shape[1])).values
    return best[:, 0] - best[:, -1]
