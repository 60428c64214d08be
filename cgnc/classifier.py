"""A frozen classifier, as surrogate or victim, with its own preprocessing and the job's numbering of classes."""

from copy import deepcopy
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from cgnc.classes import Classes
from cgnc.devices import batch_size, best_device, best_dtype, true_fp32, upload
from cgnc.errors import InputError
from cgnc.folding import fold_batch_norm
from cgnc.generator import digest
from cgnc.models import ModelSpec, load_model
from cgnc.winograd import use_winograd

OUTSIDE = -1
"""The prediction of a class that the class map leaves out."""


@dataclass(frozen=True)
class Scores:
    """Per image. Probability and rank are None for a victim that returns only labels."""

    prediction: Tensor
    target_probability: Tensor | None
    target_rank: Tensor | None


class Classifier:
    """`classes` is the job's label space. Without it, the model's own is used."""

    def __init__(self, spec: ModelSpec | str, classes: Classes | None = None) -> None:
        spec = ModelSpec(spec) if isinstance(spec, str) else spec
        self.model = model = load_model(spec, classes)
        self.name = model.name
        if model.classes is None:
            raise InputError(
                f"{self.name} does not name its classes. Give it `class_names`, or `classes` in a model file."
            )
        if model.interpolation not in ("bilinear", "bicubic"):
            raise InputError(f"{self.name} asks for {model.interpolation} interpolation. Use bilinear or bicubic.")
        self.own_classes = model.classes
        self.classes = classes or model.classes
        self.mapping = _class_map(self.name, model.classes, self.classes, spec.class_map)
        self.is_mapped = spec.class_map is not None
        self.network = model.network.eval().requires_grad_(False) if isinstance(model.network, nn.Module) else None
        self.hash = None if self.network is None else digest(self.network.state_dict())
        self.device, self.dtype, self._channels_last = torch.device("cpu"), torch.float32, False
        self._resized: dict[int | None, nn.Module] = {}
        self._mean, self._std = (torch.tensor(values).view(3, 1, 1) for values in (model.mean, model.std))

    def tuned(self, low_precision: bool, device: torch.device | None = None) -> "Classifier":
        """Fold BN, go channels-last and move to the best device. `low_precision` is bf16 where it is native."""
        if self.network is None:
            return self
        probe = torch.zeros(1, 3, self.model.size or 224, self.model.size or 224, requires_grad=True)
        network = self.network
        if self.model.size:
            fold_batch_norm(network, lambda: network(probe))
        self.device = device or best_device()
        self.dtype = best_dtype(self.device) if low_precision else torch.float32
        network.to(self.device, self.dtype)
        self._resized.clear()
        # Someone's own network may `view` its features, which channels-last would break.
        self._channels_last = hasattr(network, "pretrained_cfg") or self.name.startswith("torchvision:")
        if self._channels_last:
            network.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
            if (self.device.type, self.dtype) == ("cpu", torch.float32):
                use_winograd(network)
            elif self.device.type == "cpu":  # In bf16, a CPU runs timm's plain attention faster than the fused kernel.
                for module in network.modules():
                    if hasattr(module, "fused_attn"):
                        module.fused_attn = False  # type: ignore[assignment]
        self._mean, self._std, self.mapping = (t.to(self.device) for t in (self._mean, self._std, self.mapping))
        return self

    @property
    def takes_crops(self) -> bool:
        """Whether it accepts images smaller than its own size, as timm's convolutional models and plain ViTs do."""
        config = getattr(self.network, "pretrained_cfg", None)
        return config is not None and (not config.get("fixed_input_size") or self._is_plain_vit)

    @property
    def _is_plain_vit(self) -> bool:
        network: Any = self.network
        return type(network).__name__ == "VisionTransformer" and type(network.patch_embed).__name__ == "PatchEmbed"

    def _network_for(self, size: int | None) -> Any:
        """A ViT sees a crop at its true scale through a copy with resampled position embeddings."""
        if size == self.model.size or not self.takes_crops or not self._is_plain_vit:
            return self.network
        if size not in self._resized:
            resized: Any = deepcopy(self.network)
            resized.set_input_size(img_size=(size, size))
            self._resized[size] = resized.requires_grad_(False)
        return self._resized[size]

    def __call__(self, images: Tensor, size: int | None = None) -> Tensor:
        """Logits over the job's classes for floats in [0, 1], resized to `size` or else to the model's own."""
        logits = self._logits(images, size)
        if not self.is_mapped:
            return logits
        # Classes outside the map share one extra column, so that they still compete.
        columns = self.mapping.remainder(len(self.classes) + 1).expand_as(logits)
        floor = logits.detach().amin(1, keepdim=True).repeat(1, len(self.classes) + 1)
        return floor.scatter_reduce(1, columns, logits, "amax", include_self=False)

    def batch_size(self, images: Tensor) -> int:
        pixels = max(images.shape[2:].numel(), (self.model.size or 0) ** 2)
        # In fp32, 8 images are no faster than 4, and VGG-16's activations take 0.4 GiB more.
        return batch_size(self.device, pixels, on_cpu=4 if self.dtype == torch.float32 else 8)

    @torch.no_grad()
    def score(self, images: Tensor, targets: Tensor) -> Scores:
        """Judge uint8 NCHW images, uncropped. Results are on the CPU."""
        batch = self.batch_size(images)
        if self.network is None:
            return Scores(torch.cat([self._labels(part) for part in images.split(batch)]), None, None)
        with true_fp32():
            logits = torch.cat([self._logits(upload(part, self.device) / 255) for part in images.split(batch)])
        is_target = self.mapping == targets.to(self.device)[:, None]
        best, column = logits.masked_fill(~is_target, -torch.inf).max(1, keepdim=True)
        # A tie goes to the lower index, as in argmax, so that rank 1 and success agree.
        ahead = (logits > best) | ((logits == best) & (torch.arange(logits.shape[1], device=self.device) < column))
        probability = (logits.softmax(1) * is_target).sum(1)
        return Scores(self.mapping[logits.argmax(1)].cpu(), probability.cpu(), ahead.sum(1).cpu() + 1)

    def _logits(self, images: Tensor, size: int | None = None) -> Tensor:
        size = size or self.model.size
        if size and images.shape[2:] != (size, size):
            images = F.interpolate(images, (size, size), mode=self.model.interpolation, antialias=True)
        layout = torch.channels_last if self._channels_last else torch.contiguous_format
        normalised = ((images - self._mean) / self._std).to(self.dtype).contiguous(memory_format=layout)
        logits = self._network_for(size)(normalised)
        if not isinstance(logits, Tensor) or logits.shape != (len(images), len(self.mapping)):
            found = list(logits.shape) if isinstance(logits, Tensor) else type(logits).__name__
            raise InputError(
                f"{self.name} names {len(self.mapping)} classes, but for {len(images)} images it gives {found}."
            )
        return logits.float()

    def _labels(self, images: Tensor) -> Tensor:
        answers: Any = self.model.network(images.contiguous().clone())
        answers = answers.tolist() if hasattr(answers, "tolist") else list(answers)
        if len(answers) != len(images) or not all(isinstance(answer, int | str) for answer in answers):
            raise InputError(
                f"{self.name} must return one class index or name per image. For logits, use an nn.Module."
            )
        own = self.own_classes
        return self.mapping[
            [own.names.index(answer) if answer in own.names else own.find(answer) for answer in answers]
        ]


def _class_map(name: str, own: Classes, job: Classes, stated: dict[str, str | int] | None) -> Tensor:
    """For each output of the model, the job's class."""
    if stated is None:
        if own != job:
            raise InputError(
                f"{name} has {own}, and the job has {job}. They are never compared index by index: "
                "describe the model in a model file with a [class_map]."
            )
        return torch.arange(len(own))
    mapping = torch.full((len(own),), OUTSIDE)
    for theirs, ours in stated.items():
        mapping[own.find(theirs)] = job.find(ours)
    return mapping
