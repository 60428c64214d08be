import gzip
import io
import json
import os
import tarfile
import tracemalloc
import zipfile

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import pipeline
from cgnc.classes import Classes, imagenet
from cgnc.errors import InputError
from pipeline.sources import archives, stream
from pipeline.sources.discover import discover
from pipeline.sources.labels import Labelling, labelling
from pipeline.sources.reader import read_shard
from schemas.configs import LabelOptions
from tests.support import encoded, photo, tar_bytes, write

PNGS = [encoded(photo(number, (24, 20))) for number in range(4)]
LABELS = [1, 150, 517, 998]
WNIDS = ["n01443537", "n02077923", "n03126707", "n13133613"]
MEMBERS = {
    name: content for n in range(4) for name, content in ((f"{n}.png", PNGS[n]), (f"{n}.cls", b"%d\n" % LABELS[n]))
}
EXPECTED = sorted(zip(PNGS, LABELS))


def entries(data, labels="auto", base=None, column=None, classes=None):
    how = labelling(classes or imagenet(), LabelOptions(labels=str(labels), label_base=base, label_column=column))
    spools = [read_shard(shard, how) for shard in discover(data, how).shards]
    return [(entry, spool.read(entry)) for spool in spools for entry in spool.entries]


def read(data, **options):
    return sorted(
        ((content, entry.label.index) for entry, content in entries(data, **options)), key=lambda pair: pair[0]
    )


def zip_bytes(members):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return buffer.getvalue()


def parquet(labels, names=None, column="label", **others):
    table = pa.table({"image": [{"bytes": png, "path": None} for png in PNGS], **others, column: labels})
    about = {"info": {"features": {column: {"_type": "ClassLabel", "names": names}}}}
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
    "joined shards with the same keys": {
        "a.tar": tar_bytes(
            [(f"{n % 2}{name[1:]}", MEMBERS[name]) for n in range(4) for name in (f"{n}.png", f"{n}.cls")]
        )
    },
    "masks in a shard": {"a.tar": tar_bytes(MEMBERS | {f"{n}.seg.png": PNGS[0] for n in range(4)})},
    "several images in a sample": {
        "a.tar": tar_bytes({n.replace("png", "jpg"): c for n, c in MEMBERS.items()} | loose(names=["1", "0.normal"]))
    },
    "masks in a folder": MEMBERS | {"0_mask.png": PNGS[1], "masks/1.png": PNGS[0]},
    "an empty shard": {"a.tar": tar_bytes({}), "b.tar": tar_bytes(MEMBERS)},
    "zip": {"a.zip": zip_bytes({f"photos/{wnid}/x.png": png for wnid, png in zip(WNIDS, PNGS)})},
    "zip with a csv": {"a.zip": zip_bytes(loose("photos/") | {"l.csv": "file,label\n" + rows("{}.png,{}\n", WNIDS)})},
    "folders with numbers and names": loose(names=["01.goldfish/x", "02_sea_lion/x", "n03126707-crane/x", "998_ear/x"]),
    "parquet with two label columns": {
        "a.parquet": parquet([3, 2, 1, 0], WNIDS[::-1], "fine_label", coarse_label=[*"aabb"], width=[5, 6, 7, 8])
    },
    "parquet with targets": {"a.parquet": parquet(LABELS, target=[7] * 4)},
    "json lines": loose() | {"metadata.jsonl": rows('{{"file_name": "{}.png", "label": "{}"}}\n', WNIDS)},
    "json": loose() | {"labels.json": json.dumps({f"{n}.png": wnid for n, wnid in enumerate(WNIDS)})},
    "list file": loose("val/") | {"val.txt": rows("{}.png {}\r\n") + "gone.png 0", "README.txt": b"Caf\xe9, 2024"},
    "csv with no header": loose() | {"l.csv": rows("{}.png,{}\n", WNIDS)},
    "kaggle": loose("val/") | {"LOC.csv": "ImageId,PredictionString\n" + rows("{},{} 1 2 30 40 \n", WNIDS)},
    "csv with row numbers": loose(names="1234")
    | {"l.csv": "id,img_path,label\n" + "".join(f"{n},{n + 1}.png,{WNIDS[n]}\n" for n in range(4))},
    "csv with its own numbers": loose() | {"l.csv": "file,label,class_name\n" + rows("{0}.png,{0},{1}\n", WNIDS)},
    "csv whose numbers tell two cranes apart": loose()
    | {"l.csv": "file,label,name\n0.png,1,goldfish\n1.png,150,sea lion\n2.png,517,crane\n3.png,998,ear\n"},
    "csv with a note of two lines": loose() | {"l.csv": "file,label,note\n" + rows('{}.png,{},"a,\nb"\n', WNIDS)},
    "csv with targets": loose() | {"l.csv": "file,target_class,breed\n" + rows("{}.png,fig,{}\n", WNIDS)},
    "json with its own numbers": {
        "a.tar": tar_bytes(
            loose() | {f"{n}.json": b'{"label": %d, "wnid": "%s"}' % (n, WNIDS[n].encode()) for n in range(4)}
        )
    },
    "noisy labels beside true folders": loose(names=[f"{wnid}/{n}" for n, wnid in enumerate(WNIDS)])
    | {"l.csv": "path,noisy_labels_0,noisy_labels_50\n" + rows("{1}/{0}.png,{1},fig\n", WNIDS)},
    "own numbers beside true folders": loose(names=[f"{wnid}/{n}" for n, wnid in enumerate(WNIDS)])
    | {"l.csv": "path,label\n" + rows("{1}/{0}.png,{0}\n", WNIDS)},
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
    assert [shard.name for shard in discover(f"{folder}/{pattern}", None).shards] == ["s-00.tar", "s-01.tar"]
    with pytest.raises(InputError, match=r"Nothing matches .*s-02\.tar"):
        discover(f"{folder}/s-{{00..02}}.tar", None)


