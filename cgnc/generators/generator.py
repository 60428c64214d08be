"""A generator: a network with its description, stored as one safetensors file."""

import json
import os
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from os import PathLike
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
import torch
from torch import Tensor

from cgnc import text
from cgnc.classes import Classes, ClassName, Target
from cgnc.classifiers.probe import Fingerprint
from cgnc.devices import batch_size, best_device, upload
from cgnc.errors import InputError
from cgnc.generators.architectures import build
from cgnc.generators.layouts import layout_seeds
from cgnc.generators.network import ONE_PER_IMAGE, Network, per_sample
from cgnc.generators.rounds import latest
from cgnc.tensor_files import digest, packed, unpack

FORMAT = 2
MIN_SIZE = 16
IN_A_FOLDER = ("generator.safetensors", "train/generator.safetensors")
"""Where `train`, and then `run` and `audit`, keep the generator for all their targets."""


@dataclass(frozen=True)
class Description:
    """Everything about a generator but its tensors."""

    architecture: str
    classes: Classes
    """The label space that `targets` index."""
    targets: tuple[int, ...]
    prompts: tuple[str, ...]
    eps: int = 16
    """In 255ths."""
    size: int = 224
    """Side of the square images that it was trained for, in pixels."""
    options: dict[str, Any] = field(default_factory=dict)
    """Arguments of the network."""
    surrogates: dict[str, str | None] = field(default_factory=dict)
    """Name and weight hash of each classifier that it, or a parent, was trained against."""
    parent: str | None = None
    """Hash of the generator that it was fine-tuned from."""
    recipe: dict[str, Any] = field(default_factory=dict)
    history: list[dict[str, float | None]] = field(default_factory=list)
    """Its training curve."""
    fingerprints: dict[str, Fingerprint] = field(default_factory=dict)
    """What each surrogate computes, by which a copy of it is recognised. Format 1 has none."""
    other_prompts: dict[str, str] = field(default_factory=dict)
    """The user's prompts for classes that are not among its targets, by index. A zero-shot victim takes them."""

    @property
    def names(self) -> list[str]:
        return [self.classes.names[target] for target in self.targets]

    @property
    def preset(self) -> str:
        return self.recipe.get("preset", self.architecture)

    def target(self, index: int, prompt: str | None = None) -> Target:
        """Any class, by default with the prompt that this generator has for it."""
        return self.classes.target(index, prompt or dict(zip(self.targets, self.prompts)).get(index))

    def has_target(self, target: Target) -> bool:
        return (target.index, target.prompt) in zip(self.targets, self.prompts)

    def own_prompts(self) -> dict[int, str]:
        """By class, the prompts that the user gave."""
        known = {int(index): prompt for index, prompt in self.other_prompts.items()} | dict(
            zip(self.targets, self.prompts)
        )
        return {
            index: prompt for index, prompt in known.items() if prompt.replace("_", " ") != self.classes.prompt(index)
        }

    def to_json(self) -> dict[str, Any]:
        return {**asdict(replace(self, classes=self.classes.to_json())), "names": self.names, "format": FORMAT}

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> "Description":
        if stored["format"] > FORMAT:
            raise InputError(f"This generator has format {stored['format']}, and needs a newer cgnc.")
        fields = {name: value for name, value in stored.items() if name not in ("format", "names")}
        own = cls(**fields)
        # The file has its keys sorted, and the first surrogate has a part of its own.
        own = replace(own, surrogates=dict.fromkeys(own.recipe.get("surrogate_order", ())) | own.surrogates)
        return replace(own, classes=Classes.named(stored["classes"]), targets=(*own.targets,), prompts=(*own.prompts,))


