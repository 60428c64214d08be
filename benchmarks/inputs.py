"""Listing 200,000 files, against a bare walk, and planning 10,000 shards, against planning one."""

import os
import tempfile
import time
from pathlib import Path

from benchmarks.commands import cgnc, write_shards
from benchmarks.network import generator
from cgnc.classes import imagenet
from pipeline.sources.discover import discover
from pipeline.sources.labels import Labelling


def main():
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        for wnid, *_ in imagenet().aliases:
            (folder / "files" / wnid).mkdir(parents=True)
            for number in range(200):
                (folder / "files" / wnid / f"{number}.JPEG").touch()
        start = time.perf_counter()
        sizes = [os.stat(f"{root}/{name}").st_size for root, _, names in os.walk(folder / "files") for name in names]
        walked = time.perf_counter()
        discover(folder / "files", Labelling(imagenet()))
        print(f"listing {len(sizes):,} files: {time.perf_counter() - walked:.1f} s; bare walk: {walked - start:.1f} s")

        generator("fast").save(folder / "g.safetensors")
        for shards in (1, 10_000):
            data = write_shards(folder / str(shards), shards, per_shard=1)
            options = [
                "--generator",
                folder / "g.safetensors",
                "--victims",
                "none",
                "--out",
                folder / "out",
                "--dry-run",
            ]
            print(f"planning {shards:,} shards: {cgnc('generate', data, *options).seconds:.1f} s")
