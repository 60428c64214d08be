"""Learn what a model takes and gives from real forward passes, before anything relies on it."""

from collections.abc import Callable, Mapping
from functools import cache
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from cgnc.errors import InputError

Fingerprint = dict[str, list[float]]
"""A model's `predictions` on the probe images and, if it gives scores, the `margins` by which they won."""

_PROBE_IMAGES = 8
_LEAST_DISTINCT = 5
"""Two models agree by luck where they give few distinct answers."""


@cache
def probe_images() -> Tensor:
    """Patterns of usual brightness and contrast, uint8 NCHW. Fingerprints are stored, so these must never change."""
    random, images = np.random.RandomState(0), []
    for number in range(_PROBE_IMAGES):
        cell, period = (2, 4, 7, 14)[number % 4], (2, 4, 8, 16)[number // 2]
        tile = random.randint(-70, 71, (3 if number % 3 else 1, period, period)).repeat(cell, 1).repeat(cell, 2)
        repeats = -(-224 // (cell * period))
        pattern = np.tile(tile, (1, repeats, repeats))[:, :224, :224]
        images.append(pattern + random.randint(100, 170, (3, 1, 1)) + random.randint(-8, 9, (3, 224, 224)))
    return torch.from_numpy(np.stack(images).astype(np.uint8))


def is_close(first: Fingerprint, second: Fingerprint) -> bool:
    """Whether nothing but rounding tells the two apart."""
    margins = first["margins"] and second["margins"] and (first["margins"], second["margins"])
    return first["predictions"] == second["predictions"] and (not margins or np.allclose(*margins, 0.02, 0.002))


def is_same_function(first: Fingerprint, second: Fingerprint) -> bool:
    """As `is_close`, where the answers vary enough that two different models would not give them both."""
    has_margins = second["margins"] and len(set(first["margins"])) >= _LEAST_DISTINCT
    return is_close(first, second) and bool(has_margins or len(set(first["predictions"])) >= _LEAST_DISTINCT)


def scores_in(output: Any, count: int, name: str) -> Tensor:
    """[count, outputs], from a tensor, or from a tuple, mapping or object that carries one."""
    scores = output
    if isinstance(scores, Mapping):
        scores = scores.get("logits", next(iter(scores.values())) if len(scores) == 1 else None)
    scores = getattr(scores, "logits", scores)
    if isinstance(scores, tuple | list) and scores:
        scores = scores[0]
    if not isinstance(scores, Tensor):
        raise InputError(f"{name} returns {type(output).__name__}, with no tensor of logits in it.")
    if not scores.is_floating_point():
        raise InputError(f"{name} returns {scores.dtype}. An nn.Module returns logits: for labels, use a function.")
    if scores.ndim == 0 or len(scores) != count or scores.shape[2:].numel() != 1:
        raise InputError(f"For {count} images, {name} returns the shape {list(scores.shape)}, not one row each.")
    return scores.float().reshape(count, -1)


def logits_from(run: Callable[[Tensor], Tensor], images: Tensor, classes: int, name: str) -> Callable[[Tensor], Tensor]:
    """The function that turns this model's scores into one logit a class. `run` gives its scores for `images`."""
    scores = run(images)
    outputs, is_binary = scores.shape[1], (scores.shape[1], classes) == (1, 2)
    if outputs == classes + 1:
        raise InputError(
            f"{name} names {classes} classes, and has {outputs} outputs. If the first is a background class, "
            "as in TensorFlow's models, return `logits[:, 1:]`."
        )
    if outputs != classes and not is_binary:
        raise InputError(f"{name} names {classes} classes, and has {outputs} outputs.")
    require_finite(scores, name)
    tiny = torch.finfo(torch.float32).tiny

    def is_bounded(values: Tensor) -> bool:
        return bool(((values >= 0) & (values <= 1)).all())

    if is_bounded(scores) and not is_binary and torch.allclose(scores.sum(1), torch.ones(()), atol=1e-2):
        return lambda probabilities: probabilities.clamp(min=tiny).log()
    # Logits may lie between 0 and 1 by chance, but not for inputs far outside the usual range too.
    is_sigmoid = is_bounded(scores) and is_bounded(run(torch.cat([100 * images, -100 * images])))

    def convert(values: Tensor) -> Tensor:
        logits = values.clamp(min=tiny).log() - (1 - values).clamp(min=tiny).log() if is_sigmoid else values
        # A single logit speaks for the second class, against zero for the first.
        return F.pad(logits, (1, 0)) if is_binary else logits

    return convert


def require_finite(logits: Tensor, name: str) -> None:
    """Minus infinity is allowed beside a finite maximum: some models rule classes out that way."""
    if not logits.amax(1).isfinite().all():
        raise InputError(f"{name} returns values that are not finite (NaN or infinity).")


def first_layer(network: nn.Module) -> nn.Module | None:
    return next((layer for layer in network.modules() if isinstance(layer, nn.Conv2d | nn.Linear)), None)


def channels_taken(network: nn.Module) -> int:
    """By its own word, as an exported graph gives it, or by its first layer."""
    return getattr(network, "in_channels", None) or getattr(first_layer(network), "in_channels", 3)


def inner_gain(network: nn.Module, images: Tensor) -> float:
    """By how much the network itself stretches `images` before its first convolution: about 4.4 if it normalises."""
    layer, seen = first_layer(network), []
    if not isinstance(layer, nn.Conv2d) or layer.in_channels != images.shape[1]:
        return 1
    with layer.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0].std((2, 3)).mean())):
        network(images)
    return float(seen[0] / images.std((2, 3)).mean()) if seen else 1


def is_read(attribute: Tensor, run: Callable[[], Tensor]) -> bool:
    """Whether the network's own code uses this attribute, as one that keeps its mean in a buffer does."""
    before, kept = run(), attribute.clone()
    attribute.add_(1)
    try:
        return not torch.allclose(before, run(), equal_nan=True)
    finally:
        attribute.copy_(kept)
