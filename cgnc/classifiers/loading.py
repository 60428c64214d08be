"""Turn a model's name into a network, with its preprocessing and its classes.

timm and torchvision take seconds to import, so each is imported where it is used: a job without victims needs neither.
"""

import importlib
import importlib.util
import io
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from cgnc import text
from cgnc.classes import Classes, imagenet
from cgnc.classifiers import exported, hugging_face
from cgnc.classifiers.checkpoints import read_weights
from cgnc.classifiers.zero_shot import ZeroShot
from cgnc.errors import InputError, did_you_mean
from cgnc.hub import cached_first

FACTORY = re.compile(r"(?!(?:hf-hub|hf_hub|local-dir|clip|torchvision|transformers|live):)(.+\.py|[\w.]+):(\w+)")


@dataclass(frozen=True)
class ModelSpec:
    """A classifier as the user names it. What is None comes from the model itself."""

    model: str
    """A timm name, or any other kind that docs/models.md lists."""
    name: str | None = None
    """What the tables call it."""
    weights: str | None = None
    classes: tuple[str, ...] | str | None = None
    """Names in output order, or "imagenet"."""
    size: int | tuple[int, int] | None = None
    """A side, or height and width. Without one, images stay at the size that they come in."""
    mean: tuple[float, ...] | None = None
    """One value or three, as is `std`, for pixels from 0 to 1."""
    std: tuple[float, ...] | None = None
    interpolation: str | None = None
    class_map: dict[str, str | int] | None = field(default=None, hash=False)
    """From this model's classes to those of the job, where the two differ."""

    # The rest is set by a job, and not in a model file.
    file: str | None = None
    """The model file that this came from."""
    prompts: tuple[tuple[int, str], ...] = ()
    """For a zero-shot model, by class, in place of the usual ones."""
    image_size: int | None = None
    """The side of the job's images. A model that states no size of its own may take no other."""
    pickled: bytes | None = field(default=None, repr=False)
    """A live module, as the caller's own process saved it. It is never read from storage."""

    @property
    def shape(self) -> tuple[int, int] | None:
        """Height and width. A model may state its size with its channels, first or last."""
        sides = [] if self.size is None else torch.as_tensor(self.size).flatten().tolist()
        if len(sides) > 2 and sides[-1] in (1, 3):
            sides.pop()
        return (sides[-min(2, len(sides))], sides[-1]) if sides else None

    @property
    def paths(self) -> list[str]:
        """The user's files that it needs."""
        factory = FACTORY.fullmatch(self.model)
        code = [factory[1]] if factory and factory[1].endswith(".py") else []
        return code + [path for path in (self._own_path, self.weights) if path]

    @property
    def _own_path(self) -> str | None:
        kind, _, rest = self.model.partition(":")
        if kind == "local-dir" or (kind == "transformers" and Path(rest).is_absolute()):
            return rest
        return self.model if self.is_exported else None

    @property
    def is_exported(self) -> bool:
        return self.model.lower().endswith(exported.SUFFIXES)

    @property
    def is_zero_shot(self) -> bool:
        return self.model.partition(":")[0] == "clip"

    @property
    def is_as_published(self) -> bool:
        """Whether its weights and its preprocessing both come from its library, so that they belong together."""
        is_own = self._own_path or self.pickled or FACTORY.fullmatch(self.model)
        return not (is_own or self.weights or self.mean or self.std)


Network = Callable[[Tensor], Any]
"""A module from normalised floats to scores, or any other callable from uint8 images to labels."""


def load_model(spec: ModelSpec, job_classes: Classes | None = None) -> tuple[Network, ModelSpec]:
    """The network, and `spec` with the model's own values in place of those that it leaves open.

    `job_classes` are those that a zero-shot model is asked about, unless `spec` names its own.
    """
    stated = None if spec.classes is None else Classes.named(spec.classes)
    if spec.weights and stated is None:
        raise InputError(f'{spec.name or spec.model} has its own weights, so it needs `classes`: names, or "imagenet".')
    with _naming(spec):
        if spec.is_zero_shot:
            network, own = _zero_shot(spec, stated or job_classes or imagenet())
        elif spec.model.startswith("torchvision:"):
            network, own = _torchvision(spec, stated)
        elif spec.model.startswith(hugging_face.PREFIX):
            network, own = _describe(hugging_face.load_transformers(spec.model), spec.model)
        elif spec.is_exported:
            network, own = _describe(exported.load_exported(spec.model, spec.name or spec.model), spec.model)
        elif spec.pickled:
            network, own = _describe(torch.load(io.BytesIO(spec.pickled), "cpu", weights_only=False), spec.model)
        elif factory := FACTORY.fullmatch(spec.model):
            network, own = _describe(getattr(_import(factory[1]), factory[2])(), spec.model)
        else:
            network, own = _timm(spec, stated)
        _fit(network, own.shape, spec)
    return network, replace(
        spec,
        name=spec.name or own.model,
        classes=spec.classes or own.classes,
        size=spec.shape or own.shape,
        mean=_per_channel(spec.mean or own.mean or 0),
        std=_per_channel(spec.std or own.std or 1),
        interpolation=spec.interpolation or own.interpolation or "bilinear",
    )


def _fit(network: Any, own_shape: tuple[int, int] | None, spec: ModelSpec) -> None:
    """Give the network the user's weights, and the user's size where it is built for one, as a transformer is."""
    is_resized = hasattr(network, "set_input_size") and spec.shape not in (None, own_shape)
    if spec.weights:
        if not isinstance(network, nn.Module):
            raise InputError(f"{spec.name or spec.model} returns only labels, so it takes no weights file.")
        network = unwrapped(network)
        weights = read_weights(spec.weights, network, spec.name or spec.model)
        if is_resized and any(weights[key].shape != own.shape for key, own in network.state_dict().items()):
            network.set_input_size(img_size=spec.shape)  # type: ignore[operator]
            is_resized = False
        network.load_state_dict(weights)
    if is_resized:
        network.set_input_size(img_size=spec.shape)


