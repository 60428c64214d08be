"""Make inputs, and run the command as a user would while watching its time and memory."""

import io
import os
import random
import subprocess
import sys
import tarfile
import time
from contextlib import suppress
from importlib.resources import files
from typing import NamedTuple

import psutil
from PIL import Image


class Cost(NamedTuple):
    seconds: float
    gib: float
    """Peak proportional set size, over the command and every process below it."""


def cgnc(*arguments, memory=False, **options):
    arguments += tuple(f"--{name.replace('_', '-')}={value}" for name, value in options.items())
    os.sync()  # Or the command's first fsync waits for what came before it.
    start, peak = time.perf_counter(), 0
    process = psutil.Popen([sys.executable, "-m", "jobs", *map(str, arguments)], stdout=subprocess.DEVNULL)
    while memory and process.poll() is None:
        began = time.perf_counter()
        with suppress(psutil.NoSuchProcess):
            peak = max(peak, sum(one.memory_full_info().pss for one in [process, *process.children(recursive=True)]))
        # Looking costs time too, so it gets a twentieth of one core.
        time.sleep(max(0.1, 20 * (time.perf_counter() - began)))
    if process.wait():
        sys.exit(f"cgnc {arguments[0]} failed")
    return Cost(time.perf_counter() - start, peak / 2**30)


def write_shards(folder, photos, per_shard=1250, labeller=None):
    """JPEG crops of real photos, 341 by 256 px like ImageNet's in shards.

    Without a `labeller` of JPEG bytes, each has a class that is among no benchmark's targets, so that it gets them
    all. That is not its true class, so a job with victims then needs --labels none.
    """
    draw, crops = random.Random(0), []
    for name in ("astronaut.png", "chelsea.png", "coffee.png", "rocket.jpg") * 16:
        image, buffer = Image.open(str(files("skimage") / "data" / name)).convert("RGB"), io.BytesIO()
        left, top = draw.randrange(image.width - 341), draw.randrange(image.height - 256)
        image.crop((left, top, left + 341, top + 256)).save(buffer, "JPEG", quality=90)
        crops.append(buffer.getvalue())
    labelled = [{"jpg": crop, "cls": b"%d" % (labeller(crop) if labeller else 999)} for crop in crops]
    folder.mkdir(parents=True)
    for first in range(0, photos, per_shard):
        with tarfile.open(folder / f"{first:08d}.tar", "w") as tar:
            for number in range(first, min(first + per_shard, photos)):
                for suffix, content in labelled[number % len(crops)].items():
                    member = tarfile.TarInfo(f"{number}.{suffix}")
                    member.size = len(content)
                    tar.addfile(member, io.BytesIO(content))
    return folder