class Generator:
    def __init__(self, description: Description, network: Network) -> None:
        self.description = description
        self.network = network

    @classmethod
    def create(cls, description: Description, seed: int = 0, embeddings: Tensor | None = None) -> "Generator":
        """An untrained generator. `embeddings` are those of its prompts, where the caller has them."""
        embeddings = text.embed(description.prompts) if embeddings is None else embeddings
        conditions = torch.eye(len(embeddings)) if description.options.get("one_hot") else embeddings
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)
            return cls(description, build(description.architecture, embeddings, conditions, description.options))

    @property
    def device(self) -> torch.device:
        return self.network.text.device

    def to(self, device: torch.device | str) -> "Generator":
        self.network.to(device)
        self.weights_changed()
        return self

    def perturb(
        self,
        images: Tensor,
        targets: ClassName | Sequence[ClassName] | Tensor,
        eps: int | None = None,
        sources: Sequence[int] | None = None,
        memo: dict[Any, Sequence[Tensor]] | None = None,
        seed: int = 0,
    ) -> Tensor:
        """Adversarial images, each within `eps` grey levels of its source.

        `images` is uint8 [N, 3, H, W], and so is the result, on the same device. `targets` is one class, or one
        per image: an index, a WordNet id or a name. With `sources`, sample i is made from `images[sources[i]]`,
        and neighbouring samples of one image share work. So do calls that get the same `images` and one `memo`,
        an empty dict at first, also when they are calls of different generators. The same image, target and
        `seed` give the same sample, and another seed gives another.

            adversarial = generator.perturb(images, "sea lion")
        """
        eps = self.description.eps if eps is None else eps
        require_pixels(images, eps)
        rows = torch.arange(len(images)) if sources is None else torch.tensor(sources, dtype=torch.long)
        slots = self._slots(targets, len(rows))
        result = images.new_empty((len(rows), *images.shape[2:], 3)).permute(0, 3, 1, 2)
        batch = self.batch_size(images)
        seeds = layout_seeds(images, rows.tolist(), [self.description.targets[slot] for slot in slots.tolist()], seed)
        with torch.no_grad(), torch.autocast(self.device.type, enabled=False):
            for start in range(0, len(rows), batch):
                part = slice(start, start + batch)
                distinct, inverse = rows[part].unique_consecutive(return_inverse=True)
                pixels = upload(torch.cat([images[row : row + 1] for row in distinct.tolist()]), self.device)
                image_index = ONE_PER_IMAGE if len(distinct) == len(inverse) else upload(inverse, self.device)
                delta = self._frozen.draw(self._prepared(pixels, distinct, memo), slots[part], image_index, seeds[part])
                result[part] = bounded(
                    per_sample(pixels, image_index), delta[..., : images.shape[2], : images.shape[3]].mul_(eps), eps
                )
        return result.contiguous() if images.is_contiguous() else result

    def batch_size(self, images: Tensor) -> int:
        """How many samples `perturb` makes at once."""
        return batch_size(self.device, images.shape[2:].numel(), self.network.cpu_batch)

    def child(self, target: Target, embedding: Tensor | None = None) -> "Generator":
        """A generator for one class, to fine-tune. A new class starts from those with a similar prompt."""
        own = self.description
        if own.has_target(target):
            network = self.network.for_slot(own.targets.index(target.index))
        else:
            network = self.network.for_text(text.embed([target.prompt]) if embedding is None else embedding)
        narrowed = replace(own, targets=(target.index,), prompts=(target.prompt,), parent=self.hash, history=[])
        return Generator(narrowed, network)

    @cached_property
    def hash(self) -> str:
        """A hash of what decides its output. How it came about, such as the time it took, is left out."""
        own = self.description
        return digest(
            self.network.state_dict(), json.dumps([own.architecture, own.options, own.targets, own.eps], sort_keys=True)
        )

    def weights_changed(self) -> None:
        """Forget what was derived from the weights. Call it after training `network` yourself."""
        for name in ("hash", "_frozen"):
            self.__dict__.pop(name, None)

    def to_bytes(self) -> bytes:
        return safetensors.torch.save(*packed(self.network.state_dict(), self.description.to_json()))

    def save(self, path: str | PathLike[str]) -> None:
        Path(path).write_bytes(self.to_bytes())

    @classmethod
    def from_bytes(cls, data: bytes, name: str) -> "Generator":
        """On the CPU. `name` is for error messages."""
        tensors, stored = unpack(data, name)
        if "architecture" not in stored:
            raise InputError(f"{name} is a training checkpoint, not a generator.")
        description = Description.from_json(stored)
        with torch.random.fork_rng(devices=[]):
            # A fine-tuned one-hot network keeps its parent's width of condition.
            network = build(description.architecture, tensors["text"], tensors["conditions"], description.options)
        network.load_state_dict(tensors)
        return cls(description, network.eval())

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle it as its file, for DataLoader workers. Neither the copy for inference nor a spectral norm pickles."""
        return _unpickled, (self.to_bytes(), self.device)

    @cached_property
    def _frozen(self) -> Network:
        return self.network.frozen()

    def _prepared(self, pixels: Tensor, rows: Tensor, memo: dict[Any, Sequence[Tensor]] | None) -> Sequence[Tensor]:
        if memo is None or pixels.is_cuda:
            return self._frozen.prepare(pixels / 255)
        keys = [(self.description.architecture, row) for row in rows.tolist()]
        for key, image in zip(keys, pixels.split(1)):
            if key not in memo:
                memo[key] = self._frozen.prepare(image / 255)
        return memo[keys[0]] if len(keys) == 1 else [torch.cat(parts) for parts in zip(*(memo[key] for key in keys))]

    def _slots(self, targets: Any, count: int) -> Tensor:
        targets = targets.tolist() if hasattr(targets, "tolist") else targets
        wanted = [targets] * count if isinstance(targets, int | str) else list(targets)
        if len(wanted) != count:
            raise InputError(f"Give one target, or one per image: there are {len(wanted)} for {count} images.")
        own = self.description
        slots = {}
        for target in set(wanted):
            index = own.classes.find(target)
            if index not in own.targets:
                listed = ", ".join(own.names[:20]) + (", ..." if len(own.names) > 20 else "")
                raise InputError(
                    f"This generator was not trained for {own.classes.names[index]!r}. It has {listed}. "
                    "`cgnc finetune --targets` makes one for another class."
                )
            slots[target] = own.targets.index(index)
        return torch.tensor([slots[target] for target in wanted], dtype=torch.long)


def _unpickled(data: bytes, device: torch.device) -> Generator:
    return Generator.from_bytes(data, "The pickled generator").to(device)


def require_pixels(images: Any, eps: int) -> None:
    if not isinstance(images, Tensor) or images.dtype != torch.uint8 or images.ndim != 4 or images.shape[1] != 3:
        found = f"{images.dtype} {list(images.shape)}" if isinstance(images, Tensor) else type(images).__name__
        raise InputError(f"Images must be a uint8 tensor [N, 3, H, W], not {found}.")
    if min(images.shape[2:]) < MIN_SIZE:
        raise InputError(f"Images must be at least {MIN_SIZE} px a side, not {list(images.shape[2:])}.")
    if not 0 <= eps <= 255 or eps != int(eps):
        raise InputError(f"eps is a whole number of 255ths, such as 16, not {eps}.")


def bounded(pixels: Tensor, delta: Tensor, eps: int) -> Tensor:
    """The one place that bounds a sample: uint8 pixels, changed by at most `eps` levels. It overwrites `delta`."""
    # The bound is applied to integers, so it holds whatever a NaN turns into.
    return delta.round_().short().clamp_(-eps, eps).add_(pixels).clamp_(0, 255).byte()


def load(path: str | PathLike[str], device: torch.device | str | None = None) -> Generator:
    """Open a generator, on CUDA when there is one. It needs neither CLIP nor the network.

    `path` is its file, or the folder that `train` or `run` wrote, whose generator for all targets is meant.
    """
    file = Path(path)
    if file.is_dir():
        places = [(place.parent, place.name) for place in map(file.joinpath, IN_A_FOLDER) if place.exists()]
        found = [folder / latest(os.listdir(folder))[name] for folder, name in places]
        if not found:
            raise InputError(f"{path} has no {' or '.join(IN_A_FOLDER)}. Name the generator's file.")
        file = found[0]
    return Generator.from_bytes(file.read_bytes(), str(file)).to(device or best_device())
