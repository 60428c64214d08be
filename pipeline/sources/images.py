"""Bytes to upright RGB pixels, and pixels to lossless bytes."""

import io
import re
import threading
import warnings
from collections.abc import Iterable
from contextlib import nullcontext, suppress
from functools import cache
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image
from pillow_heif import register_heif_opener

if TYPE_CHECKING:
    from torch import Tensor

Pixels = NDArray[np.uint8]
"""[H, W, 3]"""

MAX_PIXELS = 256_000_000
MAX_IMAGE_BYTES = 1 << 30

# Pillow hands EPS to Ghostscript, and nothing in a shard is run. The others are no photos, or only stubs.
_NOT_READ = {"EPS", "WMF", "BUFR", "GRIB", "HDF5", "MPEG", "PDF", "IPTC", "PALM"}
# Pillow cannot open these without a plug-in. They are skipped with a reason, never ignored.
_ALSO_IMAGES = {".jxl"}
_MASK_WORDS = "seg|segm|segmentation|masks?|depth|matte|trimap|gt|labels|labelids|instances?"
_MASK_NAME = re.compile(rf"(.+)[._-](?:{_MASK_WORDS})\.\w+", re.IGNORECASE)
_MASK_FOLDER = re.compile(r"(^|/)(masks|trimaps|annotations|segmentations?(class|object)?)/", re.IGNORECASE)
_HUGE_PIXELS = 32_000_000
"""A larger image is converted and shrunk a strip at a time, and by one thread at a time."""
_one_huge_image = threading.Lock()
_UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
"""By EXIF orientation. Pillow's `exif_transpose` also writes the EXIF block again, and fails on a damaged one."""
# The paper resizes to the larger side, and crops the centre.
_RESIZE_BEFORE_CROP = {224: 256, 299: 300}

# Our own limit applies. Pillow's default would warn about a 100-megapixel photo.
Image.MAX_IMAGE_PIXELS = max(Image.MAX_IMAGE_PIXELS or MAX_PIXELS, MAX_PIXELS)
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)


class UnreadableImage(Exception):
    """Its text is the reason in the `skipped` table."""


def too_many_unreadable(unreadable: int, images: int) -> bool:
    """Whether the fault lies with the input as a whole: over half of it, or ten or more that are over a tenth."""
    return 2 * unreadable > images or 10 <= unreadable > images / 10


def describe_unreadable(reasons: dict[str, str], among: str) -> str:
    listed = "".join(f"\n  {name}: {reason}" for name, reason in sorted(reasons.items())[:5])
    return f"{len(reasons):,} of {among} cannot be read{', such as' if len(reasons) > 5 else ''}:{listed}"


@cache
def image_suffixes() -> frozenset[str]:
    register_heif_opener()
    return frozenset(
        {suffix for suffix, kind in Image.registered_extensions().items() if kind not in _NOT_READ} | _ALSO_IMAGES
    )


def is_image(name: str) -> bool:
    return name[name.rfind(".") :].lower() in image_suffixes()


def masks_among(paths: list[str]) -> set[str]:
    """The images that annotate another of `paths`, as 0.seg.png, 0_mask.png and masks/0.png do 0.jpg."""
    # The stem of the photo that each would belong to.
    owners = {path: named[1] for path in paths if (named := _MASK_NAME.fullmatch(path))}
    owners |= {path: path.rpartition(".")[0] for path in paths if path not in owners and _MASK_FOLDER.search(path)}
    names = (path.rpartition("/")[2] for path in paths if owners and path not in owners)
    stems = {stem for name in names for stem in (name.rpartition(".")[0], name.partition(".")[0])}
    return {path for path, owner in owners.items() if owner.rpartition("/")[2] in stems}


def resized_side(size: int) -> int:
    return _RESIZE_BEFORE_CROP.get(size, size)


