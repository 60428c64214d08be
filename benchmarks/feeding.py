"""How busy the input and output stages keep a GPU, whose work is replaced by waiting.

A first pass with no waits finds what those stages cost, and so how many cores a GPU needs. Where this machine has
fewer, the waits are stretched to match.
"""

import itertools
import os
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from unittest.mock import patch

import torch

import pipeline
from benchmarks.commands import write_shards
from benchmarks.network import N8, generator
from pipeline.runtime.fanout import UNITS_AT_ONCE_ON_A_GPU
from pipeline.sources.discover import discover
from pipeline.sources.stream import Photos, survey
from tests.in_process import without_ray
from tests.support import batch

SECONDS = {"view": 1e-3, "sample": 0.34e-3, "score": 1e-3}
"""A GPU's time for each. That of a sample is an H100's, and the others are assumed."""
SPARE = 2
"""A GPU gets so many times the cores that the stages would just keep busy."""
CORES = os.process_cpu_count()


class Gpu:
    def __init__(self):
        self.stretch, self.asked, self.lock = 0, 0, threading.Lock()

    def work(self, kind, count):
        with self.lock:
            self.asked += count * SECONDS[kind]
            time.sleep(count * SECONDS[kind] * self.stretch)


GPU = Gpu()


def victim():
    from benchmarks.feeding import GPU  # A factory's file is loaded anew.

    def predict(images):
        GPU.work("score", len(images))
        return [0] * len(images)

    predict.class_names = "imagenet"
    return predict


def measure(name, job):
    """`job` gives a function that does the timed work."""

    def run(stretch):
        work = job()
        GPU.stretch, GPU.asked, began = stretch, 0, (time.perf_counter(), time.process_time())
        work()
        GPU.stretch = 0
        return GPU.asked * stretch / (time.perf_counter() - began[0]), (time.process_time() - began[1]) / GPU.asked

    _, cores = run(0)
    busy, _ = run(max(1, SPARE * cores / CORES))
    print(f"{name}: {busy:.0%} busy with {max(SPARE * cores, CORES):.0f} cores. The stages use {cores:.1f}", flush=True)


def training(shards):
    batches = Photos(survey(shards, 224, 0)).batches(16, slice(16), 0, CORES)
    next(batches)
    return lambda: [GPU.work("view", len(photos)) for photos in itertools.islice(batches, 300)]


def generating(folder, victims):
    """As an actor on a GPU does it, without Ray."""
    sample = generator("fast").perturb(batch(1, 224), N8[0])
    held = {}

    def perturb(self, images, targets, *_):
        GPU.work("sample", len(targets))
        return sample.expand(len(targets), -1, -1, -1)

    def fan_out(site, items, split, start, *_):
        held["worker"], held["units"] = start(ThreadPoolExecutor(8)), [unit for one in items for unit in split(one)]
        raise InterruptedError

    def work():
        with (
            patch("cgnc.generators.generator.Generator.perturb", perturb),
            ThreadPoolExecutor(UNITS_AT_ONCE_ON_A_GPU) as units,
        ):
            list(units.map(held["worker"], held["units"]))

    options = {
        "generator": list(folder.glob("*.safetensors")),
        "victims": victims,
        "labels": "none",
        "unit_samples": 512,
    }
    with without_ray(), patch("pipeline.commands.generate.fan_out", fan_out), suppress(InterruptedError):
        pipeline.generate(folder / "few", tempfile.mkdtemp(dir=folder), **options)
    return work


def main():
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        shards = discover(write_shards(folder / "many", 6400, per_shard=100), None).shards
        measure("training", lambda: training(shards))
        write_shards(folder / "few", 640)
        for target in N8:
            generator("fast", [target]).save(folder / f"{target}.safetensors")
        measure("generating", lambda: generating(folder, "none"))
        measure("generating and scoring", lambda: generating(folder, f"{__name__}:victim"))
