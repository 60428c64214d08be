import gzip
import io
import json
import os
import tarfile
import tracemalloc
import zlib

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

import pipeline
from cgnc.classes import imagenet
from cgnc.errors import InputError
from pipeline.sources import reader, stream
from pipeline.sources.discover import discover
from pipeline.sources.images import UnreadableImage, decode
from pipeline.sources.labels import labelling
from pipeline.sources.reader import read_shard
from tests.support import encoded, photo, tar_bytes, write

PNGS = [encoded(photo(number, (24, 20))) for number in range(4)]
LABELS = [1, 150, 517, 998]
WNIDS = ["n01443537", "n02077923", "n03126707", "n13133613"]
MEMBERS = {
    name: content for n in range(4) for name, content in ((f"{n}.png", PNGS[n]), (f"{n}.cls", b"%d\n" % LABELS[n]))
}
EXPECTED = sorted(zip(PNGS, LABELS))


def entries(data, labels="auto", base=None):
    how = labelling(imagenet(), str(labels), base)
    spools = [read_shard(shard, how) for shard in discover(data, how)]
    return [(entry, spool.read(entry)) for spool in spools for entry in spool.entries]


def read(data, **options):
    return sorted(((content, entry.label) for entry, content in entries(data, **options)), key=lambda pair: pair[0])


def parquet(labels, names=None):
    table = pa.table({"image": [{"bytes": png, "path": None} for png in PNGS], "label": labels})
    about = {"info": {"features": {"label": {"_type": "ClassLabel", "names": names}}}}
    buffer = io.BytesIO()
    pq.write_table(table.replace_schema_metadata({"huggingface": json.dumps(about)} if names else None), buffer)
    return buffer.getvalue()


def loose(folder="", names="0123"):
    return {f"{folder}{name}.png": png for name, png in zip(names, PNGS)}


def rows(template, labels=LABELS):
    return "".join(template.format(number, label) for number, label in enumerate(labels))


NIPS = "ImageId,URL,TrueLabel,TargetClass\n" + rows("{},http://x,{},7\n", [label + 1 for label in LABELS])
LAYOUTS = {
    "shards": {"a.tar": tar_bytes(MEMBERS), "_info.json": "{}"},
    "upper case": {"A.TAR": tar_bytes({name.upper(): content for name, content in MEMBERS.items()})},
    "gzipped": {"a.tar.gz": gzip.compress(tar_bytes(MEMBERS))},
    "unsorted": {"a.tar": tar_bytes(sorted(MEMBERS.items(), key=lambda member: member[0][::-1]))},
    "made on a mac": {
        "a.tar": tar_bytes({f"./{p}{name}": b"fork" if p else c for name, c in MEMBERS.items() for p in ("._", "")})
    },
    "concatenated": {"a.tar": tar_bytes([*MEMBERS.items()][:4]) + tar_bytes([*MEMBERS.items()][4:])},
    "label in json": {
        "a.tar": tar_bytes(
            loose(names=[f"{n}.input" for n in range(4)])
            | {f"{n}.json": b'{"label": %d}' % LABELS[n] for n in range(4)}
        )
    },
    "img2dataset": {"0.tar": tar_bytes(MEMBERS), "0.parquet": parquet(LABELS), "0_stats.json": "{}"},
    "tar per class": {f"{wnid}.tar": tar_bytes({"x.JPEG": png}) for wnid, png in zip(WNIDS, PNGS)},
    "ilsvrc": {f"train/{wnid}/x.JPEG": png for wnid, png in zip(WNIDS, PNGS)},
    "named folders": loose(names=["Goldfish/x", "sea_lion/x", "n03126707/x", "ear/x"]),
    "extracted shard": MEMBERS,
    "parquet": {"train-0.parquet": parquet(LABELS)},
    "parquet of a subset": {"a.parquet": parquet([3, 2, 1, 0], WNIDS[::-1])},
    "nips": loose("images/") | {"images.csv": NIPS, "categories.csv": "CategoryId,CategoryName\n1,tench\n"},
    "excel csv": loose()
    | {"l.csv": "\ufeffMy photos;\r\n\r\nFile Name;Label\r\n" + rows("{}.PNG; {} \r\n", WNIDS) + ";\r\n"},
    "csv with paths": loose("a/") | {"l.csv": "label,path\n" + rows("{1}.0,C:\\data\\a\\{0}.png\n") + "0,gone.png\n"},
}


def lay_out(folder, files):
    for name, content in files.items():
        write(f"{folder}/{name}", content)
    return str(folder)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_gives_the_same_photos_and_labels(place, layout):
    assert read(lay_out(f"{place}/my [1] данные", LAYOUTS[layout])) == EXPECTED