def decode(data: bytes, size: int, crop: bool = True) -> Pixels:
    """The centre square at `size` px. Without `crop`, at `resized_side(size)`, for training to crop from.

    An image that is already `size` square is taken as it is.
    """
    side = resized_side(size)
    image = _open(data, side)
    if crop and image.size == (size, size):
        return np.asarray(image)
    out = size if crop else side
    half = min(image.size) * out / side / 2
    box = (image.width / 2 - half, image.height / 2 - half, image.width / 2 + half, image.height / 2 + half)
    if min(image.size) == side:  # No scaling, so stay on whole pixels rather than blur by half of one.
        left, top = int(box[0]), int(box[1])
        return np.asarray(image.crop((left, top, left + out, top + out)))
    return np.asarray(image.resize((out, out), Image.Resampling.BILINEAR, box, reducing_gap=3))


def _open(data: bytes, side: int) -> Image.Image:
    if not data:
        raise UnreadableImage("the file is empty")
    image_suffixes()  # Registers every format.
    try:
        image: Image.Image = Image.open(io.BytesIO(data), formats=[kind for kind in Image.ID if kind not in _NOT_READ])
        if image.width * image.height > MAX_PIXELS:
            raise Image.DecompressionBombError
        image.draft(None, (2 * side, 2 * side))
        is_huge = image.width * image.height > _HUGE_PIXELS
        with _one_huge_image if is_huge else nullcontext():
            image.load()
            orientation = None
            with suppress(Exception):  # A damaged EXIF block says nothing, and the pixels are still good.
                orientation = _UPRIGHT.get(image.getexif().get(ExifTags.Base.Orientation, 1))
            image = _shrunk_centre(image, 3 * side) if is_huge else _rgb(image, _white_level(image))
        return image if orientation is None else image.transpose(orientation)
    except Image.UnidentifiedImageError as error:
        raise UnreadableImage(f"not an image that Pillow reads: it starts with {data[:16]!r}") from error
    except Image.DecompressionBombError as error:
        raise UnreadableImage(f"it has more than the limit of {MAX_PIXELS:,} pixels") from error
    except MemoryError:
        raise  # Not the image's fault: skipping it would lose a row that a larger machine keeps.
    except Exception as error:  # Pillow's decoders raise almost anything on damaged files.
        raise UnreadableImage(f"damaged image: {str(error) or type(error).__name__}") from error


def _shrunk_centre(image: Image.Image, least_side: int) -> Image.Image:
    """The centre square in RGB, reduced by a whole factor, without a second copy of the image at its full size."""
    factor, white = max(1, min(image.size) // least_side), _white_level(image)
    side = min(image.size) // factor * factor
    left, top, step = (image.width - side) // 2, (image.height - side) // 2, factor * max(1, 256 // factor)
    shrunk = Image.new("RGB", (side // factor, side // factor))
    for row in range(0, side, step):
        strip = image.crop((left, top + row, left + side, top + min(row + step, side)))
        shrunk.paste(_rgb(strip, white).reduce(factor), (0, row // factor))
    return shrunk


def _white_level(image: Image.Image) -> int:
    if image.mode not in ("I", "F"):
        return 65535 if image.mode.startswith("I;16") else 255
    brightest: Any = image.getextrema()[1]
    return next((top for top in (1, 255) if not brightest > top), 65535)


def _rgb(image: Image.Image, white: int) -> Image.Image:
    if image.mode[0] in "IF":  # Pillow's own conversion clips deep images at 255.
        values = np.nan_to_num(np.asarray(image, np.float32))
        image = Image.fromarray((values * (255 / white)).clip(0, 255).round().astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


def encode(pixels: Pixels) -> bytes:
    """Lossless WebP at its lowest effort, which is several times faster than any PNG and as small."""
    return file_bytes(Image.fromarray(pixels), "WEBP", lossless=True, quality=0, method=0)


def file_bytes(image: Image.Image, kind: str, **options: Any) -> bytes:
    image.save(buffer := io.BytesIO(), kind, **options)
    return buffer.getvalue()


def as_batch(images: Iterable[Pixels]) -> Tensor:
    """uint8 NCHW."""
    import torch  # Slow to import, and reading or querying does not need it.

    return torch.from_numpy(np.stack(list(images))).permute(0, 3, 1, 2)


def decode_stored(data: bytes) -> Pixels:
    return np.asarray(Image.open(io.BytesIO(data)).convert("RGB"))
