"""The `evaluate` command on both panels, against plain fp32 timm: its speed, and whether any prediction differs."""

import os
import tempfile
import time
from pathlib import Path

import pyarrow.parquet as pq
import torch
import torch.nn.functional as F

from benchmarks.commands import cgnc, write_shards
from benchmarks.network import N8, generator
from cgnc.classes import imagenet
from cgnc.classifiers.loading import ModelSpec, load_model
from pipeline.dataset.images import stored_images

VICTIMS = ["vgg16.tv_in1k", "densenet121.tv_in1k", "inception_v3.tv_in1k", "inception_v4.tf_in1k"]
MODERN = [
    "vit_base_patch16_224.augreg2_in21k_ft_in1k",
    "swin_tiny_patch4_window7_224.ms_in1k",
    "clip",
    "convnext_tiny.fb_in1k",
]
SAMPLES = int(os.environ.get("SAMPLES", 2000))


@torch.no_grad()
def plain(name, images):
    """The predictions of the library's model as it loads, in batches of 8, and the seconds that they took."""
    model, own = load_model(ModelSpec(name), imagenet())
    mean, std = (torch.tensor(values).view(3, 1, 1) for values in (own.mean, own.std))
    began, predictions = time.perf_counter(), []
    for batch in images.split(8):
        resized = F.interpolate(batch.contiguous() / 255, own.shape, mode=own.interpolation, antialias=True)
        predictions += model.eval()((resized - mean) / std).argmax(1).tolist()
    return predictions, time.perf_counter() - began


def main():
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        generator("fast").save(file := folder / "g.safetensors")
        photos = write_shards(folder / "photos", SAMPLES // len(N8))
        cgnc("generate", photos, out=(out := folder / "out"), generator=file, victims="none", labels="none")
        samples, sources = (pq.read_table(out / table) for table in ("samples", "sources"))
        # Victims see each clean source too.
        images = torch.cat([stored_images(samples), stored_images(sources)])
        for title, panel in {"CNNs": VICTIMS, "modern": MODERN}.items():
            ours, theirs, differing = cgnc("evaluate", out, victims=",".join(panel)).seconds, 0, 0
            stored = {
                (row["victim"], row["sample_id"]): row["adv_pred"]
                for row in pq.read_table(out / "transfers").to_pylist()
            }
            for name in panel:
                predictions, seconds = plain(name, images)
                theirs += seconds
                differing += sum(
                    stored[name, one] != own for one, own in zip(samples["sample_id"].to_pylist(), predictions)
                )
            print(
                f"{title}: {ours:.0f} s with start-up, against {theirs:.0f} s without, {theirs / ours:.2f}x. "
                f"{differing} of {len(panel) * len(samples):,} predictions differ",
                flush=True,
            )
