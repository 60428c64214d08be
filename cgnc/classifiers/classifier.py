"""A frozen classifier, as surrogate or victim, with its own preprocessing and the job's numbering of classes."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from copy import deepcopy
from dataclasses import dataclass, replace
from itertools import compress
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from cgnc.classes import Classes, imagenet
from cgnc.classifiers import probe
from cgnc.classifiers.class_map import class_map
from cgnc.classifiers.folding import fold_batch_norm
from cgnc.classifiers.loading import ModelSpec, Network, load_model
from cgnc.classifiers.winograd import use_winograd
from cgnc.classifiers.zero_shot import ZeroShot
from cgnc.devices import batch_size, best_device, best_dtype, true_fp32, upload
from cgnc.errors import InputError
from cgnc.tensor_files import digest

_NO_NORMALISATION = ((0.0, 0.0, 0.0), (1.0, 1.0, 1.0))
_STRETCH = 1.5
"""Stretching the pixels' range by more than this is a normalisation."""


@dataclass(frozen=True)
class Scores:
    """Per image. Probability and rank are None for a victim that returns only labels."""

    prediction: Tensor
    target_probability: Tensor | None
    target_rank: Tensor | None
    detections: list[Tensor] | None = None
    """From a detector. A row is one of its own classes, and a box's left, top, right and bottom."""


class ModelFailure(InputError):
    """A model raised an error, or gave no usable answer, for some images."""


