"""`generate` from JPEG shards to Parquet, without victims: start-up, and the cost of one more sample."""

import shutil
import tempfile
from pathlib import Path

from benchmarks.commands import cgnc, write_shards
from benchmarks.network import generator
from benchmarks.plain import baseline

SMALL, LARGE = 10, 1510


def main():
    plain = baseline()
    print(f"plain network: {1e3 * plain:.0f} ms a sample\ncgnc --help: {cgnc('--help').seconds:.2f} s")
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        inputs = [write_shards(folder / str(photos), photos) for photos in (SMALL, LARGE)]
        kinds = {
            "one generator": [generator("fast")],
            "200 generators": (generator("fast", [n], parent="p") for n in range(200)),
        }
        for name, generators in kinds.items():
            (folder / name).mkdir()
            for number, made in enumerate(generators):
                made.save(folder / name / f"{number}.safetensors")
            times = []
            # The small input twice: its time is taken off the large one's, so a slow start would flatter us.
            for shards in (inputs[0], *inputs):
                options = ["--generator", folder / name, "--victims", "none", "--targets-per-image", 8]
                times.append(cgnc("generate", shards, "--out", folder / "out", *options).seconds)
                shutil.rmtree(folder / "out")
            times = min(times[:2]), times[2]
            added = (times[1] - times[0]) / (8 * (LARGE - SMALL))
            print(
                f"{name}: {SMALL} photos in {times[0]:.1f} s, then {1e3 * added:.2f} ms a sample, {plain / added:.0f}x"
            )
