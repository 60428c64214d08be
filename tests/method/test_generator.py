import functools
import weakref
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import DataLoader

import cgnc
from cgnc.classes import Classes, imagenet
from cgnc.devices import batch_size
from cgnc.errors import InputError
from cgnc.generators.fast import TileBank
from cgnc.generators.generator import Generator
from tests.support import batch
from tests.untrained import TARGETS, random_generator

FAST = random_generator()


@given(st.integers(16, 70), st.integers(16, 70), st.integers(0, 255), st.integers(0, 2**31))
def test_any_size_and_eps_stays_within_the_bound(height, width, eps, seed):
    images = torch.randint(256, (2, 3, height, width), dtype=torch.uint8, generator=torch.Generator().manual_seed(seed))
    adversarial = FAST.perturb(images, TARGETS[:2], eps)
    assert (adversarial.dtype, adversarial.shape) == (torch.uint8, images.shape)
    assert min(eps, 1) <= (adversarial.int() - images).abs().max() <= eps


@pytest.mark.parametrize("architecture", ["fast", "paper"])
@pytest.mark.parametrize("size", [32, 64, 299])
def test_inference_agrees_with_the_network_that_trains(architecture, size):
    generator, images = random_generator(size, architecture=architecture), batch(1, size)
    with torch.no_grad():
        exact = (images + 16 * generator.network.eval()(images / 255, torch.tensor([1]))).round().clamp(0, 255)
    assert ((generator.perturb(images, TARGETS[1]) - exact).abs() <= 1).float().mean() >= 0.99


@pytest.mark.parametrize("architecture", ["fast", "paper"])
def test_samples_that_share_a_source_are_those_made_alone(architecture):
    generator, images = random_generator(32, architecture=architecture), batch(2, 32)
    sources, targets = [1, 1, 0, 1], [150, 426, 843, 843]
    alone = generator.perturb(images[sources], targets)
    assert (generator.perturb(images, targets, sources=sources).int() - alone).abs().max() <= 1
    assert (alone[0] != alone[1]).any()


def test_a_file_describes_itself(tmp_path):
    FAST.save(tmp_path / "g.safetensors")
    loaded = cgnc.load(tmp_path / "g.safetensors", "cpu")
    assert (loaded.description, loaded.hash) == (FAST.description, FAST.hash)
    assert torch.equal(loaded.perturb(batch(2, 64), "sea lion"), FAST.perturb(batch(2, 64), torch.tensor([150, 150])))
    with pytest.raises(InputError, match="cut is not a whole"):
        Generator.from_bytes(FAST.to_bytes()[:-9], "cut")


@pytest.mark.parametrize("architecture", ["fast", "paper"])
def test_a_child_starts_as_its_parent(architecture):
    parent, images = random_generator(32, architecture=architecture), batch(2, 32)
    child = Generator.from_bytes(parent.child(imagenet().target(426)).to_bytes(), "child")
    assert child.description.parent == parent.hash
    assert (child.perturb(images, 426).int() - parent.perturb(images, 426)).abs().max() <= 1


@given(st.integers(0, 111), st.integers(0, 111))
def test_a_tiles_object_is_placed_whole_wherever_it_formed(row, column):
    bank, tile = TileBank(torch.zeros(1, 512), 112, one_hot=True), torch.zeros(3, 112, 112)
    tile[:, :60, :80] = torch.rand(3, 60, 80, generator=torch.Generator().manual_seed(0)) + 1
    bank.entries.data[0, : tile.numel()] = tile.roll((row, column), (1, 2)).flatten()
    bank.place(224)
    placed = bank.placed(torch.tensor([0]))[0]
    assert placed[:, 20:-20, 10:-10].count_nonzero() == placed.count_nonzero() == tile.count_nonzero()


def test_a_new_class_starts_from_the_class_that_its_text_is_closest_to():
    parent = random_generator(targets=imagenet().select("golden retriever,barometer,fig"))
    tile = (
        parent.child(imagenet().target(imagenet().find("Labrador retriever"))).network.bank(torch.tensor([0])).flatten()
    )
    likeness = torch.cosine_similarity(parent.network.bank(torch.arange(3)).flatten(1), tile)
    assert likeness[0] > 0.9 > 0.3 > likeness[1:].max()


