"""Perturb batches on the fly, inside someone else's training loop."""

import torch
from torch import Tensor

from cgnc.errors import InputError
from cgnc.generators.generator import Generator


class RandomPerturbation:
    """Attacks a random `share` of each uint8 batch, each image towards a random target other than its label.

    Targets are drawn afresh for every image: a fixed mapping from label to target would poison the training.

        attack = cgnc.RandomPerturbation(cgnc.load("generator.safetensors"))
        loss = F.cross_entropy(model(normalise(attack(images, labels))), labels)
    """

    def __init__(self, generator: Generator, share: float = 0.5, eps: int | None = None, seed: int | None = None):
        if not 0 <= share <= 1:
            raise InputError(f"share is a fraction from 0 to 1, not {share}.")
        self.generator, self.share, self.eps = generator, share, eps
        # Without a seed, torch's own stream is used, which differs between DataLoader workers and epochs.
        self.random = None if seed is None else torch.Generator().manual_seed(seed)

    def __call__(self, images: Tensor, labels: Tensor | None = None) -> Tensor:
        targets = torch.tensor(self.generator.description.targets)
        draws = torch.rand(len(images), len(targets), generator=self.random)
        if labels is not None:
            draws[labels.cpu()[:, None] == targets] = -1
        best, slots = draws.max(1)
        chosen = (torch.rand(len(images), generator=self.random) < self.share) & (best >= 0)
        result = images.clone()
        seed = int(torch.randint(2**31, (), generator=self.random))
        result[chosen] = self.generator.perturb(images[chosen], targets[slots[chosen]], self.eps, seed=seed)
        return result
