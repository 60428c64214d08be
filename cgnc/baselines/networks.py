"""The generators that the paper compares with, each as a variation of its encoder and decoder."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from cgnc.generators.network import ONE_PER_IMAGE, ImageIndex
from cgnc.generators.paper import WIDTH, FEncoder, PaperNetwork, Residual


class CGSP(PaperNetwork):
    """Yang et al. 2022: the paper's network with a one-hot vector for the text, and no attention."""

    def __init__(self, text: Tensor, conditions: Tensor, one_hot: bool = True) -> None:
        super().__init__(text, conditions, one_hot, attention=False)


class _BlindEncoder(PaperNetwork):
    """The encoder sees no condition. Whatever tells the target enters at the bottleneck."""

    def __init__(self, text: Tensor, conditions: Tensor, one_hot: bool = True) -> None:
        super().__init__(text, conditions, one_hot, attention=False)
        del self.purifier
        self.encoder = FEncoder(code_width=0)

    def forward(self, images: Tensor, slots: Tensor, image_index: ImageIndex = ONE_PER_IMAGE) -> Tensor:
        dtype = self.encoder.stem.weight.dtype
        images = images.to(dtype, memory_format=torch.channels_last)
        features = self.encoder(images, images.new_zeros(len(images), 0), ONE_PER_IMAGE)[image_index]
        condition = self.condition(slots)
        return self.bound(self.decoder(self.merge(features, condition).to(features.dtype), condition), images)

    def merge(self, features: Tensor, condition: Tensor) -> Tensor:
        return features


class TTP(_BlindEncoder):
    """Naseer et al. 2021: one generator per target, with no condition. Its loss is in `ttp.py`."""


class MAN(_BlindEncoder):
    """Han et al. 2019, in its recalibration form: the one-hot label gates the bottleneck's channels."""

    def __init__(self, text: Tensor, conditions: Tensor, one_hot: bool = True) -> None:
        super().__init__(text, conditions, one_hot)
        self.gate = nn.Sequential(
            nn.Linear(conditions.shape[1], WIDTH), nn.ReLU(), nn.Linear(WIDTH, WIDTH), nn.Sigmoid()
        )
        # With torch's own start, every gate is near a half whatever the label. This one sets the targets apart.
        nn.init.normal_(self.gate.get_parameter("0.weight"))
        nn.init.kaiming_normal_(self.gate.get_parameter("2.weight"))

    def merge(self, features: Tensor, condition: Tensor) -> Tensor:
        return features * self.gate(condition)[..., None, None]


class DynamicConv(nn.Module):
    """A static 3x3 convolution, plus a mix of 1x1 kernels that each input chooses for itself."""

    def __init__(self, static: nn.Module, kernels: int = 4) -> None:
        super().__init__()
        self.static = static
        self.kernels = nn.Parameter(torch.randn(kernels, WIDTH, WIDTH) / WIDTH)
        self.choose = nn.Linear(WIDTH, kernels)

    def forward(self, padded: Tensor) -> Tensor:
        x = padded[..., 1:-1, 1:-1]
        kernel = torch.einsum("nk,koi->noi", self.choose(x.mean((2, 3))).softmax(1), self.kernels)
        return self.static(padded) + torch.einsum("noi,nihw->nohw", kernel, x)


class DGTAPI(_BlindEncoder):
    """After Feng et al. 2023: dynamic convolutions, and a learnt pattern of the target injected into the features."""

    def __init__(self, text: Tensor, conditions: Tensor, one_hot: bool = True) -> None:
        super().__init__(text, conditions, one_hot)
        self.pattern = nn.Parameter(0.1 * torch.randn(1, WIDTH, 14, 14))
        for block in self.decoder.blocks:
            assert isinstance(block, Residual)
            block.first[0] = DynamicConv(block.first[0])

    def merge(self, features: Tensor, condition: Tensor) -> Tensor:
        return features + F.interpolate(self.pattern, features.shape[2:], mode="bilinear")
