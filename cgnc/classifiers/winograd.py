"""Wide 3x3 convolutions with half the multiplications, for fp32 inference on a CPU, where oneDNN does them all.

This is Winograd's F(4, 3) (Lavin and Gray, CVPR 2016) down the columns only, which leaves six 1x3 convolutions
and rounds about as little as the direct sum.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

_FEWEST_CHANNELS = 128
"""Below this, the transforms cost what they save."""
_POINTS = torch.tensor([0, 1, -1, 0.5, -2], dtype=torch.float64)


def _evaluation(terms: int) -> Tensor:
    """From a polynomial's coefficients to its values at the points, and at infinity."""
    return torch.cat([_POINTS[:, None] ** torch.arange(terms), torch.eye(terms)[-1:]])


_INPUT, _KERNEL, _OUTPUT = _evaluation(6).inverse().T.float(), _evaluation(3), _evaluation(4).T.float()


class WinogradConv(nn.Module):
    def __init__(self, direct: nn.Conv2d) -> None:
        super().__init__()
        self.direct = direct
        kernels = torch.einsum("pr,oirc->poci", _KERNEL, direct.weight.double()).float().contiguous()
        self.kernels = [kernel[:, None].permute(0, 3, 1, 2) for kernel in kernels]

    def forward(self, x: Tensor) -> Tensor:
        if x.requires_grad:
            return self.direct(x)
        count, channels, height, width = x.shape
        tiles = -(-height // 4)
        padded = F.pad(x.permute(0, 2, 3, 1), (0, 0, 0, 0, 1, 1 + -height % 4)).flatten(2)
        values = x.new_empty(6, count, tiles, width * channels)
        for image, out in zip(padded, values.unbind(1)):
            torch.bmm(_INPUT.expand(tiles, -1, -1), image.unfold(0, 6, 4).mT, out=out.transpose(0, 1))
        inputs = values.view(6, count, tiles, width, channels).permute(0, 1, 4, 2, 3)
        # The value at 1 enters every output row once, so it carries the bias.
        biases = [self.direct.bias if point == 1 else None for point in range(6)]
        products = [F.conv2d(*one, padding=(0, 1)).permute(0, 2, 3, 1) for one in zip(inputs, self.kernels, biases)]
        stacked = torch.stack(products).view(6, count * tiles, -1).transpose(0, 1)
        rows = torch.bmm(_OUTPUT.expand(count * tiles, -1, -1), stacked)
        return rows.view(count, 4 * tiles, width, -1)[:, :height].contiguous().permute(0, 3, 1, 2)


def use_winograd(model: nn.Module) -> None:
    """In place, in a frozen, channels-last fp32 model that stays on the CPU."""
    for name, conv in list(model.named_modules()):
        if (
            type(conv) is nn.Conv2d
            and (conv.kernel_size, conv.stride, conv.padding, conv.dilation) == ((3, 3), (1, 1), (1, 1), (1, 1))
            and (conv.groups, conv.padding_mode) == (1, "zeros")
            and min(conv.in_channels, conv.out_channels) >= _FEWEST_CHANNELS
        ):
            model.set_submodule(name, WinogradConv(conv))
