"""Perturb images on the fly, inside someone else's training loop."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from cgnc.errors import InputError
from cgnc.generators.generator import Generator


class RandomPerturbation(nn.Module):
    """Attacks a random `share` of images, each towards a random target other than its label.

    Targets are drawn afresh for every image: a fixed mapping from label to target would poison the training.
    It takes one image or a batch, as uint8 or as floats in [0, 1], on any device, and returns the same kind.

        attack = cgnc.RandomPerturbation(cgnc.load("generator.safetensors"))
        loss = F.cross_entropy(model(normalise(attack(images, labels))), labels)

    Of several generators, each image gets one. With `vary`, patterns are also turned, recoloured and inverted, so
    that a few stand for many. Such a sample no longer shows its target.
    """

    def __init__(
        self,
        generator: Generator | Sequence[Generator],
        share: float = 0.5,
        eps: int | None = None,
        seed: int | None = None,
        vary: bool = True,
    ) -> None:
        super().__init__()
        self.generators = [generator] if isinstance(generator, Generator) else list(generator)
        if not 0 <= share <= 1:
            raise InputError(f"share is a fraction from 0 to 1, not {share}.")
        if not self.generators:
            raise InputError("RandomPerturbation needs at least one generator.")
        self.share, self.eps, self.vary = share, eps, vary
        # Without a seed, torch's own stream is used, which differs between DataLoader workers and epochs.
        self.random = None if seed is None else torch.Generator().manual_seed(seed)

    def forward(self, images: Tensor, labels: Any = None) -> Any:
        """One image or a `tv_tensors.Image`, with its labels, comes back with them, as torchvision v2 expects."""
        if not isinstance(images, Tensor) or images.ndim not in (3, 4):
            raise InputError("RandomPerturbation takes a tensor, [3, H, W] or [N, 3, H, W]. Put it after ToImage.")
        if images.is_floating_point() and images.numel() and not 0 <= images.min() <= images.max() <= 1:
            raise InputError("RandomPerturbation takes floats from 0 to 1. Put it before Normalize.")
        batch = images.as_subclass(Tensor).reshape(-1, *images.shape[-3:])
        pixels = (batch * 255).round().byte() if batch.is_floating_point() else batch
        attacked = self._attacked(pixels, None if labels is None else torch.as_tensor(labels).cpu().view(-1))
        if batch.is_floating_point():
            attacked = (batch + (attacked.to(batch) - pixels) / 255).clamp(0, 1)
        attacked = attacked.view(images.shape).as_subclass(type(images))
        return attacked if labels is None or (type(images), images.ndim) == (Tensor, 4) else (attacked, labels)

    def _attacked(self, images: Tensor, labels: Tensor | None) -> Tensor:
        result = images.clone()
        owners = torch.randint(len(self.generators), (len(images),), generator=self.random)
        is_drawn = torch.rand(len(images), generator=self.random) < self.share
        for number in owners.unique().tolist():
            generator = self.generators[number]
            targets = torch.tensor(generator.description.targets)
            draws = torch.rand(len(images), len(targets), generator=self.random)
            if labels is not None:
                draws[labels[:, None] == targets] = -1
            best, slots = draws.max(1)
            if (chosen := is_drawn & (owners == number) & (best >= 0)).any():
                result[chosen] = self._perturbed(generator, images[chosen], targets[slots[chosen]])
        return result

    def _perturbed(self, generator: Generator, images: Tensor, targets: Tensor) -> Tensor:
        seed = int(torch.randint(2**31, (), generator=self.random))
        if not self.vary:
            return generator.perturb(images, targets, self.eps, seed=seed)
        # The photo is changed, attacked and changed back. So the pattern varies, and still fits the photo's detail.
        changes = [_Change(self.random, images.shape[2] == images.shape[3]) for _ in images]
        changed = torch.stack([change.apply(image) for change, image in zip(changes, images)])
        attacked = generator.perturb(changed, targets, self.eps, seed=seed)
        return torch.stack([change.undo(image) for change, image in zip(changes, attacked)])


class _Change:
    """A random turn, order of the channels and inversion. Half of all draws are no change."""

    def __init__(self, random: torch.Generator | None, is_square: bool) -> None:
        is_changed, turns, inverts = torch.randint(4, (3,), generator=random).tolist()
        self.turns, self.inverts, self.channels = 0, False, [0, 1, 2]
        if is_changed % 2:
            self.turns, self.inverts = turns if is_square else turns & 2, bool(inverts % 2)
            self.channels = torch.randperm(3, generator=random).tolist()

    def apply(self, image: Tensor) -> Tensor:
        image = torch.stack([image[channel] for channel in self.channels]).rot90(self.turns, (1, 2))
        return ~image if self.inverts else image

    def undo(self, image: Tensor) -> Tensor:
        image = (~image if self.inverts else image).rot90(-self.turns, (1, 2))
        return torch.stack([image[self.channels.index(channel)] for channel in range(3)])
