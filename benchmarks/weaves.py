"""A task so small that the published generators learn it on a CPU: name the faint weave on a crop of a photo."""

import itertools
import math

import torch
import torch.nn.functional as F
from safetensors.torch import save_file
from skimage import data
from torch import nn
from torchvision.transforms.v2.functional import to_pil_image

SIZE = 16
_COLOURS = {"red": (1, 0, 0), "green": (0, 1, 0), "blue": (0, 0, 1), "grey": (1, 1, 1)}
_COLOURS |= {"yellow": (1, 1, 0), "cyan": (0, 1, 1), "magenta": (1, 0, 1)}
_WEAVES = list(itertools.product(_COLOURS, ("rows", "columns", "plaid")))
CLASSES = [" ".join(weave) for weave in _WEAVES]
_PERIOD = 4
_AMPLITUDE = 3
"""In grey levels."""
_MEAN, _STD = 0.5, 0.05


def woven(photo, count):
    """uint8 images, and their labels, which go through all the classes in turn."""
    ground, labels, images = torch.tensor(photo).permute(2, 0, 1) / 4, torch.arange(count) % len(CLASSES), []
    for colour, shape in (_WEAVES[label] for label in labels):
        top, left = (int(torch.randint(side - SIZE, ())) for side in ground.shape[1:])
        down, across = (2 * math.pi * (torch.arange(SIZE) / _PERIOD + torch.rand(2, 1))).sin()
        weave = down[:, None] * (shape != "columns") + across * (shape != "rows")
        weave = _AMPLITUDE * torch.tensor(_COLOURS[colour])[:, None, None] * weave
        crop = ground[:, top : top + SIZE, left : left + SIZE]
        images.append(128 + crop - crop.mean((1, 2), keepdim=True) + weave)
    return torch.stack(images).round().byte(), labels


def write_task(folder):
    """train/ and test/, which are cut from different photos, surrogate.toml and victim.toml."""
    torch.manual_seed(0)
    for split, photo, count in (("train", data.astronaut(), 420), ("test", data.coffee(), 63)):
        for number, (image, label) in enumerate(zip(*woven(photo, count))):
            (own := folder / split / CLASSES[label]).mkdir(parents=True, exist_ok=True)
            to_pil_image(image).save(own / f"{number}.png")
    for factory in (surrogate, victim):
        name = factory.__name__
        save_file(_trained(factory()).state_dict(), folder / f"{name}.safetensors")
        (folder / f"{name}.toml").write_text(
            f'model = "{__file__}:{name}"\nweights = "{name}.safetensors"\nclasses = {CLASSES}\n'
            f"size = {SIZE}\nmean = {[_MEAN] * 3}\nstd = {[_STD] * 3}\n"
        )


def surrogate():
    return _classifier(nn.Conv2d(3, 32, 3), nn.ReLU(), nn.Conv2d(32, 48, 3), nn.ReLU(), nn.Conv2d(48, 64, 3, 2))


def victim():
    return _classifier(nn.Conv2d(3, 48, 5), nn.GELU(), nn.MaxPool2d(2), nn.Conv2d(48, 64, 3))


def _classifier(*layers):
    return nn.Sequential(*layers, nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, len(CLASSES)))


def _trained(model, steps=400, batch=42):
    """On images of its own."""
    optimiser = torch.optim.AdamW(model.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, 0.005, steps)
    for images, labels in zip(*(part.split(batch) for part in woven(data.astronaut(), steps * batch))):
        # With noise, both models come to rely on the weave itself, as real models come to share their features.
        noise = 6 * torch.rand(batch, 1, 1, 1) * torch.randn(images.shape)
        optimiser.zero_grad()
        F.cross_entropy(model(((images + noise) / 255 - _MEAN) / _STD), labels).backward()
        optimiser.step()
        schedule.step()
    return model
