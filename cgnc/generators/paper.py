"""The network of Fang et al. (ECCV 2024): VL-Purifier, F-Encoder and CA-Decoder."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from cgnc.classifiers.folding import fold_batch_norm
from cgnc.devices import best_dtype
from cgnc.generators.network import ONE_PER_IMAGE, ImageIndex, Network

CODE = 16
WIDTH = 256
_PIXELS_AT_ONCE = 448
_MOST_PIXELS_WITH_SCORES_KEPT = 75**2
"""The features of a 299 px image. Beyond it, training computes the scores again: they grow with the square."""


def _product(rows: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`F.linear` of [N, L, C]. In fp32 that goes to MKL, which on AMD has a third of the speed of a 1x1 convolution."""
    if rows.device.type != "cpu" or rows.dtype != torch.float32 or torch.is_autocast_enabled("cpu"):
        return F.linear(rows, weight, bias)
    # On one thread, torch would turn a plain 1x1 convolution back into that MKL product. It does not do so for
    # a strided one, and a vertical stride changes nothing here, since the input is one row high.
    return F.conv2d(rows[:, None].permute(0, 3, 1, 2), weight[..., None, None], bias, stride=(2, 1))[:, :, 0].mT


class _Linear(nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        return _product(input, self.weight, self.bias)


class VLPurifier(nn.Module):
    """Turns the text embedding into a short code."""

    def __init__(self, text_width: int) -> None:
        super().__init__()
        self.linear = nn.utils.parametrizations.spectral_norm(nn.Linear(text_width, CODE, bias=False))

    def forward(self, text: Tensor) -> Tensor:
        return self.linear(text)


class FEncoder(nn.Module):
    """Three convolutions, each of which also sees the code, tiled over space."""

    def __init__(self, code_width: int = CODE) -> None:
        super().__init__()
        self.stem = nn.Conv2d(3 + code_width, 64, 7, bias=False)
        self.stem_norm = nn.BatchNorm2d(64)
        self.down = nn.ModuleList(
            normed(nn.Conv2d(inputs + code_width, 2 * inputs, 3, 2, 1, bias=False)) for inputs in (64, 128)
        )

    def forward(self, images: Tensor, code: Tensor, image_index: ImageIndex) -> Tensor:
        # Under reflection padding a tiled code adds one constant per channel, so it needs no convolution.
        weight = self.stem.weight
        x = F.conv2d(_reflect(images, 3), weight[:, :3])[image_index]
        x = self.stem_norm(x.add_(F.linear(code, weight[:, 3:].sum((2, 3)))[..., None, None])).relu_()
        for block in self.down:
            tiled = code.to(x.dtype)[:, None, None].expand(-1, *x.shape[2:], -1)
            x = block(torch.cat([x.permute(0, 2, 3, 1), tiled], 3).permute(0, 3, 1, 2))
        return x


class Residual(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.first = normed(nn.Conv2d(WIDTH, WIDTH, 3, bias=False))
        self.dropout = nn.Dropout(0.5)
        self.second = nn.Sequential(nn.Conv2d(WIDTH, WIDTH, 3, bias=False), nn.BatchNorm2d(WIDTH))

    def forward(self, x: Tensor) -> Tensor:
        return x + self.second(_reflect(self.dropout(self.first(_reflect(x, 1))), 1))


class Attention(nn.Module):
    """Self-attention, cross-attention to the text and a GEGLU, over the pixels.

    Cross-attention has one key, so its softmax is 1 and it adds a bias per class. Its query and key
    weights change nothing and get no gradient, and are left out.
    """

    def __init__(self, text_width: int) -> None:
        super().__init__()
        self.norm = nn.GroupNorm(32, WIDTH, eps=1e-6)
        self.enter = _Linear(WIDTH, WIDTH)
        self.self_norm = nn.LayerNorm(WIDTH)
        self.query, self.key, self.value = (_Linear(WIDTH, WIDTH, bias=False) for _ in range(3))
        self.self_out = _Linear(WIDTH, WIDTH)
        self.text_value = nn.Linear(text_width, WIDTH, bias=False)
        self.text_out = nn.Linear(WIDTH, WIDTH)
        self.mlp_norm = nn.LayerNorm(WIDTH)
        self.mlp_in = _Linear(WIDTH, 8 * WIDTH)
        self.mlp_out = _Linear(4 * WIDTH, WIDTH)
        self.leave = _Linear(WIDTH, WIDTH)
        nn.init.zeros_(self.leave.weight)
        nn.init.zeros_(self.leave.bias)

    def forward(self, x: Tensor, text: Tensor) -> Tensor:
        pixels = self.enter(self.norm(x).permute(0, 2, 3, 1).flatten(1, 2))
        h = self.self_norm(pixels)
        inputs = pixels, self.query(h), self.key(h), self.value(h), self.text_out(self.text_value(text))[:, None]
        if x.device.type == "cpu":
            change = torch.cat([self._in_chunks(*one) for one in zip(*(tensor.split(1) for tensor in inputs))])
        else:
            change = self._change(*inputs)
        return x + change.unflatten(1, x.shape[2:]).permute(0, 3, 1, 2)

    def _in_chunks(self, pixels: Tensor, query: Tensor, *shared: Tensor) -> Tensor:
        """One image, a few hundred pixels at a time, so that the scores and the GEGLU stay in cache."""
        runs = zip(pixels.split(_PIXELS_AT_ONCE, 1), query.split(_PIXELS_AT_ONCE, 1))
        if torch.is_grad_enabled() and pixels.shape[1] > _MOST_PIXELS_WITH_SCORES_KEPT:
            return torch.cat([checkpoint(self._change, *run, *shared, use_reentrant=False) for run in runs], 1)
        return torch.cat([self._change(*run, *shared) for run in runs], 1)

    def _change(self, pixels: Tensor, query: Tensor, key: Tensor, value: Tensor, from_text: Tensor) -> Tensor:
        if pixels.device.type == "cpu":  # The CPU's fused kernel reaches a quarter of the speed of these two products.
            attended = _product(_product(query / WIDTH**0.5, key[0]).softmax(-1), value[0].T)
        else:
            attended = F.scaled_dot_product_attention(query[:, None], key[:, None], value[:, None])[:, 0]
        pixels = pixels + self.self_out(attended) + from_text
        features, gate = self.mlp_in(self.mlp_norm(pixels)).chunk(2, -1)
        return self.leave(pixels + self.mlp_out(features * F.gelu(gate)))


class CADecoder(nn.Module):
    """Six residual blocks, with attention after the second and the fourth, then back up to pixels."""

    def __init__(self, text_width: int, attention: bool) -> None:
        super().__init__()
        self.blocks = nn.ModuleList(Residual() for _ in range(6))
        self.attention = nn.ModuleDict({after: Attention(text_width) for after in ("2", "4") if attention})
        self.up = nn.Sequential(
            *(normed(nn.ConvTranspose2d(inputs, inputs // 2, 3, 2, 1, 1, bias=False)) for inputs in (256, 128))
        )
        self.out = nn.Conv2d(64, 3, 7)

    def forward(self, x: Tensor, text: Tensor) -> Tensor:
        for number, block in enumerate(self.blocks, 1):
            x = block(x)
            if str(number) in self.attention:
                x = self.attention[str(number)](x, text)
        # Three output channels leave most vector lanes idle. The same convolution as a stride-4 one that
        # yields each 4x4 block of pixels at once fills them.
        shifts = [F.pad(self.out.weight, (j, 3 - j, i, 3 - i)) for i in range(4) for j in range(4)]
        blocks = F.conv2d(_reflect(self.up(x), 3), torch.stack(shifts, 1).flatten(0, 1), stride=4)
        assert self.out.bias is not None
        return F.pixel_shuffle(blocks.float(), 4) + self.out.bias[:, None, None]


class PaperNetwork(Network):
    """`one_hot` and `attention` switch off the parts that the paper's ablation does."""

    cpu_batch = 2
    blur: Tensor

    def __init__(self, text: Tensor, conditions: Tensor, one_hot: bool = False, attention: bool = True) -> None:
        super().__init__(text, conditions, one_hot)
        self.purifier = VLPurifier(self.conditions.shape[1])
        self.encoder = FEncoder()
        self.decoder = CADecoder(self.conditions.shape[1], attention)
        taps = torch.tensor([-0.5, 0.0, -0.5]).exp()
        self.register_buffer("blur", (taps.outer(taps) / taps.sum() ** 2).repeat(3, 1, 1, 1), persistent=False)

    def forward(self, images: Tensor, slots: Tensor, image_index: ImageIndex = ONE_PER_IMAGE) -> Tensor:
        dtype = self.encoder.stem.weight.dtype
        text = self.condition(slots)
        images = images.to(dtype, memory_format=torch.channels_last)
        return self.bound(
            self.decoder(self.encoder(images, self.purifier(text).to(dtype), image_index), text.to(dtype)), images
        )

    def bound(self, raw: Tensor, images: Tensor) -> Tensor:
        # The decoder rounds sizes up to a multiple of 4. The paper drops the first row and the last column.
        height, width = images.shape[2:]
        return F.conv2d(raw[..., -height:, :width].float().tanh(), self.blur, padding=1, groups=3)

    def frozen(self) -> Network:
        network = super().frozen()
        device = self.blur.device
        probe = torch.zeros(1, 3, 16, 16, device=device, requires_grad=True)
        fold_batch_norm(network, lambda: network(probe, torch.zeros(1, dtype=torch.long)))
        for part in (network.encoder, network.decoder):
            part.to(best_dtype(device), memory_format=torch.channels_last)  # type: ignore[call-overload]
        return network


def normed(conv: nn.Conv2d | nn.ConvTranspose2d) -> nn.Sequential:
    return nn.Sequential(conv, nn.BatchNorm2d(conv.out_channels), nn.ReLU(inplace=True))


def _reflect(x: Tensor, by: int) -> Tensor:
    # Autocast on the CPU would send the padding to fp32 and back.
    with torch.autocast("cpu", enabled=False):
        return F.pad(x, (by,) * 4, mode="reflect")
