"""Turn a model's name into a network, with its preprocessing and its classes.

timm and torchvision take seconds to import, so each is imported where it is used: a job without victims needs neither.
"""

import importlib
import importlib.util
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from cgnc import text
from cgnc.classes import Classes, imagenet
from cgnc.errors import InputError, did_you_mean
from cgnc.hub import cached_first

FACTORY = re.compile(r"(?!(?:hf-hub|hf_hub|local-dir|clip|torchvision):)(.+\.py|[\w.]+):(\w+)")


@dataclass(frozen=True)
class ModelSpec:
    """A classifier as the user names it. What is None comes from the model itself."""

    model: str
    """A timm name, hf-hub:REPO, local-dir:PATH, torchvision:NAME, clip, clip:OPEN_CLIP_NAME or module:function."""
    name: str | None = None
    """What the tables call it."""
    weights: str | None = None
    classes: tuple[str, ...] | str | None = None
    """Names in output order, or "imagenet"."""
    size: int | None = None
    mean: tuple[float, float, float] | None = None
    std: tuple[float, float, float] | None = None
    interpolation: str | None = None
    class_map: dict[str, str | int] | None = None
    """From this model's classes to those of the job, where the two differ."""


@dataclass(frozen=True)
class Model:
    network: Callable[[Tensor], Any]
    """A module from normalised floats to logits, or any other callable from uint8 images to labels."""
    name: str
    classes: Classes | None
    size: int | None = None
    """None leaves images at the size that they come in."""
    mean: tuple[float, ...] = (0.0, 0.0, 0.0)
    std: tuple[float, ...] = (1.0, 1.0, 1.0)
    interpolation: str = "bilinear"


def load_model(spec: ModelSpec, job_classes: Classes | None = None) -> Model:
    """`job_classes` are those that a zero-shot model is asked about, unless `spec` names its own."""
    stated = None if spec.classes is None else Classes.named(spec.classes)
    if spec.weights and stated is None:
        raise InputError(f'{spec.name or spec.model} has its own weights, so it needs `classes`: names, or "imagenet".')
    with _naming(spec):
        if spec.model.partition(":")[0] == "clip":
            name = spec.model.partition(":")[2] or text.CLIP
            model = cached_first(lambda: _zero_shot(name, stated or job_classes or imagenet()))
        elif spec.model.startswith("torchvision:"):
            model = _torchvision(spec, stated)
        elif factory := FACTORY.fullmatch(spec.model):
            model = _describe(getattr(_import(factory[1]), factory[2])(), spec.model)
        else:
            model = _timm(spec, stated)
        if spec.weights:
            assert isinstance(model.network, nn.Module), "a model that returns only labels takes no weights file"
            from timm.models import load_state_dict

            model.network.load_state_dict(load_state_dict(spec.weights, weights_only=True))
    given = {key: getattr(spec, key) for key in ("name", "size", "mean", "std", "interpolation") if getattr(spec, key)}
    return replace(model, classes=stated or model.classes, **given)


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
        raise InputError(
            f"The model {spec.name or spec.model} cannot be loaded: {type(error).__name__}: {cause}"
        ) from error


def _timm(spec: ModelSpec, stated: Classes | None) -> Model:
    import timm

    hub = ":" in spec.model
    if not hub and not timm.is_model(spec.model):
        raise InputError(f"timm has no model {spec.model!r}.{did_you_mean(spec.model, timm.list_pretrained())}")
    options: dict[str, Any] = {"num_classes": len(stated)} if spec.weights and stated else {}
    network = cached_first(lambda: timm.create_model(spec.model, pretrained=not spec.weights, **options))
    if spec.weights and spec.size and hasattr(network, "set_input_size"):
        network.set_input_size(img_size=(spec.size, spec.size))
    # "resnet50" alone means whichever weights timm prefers today, so the tables get the full name.
    tag = network.pretrained_cfg.get("tag")
    name = spec.model if hub or not tag else f"{spec.model.partition('.')[0]}.{tag}"
    return _describe(network, name.removeprefix("hf-hub:timm/"))


def _torchvision(spec: ModelSpec, stated: Classes | None) -> Model:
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
    return Model(network, spec.model, imagenet(), own.crop_size[0], own.mean, own.std, own.interpolation.value)


def _describe(network: Any, name: str) -> Model:
    """Read timm's `pretrained_cfg`, or attributes of the same names and `class_names`."""
    config = dict(getattr(network, "pretrained_cfg", {}))
    names = getattr(network, "class_names", None) or config.get("label_names")
    if isinstance(names, dict):
        names = [names[key] for key in sorted(names, key=int)]
    if names is None and config and getattr(network, "num_classes", None) == len(imagenet()):
        names = "imagenet"
    found = {key: getattr(network, key, config.get(key)) for key in ("mean", "std", "interpolation", "input_size")}
    size = found.pop("input_size")
    return Model(
        network,
        name,
        None if names is None else Classes.named(names),
        size if size is None or isinstance(size, int) else size[-1],
        **{key: value for key, value in found.items() if isinstance(value, str | tuple | list)},  # type: ignore[arg-type]
    )


def _import(module: str) -> Any:
    if not module.endswith(".py"):
        return importlib.import_module(module)
    # Under a name of its own, and with its folder last on the path: neither may hide one of our packages.
    sys.path.append(str(Path(module).parent))
    spec: Any = importlib.util.spec_from_file_location(f"_factory_{Path(module).stem}", module)
    sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules[spec.name])
    return sys.modules[spec.name]


class _ZeroShot(nn.Module):
    prompts: Tensor

    def __init__(self, visual: nn.Module, prompts: Tensor) -> None:
        super().__init__()
        self.visual = visual
        self.register_buffer("prompts", prompts)

    def forward(self, images: Tensor) -> Tensor:
        return nn.functional.normalize(self.visual(images)) @ self.prompts.T


def _zero_shot(name: str, classes: Classes) -> Model:
    import open_clip

    clip = open_clip.create_model(name, require_pretrained=True)
    prompts = [classes.prompt(index) for index in range(len(classes))]
    embeddings = text.embed(prompts) if name == text.CLIP else text.encode(prompts, name)
    config = clip.visual.preprocess_cfg
    size = config["size"] if isinstance(config["size"], int) else config["size"][-1]
    network = _ZeroShot(clip.visual, embeddings * torch.exp(clip.logit_scale.detach()))
    shown = "clip" if name == text.CLIP else f"clip:{name}"
    return Model(network, shown, classes, size, config["mean"], config["std"], config["interpolation"])
