"""Time and memory of 100,000 samples against 10,000. It needs 13 GB of temporary disk."""

import tempfile
from pathlib import Path

from benchmarks.commands import cgnc, write_shards
from benchmarks.network import generator


def main():
    costs = []
    for samples in (10_000, 100_000):
        with tempfile.TemporaryDirectory() as scratch:
            folder = Path(scratch)
            generator("fast").save(folder / "g.safetensors")
            options = ["--generator", folder / "g.safetensors", "--victims", "none", "--out", folder / "out"]
            costs.append(cgnc("generate", write_shards(folder / "in", samples // 8), *options, memory=True))
        print(f"{samples:,} samples: {costs[-1].seconds:.0f} s, {costs[-1].gib:.2f} GiB", flush=True)
    print(f"ratios: time {costs[1].seconds / costs[0].seconds:.1f}, memory {costs[1].gib / costs[0].gib:.2f}")
