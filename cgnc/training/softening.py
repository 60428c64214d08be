"""A gradient that also passes through ReLUs that are nearly on, so that it says less about one photo and one model."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

_DEEP = 6
"""A feature map is deep when the image's side is this many times its own, as in ResNet's last three stages."""


class SoftReLUs(TorchFunctionMode):
    """Inside the block, deep ReLUs give the same values, but the step in their gradient is a sigmoid.

    `softness` is its width, as a share of the map's mean magnitude. `side` is that of the network's input.
    """

    def __init__(self, softness: float, side: int) -> None:
        super().__init__()
        self.softness, self.side = softness, side

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is F.relu and args[0].ndim == 4 and args[0].shape[2] * _DEEP <= self.side:
            return _SoftReLU.apply(args[0], self.softness, kwargs["inplace"])
        return func(*args, **kwargs or {})


class _SoftReLU(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, softness: float, inplace: bool) -> Tensor:
        width = x.abs().mean((1, 2, 3), keepdim=True).mul_(softness).clamp_(min=1e-12)
        ctx.save_for_backward((x / width).sigmoid_())
        if inplace:
            ctx.mark_dirty(x)
        return F.relu(x, inplace)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:  # type: ignore[override]
        return gradient * ctx.saved_tensors[0], None, None
