"""A real training step and a batch of samples, from fixed inputs, to compare one machine with another."""

import time
from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor

from cgnc.classifiers.classifier import Classifier
from cgnc.generators.generator import Description, Generator
from cgnc.text import WIDTH
from cgnc.training.loop import Training
from cgnc.training.recipe import PRESETS, Budget

_TIMED_SECONDS = 2
_COMPARED = 4
_LEAST_SAME_PIXELS = 0.99
_LEAST_GRADIENT_COSINE = 0.5
"""Rounding turns some ReLUs on or off, so bf16's gradient is well off fp32's. An unrelated one has about 0."""


@dataclass(frozen=True)
class Result:
    samples: Tensor
    gradient: Tensor
    """Of the generator's tiles, in the first step."""
    samples_a_second: float
    views_a_second: float

    def faults(self, reference: "Result") -> list[str]:
        same = ((self.samples.int() - reference.samples).abs() <= 1).float().mean()
        cosine = F.cosine_similarity(self.gradient, reference.gradient, dim=0)
        checks = {
            f"only {same:.1%} of its samples' pixels are within one level of the CPU's": same >= _LEAST_SAME_PIXELS,
            f"its training step has a cosine of {cosine:.2f} with the CPU's": cosine >= _LEAST_GRADIENT_COSINE,
        }
        return [fault for fault, holds in checks.items() if not holds]


def self_test(surrogate: Classifier, size: int, is_timed: bool = True) -> Result:
    """On the surrogate's device."""
    random, preset = torch.Generator().manual_seed(0), PRESETS["fast"]
    own = Description("fast", surrogate.classes, (0, 1), ("", ""), size=size, options=preset.options | {"size": size})
    generator = Generator.create(own, embeddings=F.normalize(torch.randn(2, WIDTH, generator=random)))
    tiles = generator.network.get_parameter("bank.entries")
    tiles.data.normal_(0, 0.5, generator=random)
    shapes = torch.rand(preset.train.batch, 3, 6, 6, generator=random)
    photos = (255 * F.interpolate(shapes, size, mode="bilinear")).byte()

    training = Training(generator, [surrogate], replace(preset.train, contrast=(1, 1)), Budget(steps=1))
    samples = generator.perturb(photos[:_COMPARED], 0)
    many = photos.repeat(-(-generator.batch_size(photos) // len(photos)), 1, 1, 1)
    made = len(many) * _rate(lambda: generator.perturb(many, 0)) if is_timed else 0
    gradients: list[Tensor] = []
    with tiles.register_hook(gradients.append):
        training.step(photos)
    views = len(photos) * _rate(lambda: training.step(photos)) if is_timed else 0
    return Result(samples, gradients[0].flatten().cpu(), made, views)


def _rate(work: Callable[[], Tensor]) -> float:
    """Calls a second, after one to warm up."""
    work().cpu()
    began, calls = time.perf_counter(), 1
    last = work()
    while time.perf_counter() - began < _TIMED_SECONDS:
        last, calls = work(), calls + 1
    last.cpu()  # Waits for a GPU.
    return calls / (time.perf_counter() - began)
