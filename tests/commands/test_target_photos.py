import pytest
import torch
import torch.nn.functional as F
from PIL import Image
from torchvision.transforms.v2.functional import pil_to_tensor

import cgnc
import pipeline
from cgnc.classifiers.classifier import Classifier
from cgnc.errors import InputError
from cgnc.training.pictures import best_picture
from tests.support import RESNET, encoded, photo, write

EGYPTIAN_CAT, ESPRESSO = 285, 967


def test_the_picture_is_the_crop_that_shows_the_target():
    judge, cat, cup = Classifier(RESNET), photo(1, (256, 256)), photo(2, (160, 160))
    corner = Image.new("RGB", (256, 256), "blue")
    corner.paste(cup, (86, 86))
    photos = torch.stack([*map(pil_to_tensor, (cat, corner))])
    chosen = best_picture(photos, ESPRESSO, judge, 128, 4 / 7)
    assert (chosen.float() - pil_to_tensor(cup.resize((128, 128)))).abs().mean() < 3
    chosen = best_picture(photos, EGYPTIAN_CAT, judge, 128, 4 / 7).float().mean((1, 2))
    assert torch.allclose(chosen, photos[0].float().mean((1, 2)), atol=25)


def stripes(are_upright):
    rows = (torch.arange(64) // 4 % 2 * 200).byte()[:, None].expand(64, 64)
    return encoded(Image.fromarray((rows.T if are_upright else rows).numpy()))


@pytest.fixture
def options(tmp_path):
    write(tmp_path / "shown/tabby/a.png", stripes(True))
    write(tmp_path / "shown/n02123159/a.png", stripes(False))
    small = write(tmp_path / "small.toml", f'model = "{RESNET}"\nsize = 32')
    return {"surrogates": str(small), "targets": "tiger cat,tabby", "steps": 1, "target_photos": tmp_path / "shown"}


def test_each_tile_starts_from_its_own_targets_photo_alone(embedded, inputs, options, tmp_path):
    pipeline.train(inputs / "shards", tmp_path / "out", recipe={"learning_rate": 1e-4}, **options)
    tiles = cgnc.load(tmp_path / "out").network.bank(torch.arange(2)).detach()
    down, across = (F.normalize(tiles.flatten(1)).view_as(tiles).diff(dim=axis).abs().sum((1, 2, 3)) for axis in (2, 3))
    assert down[0] > 100 * across[0] and across[1] > 100 * down[1]

    write(tmp_path / "shown/tabby/b.png", stripes(False))
    with pytest.raises(InputError, match="target_photos: was"):
        pipeline.train(inputs / "shards", tmp_path / "out", recipe={"learning_rate": 1e-4}, **options)


def test_fine_tuning_starts_a_new_target_from_its_photo_and_a_known_one_from_the_parent(
    embedded, inputs, options, tmp_path
):
    parent = cgnc.load(inputs / "parent.safetensors")
    options |= {"generator": inputs / "parent.safetensors", "recipe": {"learning_rate": 1e-5}}
    pipeline.finetune(inputs / "shards", tmp_path / "out", **options | {"targets": "tabby,sea lion"})
    new, known = (
        cgnc.load(tmp_path / f"out/generators/{target}.safetensors").network.bank(torch.arange(1))[0].detach()
        for target in (281, 150)
    )
    assert new.diff(dim=2).abs().sum() > 100 * new.diff(dim=1).abs().sum()
    assert torch.allclose(known, parent.network.bank(torch.tensor([parent.description.targets.index(150)])), atol=1e-3)

    with pytest.raises(InputError, match="targets that the parent lacks"):
        pipeline.finetune(inputs / "shards", tmp_path / "other", **options | {"targets": "sea lion"})


@pytest.mark.parametrize(
    ("command", "changes", "message"),
    [
        ("train", {"targets": "tabby,fig"}, "a folder for each target, named after it, and has none of fig"),
        ("run", {"targets": "tabby,fig", "victims": "none"}, "has none of fig"),
        ("train", {"preset": "paper"}, "This preset has none"),
        ("run", {"generator": "any", "steps": None}, "needs --steps or --minutes"),
    ],
)
def test_what_cannot_start_from_the_photos_is_refused(inputs, options, tmp_path, command, changes, message):
    with pytest.raises(InputError, match=message):
        getattr(pipeline, command)(inputs / "shards", tmp_path / "out", dry_run=True, **options | changes)