def test_nips_labels_are_found_from_the_images_folder_too(tmp_path):
    assert read(lay_out(tmp_path, LAYOUTS["nips"]) + "/images") == EXPECTED


@pytest.mark.parametrize("data", ["images", "images/*.png"])
@pytest.mark.parametrize("table", ["labels.csv", "images/labels.csv"])
def test_a_table_next_to_the_input_is_used(place, data, table):
    lay_out(place, loose("images/") | {table: "file,label\n" + rows("{}.png,{}\n", WNIDS)})
    assert read(f"{place}/{data}") == EXPECTED


def test_a_file_that_is_left_is_named_with_the_reason(tmp_path):
    files = {"test.csv": "file,label\n0.png,fig\n", "train/a.xlsx": "", "train/b.csv": "file,text\n0.png,hello\n"}
    lay_out(tmp_path, loose("train/") | loose("test/") | files)
    shards, notes = discover(tmp_path / "train", Labelling(imagenet()))
    assert [file.label.index for file in shards[0].files] == [None] * 4
    assert [note.rpartition("/")[2][:30] for note in notes] == [
        "a.xlsx was left: its format is",
        "b.csv was left: it has no colu",
        "test.csv was left: it lies out",
    ]


def test_label_column_settles_a_table_and_labels_names_one_for_shards(tmp_path):
    lay_out(tmp_path, loose("in/") | {"a.tar": tar_bytes(loose())})
    table = write(tmp_path / "x/l.csv", "file,label,class\n" + rows("{}.png,fig,{}\n", WNIDS))
    assert read(tmp_path / "in", labels=table, column="class") == EXPECTED
    assert read(tmp_path / "a.tar", labels=table, column="class") == EXPECTED
    with pytest.raises(InputError, match="Did you mean 'class'"):
        read(tmp_path / "in", labels=table, column="clas")


@pytest.mark.parametrize(
    "files",
    [
        loose() | {"l.csv": "file,label\n" + rows("{}.png,{}\n", [2, 10, 0, 1])},
        loose(names=["2/x", "10/x", "0/x", "1/x"]),
    ],
)
def test_digits_are_names_where_the_classes_are_named_so(tmp_path, files):
    classes = Classes(tuple(sorted(map(str, range(12)))))
    labels = dict(read(lay_out(tmp_path, files), classes=classes))
    assert [classes.names[labels[png]] for png in PNGS] == ["2", "10", "0", "1"]
    assert classes.select("10,#3") == (2, 3) and classes.find(10) == 10


def test_names_that_print_alike_get_distinct_keys(tmp_path):
    for name, png in zip([b"caf\xe9.png", rb"caf\xe9.png"], PNGS):
        (tmp_path / os.fsdecode(name)).write_bytes(png)
    assert len({entry.key for entry, _ in entries(tmp_path)}) == 2


def test_a_huge_brace_range_is_refused_before_it_is_listed(tmp_path):
    for pattern in ("{0..99999999999}.tar", "{x,{0..999999}{0..999999}}.tar"):
        with pytest.raises(InputError, match="limit of 1,000,000"):
            discover(tmp_path / pattern, None)


