"""Samples of one target differ, and each is still fixed by its image, its target and the seed."""

import itertools

import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from cgnc.generators import layouts
from tests.support import batch
from tests.untrained import TARGETS, random_generator


def generator(size, varied=True):
    return random_generator(size, options={"size": size, "varied": varied})


VARIED, IMAGES = generator(32), batch(4, 32)


def likeness(changes):
    """The mean cosine of each two perturbations, at the shift where it is highest."""
    spectra = torch.fft.rfft2(F.normalize(changes.flatten(1)).view(changes.shape))
    pairs = itertools.combinations(spectra, 2)
    return torch.stack([torch.fft.irfft2((first * second.conj()).sum(0)).max() for first, second in pairs]).mean()


def test_perturbations_of_one_target_are_no_shifted_copies_of_one_pattern():
    images = batch(6, 224)
    varied, fixed = (likeness(generator(224, varied).perturb(images, 150).float() - images) for varied in (True, False))
    assert varied < 0.15 and fixed > 0.4


@given(st.lists(st.tuples(st.integers(0, 3), st.sampled_from(TARGETS)), min_size=1, max_size=12), st.integers(0, 2**62))
def test_a_sample_does_not_depend_on_its_batch_and_does_on_the_seed(pairs, seed):
    sources, targets = zip(*pairs)
    together = VARIED.perturb(IMAGES, targets, sources=sources, seed=seed)
    alone, other = (VARIED.perturb(IMAGES[[sources[-1]]], targets[-1], seed=one).int() for one in (seed, seed + 1))
    assert (together[-1:] - alone).abs().max() <= 1 < (other - alone).abs().max()


def test_with_no_turn_zoom_or_shift_a_layout_is_the_repeated_tile_or_its_mirror_image(monkeypatch):
    for name in ("MOST_TURN", "MOST_ZOOM", "MOST_SHIFT"):
        monkeypatch.setattr(layouts, name, 0)
    tile, places = torch.rand(8 * layouts.FINER, 8 * layouts.FINER, 3), torch.arange(20, dtype=torch.int32)
    plain = tile[:: layouts.FINER, :: layouts.FINER][places % 8]
    laid = layouts.laid_out([tile] * 8, "01234567", places[:, None], places, 4)
    kinds = {(torch.equal(one, plain[:, places % 8]), torch.equal(one, plain[:, -places % 8])) for one in laid}
    assert kinds == {(True, False), (False, True)}
