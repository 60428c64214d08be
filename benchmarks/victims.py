"""`generate` with four victims, against a bare loop over the same tuned models and against plain timm."""

import tempfile
from pathlib import Path

import timm
import torch
import torch.nn.functional as F

from benchmarks.commands import cgnc, write_shards
from benchmarks.network import N8, generator
from benchmarks.plain import seconds
from cgnc.classifiers.classifier import Classifier

VICTIMS = ["vgg16.tv_in1k", "densenet121.tv_in1k", "inception_v3.tv_in1k", "inception_v4.tf_in1k"]
SMALL, LARGE = 2, 30


@torch.no_grad()
def loops(name, images):
    """Seconds an image for plain timm, and for our classifier."""
    model, tuned = timm.create_model(name, pretrained=True).eval(), Classifier(name).tuned(low_precision=False)
    own = model.pretrained_cfg
    mean, std = (torch.tensor(own[key]).view(3, 1, 1) for key in ("mean", "std"))

    def plain():
        resized = F.interpolate(images / 255, own["input_size"][1:], mode=own["interpolation"], antialias=True)
        model((resized - mean) / std).softmax(1)

    targets = torch.zeros(len(images), dtype=torch.long)
    return [seconds(loop, 2) / len(images) for loop in (plain, lambda: tuned.score(images, targets))]


def main():
    images = torch.randint(256, (8, 3, 224, 224), dtype=torch.uint8)
    plain, bare = map(sum, zip(*(loops(name, images) for name in VICTIMS)))
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        generator("fast").save(folder / "g.safetensors")
        options = ["--generator", folder / "g.safetensors", "--victims", ",".join(VICTIMS), "--labels", "none"]
        small, large = (
            cgnc("generate", write_shards(folder / str(n), n), "--out", folder / f"out{n}", *options).seconds
            for n in (SMALL, LARGE)
        )
    # Victims see each clean source too.
    added = (large - small) / ((LARGE - SMALL) * (len(N8) + 1))
    print(f"an image on all four: plain timm {1e3 * plain:.0f} ms, bare loop {1e3 * bare:.0f} ms")
    print(
        f"pipeline: {1e3 * added:.0f} ms, {bare / added:.0%} of the bare loop's speed, {plain / added:.2f}x plain timm"
    )
