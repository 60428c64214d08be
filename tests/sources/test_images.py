import io
import subprocess
import sys
import zlib

import numpy as np
import pillow_heif
import pytest
from PIL import Image

from pipeline.sources.images import UnreadableImage, decode
from tests.support import ROOT, encoded, photo, write

PNG = encoded(photo(0, (24, 20)))
UPRIGHT = photo(1, (64, 64))
GREY = UPRIGHT.convert("L")
TURNED = Image.Exif()
TURNED[0x0112] = 6
# Orientation 6, and a resolution that is text where a fraction belongs.
TURNED_WITH_A_BAD_TAG = bytes.fromhex(
    "457869660000 49492a0008000000 0200 120103000100000006000000 1a0102000300000037320000 00000000"
)
HEIC = io.BytesIO()
pillow_heif.from_pillow(UPRIGHT).save(HEIC, quality=95)


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        (encoded(UPRIGHT.rotate(90), "JPEG", quality=95, exif=TURNED), UPRIGHT),
        (encoded(UPRIGHT.convert("CMYK"), "JPEG", quality=95), UPRIGHT),
        (encoded(UPRIGHT.convert("RGBA")), UPRIGHT),
        (encoded(Image.new("RGBA", (64, 64))), Image.new("RGB", (64, 64), "white")),
        (encoded(UPRIGHT.quantize()), UPRIGHT),
        (encoded(Image.fromarray(np.asarray(GREY).astype(np.uint16) * 257)), GREY),
        (encoded(Image.fromarray(np.asarray(GREY, np.float32) / 255), "TIFF"), GREY),
        *((encoded(UPRIGHT, kind, quality=95), UPRIGHT) for kind in ("WEBP", "GIF", "BMP", "AVIF")),
        (encoded(UPRIGHT, "WEBP", quality=95, exif=b"not a TIFF header"), UPRIGHT),
        (encoded(UPRIGHT.rotate(90), "JPEG", quality=95, exif=TURNED_WITH_A_BAD_TAG), UPRIGHT),
        (HEIC.getvalue(), UPRIGHT),
    ],
    ids=range(14),
)
def test_ordinary_images_show_the_same_upright_picture(content, expected):
    assert np.abs(decode(content, 64).astype(int) - expected.convert("RGB")).mean() < 4


def png_header(width, height):
    header = b"IHDR" + width.to_bytes(4) + height.to_bytes(4) + PNG[24:29]
    return PNG[:12] + header + zlib.crc32(header).to_bytes(4) + PNG[33:]


@pytest.mark.parametrize(
    ("content", "reason"),
    [
        (b"", "empty"),
        (b"<html>Not found</html>", "starts with b'<html>"),
        (encoded(UPRIGHT, "JPEG")[:900], "truncated"),
        (encoded(UPRIGHT, "EPS"), "not an image"),
        (png_header(17_000, 17_000), "limit of 256,000,000 pixels"),
        (png_header(90_000, 90_000), "limit of 256,000,000 pixels"),
    ],
    ids=range(6),
)
def test_an_unreadable_image_has_a_reason(content, reason):
    with pytest.raises(UnreadableImage, match=reason):
        decode(content, 64)


def test_a_100_megapixel_photo_passes():
    assert decode(encoded(Image.new("L", (12_000, 8_400), 77), "JPEG"), 224).mean() == 77


def test_a_huge_png_takes_little_more_memory_than_its_own_pixels(tmp_path):
    image = Image.new("P", (12_000, 12_000))
    image.paste(1, (0, 0, 6000, 12_000))
    image.putpalette([0, 0, 0, 200, 0, 0])
    path = write(tmp_path / "a.png", encoded(image, transparency=0))
    code = f"""
import re
from pipeline.sources.images import decode
pixels = decode(open({str(path)!r}, "rb").read(), 64)
print(*pixels[32, 8], *pixels[32, 56], re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
"""
    *colours, kib = map(int, subprocess.check_output([sys.executable, "-c", code], cwd=ROOT).split())
    assert colours == [200, 0, 0, 255, 255, 255] and 1024 * kib < 2.5 * 12_000**2
