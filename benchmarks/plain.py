"""The baseline: the paper's network written plainly, layer by layer, with nothing folded, fused or shared."""

import time

import torch
import torch.nn.functional as F
from torch import nn


def block(conv, *before):
    return nn.Sequential(*before, conv, nn.BatchNorm2d(conv.out_channels), nn.ReLU(True))


class Attend(nn.Module):
    def __init__(self, context):
        super().__init__()
        self.norm, self.out = nn.LayerNorm(256), nn.Linear(256, 256)
        self.q, self.k, self.v = (nn.Linear(width, 256, bias=False) for width in (256, context, context))

    def forward(self, x, context=None):
        h = self.norm(x)
        context = h if context is None else context
        return x + self.out((self.q(h) @ self.k(context).mT / 16).softmax(-1) @ self.v(context))


class Transformer(nn.Module):
    def __init__(self):
        super().__init__()
        self.enter, self.leave = nn.Sequential(nn.GroupNorm(32, 256), nn.Conv2d(256, 256, 1)), nn.Conv2d(256, 256, 1)
        self.own, self.cross = Attend(256), Attend(512)
        self.widen, self.narrow = nn.Sequential(nn.LayerNorm(256), nn.Linear(256, 2048)), nn.Linear(1024, 256)

    def forward(self, x, text):
        h = self.cross(self.own(self.enter(x).flatten(2).mT), text[:, None])
        value, gate = self.widen(h).chunk(2, -1)
        return x + self.leave((h + self.narrow(value * F.gelu(gate))).mT.reshape(x.shape))


class PlainNetwork(nn.Module):
    def __init__(self):
        super().__init__()
        self.code = nn.utils.spectral_norm(nn.Linear(512, 16, bias=False))
        self.down = nn.ModuleList([block(nn.Conv2d(19, 64, 7, bias=False), nn.ReflectionPad2d(3))])
        self.down.extend(block(nn.Conv2d(width + 16, 2 * width, 3, 2, 1, bias=False)) for width in (64, 128))
        self.residuals = nn.ModuleList(
            nn.Sequential(
                block(nn.Conv2d(256, 256, 3, bias=False), nn.ReflectionPad2d(1)),
                block(nn.Conv2d(256, 256, 3, bias=False), nn.Dropout(0.5), nn.ReflectionPad2d(1))[:-1],
            )
            for _ in range(6)
        )
        self.transformers = nn.ModuleDict({"1": Transformer(), "3": Transformer()})
        self.up = nn.Sequential(
            *(block(nn.ConvTranspose2d(width, width // 2, 3, 2, 1, 1, bias=False)) for width in (256, 128)),
            *(nn.ReflectionPad2d(3), nn.Conv2d(64, 3, 7), nn.Tanh(), nn.Conv2d(3, 3, 3, 1, 1, groups=3, bias=False)),
        )

    def forward(self, x, text):
        code = self.code(text)[..., None, None]
        for layer in self.down:
            x = layer(torch.cat([x, code.expand(-1, -1, *x.shape[2:])], 1))
        for number, residual in enumerate(self.residuals):
            x = x + residual(x)
            if str(number) in self.transformers:
                x = self.transformers[str(number)](x, text)
        return self.up(x) * 16 / 255


def seconds(function, repeats=3):
    """The best of `repeats` calls, after one to warm up."""
    times = []
    for _ in range(repeats + 1):
        start = time.perf_counter()
        function()
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        times.append(time.perf_counter() - start)
    return min(times[1:])


@torch.no_grad()
def baseline(device="cpu", batch=2):
    """Seconds per 224 px image: fp32, eager, no gradients."""
    network, images, text = (
        PlainNetwork().eval().to(device),
        torch.rand(batch, 3, 224, 224, device=device),
        torch.rand(batch, 512, device=device),
    )
    return seconds(lambda: network(images, text)) / batch
