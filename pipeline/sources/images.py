"""Bytes to upright RGB pixels, and pixels to lossless bytes."""

import io
import warnings
from functools import cache

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps

Pixels = NDArray[np.uint8]
"""[H, W, 3]"""

MAX_PIXELS = 256_000_000
MAX_IMAGE_BYTES = 1 << 30

# Pillow hands EPS to Ghostscript, and nothing in a shard is run. The others are no photos, or only stubs.
_NOT_READ = {"EPS", "WMF", "BUFR", "GRIB", "HDF5", "MPEG", "PDF", "IPTC", "PALM"}
# Formats that Pillow knows but cannot open without a plug-in. They are skipped with a reason, never ignored.
_ALSO_IMAGES = {".heic", ".heif", ".jxl"}
# The paper resizes to the larger side, and crops the centre.
_RESIZE_BEFORE_CROP = {224: 256, 299: 300}

# Our own limit applies. Pillow's default would warn about a 100-megapixel photo.
Image.MAX_IMAGE_PIXELS = max(Image.MAX_IMAGE_PIXELS or MAX_PIXELS, MAX_PIXELS)
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)


class UnreadableImage(Exception):
    """Its text is the reason in the `skipped` table."""


@cache
def image_suffixes() -> frozenset[str]:
    return frozenset(
        {suffix for suffix, kind in Image.registered_extensions().items() if kind not in _NOT_READ} | _ALSO_IMAGES
    )


def is_image(name: str) -> bool:
    return name[name.rfind(".") :].lower() in image_suffixes()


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
        image.load()
        ImageOps.exif_transpose(image, in_place=True)
        return _rgb(image)
    except Image.UnidentifiedImageError as error:
        raise UnreadableImage(f"not an image that Pillow reads: it starts with {data[:16]!r}") from error
    except Image.DecompressionBombError as error:
        raise UnreadableImage(f"it has more than the limit of {MAX_PIXELS:,} pixels") from error
    except MemoryError:
        raise  # Not the image's fault: skipping it would lose a row that a larger machine keeps.
    except Exception as error:  # Pillow's decoders raise almost anything on damaged files.
        raise UnreadableImage(f"damaged image: {str(error) or type(error).__name__}") from error


def _rgb(image: Image.Image) -> Image.Image:
    if image.mode[0] in "IF":  # Pillow's own conversion clips deep images at 255.
        values = np.nan_to_num(np.asarray(image, np.float32))
        white = (
            65535 if image.mode.startswith("I;16") else next((top for top in (1, 255) if values.max() <= top), 65535)
        )
        image = Image.fromarray((values * (255 / white)).clip(0, 255).round().astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


def encode(pixels: Pixels) -> bytes:
    """Lossless WebP at its lowest effort, which is several times faster than any PNG and as small."""
    buffer = io.BytesIO()
    Image.fromarray(pixels).save(buffer, "WEBP", lossless=True, quality=0, method=0)
    return buffer.getvalue()


def decode_stored(data: bytes) -> Pixels:
    return np.asarray(Image.open(io.BytesIO(data)).convert("RGB"))