class Classifier:
    """`classes` is the job's label space. Without it, the model's own is used.

    The model is probed as it is loaded, so that a wrong output or normalisation is an error here and not later.
    """

    is_detector = False
    first_look: Callable[[Tensor], tuple[Tensor, Tensor] | None] | None = None
    """A faster way to score images, as in `close_calls`."""

    def __init__(
        self, spec: ModelSpec | str, classes: Classes | None = None, loaded: tuple[Network, ModelSpec] | None = None
    ) -> None:
        """`loaded` is what `load_model` gave, where the caller has that."""
        spec = ModelSpec(spec) if isinstance(spec, str) else spec
        self._set_up(*loaded or load_model(spec, classes), spec, classes)

    def _set_up(self, network: Network, own: ModelSpec, spec: ModelSpec, classes: Classes | None) -> None:
        if own.classes is None and (own.is_exported or own.pickled):
            own = _with_imagenet_classes(network, own)
        self._call, self.spec = network, own
        self.name, self.shape = str(self.spec.name), self.spec.shape
        self.size = max(self.shape) if self.shape else None
        if self.spec.classes is None:
            raise InputError(
                f"{self.name} does not name its classes. Give it `class_names`, or `classes` in a model file."
            )
        if self.spec.interpolation not in ("bilinear", "bicubic"):
            raise InputError(f"{self.name} asks for {self.spec.interpolation} interpolation. Use bilinear or bicubic.")
        self.own_classes = Classes.named(self.spec.classes)
        self.classes = classes or self.own_classes
        self.mapping = class_map(self.name, self.own_classes, self.classes, spec.class_map)
        self.is_mapped = spec.class_map is not None
        self.network = self._call.eval().requires_grad_(False) if isinstance(self._call, nn.Module) else None
        self.device, self.dtype = torch.device("cpu"), torch.float32
        self._is_converted = self._is_grey = False
        self._resized: dict[int | None, nn.Module] = {}
        self._takes_side: dict[int, bool] = {}
        self._to_logits: Callable[[Tensor], Tensor] = lambda scores: scores
        self.hash: str | None = None
        self._probe_images = probe.probe_images()
        try:
            self._probe(spec)
        except ModelFailure as failure:
            if self.shape or not failure.__cause__ or isinstance(failure.__cause__, InputError):
                raise
            if not spec.image_size:
                raise ModelFailure(f"{failure} It states no input size, and was given 224 px.") from failure
            self._probe_images = F.interpolate(self._probe_images, spec.image_size, mode="bilinear", antialias=True)
            self._probe(spec)

    def _probe(self, spec: ModelSpec) -> None:
        if self.network is None:
            self.score(self._probe_images[:2])
            return
        # CLIP's prompts are encoded on this machine, so their last bits depend on it.
        weights = self.network.visual if isinstance(self.network, ZeroShot) else self.network
        self.hash = self.hash or digest(weights.state_dict())
        self.network.to("cpu", torch.float32)
        self._is_grey = probe.channels_taken(self.network) == 1 and not self._runs_in_colour()
        with torch.no_grad(), self._naming_failures():
            if not spec.is_as_published:
                self._check_normalisation(spec)
            self.normalise_with()
            images = self._prepared(self._probe_images[:2] / 255)
            self._to_logits = probe.logits_from(self._run, images, len(self.mapping), self.name)

    def normalise_with(self, mean: Sequence[float] | None = None, std: Sequence[float] | None = None) -> None:
        """By default, with its own statistics."""
        mean, std = mean or self.spec.mean, std or self.spec.std
        self._mean, self._std = (torch.tensor(values, device=self.device).view(3, 1, 1) for values in (mean, std))

    def _runs_in_colour(self) -> bool:
        """A network whose first layer has one channel may still take three, and make them grey itself."""
        try:
            self._call(self._fitted(self._probe_images[:2] / 255))
        except Exception:
            return False
        return True

    def _check_normalisation(self, spec: ModelSpec) -> None:
        mean, std, network = self.spec.mean or (), self.spec.std or (), self.network
        if max(mean) > 1 or min(std) > 2:
            raise InputError(
                f"{self.name} has the mean {_rounded(mean)} and the std {_rounded(std)}, which look like 255ths. "
                "Pixels are from 0 to 1 here, so divide both by 255."
            )
        if min(std) <= 0:
            raise InputError(f"{self.name} has the std {_rounded(std)}. It must be above 0.")
        if network is None or (mean, std) == _NO_NORMALISATION:
            return
        images = self._fitted(self._probe_images[:2] / 255)
        gain, ours = probe.inner_gain(network, images), sum(1 / one for one in std) / 3
        own = [getattr(network, key, None) for key in ("mean", "std") if not getattr(spec, key)]
        if (ours > _STRETCH and abs(gain / ours - 1) < 0.05) or any(
            isinstance(one, Tensor) and probe.is_read(one, lambda: self._run(images)) for one in own
        ):  # It applies these statistics itself.
            self.spec = replace(self.spec, mean=_NO_NORMALISATION[0], std=_NO_NORMALISATION[1])
        elif min(gain, ours) > _STRETCH:
            raise InputError(
                f"{self.name} normalises its input itself, so its `mean` and `std` would do that twice. "
                "Leave them out, or set them to 0 and 1."
            )

    @property
    def reaches(self) -> frozenset[int]:
        """The job's classes that it can predict."""
        return frozenset(self.mapping.tolist())

    def weight_hashes(self) -> set[str]:
        """Its own hash, and that of each large part, so that a model is recognised inside a wrapper."""
        if self.network is None or self.hash is None:
            return set()
        sizes = {part: sum(p.numel() for p in part.parameters()) for part in self.network.modules()}
        is_plain = hasattr(self.network, "pretrained_cfg")
        large = [part for part, size in sizes.items() if 4 * size > sizes[self.network] and not is_plain]
        return {self.hash, *(digest(part.state_dict()) for part in large)}

    @torch.no_grad()
    def fingerprint(self) -> probe.Fingerprint:
        """What it computes, in a form that a copy in another wrapper, format or machine shares."""
        images = self._probe_images
        if self.network is None:
            return {"predictions": self.score(images).prediction.tolist(), "margins": []}
        with self._naming_failures():
            best, columns = self._logits(images / 255).topk(min(2, len(self.mapping)))
        margins = (best[:, 0] - best[:, -1]).clamp(max=80)  # Past this, a probability has no digits left.
        return {"predictions": self.mapping[columns[:, 0]].tolist(), "margins": _rounded(margins.tolist(), 4)}

    def require_gradients(self) -> None:
        if self.network is None:
            raise InputError(f"{self.name} returns only labels, so it can be a victim but not a surrogate.")
        images = (self._probe_images[:1] / 255).requires_grad_()
        with self._naming_failures(), torch.enable_grad():
            logits = self._logits(images)
            if logits.requires_grad:
                logits.log_softmax(1).amax().backward()
        if images.grad is None or not images.grad.isfinite().all():
            raise InputError(
                f"{self.name} gives no finite gradient for its input, so it can be a victim but not a surrogate. "
                "Look for no_grad, detach or NumPy in its forward."
            )

    def tuned(self, low_precision: bool, device: torch.device | None = None) -> "Classifier":
        """Fold BN, go channels-last and move to the best device. `low_precision` is bf16 where it is native."""
        network = self.network
        if network is None:
            return self
        network.requires_grad_(False)
        if self.shape and not isinstance(network, torch.jit.ScriptModule):
            example = (self._probe_images[:1] / 255).to(self.device).requires_grad_()
            fold_batch_norm(network, lambda: self._logits(example))
        self.device = device or best_device()
        self.dtype = best_dtype(self.device) if low_precision else torch.float32
        network.to(self.device)
        self._resized.clear()
        # Someone's own network may `view` its features, which channels-last would break, or mix in fp32 constants.
        self._is_converted = hasattr(network, "pretrained_cfg") or self.name.startswith("torchvision:")
        if self._is_converted:
            network.to(self.dtype, memory_format=torch.channels_last)  # type: ignore[call-overload]
            if (self.device.type, self.dtype) == ("cpu", torch.float32):
                use_winograd(network)
            elif self.device.type == "cpu":  # In bf16, a CPU runs timm's plain attention faster than the fused kernel.
                for module in network.modules():
                    if hasattr(module, "fused_attn"):
                        module.fused_attn = False  # type: ignore[assignment]
        return self._moved()

    def trainable(self, device: torch.device) -> "Classifier":
        """In place of `tuned`, for a network that is to learn. It keeps its layers, and its weights stay in fp32."""
        assert self.network
        self.device, self.dtype = device, best_dtype(device)
        self.network.to(device)
        if hasattr(self.network, "pretrained_cfg"):
            self.network.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
        return self._moved()

    def _moved(self) -> "Classifier":
        self._mean, self._std, self.mapping = (t.to(self.device) for t in (self._mean, self._std, self.mapping))
        return self

    def takes_window(self, share: float) -> bool:
        """Whether it takes images of this share of its side. Many of timm's do, but some need multiples of 32."""
        side, config = round((self.size or 0) * share), getattr(self.network, "pretrained_cfg", None)
        if config is None or self.shape != (self.size,) * 2:
            return False
        if side not in self._takes_side:
            self._takes_side[side] = False
            if not config.get("fixed_input_size") or self.copies_for_windows:
                with suppress(RuntimeError, AssertionError, ValueError), torch.no_grad():
                    self._logits(upload(self._probe_images[:1], self.device) / 255, side)
                    self._takes_side[side] = True
        return self._takes_side[side]

    @property
    def copies_for_windows(self) -> bool:
        """True for timm's plain ViT."""
        network: Any = self.network
        return type(network).__name__ == "VisionTransformer" and type(network.patch_embed).__name__ == "PatchEmbed"

    def _network_for(self, size: int | None) -> Any:
        """A ViT sees a crop at its true scale through a copy with resampled position embeddings."""
        if size in (None, self.size) or not self.copies_for_windows:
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

    def lead(self, images: Tensor, targets: Tensor) -> Tensor:
        """By how much each target's logit is ahead of what it has to beat. Above 0, the attack has succeeded."""
        logits, columns = self(images), targets[:, None]
        return logits.gather(1, columns)[:, 0] - logits.scatter(1, columns, -torch.inf).amax(1)

    def batch_size(self, images: Tensor) -> int:
        pixels = max(images.shape[2:].numel(), (self.size or 0) ** 2)
        # In fp32, 8 images are no faster than 4, and VGG-16's activations take 0.4 GiB more.
        return batch_size(self.device, pixels, on_cpu=4 if self.dtype == torch.float32 else 8)

    @torch.no_grad()
    def score(self, images: Tensor, targets: Tensor | None = None, names: Sequence[str] = ()) -> Scores:
        """Judge uint8 NCHW images, uncropped. Results are on the CPU. Without `targets`, there are only predictions.

        `names` are those of the images, for an error to name the one that the model fails on.
        """
        if self.network is None:
            return Scores(self._answers(images, names, self._labels), None, None)
        logits = self.logits(images, names)
        prediction = self.mapping[logits.argmax(1)].cpu()
        if targets is None:
            return Scores(prediction, None, None)
        is_target = self.mapping == targets.to(self.device)[:, None]
        best, column = logits.masked_fill(~is_target, -torch.inf).max(1, keepdim=True)
        # A tie goes to the lower index, as in argmax, so that rank 1 and success agree.
        ahead = (logits > best) | ((logits == best) & (torch.arange(logits.shape[1], device=self.device) < column))
        probability = (logits.softmax(1) * is_target).sum(1)
        return Scores(prediction, probability.cpu(), ahead.sum(1).cpu() + 1)

    @torch.no_grad()
    def logits(self, images: Tensor, names: Sequence[str] = ()) -> Tensor:
        """Over its own classes, for uint8 images."""
        if not (looked := self.first_look and self.first_look(images)):
            return self._answers(images, names, self._logits_of_pixels)
        logits, again = looked
        if again.any():
            logits[again] = self._answers(images[again], list(compress(names, again)), self._logits_of_pixels)
        return logits

    def _logits_of_pixels(self, images: Tensor) -> Tensor:
        return self._logits(upload(images, self.device) / 255)

    def _answers(self, images: Tensor, names: Sequence[str], ask: Callable[[Tensor], Tensor]) -> Tensor:
        """What `ask` gives for each batch of the images. A failure is traced to its image."""

        def answer(part: Tensor) -> Tensor:
            with self._naming_failures(), true_fp32():
                answers = torch.cat([*map(ask, part.split(self.batch_size(images)))])
                probe.require_finite(answers.view(len(part), -1), self.name)
                return answers

        try:
            return answer(images)
        except ModelFailure:
            for name, image in zip(names, images.split(1)):
                try:
                    answer(image)
                except ModelFailure as failure:
                    raise ModelFailure(f"On the photo {name}, {failure}") from failure.__cause__
            raise

    @contextmanager
    def _naming_failures(self) -> Iterator[None]:
        try:
            yield
        except (MemoryError, torch.OutOfMemoryError):
            raise
        except InputError as error:
            raise ModelFailure(str(error)) from error
        except Exception as error:  # Users' models fail in every way there is.
            cause = " ".join(str(error).split())[:400]
            raise ModelFailure(f"{self.name} raised {type(error).__name__}: {cause}") from error

    def _fitted(self, images: Tensor, size: int | None = None) -> Tensor:
        """In the model's own shape, or `size` square, and with its number of channels."""
        shape = self.shape if size is None or size == self.size else (size, size)
        if shape and images.shape[2:] != shape:
            images = F.interpolate(images, shape, mode=str(self.spec.interpolation), antialias=True)
        if self._is_grey:
            red, green, blue = images.split(1, 1)
            return 0.299 * red + 0.587 * green + 0.114 * blue
        return images

    def _prepared(self, images: Tensor, size: int | None = None) -> Tensor:
        images = self._fitted(images, size)
        return (images - self._mean[: images.shape[1]]) / self._std[: images.shape[1]]

    def _run(self, prepared: Tensor, size: int | None = None) -> Tensor:
        if self._is_converted:
            output = self._network_for(size)(prepared.to(self.dtype).contiguous(memory_format=torch.channels_last))
        else:
            with torch.autocast(self.device.type, torch.bfloat16, enabled=self.dtype == torch.bfloat16):
                output = self._network_for(size)(prepared.contiguous())
        return probe.scores_in(output, len(prepared), self.name)

    def _logits(self, images: Tensor, size: int | None = None) -> Tensor:
        return self._to_logits(self._run(self._prepared(images, size), size))

    def _labels(self, images: Tensor) -> Tensor:
        answers: Any = self._call(images.contiguous().clone())
        answers = [one.tolist() if hasattr(one, "tolist") else one for one in answers]
        if len(answers) != len(images) or not all(isinstance(answer, int | str) for answer in answers):
            raise InputError(
                f"{self.name} must return one class index or name per image. For logits, use an nn.Module."
            )
        own = self.own_classes
        return self.mapping[
            [own.names.index(answer) if answer in own.names else own.find(answer) for answer in answers]
        ]


def _with_imagenet_classes(network: Network, spec: ModelSpec) -> ModelSpec:
    """An exported or live model seldom names its classes. With 1000 outputs they are ImageNet's, as labels confirm."""
    with suppress(Exception), torch.no_grad():  # The probe says what is wrong with a model that fails here.
        network = network.eval() if isinstance(network, nn.Module) else network
        output = network(torch.zeros(2, 3, *spec.shape or (224, 224)))
        if probe.scores_in(output, 2, spec.model).shape[1] == len(imagenet()):
            return replace(spec, classes="imagenet")
    return spec


def _rounded(values: Sequence[float], digits: int = 3) -> list[float]:
    return [round(value, digits) for value in values]