@pytest.mark.parametrize(
    ("images", "targets", "message"),
    [
        (batch(1, 32) / 255, 150, "uint8"),
        (batch(1, 32).permute(0, 2, 3, 1), 150, r"\[N, 3, H, W\]"),
        (batch(1, 32), "fig", "not trained for 'fig'. It has sea lion"),
        (batch(2, 32), [150], "1 for 2 images"),
    ],
)
def test_misuse_is_named(images, targets, message):
    with pytest.raises(InputError, match=message):
        FAST.perturb(images, targets)


def test_classes_are_found_by_index_id_name_and_set():
    assert imagenet().select(["150", "n02077923", "Sea_Lion", 3]) == (150, 3)
    assert [len(imagenet().select(name)) for name in ("N8", "c20", "C50", "C100", "C200", "all")] == [
        8,
        20,
        50,
        100,
        200,
        1000,
    ]
    assert Classes.named([name.replace(" ", "_") for name in imagenet().names]).is_imagenet


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("crane", r"134 \(.*bird.*or 517"),
        ("sea loin", "Did you mean 'sea lion'"),
        ("1000", "0 to 999"),
        ("-1", "0 to 999"),
    ],
)
def test_a_bad_class_gets_the_candidates(name, message):
    with pytest.raises(InputError, match=message):
        imagenet().select(name)


def test_the_batch_transform_never_aims_at_the_label():
    images, attack = batch(1, 32).repeat(40, 1, 1, 1), cgnc.RandomPerturbation(FAST, share=0.75, seed=0, vary=False)
    made = attack(images, torch.full((40,), 150))
    candidates = torch.cat([images[:1], FAST.perturb(images[:3], TARGETS)])
    clean, as_label, *others = (made[:, None].int() - candidates).abs().amax((2, 3, 4)).argmin(1).bincount(minlength=4)
    assert as_label == 0 and 4 <= clean <= 18 and min(others) >= 8


@pytest.mark.parametrize("architecture", ["fast", "paper"])
def test_generators_that_share_a_memo_make_what_each_makes_alone(architecture):
    images, memo = batch(3, 30), {}
    for seed, sources in enumerate([[2, 2, 0], [0, 1, 2]]):
        generator = random_generator(32, architecture=architecture, seed=seed)
        shared = generator.perturb(images, TARGETS, sources=sources, memo=memo)
        assert (shared.int() - generator.perturb(images[sources], TARGETS)).abs().max() <= 1
    assert len(memo) == 3


def test_a_network_that_gives_nan_stays_within_the_bound():
    broken, images = random_generator(32), batch(1, 32)
    broken.network.gains.data.fill_(torch.nan)
    assert (broken.perturb(images, 150).int() - images).abs().max() <= 16


@pytest.mark.parametrize(("gib", "side", "expected"), [(80, 224, 64), (16, 224, 33), (16, 512, 6), (8, 2048, 1)])
def test_a_gpu_batch_fits_the_memory(gib, side, expected, monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: SimpleNamespace(total_memory=gib << 30))
    assert batch_size(torch.device("cuda"), side**2, on_cpu=8) == expected


def test_a_change_of_weights_frees_the_copy_for_inference_at_once():
    generator = random_generator(32)
    generator.perturb(batch(1, 32), 150)
    copy = weakref.ref(generator._frozen)
    generator.weights_changed()
    assert copy() is None


@pytest.mark.parametrize("architecture", ["fast", "paper"])
def test_a_generator_that_has_run_still_works_in_a_dataloaders_worker(architecture):
    """Python 3.14 pickles what a worker needs, where earlier versions forked."""
    generator, images = random_generator(32, architecture=architecture), batch(2, 32)
    attack = functools.partial(generator.perturb, targets=150)
    expected = attack(images)
    (made,) = DataLoader([images], batch_size=None, collate_fn=attack, num_workers=1)
    assert (made.int() - expected).abs().max() <= 1 < (made.int() - images).abs().max()


def test_a_generators_file_keeps_the_order_of_its_surrogates():
    made = random_generator(16, surrogates={"z": "1", "a": "2"}, recipe={"surrogate_order": ["z", "a"]})
    loaded = cgnc.Generator.from_bytes(made.to_bytes(), "g")
    assert list(loaded.description.surrogates.items()) == [("z", "1"), ("a", "2")]
