"""Generators that need no training, and no library beyond those of cgnc/."""

import torch

from cgnc.classes import imagenet
from cgnc.generators.generator import Description, Generator
from cgnc.training.recipe import PRESETS

TARGETS = (150, 426, 843)


def random_generator(size=64, targets=TARGETS, architecture="fast", seed=0, **fields):
    """Untrained, but with weights that make every part of the network count."""
    options = {"size": size} if architecture == "fast" else {}
    prompts = tuple(map(imagenet().prompt, targets))
    fields = {"options": options, "surrogates": {"resnet18.tv_in1k": None}, "recipe": {"preset": architecture}} | fields
    generator = Generator.create(Description(architecture, imagenet(), targets, prompts, size=size, **fields), seed)
    random = torch.Generator().manual_seed(seed)
    for name, parameter in generator.network.named_parameters():
        if not parameter.any():
            parameter.data.normal_(0, 0.7 if "bank" in name else 0.02, generator=random)
    if architecture == "paper":
        # As it starts, it changes no pixel by more than one level, whatever the image and the target.
        for module in generator.network.modules():
            if isinstance(module, torch.nn.Conv2d | torch.nn.ConvTranspose2d):
                module.weight.data *= 2.2
        generator.network.conditions *= 20
    generator.network.store_derived()
    return generator


def fresh(name, size=32):
    """The generator of a preset, as training starts it."""
    preset = PRESETS[name]
    targets = (426,) if preset.single_target else (150, 426)
    options = preset.options | ({"size": size} if preset.architecture == "fast" else {})
    prompts = tuple(map(imagenet().prompt, targets))
    return Generator.create(Description(preset.architecture, imagenet(), targets, prompts, size=size, options=options))
