"""The smallest jobs, beside version 0.1.0, which is taken from the git history."""

import statistics
import subprocess
import tempfile
from contextlib import chdir
from pathlib import Path

from benchmarks import commands

RELEASE, ROUNDS = "195b0ff", 3


def small_jobs(data, out):
    return {
        "train --steps 1": commands.cgnc("train", data, out=out / "train", steps=1).seconds,
        "generate": commands.cgnc("generate", data, out=out / "set", generator=out / "train", victims="none").seconds,
    }


def main():
    with tempfile.TemporaryDirectory() as scratch:
        folder, here = Path(scratch), Path(__file__).parents[1]
        data, release = commands.write_shards(folder / "photos", 10), folder / "release"
        release.mkdir()
        archive = subprocess.check_output(["git", "archive", RELEASE], cwd=here)
        subprocess.run(["tar", "x"], input=archive, cwd=release, check=True)
        rounds = {here: [], release: []}
        for number in range(ROUNDS):
            for code, times in rounds.items():
                with chdir(code):
                    times.append(small_jobs(data, folder / f"{code.name}-{number}"))
        for job in rounds[here][0]:
            now, before = (statistics.median(one[job] for one in times) for times in rounds.values())
            print(f"{job}: {now:.1f} s against {before:.1f} s, {now / before:.2f} times")