def test_a_large_table_is_streamed(tmp_path):
    others = "".join(f"other-{number}.png,{number % 1000}\n" for number in range(100_000))
    lay_out(tmp_path, loose() | {"l.csv": "file,label\n" + others + rows("{}.png,{}\n")})
    imagenet().matches("fig")
    tracemalloc.start()
    found, (_, peak) = read(tmp_path), tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert found == EXPECTED and peak < len(others)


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
        loose(names=["00000/000000000", "00000/000000001", "00001/000010000", "00001/000010001"]),
        loose() | {"metadata.csv": "file_name,text,width\n" + rows("{}.png,a picture,{}\n")},
        {"a.parquet": parquet([None] * 4, target=LABELS)},
        loose()
        | {"classes.csv": "id,label\n0,tench\n1,goldfish\n2,great white shark\n", "names.txt": "0 fig\n1 ear\n"},
        loose("images/") | {"labels/0.txt": "1 0.5 0.5 0.2 0.2\n", "id2label.json": '{"0": "fig", "1": "ear"}'},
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
        (loose() | {"l.csv": "file,label\nimg_0.png,0\n"}, r"it has 'img_0\.png'.*such as '0\.png'"),
        (loose() | {"l.csv": 'file,label,note\n0.png,0,\n1.png,1,"5 inch\n2.png,2,\n'}, "line 3 opens a quote"),
        (loose() | {"l.csv": 'file,label,note\n0.png,0,"5\n1.png,1,\n2.png,2,6"\n'}, "line 2 opens a quote"),
        (loose() | {"l.csv": "file,label,class\n0.png,0,0\n1.png,5,7\n"}, "'label' and 'class' disagree"),
        (loose() | {"l.csv": "file,label,class_name\n0.png,0,ship\n1.png,1,frog\n"}, "--label-column"),
        (loose() | {"l.csv": "file,noisy_label\n0.png,fig\n"}, "may not be the true classes"),
        (loose() | {"l.jsonl": '{"file_name": "0.png", "label": 0}\n{'}, "line 2 is not JSON"),
        ({"a.tar": tar_bytes([*MEMBERS.items(), ("0.png", PNGS[1])])}, r"2 of 0\.png and 1 of 0\.cls"),
        ({"a.zip": zip_bytes(MEMBERS)[:-30]}, r"a\.zip is cut short"),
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
    (shard,) = discover(path, None).shards
    tracemalloc.start()
    count, (_, peak) = len(read_shard(shard, None).entries), tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert count == 10_000 and peak < shard.size / 5


def test_members_past_the_limits_are_not_read(tmp_path, monkeypatch):
    monkeypatch.setattr(archives, "MAX_IMAGE_BYTES", 5000)
    monkeypatch.setattr(archives, "MAX_JSON_BYTES", 100)
    ((entry, content),) = entries(write(tmp_path / "a.tar", tar_bytes({"0.png": bytes(5001)})))
    assert "limit" in entry.problem and not content
    with pytest.raises(InputError, match=r"0\.json in b\.tar has 101 bytes, over the limit"):
        read(write(tmp_path / "b.tar", tar_bytes({"0.png": b"", "0.json": b" " * 101})))


def test_pack_leaves_out_what_it_cannot_read_and_says_so(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(archives, "MAX_IMAGE_BYTES", 5000)
    data = write(tmp_path / "a.tar", tar_bytes(MEMBERS | {"huge.png": bytes(5001)}))
    assert pipeline.pack(data, tmp_path / "out")["images"] == 4 and read(tmp_path / "out") == EXPECTED
    said = capsys.readouterr().err
    assert "huge in a.tar: it is larger" in said and "4 of 4 images have a label, from .cls" in said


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


def test_training_names_the_photos_that_it_cannot_read_and_refuses_many(tmp_path):
    def photos(bad):
        write(tmp_path / "a.tar", tar_bytes(MEMBERS | {f"bad{number}.jpg": b"<html>" for number in range(bad)}))
        return stream.survey(discover(tmp_path, None).shards, 16, seed=0)

    assert list(photos(1).unreadable) == ["bad0 in a.tar"]
    with pytest.raises(InputError, match=r"5 of the first 9 training images cannot be read:\n  bad0 in a\.tar: not an"):
        photos(5)


@given(st.lists(st.integers(1, 12), min_size=1, max_size=6), st.booleans())
@settings(max_examples=25)
def test_a_split_puts_each_photo_on_one_side(tmp_path_factory, counts, packed):
    folder = tmp_path_factory.mktemp("split")
    for shard, count in enumerate([*counts, 1]):
        members = {f"{shard}-{number}.png": b"x" for number in range(count)}
        lay_out(folder, {f"{shard}.tar": tar_bytes(members)} if packed else members)
    whole, train, held_out = (
        {entry.key for shard in discover(folder, None, split).shards for entry in read_shard(shard, None).entries}
        for split in ("all", "train", "held-out")
    )
    assert train and held_out and train | held_out == whole and not train & held_out
    assert packed or abs(len(held_out) - len(whole) / 5) < 1
