"""Each command as a process and as a Python call, on 10 photos and on 1000, with as little model work as it takes."""

import shutil
import tempfile
import time
from pathlib import Path

import torch

import cgnc
import pipeline
from benchmarks import commands
from cgnc.classifiers.classifier import Classifier
from cgnc.classifiers.loading import ModelSpec
from pipeline.sources.images import as_batch, decode
from tests.support import authors_checkpoint

PHOTOS = (10, 1000)


def calls(data, out, tiny):
    """By command: its positional arguments and its options. Later ones use what earlier ones wrote."""
    dataset, learning = out / "dataset", {"surrogates": "resnet18.tv_in1k", "steps": 2}
    table = {"data": data, "eval_data": data, "surrogates": tiny, "victims": tiny, "methods": "fast", "budget": 1e-6}
    testing = {"eval_data": out.parent / "other", "steps": 2, "attack_steps": 2, "surrogates": tiny}
    return {
        "train": ([data], {"out": out / "train", **learning}),
        "finetune": ([data], {"out": out / "finetune", "generator": out / "train", **learning}),
        "generate": ([data], {"out": dataset, "generator": out / "train", "victims": "none"}),
        "evaluate": ([dataset], {"victims": tiny}),
        "audit": ([tiny], {"data": data, "out": out / "audit", "generator": out / "train", "eps": 16}),
        "harden": ([tiny], {"data": data, "out": out / "harden", **testing}),
        "doctor": ([], {"surrogate": tiny}),
        "describe": ([out / "train"], {}),
        "stats": ([dataset], {}),
        "sql": ([dataset, "SELECT target, avg(psnr) FROM samples GROUP BY ALL"], {}),
        "report": ([dataset], {}),
        "export": ([dataset], {"out": out / "export"}),
        "verify": ([dataset], {}),
        "status": ([dataset], {}),
        "pack": ([data], {"out": out / "pack"}),
        "import": ([out.parent / "authors.pth"], {"out": out / "g.safetensors", "surrogates": "resnet152.tv_in1k"}),
        "run": ([data], {"out": out / "run", "surrogates": tiny, "victims": tiny, "steps": 16, "targets": "fig"}),
        "reproduce": (["multi-target"], {"out": out / "tables", "targets": "fig", **table}),
    }


def timed(function, *arguments, **options):
    start = time.perf_counter()
    function(*arguments, **options)
    return time.perf_counter() - start


def python_only(out, photos):
    file = out / "train/generator.safetensors"
    generator, images = cgnc.load(file), torch.randint(256, (photos, 3, 224, 224), dtype=torch.uint8)
    return {
        "cgnc.load": timed(cgnc.load, file),
        "load_generator": timed(pipeline.load_generator, out / "train"),
        "perturb": timed(generator.perturb, images, "fig"),
        "RandomPerturbation": timed(cgnc.RandomPerturbation(generator), images),
        "AdversarialDataset": timed(
            lambda: sum(1 for _ in pipeline.AdversarialDataset(out / "dataset", batch_size=64))
        ),
    }


def main():
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        (tiny := folder / "tiny.toml").write_text('model = "resnet18.tv_in1k"\nsize = 32')
        torch.save(authors_checkpoint(), folder / "authors.pth")
        victim = Classifier(ModelSpec("resnet18.tv_in1k", size=32))

        def labeller(jpeg):
            return victim.score(as_batch([decode(jpeg, 224)])).prediction.item()

        commands.write_shards(folder / "other", PHOTOS[0], labeller=labeller)
        for photos in PHOTOS:
            data = commands.write_shards(folder / str(photos), photos, labeller=labeller)
            shell, python = (calls(data, folder / name, tiny) for name in ("shell", "python"))
            print(f"{photos} photos: seconds as a command, and from Python")
            for name, (arguments, options) in shell.items():
                function = getattr(pipeline, "import_checkpoint" if name == "import" else name)
                times = (
                    commands.cgnc(name, *arguments, **options).seconds,
                    timed(function, *python[name][0], **python[name][1]),
                )
                print(f"  {name}: {times[0]:.1f}, {times[1]:.2f}", flush=True)
            for name, taken in python_only(folder / "python", photos).items():
                print(f"  {name}: {taken:.3f}")
            for name in ("shell", "python"):
                shutil.rmtree(folder / name)
