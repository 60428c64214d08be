"""`demo`: the real pipeline in a few minutes, on openly licensed photos that ship with scikit-image."""

import io
import itertools
from importlib.resources import files
from typing import Any

from PIL import Image

from pipeline.commands.run import run
from pipeline.io import storage
from pipeline.io.console import say
from pipeline.models.checked import DEFAULT_TRANSFORMER
from pipeline.sources.images import file_bytes

TRAINING_PHOTOS = {
    "ihc.png": "Center for Microscopy and Molecular Imaging (CMMI), no known copyright restrictions",
    "retina.jpg": "Mikael Häggström, CC0",
    "hubble_deep_field.jpg": "NASA, public domain",
    "brick.png": "CC0Textures, CC0",
    "grass.png": "linolafett, CC0",
    "gravel.png": "CC0Textures, CC0",
    "coins.png": "Brooklyn Museum, no known copyright restrictions",
}
SCORED_PHOTOS = {
    "astronaut.png": "NASA, public domain",
    "camera.png": "Lav Varshney, CC0",
    "chelsea.png": "Stefan van der Walt, CC0",
    "clock_motion.png": "Stefan van der Walt, public domain",
    "coffee.png": "Rachel Michetti, CC0",
    "rocket.jpg": "SpaceX, public domain",
}
SETTINGS = {
    "targets": "barometer,combination lock,swing,rock python",
    "surrogates": "resnet18.tv_in1k",
    "victims": f"resnet18.tv_in1k,resnet50.tv_in1k,densenet121.tv_in1k,{DEFAULT_TRANSFORMER}",
    "minutes": 1.75,
}


def demo(
    out: storage.Location = "cgnc-demo", address: str | None = None, verbose: bool = False, device: str = "auto"
) -> dict[str, Any]:
    """As `run`. The photos, with their credits, go to `out`/photos."""
    url = storage.absolute(out)
    training, scored = write_photos(url)
    say(
        f"Training on {len(TRAINING_PHOTOS)} photos and scoring on {len(SCORED_PHOTOS)} others. "
        f"Credits: {url}/photos/CREDITS.txt"
    )
    return run(training, url, eval_data=scored, address=address, verbose=verbose, device=device, **SETTINGS)


def write_photos(url: str) -> tuple[str, str]:
    """Returns the folders of the photos to train on and to score."""
    training, scored = (storage.join(url, "photos", name) for name in ("train", "eval"))
    photos = files("skimage") / "data"
    for name in SCORED_PHOTOS:
        storage.publish(storage.join(scored, name), (photos / name).read_bytes(), replace=False)
    for name in TRAINING_PHOTOS:
        for number, variant in enumerate(_variants((photos / name).read_bytes())):
            storage.publish(storage.join(training, f"{name.partition('.')[0]}-{number}.jpg"), variant, replace=False)
    credits = "".join(f"{name}: {credit}\n" for name, credit in (TRAINING_PHOTOS | SCORED_PHOTOS).items())
    storage.publish(storage.join(url, "photos", "CREDITS.txt"), f"Photos from scikit-image.\n\n{credits}".encode())
    return training, scored


def _variants(content: bytes) -> list[bytes]:
    """Seven photos have too few colours, so each comes with its channels in every order, and at several zooms."""
    image = Image.open(io.BytesIO(content)).convert("RGB")
    variants = []
    for number, order in enumerate(itertools.permutations(image.split())):
        side = min(image.size) * 4 // (4 + number)
        left, top = (image.width - side) * (number % 2), (image.height - side) * (number % 3) // 2
        part = Image.merge("RGB", order).resize((256, 256), box=(left, top, left + side, top + side))
        variants.append(file_bytes(part, "JPEG", quality=95))
    return variants
