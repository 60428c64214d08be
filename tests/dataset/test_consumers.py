import json
import shutil

import datasets
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import timm.data
import webdataset
from PIL import Image
from torch.utils.data import DataLoader

import pipeline
from cgnc.errors import InputError
from pipeline.io import storage
from tests.support import encoded, pixels, table


def pairs(rows):
    return sorted((pixels(row["image"]).tobytes(), row["label"]) for row in rows if row["label"] is not None)


def test_datasets_opens_the_folder_through_its_card(dataset, tmp_path, monkeypatch):
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    copy = str(shutil.copytree(dataset, tmp_path / "copy"))
    loaded = datasets.load_dataset(copy, cache_dir=tmp_path / "cache")["train"]
    assert loaded.features["target"].int2str(150) == "sea lion"
    stored = {row["sample_id"]: (pixels(row["image"]).tobytes(), row["label"]) for row in table(dataset, "samples")}
    assert {row["sample_id"]: (row["image"].tobytes(), row["label"]) for row in loaded} == stored
    assert len(datasets.load_dataset(copy, "transfers", cache_dir=tmp_path / "cache")["train"]) == 76


def test_timm_and_webdataset_get_the_stored_pixels_and_true_labels(dataset, tmp_path):
    assert pipeline.export(dataset, tmp_path, shard_size=7)["train"] == 30
    expected = pairs(table(dataset, "samples"))
    read = timm.data.create_dataset("wds/", str(tmp_path), split="train", batch_size=1)
    assert sorted((image.tobytes(), label) for image, label in read) == expected
    members = list(webdataset.WebDataset([str(path) for path in sorted(tmp_path.glob("*.tar"))], shardshuffle=False))
    assert pairs({"image": member["webp"], "label": int(member["cls"])} for member in members) == expected
    assert len({json.loads(member["json"])["source_id"] for member in members[:8]}) > 3


def test_a_split_keeps_each_photo_on_one_side(dataset, place):
    counts = pipeline.export(dataset, place, validation=0.5, clean=2)
    assert counts["train"] + counts["validation"] == 30 + 2 * 8
    sides = []
    for split in ("train", "validation"):
        with storage.opened(f"{place}/{split}-00000.tar") as file:
            members = webdataset.tariterators.tar_file_iterator(file)
            sides.append({json.loads(one["data"])["source_id"] for one in members if one["fname"].endswith(".json")})
    assert not sides[0] & sides[1] and len(sides[0] | sides[1]) == 8


def test_an_image_folder_keeps_class_numbers_and_filters_by_black_box_success(dataset, tmp_path):
    with pytest.raises(InputError, match="Nothing to export"):
        pipeline.export(dataset, tmp_path / "none", min_fooled=2)
    copy, fooled = shutil.copytree(dataset, tmp_path / "copy"), set()
    for path in (copy / "transfers").glob("*-*"):
        rows = pq.ParquetFile(path).read()
        hits = [row["is_surrogate"] or row["target"] == 843 for row in rows.to_pylist()]
        fooled |= {row["sample_id"] for row in rows.to_pylist() if row["target"] == 843}
        pq.write_table(rows.set_column(rows.schema.get_field_index("success"), "success", pa.array(hits)), path)
    pipeline.export(copy, tmp_path / "out", format="imagefolder", min_fooled=1)
    expected = pairs(r for r in table(copy, "samples") if r["sample_id"] in fooled)
    found = timm.data.create_dataset("", str(tmp_path / "out"), "train", class_map=str(tmp_path / "out/class_map.txt"))
    assert sorted((image.tobytes(), label) for image, label in found) == expected

    pipeline.pack(tmp_path / "out", tmp_path / "packed")
    members = webdataset.WebDataset(str(tmp_path / "packed/train-00000.tar"), shardshuffle=False)
    assert pairs({"image": member["png"], "label": int(member["cls"])} for member in members) == expected


@pytest.mark.parametrize("seed", range(4))
def test_the_validation_share_is_met_to_the_nearest_source(dataset, tmp_path, seed):
    pipeline.export(dataset, tmp_path, validation=0.25, seed=seed)
    members = webdataset.WebDataset(str(tmp_path / "validation-00000.tar"), shardshuffle=False)
    assert len({json.loads(member["json"])["source_id"] for member in members}) == 2


def taken(batches):
    return [
        [(image.permute(1, 2, 0).numpy().tobytes(), int(label)) for image, label in zip(*batch)] for batch in batches
    ]


@pytest.mark.parametrize("workers", [0, 2])
def test_ranks_get_equal_disjoint_shuffled_batches_and_resume(dataset, workers):
    ranks = [pipeline.AdversarialDataset(dataset, 3, clean=True, mix=1, rank=rank, world_size=2) for rank in range(2)]
    loaders = [
        DataLoader(data, batch_size=None, num_workers=workers, persistent_workers=bool(workers)) for data in ranks
    ]
    first, second = map(taken, loaders)
    seen = [pair for batch in first + second for pair in batch]
    assert len(first) == len(second) == len(ranks[0]) == 6 and len(set(seen)) == 36
    assert set(seen) <= set(pairs(table(dataset, "samples") + table(dataset, "sources")))
    ranks[0].set_epoch(0, start_batch=3)
    assert taken(loaders[0]) == first[3:]
    ranks[0].set_epoch(1)
    assert taken(loaders[0]) != first


def change_a_pixel(path):
    rows = pq.ParquetFile(path).read()
    records = rows.to_pylist()
    image = np.array(pixels(records[0]["image"]))
    image[5, 5, 0] ^= 1
    records[0]["image"]["bytes"] = encoded(Image.fromarray(image), "WEBP", lossless=True)
    pq.write_table(pa.Table.from_pylist(records, rows.schema), path)


@pytest.mark.parametrize("name", ["samples", "sources", "transfers"])
@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda path: path.unlink(), "is missing"),
        (lambda path: shutil.copy(path, path.with_stem(f"{path.stem} (1)")), "count twice"),
        (lambda path: path.write_bytes(path.read_bytes()[:-9]), "cannot be read"),
        (
            lambda path: (
                change_a_pixel(path)
                if path.parent.name != "transfers"
                else pq.write_table(pq.ParquetFile(path).read()[1:], path)
            ),
            "was changed",
        ),
    ],
)
def test_verify_names_each_fault(dataset, tmp_path, name, damage, message):
    copy = shutil.copytree(dataset, tmp_path / "copy")
    path = min((copy / name).glob("*-*"))
    damage(path)
    assert any(f"{name}/{path.stem}" in fault and message in fault for fault in pipeline.verify(copy))


def test_a_transform_gets_each_image_alone(dataset):
    plain, mirrored = (
        pipeline.AdversarialDataset(dataset, 4, transform=own) for own in (None, lambda one: one.flip(2))
    )
    (images, labels), (changed, same_labels) = next(iter(plain)), next(iter(mirrored))
    assert changed.equal(images.flip(3)) and labels.equal(same_labels)