@pytest.mark.parametrize("pattern", ["s-{00..01}.tar", "s-0[01].tar", "s-0*", "s-{00,01}.tar"])
def test_patterns_name_shards_as_their_folder_does(place, pattern):
    folder = lay_out(f"{place}/a [b]", dict.fromkeys(["s-00.tar", "s-01.tar", "s-10.tar"], tar_bytes(MEMBERS)))
    assert [shard.name for shard in discover(f"{folder}/{pattern}", None)] == ["s-00.tar", "s-01.tar"]
    with pytest.raises(InputError, match=r"Nothing matches .*s-02\.tar"):
        discover(f"{folder}/s-{{00..02}}.tar", None)


def test_nips_labels_are_found_from_the_images_folder_too(tmp_path):
    assert read(lay_out(tmp_path, LAYOUTS["nips"]) + "/images") == EXPECTED


def test_linked_folders_are_entered_once(tmp_path):
    lay_out(tmp_path / "all", LAYOUTS["ilsvrc"])
    (tmp_path / "subset").mkdir()
    os.symlink(tmp_path / "all/train" / WNIDS[1], tmp_path / "subset" / WNIDS[1])
    os.symlink(tmp_path / "subset", tmp_path / "subset/loop")
    assert read(tmp_path / "subset") == [(PNGS[1], 150)]


@pytest.mark.parametrize(
    "files",
    [
        loose(names=["fig/a", "rome/b", "oslo/c", "d"]),
        loose(names=["2024/01/a", "2024/02/b", "2024/03/c", "2024/04/d"]),
        {"a.parquet": parquet([-1, None, -1, -1])},
        {"a.tar": tar_bytes(loose(names=["IMG.1", "IMG.2", "IMG.3", "IMG.4"]))},
    ],
)
def test_unknown_labels_stay_null(tmp_path, files):
    assert read(lay_out(tmp_path, files)) == sorted((png, None) for png in PNGS)


@pytest.mark.parametrize(
    "files", [loose() | {"l.csv": "file,label\n" + rows("{},{}\n")}, loose(names=[f"{label}/x" for label in LABELS])]
)
def test_ambiguous_numbering_is_never_guessed(tmp_path, files):
    with pytest.raises(InputError, match="--label-base"):
        read(lay_out(tmp_path, files))
    assert read(tmp_path, base=0) == EXPECTED
    assert read(tmp_path, base=1) == [(png, label - 1) for png, label in EXPECTED]
    assert read(tmp_path, labels="none") == [(png, None) for png, _ in EXPECTED]


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"a.tar": tar_bytes({"0.txt": b"", "0.npy": b""})}, r"a\.tar has no images.*\.txt \(1\), \.npy"),
        ({"a.tar": b"<html>404</html>"}, r"a\.tar is cut short or damaged"),
        ({"a.tar.gz": gzip.compress(tar_bytes(MEMBERS))[:-5]}, r"a\.tar\.gz is cut short"),
        ({"a.parquet": parquet(LABELS)[:-20]}, r"a\.parquet is cut short"),
        ({"a.parquet": parquet([0, 1, 0, 1], ["healthy", "sick"])}, "healthy, sick.*--labels none"),
        ({"a.tar": tar_bytes(MEMBERS | {"3.cls": b"1000"})}, r"3\.cls in a\.tar has the label 1000.*--label-base"),
        ({"a.tar": tar_bytes(MEMBERS | {"3.json": b"{"})}, r"3\.json in a\.tar cannot be read"),
        (loose(names=["crane/a", "fig/b"]), "ambiguous"),
        (loose() | {"l.csv": "0.png,0\n1.png,5\n"}, "no header row"),
        (loose() | {"l.csv": "file,label\n0.png,0\n0.png,5\n"}, "line 3.*second, different label"),
        (loose() | {"l.csv": 'ImageId,TrueLabel\n0,"1,000"\n'}, "line 2 has the label '1,000'.*plain digits"),
        (loose() | {"l.csv": "file,label\n".encode("utf-16")}, "not UTF-8"),
        (loose() | {"a.tar": tar_bytes(MEMBERS)}, "both shards"),
        ({"notes.txt": ""}, r"no images.*\.txt"),
    ],
)
def test_bad_input_is_named(tmp_path, files, message):
    with pytest.raises(InputError, match=message):
        read(lay_out(tmp_path, files))


