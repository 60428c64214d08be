"""Listing 200,000 files against a bare walk, planning 10,000 shards against one, and 2,000 folders against one."""

import os
import tempfile
import time
from importlib.resources import files
from pathlib import Path

from PIL import Image

from benchmarks.commands import cgnc, write_shards
from benchmarks.network import N8, generator
from cgnc.classes import imagenet
from pipeline.sources.discover import discover
from pipeline.sources.labels import Labelling


def small_folders(folder, generator_file):
    """2,000 photos at 64 px, with one sample each."""
    photo = Image.open(str(files("skimage") / "data/coffee.png"))
    for layout in ("one folder", "a folder each", "a folder and a CSV each"):
        for number in range(2000):
            (own := folder / layout / f"place{number * (layout != 'one folder')}").mkdir(parents=True, exist_ok=True)
            photo.crop((number % 400, number // 10, number % 400 + 96, number // 10 + 96)).save(own / f"{number}.jpg")
            if "CSV" in layout:
                (own / "labels.csv").write_text(f"file,label\n{number}.jpg,espresso\n")
        options = {"generator": generator_file, "victims": "none", "targets": N8[0], "size": 64}
        cost = cgnc("generate", folder / layout, out=(out := folder / f"{layout} out"), **options)
        space = sum(512 * path.stat().st_blocks for path in out.rglob("*"))
        print(f"2,000 photos, {layout}: {cost.seconds:.1f} s, {space / 1e6:.1f} MB", flush=True)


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
        small_folders(folder, folder / "g.safetensors")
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
