"""Fine-tune a pretrained classifier on a cgnc dataset, and measure what that does and does not defend against.

    python examples/harden.py TRAINING_DATASET TEST_DATASET

TEST_DATASET should have other photos, and come from a separately trained generator with another surrogate.
"""

import argparse
import itertools

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import timm
import torch
import torch.nn.functional as F
from torchvision.transforms import Normalize

import pipeline
from cgnc.devices import autocast, best_device
from cgnc.hub import cached_first
from pipeline.analysis.formats import render
from pipeline.sources.images import decode_stored

DEVICE = best_device()
BATCH = 32


def pretrained(name: str) -> torch.nn.Module:
    network = cached_first(lambda: timm.create_model(name, pretrained=True))
    normalise = Normalize(network.pretrained_cfg["mean"], network.pretrained_cfg["std"])
    # Eval mode throughout: a few thousand images would only spoil BatchNorm's statistics.
    return torch.nn.Sequential(normalise, network).eval().to(DEVICE, memory_format=torch.channels_last)


def logits(model: torch.nn.Module, images: torch.Tensor) -> torch.Tensor:
    with autocast(DEVICE):
        return model(images.to(DEVICE, memory_format=torch.channels_last) / 255).float().cpu()


def fine_tune(model: torch.nn.Module, batches, steps: int) -> torch.nn.Module:
    optimiser = torch.optim.Adam(model.parameters(), 5e-5)
    schedule = torch.optim.lr_scheduler.LinearLR(optimiser, 1, 0, steps)
    for images, labels in itertools.islice(batches, steps):
        optimiser.zero_grad()
        F.cross_entropy(logits(model, images), labels).backward()
        optimiser.step()
        schedule.step()
    return model


def adversarial_batches(dataset: str):
    data = pipeline.AdversarialDataset(dataset, BATCH, clean=True)
    for epoch in itertools.count():
        data.set_epoch(epoch)
        yield from data


def clean_batches(dataset: str):
    images, rows = read(dataset, "sources")
    while True:
        for chosen in torch.randperm(len(images)).split(BATCH):
            yield images[chosen], rows["label"][chosen]


def read(dataset: str, table: str) -> tuple[torch.Tensor, dict[str, torch.Tensor]]:
    rows = pq.read_table(f"{dataset}/{table}", filters=pc.field("label").is_valid())
    images = np.stack([decode_stored(cell["bytes"]) for cell in rows["image"].to_pylist()])
    columns = {name: torch.tensor(rows[name].to_pylist()) for name in ("label", "target") if name in rows.column_names}
    return torch.from_numpy(images).permute(0, 3, 1, 2), columns


@torch.no_grad()
def predict(model: torch.nn.Module, images: torch.Tensor) -> torch.Tensor:
    return torch.cat([logits(model, part).argmax(1) for part in images.split(BATCH)])


def pgd(
    model: torch.nn.Module, images: torch.Tensor, labels: torch.Tensor, eps: int = 4, steps: int = 5
) -> torch.Tensor:
    delta = torch.zeros(images.shape)
    for _ in range(steps):
        (gradient,) = torch.autograd.grad(
            F.cross_entropy(logits(model, images + delta.requires_grad_()), labels), delta
        )
        delta = (images + (delta.detach() + gradient.sign()).clamp(-eps, eps)).clamp(0, 255) - images
    return images + delta


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("training")
    parser.add_argument("test")
    parser.add_argument("--model", default="resnet18.tv_in1k")
    parser.add_argument("--steps", type=int, default=100)
    options = parser.parse_args()
    torch.manual_seed(0)

    (clean, sources), (attacked, samples) = read(options.test, "sources"), read(options.test, "samples")
    trained_on = pipeline.sql(options.training, "SELECT DISTINCT target FROM samples")["target"].to_pylist()
    seen = torch.isin(samples["target"], torch.tensor(trained_on))
    data = {
        "nothing": None,
        "clean photos": clean_batches(options.training),
        "cgnc dataset": adversarial_batches(options.training),
    }
    rows = []
    for name, batches in data.items():
        model = (
            pretrained(options.model)
            if batches is None
            else fine_tune(pretrained(options.model), batches, options.steps)
        )
        found = predict(model, attacked)
        white_box = torch.cat([pgd(model, *part) for part in zip(clean.split(BATCH), sources["label"].split(BATCH))])
        shares = {
            "clean accuracy": predict(model, clean) == sources["label"],
            "seen: success": (found == samples["target"])[seen],
            "seen: accuracy": (found == samples["label"])[seen],
            "unseen: success": (found == samples["target"])[~seen],
            "unseen: accuracy": (found == samples["label"])[~seen],
            "PGD accuracy": predict(model, white_box) == sources["label"],
        }
        rows.append({"fine-tuned on": name} | {column: hits.float().mean().item() for column, hits in shares.items()})
    print(render(pa.Table.from_pylist(rows), "markdown", percent=list(shares)))
    print(f"\n{len(clean)} photos. {seen.sum()} samples of targets seen in training, {(~seen).sum()} of unseen ones.")


if __name__ == "__main__":
    main()