@settings(max_examples=300)
@given(st.data(), st.booleans(), st.booleans())
def test_a_shard_cut_anywhere_gives_an_error_or_all_its_samples(tmp_path_factory, data, compressed, long_names):
    whole = tar_bytes({"é" * 120 * long_names + name: content for name, content in MEMBERS.items()})
    whole = gzip.compress(whole) if compressed else whole
    cut = data.draw(st.integers(0, len(whole)) | st.integers(0, len(whole) // 512).map(lambda blocks: 512 * blocks))
    path = tmp_path_factory.getbasetemp() / ("cut.tar.gz" if compressed else "cut.tar")
    path.write_bytes(whole[:cut])
    try:
        assert read(path) == EXPECTED
    except InputError as error:
        assert path.name in str(error) and cut < len(whole)


def test_members_are_never_paths_or_pickles(tmp_path):
    members = [("../../escape.png", PNGS[0]), ("0.pyd", b"cos\nabort\n(tR."), ("a.png", PNGS[1]), ("a.png", PNGS[2])]
    pipeline.pack(write(tmp_path / "in/a.tar", tar_bytes(members)), tmp_path / "x/y/out")
    assert len({entry.key for entry, _ in entries(tmp_path / "in")}) == 3
    with tarfile.open(tmp_path / "x/y/out/train-00000.tar") as tar:
        assert tar.getnames() == [f"00000000{number}.{suffix}" for number in range(3) for suffix in ("json", "png")]
    assert not list(tmp_path.rglob("escape*"))


def test_a_shard_of_ten_thousand_streams_in_bounded_memory(tmp_path):
    path = write(tmp_path / "a.tar", tar_bytes((f"{number}.png", bytes(10_000)) for number in range(10_000)))
    (shard,) = discover(path, None)
    tracemalloc.start()
    count, (_, peak) = len(read_shard(shard, None).entries), tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert count == 10_000 and peak < shard.size / 5


def test_members_past_the_limits_are_not_read(tmp_path, monkeypatch):
    monkeypatch.setattr(reader, "MAX_IMAGE_BYTES", 5000)
    monkeypatch.setattr(reader, "MAX_SIDECAR_BYTES", 100)
    ((entry, content),) = entries(write(tmp_path / "a.tar", tar_bytes({"0.png": bytes(5001)})))
    assert "limit" in entry.problem and not content
    with pytest.raises(InputError, match=r"0\.json in b\.tar has 101 bytes, over the limit"):
        read(write(tmp_path / "b.tar", tar_bytes({"0.png": b"", "0.json": b" " * 101})))


def test_pack_keeps_bytes_and_labels_and_refuses_other_settings(place):
    source = lay_out(f"{place}/in", LAYOUTS["nips"])
    assert pipeline.pack(source, f"{place}/out", shard_size=3) | {"folder": 0} == {
        "folder": 0,
        "shards": 2,
        "images": 4,
    }
    assert read(f"{place}/out") == EXPECTED
    with pytest.raises(InputError, match="shard_size: was 3, now 2"):
        pipeline.pack(source, f"{place}/out", shard_size=2)


UPRIGHT = photo(1, (64, 64))
GREY = UPRIGHT.convert("L")
TURNED = Image.Exif()
TURNED[0x0112] = 6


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
    ],
    ids=range(11),
)
def test_ordinary_images_show_the_same_upright_picture(content, expected):
    assert np.abs(decode(content, 64).astype(int) - expected.convert("RGB")).mean() < 4


def png_header(width, height):
    header = b"IHDR" + width.to_bytes(4) + height.to_bytes(4) + PNGS[0][24:29]
    return PNGS[0][:12] + header + zlib.crc32(header).to_bytes(4) + PNGS[0][33:]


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


def test_the_training_stream_ignores_workers_resumes_and_never_shows_held_out_photos(tmp_path, monkeypatch):
    monkeypatch.setattr(stream, "SHARDS_AT_ONCE", 2)
    for shard in range(3):
        shades = {f"{n}.png": encoded(Image.new("L", (16, 16), 10 * shard + n)) for n in range(10)}
        write(tmp_path / f"{shard}.tar", tar_bytes(shades | {"bad.png": b"x"}))

    def take(rows, start, count):
        photos = stream.Photos(discover(tmp_path, None), 16, seed=0)
        taken = [pair for _, pair in zip(range(count), photos.batches(4, rows, start, 2))]
        return (
            [images[:, 0, 0, 0].tolist() for images, _ in taken],
            [at for _, at in taken],
            photos.held_out[:, 0, 0, 0].tolist(),
        )

    whole, positions, held_out = take(slice(4), stream.Position(), 20)
    assert held_out and sorted({shade for shades in whole for shade in shades} ^ set(held_out)) == list(range(30))
    assert take(slice(2, 4), positions[8], 11)[0] == [shades[2:] for shades in whole[9:]]
