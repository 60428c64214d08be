"""Small files and servers that the tests make for themselves."""

import io
import json
import math
import os
import socket
import subprocess
import sys
import tarfile
import time
import zlib
from importlib.resources import files
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import safetensors.torch
import torch
from PIL import Image

from cgnc.tensor_files import packed, unpack
from pipeline.io import storage
from schemas.tables import SCHEMAS

ROOT = Path(__file__).parents[1]
CGNC = str(Path(sys.executable).with_name("cgnc"))
RESNET = "resnet18.tv_in1k"


def photo(number=0, size=(96, 80)):
    """A different part of a real photo for each number."""
    name = ("astronaut.png", "chelsea.png", "coffee.png", "rocket.jpg")[number % 4]
    left, top = number * 7 % 150, number * 13 % 60
    with Image.open(str(files("skimage") / "data" / name)) as image:
        return image.convert("RGB").resize(size, box=(left, top, left + 280, top + 230))


def encoded(image, kind="PNG", **options):
    buffer = io.BytesIO()
    image.save(buffer, kind, **options)
    return buffer.getvalue()


def pixels(cell):
    return np.asarray(Image.open(io.BytesIO(cell["bytes"] if isinstance(cell, dict) else cell)).convert("RGB"))


def batch(count, size):
    return torch.from_numpy(np.stack([photo(number, (size, size)) for number in range(count)])).permute(0, 3, 1, 2)


def tar_bytes(members):
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w") as tar:
        for name, content in members.items() if isinstance(members, dict) else members:
            info = tarfile.TarInfo(name)
            info.size = len(content)
            tar.addfile(info, io.BytesIO(content))
    return buffer.getvalue()


def write(path, content):
    storage.publish(str(path), content.encode() if isinstance(content, str) else content)
    return path


def label_of(number):
    """Some photos have no label, and some are of a target. They are made up, so a victim would refuse 24 or more."""
    return (None, 150, 3, 999, 0)[number % 5]


def write_shards(folder, shards=2, each=5, first=0, labelled=True):
    for shard in range(first, first + shards):
        members = {}
        for number in range(shard * each, (shard + 1) * each):
            members[f"{number}.png"] = encoded(photo(number))
            if labelled and label_of(number) is not None:
                members[f"{number}.cls"] = str(label_of(number)).encode()
        write(f"{folder}/{shard:02d}.tar", tar_bytes(members))
    return str(folder)


def authors_checkpoint():
    """The weights behind golden.npz: each tensor is drawn from a stream seeded by its key."""
    state = {}
    for key, shape in json.loads((ROOT / "tests/data/checkpoint_layout.json").read_text()).items():
        random = np.random.RandomState(zlib.crc32(key.encode()))
        if not shape:
            values = 0
        elif key.endswith("running_var"):
            values = random.uniform(0.5, 1.5, shape)
        elif len(shape) == 1:
            values = random.standard_normal(shape) / 10 + key.endswith("weight")
        else:
            values = random.standard_normal(shape) / math.sqrt(math.prod(shape[1:]))
        state[key] = torch.tensor(values, dtype=torch.float32 if shape else torch.long)
    state["snlinear.weight_v"] = torch.ones(512) / math.sqrt(512)
    state["snlinear.weight_u"] = torch.nn.functional.normalize(state["snlinear.weight_orig"].sum(1), dim=0)
    return state


def table(dataset, name):
    """All rows of a table, read with pyarrow alone, in a fixed order."""
    folder = f"{dataset}/{name}"
    parts = [
        pq.read_table(pa.BufferReader(storage.read(f"{folder}/{file}")))
        for file in storage.names(folder)
        if file.endswith(".parquet")
    ]
    order = [
        column for column in ("sample_id", "source_id", "victim", "defence", "key") if column in SCHEMAS[name].names
    ]
    return pa.concat_tables(parts).sort_by([(column, "ascending") for column in order]).to_pylist()


def contents(dataset):
    return {name: table(dataset, name) for name in SCHEMAS}


def same_rows(first, second):
    """Ids, bytes and predictions are equal. A probability's last bits depend on the number of threads."""

    def split(tables):
        rows = tables["transfers"]
        return tables | {"transfers": [row | {"target_prob": None} for row in rows]}, [
            row["target_prob"] for row in rows
        ]

    (first, ours), (second, theirs) = split(first), split(second)
    return first == second and np.allclose(ours, theirs, rtol=1e-4, atol=0)


def cgnc(*arguments, code=0, prefix=(), env=None, **options):
    """Run the command as a user would."""
    done = subprocess.run(
        [*prefix, CGNC, *map(str, arguments)],
        capture_output=True,
        text=True,
        env=os.environ | (env or {}),
        timeout=600,
        **options,
    )
    assert done.returncode == code, done.stderr
    return done


def wait_for(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.02)
    return result


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def add_to_curve(checkpoint, point):
    """Put a point at the start of a checkpoint's training curve, and return the checkpoint's step."""
    tensors, state = unpack(storage.read(checkpoint), checkpoint)
    state["history"].insert(0, point)
    storage.publish(checkpoint, safetensors.torch.save(*packed(tensors, state)))
    return state["step"]
