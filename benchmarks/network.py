"""The generators alone, against the plain network: inference, and a training step."""

from dataclasses import replace
from unittest.mock import patch

import timm
import torch
import torch.nn.functional as F
from torch.utils.flop_counter import FlopCounterMode

from benchmarks.plain import PlainNetwork, baseline, seconds
from cgnc.classes import imagenet
from cgnc.classifiers.classifier import Classifier
from cgnc.classifiers.loading import ModelSpec
from cgnc.devices import best_device, best_dtype
from cgnc.generators.generator import Description, Generator
from cgnc.training.loop import Training
from cgnc.training.recipe import PRESETS, Budget

N8 = imagenet().select("N8")


def generator(architecture, targets=N8, **fields):
    """Random weights, which cost what trained ones do and give samples as hard to compress."""
    options = PRESETS["fast"].options | {"size": 224} if architecture == "fast" else {}
    prompts = tuple(map(imagenet().prompt, targets))
    made = Generator.create(Description(architecture, imagenet(), tuple(targets), prompts, options=options, **fields))
    for parameter in made.network.parameters():
        if not parameter.any():
            parameter.data.normal_(0, 0.5 if parameter.shape[-1] > 10_000 else 0.02)
    return made


def surrogate():
    """Untrained, so that nothing is downloaded."""
    return timm.create_model("resnet50.tv_in1k")


def per_sample(architecture, device, photos):
    made, images = generator(architecture).to(device), torch.randint(256, (photos, 3, 224, 224), dtype=torch.uint8)
    sources = [photo for photo in range(photos) for _ in N8]
    return seconds(lambda: made.perturb(images, N8 * photos, sources=sources), 2) / len(sources)


def training_steps(device, batch):
    network, frozen = PlainNetwork().to(device), surrogate().eval().requires_grad_(False).to(device)
    optimiser, targets = torch.optim.Adam(network.parameters()), torch.zeros(batch, dtype=torch.long, device=device)
    images, text = torch.rand(batch, 3, 224, 224, device=device), torch.rand(batch, 512, device=device)

    def plain():
        optimiser.zero_grad()
        sum(F.cross_entropy(frozen((images + network(images, text)).clamp(0, 1)), targets) for _ in range(3)).backward()
        optimiser.step()

    tuned = Classifier(ModelSpec(f"{__name__}:surrogate")).tuned(low_precision=True)
    training = Training(generator("paper"), [tuned], replace(PRESETS["paper"].train, batch=batch), Budget(steps=9))
    photos = torch.randint(256, (batch, 3, 256, 256), dtype=torch.uint8)
    return seconds(plain, 1), seconds(lambda: training.step(photos), 1)


def product_peak(device):
    """GFLOP/s of one large matrix product, in the precision that generators run in."""
    matrix = torch.randn(2048, 2048, device=device).to(best_dtype(device))
    return 2 * len(matrix) ** 3 / seconds(lambda: matrix @ matrix) / 1e9


def gflop(architecture):
    """For one sample among the eight of an image."""
    made = generator(architecture)
    made.perturb(image := torch.zeros(1, 3, 224, 224, dtype=torch.uint8), N8[0])
    with FlopCounterMode(display=False) as counter:
        made.perturb(image, N8, sources=[0] * len(N8))
    return counter.get_total_flops() / len(N8) / 1e9


def main():
    device = best_device()
    on_gpu = device.type == "cuda"
    plain = baseline(device, 32 if on_gpu else 2)
    print(f"{torch.cuda.get_device_name() if on_gpu else f'{torch.get_num_threads()} threads'}, {best_dtype(device)}")
    print(f"plain network: {1e3 * plain:.1f} ms a sample")
    times = {
        "paper": per_sample("paper", device, 8 if on_gpu else 1),
        "fast": per_sample("fast", device, 64 if on_gpu else 16),
    }
    with patch("cgnc.generators.paper.best_dtype", lambda _: torch.float32):
        times["paper without bf16"] = per_sample("paper", device, 8 if on_gpu else 1)
    for name, time in times.items():
        print(f"perturb, {name}: {1e3 * time:.2f} ms a sample, {plain / time:.1f}x")
    print(f"matrix product: {(peak := product_peak(device)):.0f} GFLOP/s")
    for name in ("paper", "fast"):
        print(f"{name}: {(work := gflop(name)):.2f} GFLOP a sample, {work / times[name] / peak:.0%} of that rate")
    before, after = training_steps(device, 20 if on_gpu else 2)
    print(f"training step, paper: {after:.2f} s against {before:.2f} s, {before / after:.1f}x")