def unwrapped(network: nn.Module) -> nn.Module:
    """The user's own module, where one of ours stands around it. A state dict has that one's keys."""
    if isinstance(network, hugging_face.Classifying):
        return network.model
    return network.graph if isinstance(network, exported.Program) else network


def published_size(name: str) -> int:
    """The input size of timm's weights of this full name, without downloading them."""
    import timm

    known = timm.list_pretrained()
    if name not in known:
        raise InputError(f"timm has no weights of the full name {name!r}.{did_you_mean(f'{name}.tv_in1k', known)}")
    return timm.get_pretrained_cfg(name).input_size[-1]


@contextmanager
def _naming(spec: ModelSpec) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except Exception as error:  # Hubs, weight files and users' factories fail in every way there is.
        cause = " ".join(str(error).split())[:400]
        if re.search("CUDA|NVIDIA", cause):
            cause += " Leave the model on the CPU: it is moved to a GPU where there is one."
        raise InputError(
            f"The model {spec.name or spec.model} cannot be loaded: {type(error).__name__}: {cause}"
        ) from error


def _timm(spec: ModelSpec, stated: Classes | None) -> tuple[Network, ModelSpec]:
    import timm

    hub = ":" in spec.model
    if not hub and not timm.is_model(spec.model):
        raise InputError(f"timm has no model {spec.model!r}.{did_you_mean(spec.model, timm.list_pretrained())}")
    options: dict[str, Any] = {"num_classes": len(stated)} if spec.weights and stated else {}
    network = cached_first(lambda: timm.create_model(spec.model, pretrained=not spec.weights, **options))
    # "resnet50" alone means whichever weights timm prefers today, so the tables get the full name.
    tag = network.pretrained_cfg.get("tag")
    name = spec.model if hub or not tag else f"{spec.model.partition('.')[0]}.{tag}"
    return _describe(network, name.removeprefix("hf-hub:timm/"))


def _torchvision(spec: ModelSpec, stated: Classes | None) -> tuple[Network, ModelSpec]:
    import torchvision

    name = spec.model.partition(":")[2]
    weights = torchvision.models.get_model_weights(name)["IMAGENET1K_V1"]
    if spec.weights and stated:
        # The published GoogLeNet and Inception weights expect torchvision's own second normalisation.
        extra = {"transform_input": True, "init_weights": False} if name in ("googlenet", "inception_v3") else {}
        network = torchvision.models.get_model(name, num_classes=len(stated), **extra)
    else:
        network = torchvision.models.get_model(name, weights=weights)
    own = weights.transforms()
    return network, ModelSpec(
        spec.model,
        classes="imagenet",
        size=own.crop_size[0],
        mean=own.mean,
        std=own.std,
        interpolation=own.interpolation.value,
    )


def _describe(network: Any, name: str) -> tuple[Network, ModelSpec]:
    """Read timm's `pretrained_cfg`, or attributes of the same names and `class_names`."""
    inner = network.module if isinstance(network, nn.DataParallel) else network
    config = dict(getattr(inner, "pretrained_cfg", {}))

    def stated(key: str) -> Any:
        value = getattr(network, key, getattr(inner, key, config.get(key)))
        return None if callable(value) else value

    names = stated("class_names")
    names = config.get("label_names") if names is None else names
    if isinstance(names, dict):
        names = [names[key] for key in sorted(names, key=int)]
    if names is None and config and getattr(inner, "num_classes", None) == len(imagenet()):
        names = "imagenet"
    mean, std = (None if stated(key) is None else _per_channel(stated(key)) for key in ("mean", "std"))
    classes = names if names is None or isinstance(names, str) else tuple(map(str, names))
    size, interpolation = stated("input_size"), stated("interpolation")
    return inner, ModelSpec(name, classes=classes, size=size, mean=mean, std=std, interpolation=interpolation)


def _per_channel(values: Any) -> tuple[float, ...]:
    """Three numbers, from one or three in a list, an array or a tensor of any shape."""
    if isinstance(values, list | tuple) and len(values) == 3:
        return tuple(map(float, values))
    return tuple(torch.as_tensor(values, dtype=torch.float64).flatten().expand(3).tolist())


def _import(module: str) -> Any:
    if not module.endswith(".py"):
        return importlib.import_module(module)
    # Under a name of its own, and with its folder last on the path: neither may hide one of our packages.
    sys.path.append(str(Path(module).parent))
    spec: Any = importlib.util.spec_from_file_location(f"_factory_{Path(module).stem}", module)
    sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules[spec.name])
    return sys.modules[spec.name]


def _zero_shot(spec: ModelSpec, classes: Classes) -> tuple[Network, ModelSpec]:
    name, given = spec.model.partition(":")[2] or text.CLIP, {} if spec.classes else dict(spec.prompts)
    network = ZeroShot(name, [classes.target(index, given.get(index)).prompt for index in range(len(classes))])
    config: Any = network.visual.preprocess_cfg
    shown = "clip" if name == text.CLIP else f"clip:{name}"
    size, mean, std, interpolation = (config[key] for key in ("size", "mean", "std", "interpolation"))
    return network, ModelSpec(shown, classes=classes.names, size=size, mean=mean, std=std, interpolation=interpolation)
