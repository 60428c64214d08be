import itertools
from contextlib import nullcontext
from copy import copy
from dataclasses import replace
from unittest.mock import patch

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from cgnc.baselines.networks import DynamicConv
from cgnc.baselines.partition import partition
from cgnc.baselines.per_image import METHODS, PerImageAttack
from cgnc.baselines.ttp import DistributionLoss
from cgnc.classes import imagenet
from cgnc.classifiers.classifier import Classifier
from cgnc.classifiers.loading import ModelSpec
from cgnc.generators.generator import Generator
from cgnc.training import loop, steps, views
from cgnc.training.dealing import Dealer
from cgnc.training.loop import Training
from cgnc.training.losses import logit
from cgnc.training.masks import patch_mask
from cgnc.training.recipe import PRESETS, Budget, Difficulty
from cgnc.training.softening import SoftReLUs
from cgnc.training.steps import Diverged
from cgnc.training.team import Team
from tests.support import RESNET, batch
from tests.untrained import fresh, random_generator


@pytest.fixture(scope="module")
def surrogate():
    return Classifier(ModelSpec(RESNET, size=32)).tuned(low_precision=True)


def stream(count, size=32):
    return itertools.repeat(batch(count, size))


@given(st.sampled_from([64, 224, 299]), st.floats(0, 0.99))
def test_a_mask_zeroes_the_floor_of_the_share_of_whole_patches(size, ratio):
    mask, whole = patch_mask(2, size, size, ratio, 32), size // 32
    patches = mask[..., : 32 * whole, : 32 * whole].reshape(2, whole, 32, whole, 32).mean((2, 4))
    assert set(patches.unique().tolist()) <= {0, 1}
    assert (patches == 0).sum((1, 2)).tolist() == [int(ratio * whole**2 + 1e-9)] * 2
    assert (mask == 0).sum() == 1024 * (patches == 0).sum()


def test_mft_shows_the_surrogate_nine_clean_patches_of_49_in_each_view(monkeypatch):
    surrogate, seen = Classifier(RESNET).tuned(low_precision=True), []
    logits = views.View.logits
    monkeypatch.setattr(
        views.View, "logits", lambda view, shown, *rest: seen.append(shown - view.images) or logits(view, shown, *rest)
    )
    grey = torch.full((2, 3, 256, 256), 128, dtype=torch.uint8)
    recipe = replace(PRESETS["paper"].finetune, batch=2)
    list(
        Training(random_generator(224).child(imagenet().target(150)), [surrogate], recipe, Budget(steps=1)).run(
            iter([grey])
        )
    )
    clean = torch.cat(seen).abs().reshape(6, 3, 7, 32, 7, 32).amax((1, 3, 5)) == 0
    assert clean.sum((1, 2)).tolist() == [9] * 6
    assert len(clean.flatten(1).unique(dim=0)) == 6


def test_the_papers_views_are_the_crop_a_turn_and_a_jitter():
    photos = batch(8, 36) / 255
    with torch.random.fork_rng():
        torch.manual_seed(0)
        centre, turned, jittered = (
            view.images for view in views.draw(photos, 32, PRESETS["paper"].train, Difficulty(), False, 0)
        )
    assert torch.equal(centre, photos[..., 2:34, 2:34])
    turns = [
        [torch.equal(one.rot90(k, (1, 2)), other) for k in range(4)].index(True) for one, other in zip(centre, turned)
    ]
    assert len(set(turns)) > 1
    assert jittered.shape == centre.shape and (jittered - centre).abs().mean() > 0.05


@pytest.mark.parametrize("name", PRESETS)
def test_every_preset_lowers_its_objective_and_saves(name, surrogate):
    generator, recipe = (
        fresh(name),
        replace(PRESETS[name].train, batch=4, contrast=(1, 1), views=PRESETS[name].train.views[:1]),
    )
    own = DistributionLoss([surrogate], {426: batch(5, 32)[4:]}, 32) if recipe.loss == "distribution" else None
    run = Training(generator, [surrogate], recipe, Budget(steps=12), loss=own)
    # One photo throughout, so that the loss does not depend on which photo draws which target.
    list(run.run(itertools.repeat(batch(1, 32).repeat(4, 1, 1, 1))))
    losses = [point["loss"] for point in generator.description.history]
    assert sum(losses[-3:]) < sum(losses[:3])
    loaded = Generator.from_bytes(generator.to_bytes(), name)
    assert (loaded.perturb(batch(1, 32), 426).int() - generator.perturb(batch(1, 32), 426)).abs().max() <= 1


@pytest.mark.parametrize("name", ["fast", "paper"])
def test_a_resumed_run_is_the_unbroken_one(name, surrogate, monkeypatch, tmp_path):
    monkeypatch.setattr(steps, "REPORT_SECONDS", 0)
    recipe = replace(PRESETS[name].finetune, batch=2)
    unbroken, resumed = (Training(fresh(name), [surrogate], recipe, Budget(steps=3)) for _ in range(2))
    for state in unbroken.run(stream(2)):
        unbroken.checkpoint(tmp_path / str(state.step))
    resumed.resume(tmp_path / "2", "checkpoint")
    assert [state.step for state in resumed.run(stream(2))] == [3]
    assert resumed.generator.hash == unbroken.generator.hash != fresh(name).hash


def two_stages(surrogate, most_steps, budget):
    """Two classes in a batch of 2, so that the first stage takes twice `most_steps`."""
    recipe = replace(PRESETS["fast"].train, batch=2, most_steps=most_steps)
    return Training(fresh("fast"), [surrogate], recipe, budget, later=PRESETS["fast"].finetune)


@pytest.mark.parametrize(
    ("most_steps", "expected"),
    [
        (0, [100, 100, 100, 100, 100, 100, 80, 60, 40, 20]),
        (5, [100, 100, 100, 100, 100, 100, 80, 60, 40, 20]),
        (3, [100, 100, 100, 100, 200 / 3, 100 / 3, 50, 37.5, 25, 12.5]),
    ],
)
def test_minutes_fit_each_whole_schedule_into_the_time(most_steps, expected, surrogate, monkeypatch):
    clock = itertools.count()
    monkeypatch.setattr(steps, "time", type("Clock", (), {"monotonic": lambda: next(clock), "perf_counter": float}))
    run = two_stages(surrogate, most_steps, Budget(seconds=10))
    assert [1000 * run.optimiser.param_groups[1]["lr"] for _ in run.run(stream(2))] == pytest.approx(expected)


@pytest.mark.parametrize("step", [1, 2, 3])
def test_a_run_resumes_before_at_and_after_the_handover(step, surrogate, monkeypatch, tmp_path):
    monkeypatch.setattr(steps, "REPORT_SECONDS", 0)
    unbroken, resumed = (two_stages(surrogate, 1, Budget(steps=4)) for _ in range(2))
    for state in unbroken.run(stream(2)):
        unbroken.checkpoint(tmp_path / str(state.step))
    resumed.resume(tmp_path / str(step), "checkpoint")
    *_, end = resumed.run(stream(2))
    assert (end.handover, resumed.generator.hash) == (0.5, unbroken.generator.hash)


@given(st.integers(1, 40_000))
def test_the_first_stage_takes_its_share_of_a_run_within_its_limits(budget):
    recipe = PRESETS["fast"].train
    end = next(step for step in itertools.count(1) if recipe.first_stage_progress(step / budget, step, 8) >= 1)
    wanted = min(budget, max(recipe.least_steps, min(recipe.most_steps, recipe.first_share * budget)))
    assert end == pytest.approx(wanted, abs=1)


def test_the_first_surrogate_forms_the_pattern_and_then_all_take_turns(surrogate, monkeypatch):
    models, seen, logits = [surrogate, copy(surrogate), copy(surrogate)], [], views.View.logits
    monkeypatch.setattr(views.View, "logits", lambda *given: seen.append(models.index(given[2])) or logits(*given))
    recipe = replace(PRESETS["fast"].train, batch=4, most_steps=3)
    list(Training(fresh("fast"), models, recipe, Budget(steps=7), later=PRESETS["fast"].finetune).run(stream(4)))
    assert seen == [0, 0, 0, 0, 1, 2, 0]


@given(st.integers(3, 12), st.integers(8, 24), st.booleans())
@settings(max_examples=10)
def test_a_class_that_lags_gets_more_of_the_views(classes, batch, balance):
    dealer, dealt = Dealer(classes, batch, balance, lambda *parts: sum(parts[1:]), torch.device("cpu")), []
    for step in range(2 * dealer.round_steps):
        dealt.append(slots := dealer.slots(step))
        dealer.note(step, dealer.counted(slots, slots != 1))
    first, second = (part.bincount() for part in torch.cat(dealt).chunk(2))
    assert first.max() - first.min() <= 1 and dealer.standing().argmin() == 1
    assert (second[1] > 2 * second[[0, 2]].max()) == balance


@given(st.floats(0, 1), st.integers(1, 100_000))
def test_the_curriculum_ends_as_hard_as_the_views_of_a_class_allow(progress, views_of_the_run):
    recipe = PRESETS["fast"].train
    now, end = (recipe.difficulty_at(share, share * views_of_the_run) for share in (progress, 1))
    assert 0 <= now.contrast <= now.distortion <= end.distortion + 1e-9
    assert (end == Difficulty()) == (views_of_the_run >= 1000)


def test_a_view_moves_a_tile_as_far_among_many_classes_as_among_few():
    def moved(classes):
        network, recipe = random_generator(16, range(classes)).network, PRESETS["fast"].train
        group = network.parameter_groups(recipe.learning_rate, 0, recipe.steps_per_two_views(classes))[0]
        weight, every = nn.Parameter(torch.zeros(())), classes // recipe.batch
        optimiser = torch.optim.Adam([weight], group["lr"], recipe.betas)
        for step in range(50 * every):
            weight.grad = torch.tensor(float(step % every == 0))
            optimiser.step()
        return weight.item()

    assert moved(320) == pytest.approx(moved(16), rel=0.15)


def test_training_ends_with_the_tile_placed(surrogate):
    generator = fresh("fast")
    list(Training(generator, [surrogate], replace(PRESETS["fast"].train, batch=2), Budget(steps=2)).run(stream(2)))
    places = generator.network.bank.places.clone()
    generator.network.store_derived()
    assert places.any() and torch.equal(places, generator.network.bank.places)


def test_a_small_eps_trains_as_16_does_and_keeps_its_own_bound(surrogate):
    made = {}
    for eps in (8, 16, 24):
        made[eps] = generator = fresh("fast")
        generator.description = replace(generator.description, eps=eps)
        list(Training(generator, [surrogate], replace(PRESETS["fast"].train, batch=2), Budget(steps=2)).run(stream(2)))
    images = batch(1, 32)
    small, usual, large = (generator.perturb(images, 150, 8) for generator in made.values())
    assert torch.equal(small, usual) and not torch.equal(usual, large)
    assert torch.equal(made[8].perturb(images, 150), small)


@pytest.mark.parametrize("inplace", [False, True])
def test_soft_relus_change_only_the_gradient_of_deep_maps(inplace):
    def through(side):
        x = torch.tensor([-3.0, -0.1, 0.1, 3.0]).view(1, 1, 2, 2).requires_grad_()
        given = x.clone()
        with SoftReLUs(0.33, side):
            result = nn.ReLU(inplace)(given)
        assert torch.equal(result, x.relu()) and torch.equal(given, result) == inplace
        return torch.autograd.grad(result.sum(), x)[0].flatten().tolist()

    assert through(side=8) == [0, 0, 1, 1]
    assert through(side=16) == pytest.approx([0, 0.45, 0.55, 1], abs=0.01)


def test_a_loss_that_is_not_finite_stops_before_any_checkpoint(surrogate):
    run = Training(
        fresh("fast"), [surrogate], PRESETS["fast"].train, Budget(steps=3), loss=lambda *a: logit(*a) * torch.nan
    )
    with pytest.raises(Diverged, match="finite"):
        next(run.run(stream(run.recipe.batch)))


def test_man_gates_the_bottleneck_and_cgsp_has_no_attention_or_text():
    man, cgsp = fresh("man").network.eval(), fresh("c-gsp").network
    assert man.encoder.stem.in_channels == 3
    first, second = man(batch(1, 32) / 255, torch.arange(2), torch.zeros(2, dtype=torch.long))
    assert not torch.equal(first, second)
    assert torch.equal(cgsp.conditions, torch.eye(2)) and not cgsp.decoder.attention


def test_a_dynamic_convolution_is_not_linear_in_its_input():
    conv, x = DynamicConv(nn.Conv2d(256, 256, 3, bias=False)), 3 + torch.randn(1, 256, 6, 6)
    assert torch.allclose(conv.static(2 * x), 2 * conv.static(x), atol=1e-4)
    assert not torch.allclose(conv(2 * x), 2 * conv(x), atol=1e-2)
    network = fresh("dgta-pi").network
    network(batch(2, 32) / 255, torch.zeros(2, dtype=torch.long)).square().sum().backward()
    assert network.pattern.grad.abs().sum() > 0


def test_the_ttp_loss_is_zero_only_on_the_targets_own_outputs(surrogate):
    loss, targets = DistributionLoss([surrogate], {7: batch(1, 32), 3: batch(2, 32)[1:]}, 32), torch.tensor([7, 3])
    assert loss(loss.real, targets).max() < 1e-5
    assert loss(loss.real, targets.flip(0)).min() > 0.5


def test_a_photo_that_is_already_taken_for_the_target_is_no_held_out_success(surrogate):
    photos = batch(1, 32)
    generator = random_generator(32, surrogate.score(photos).prediction.tolist(), eps=0)
    assert loop.success(generator, photos, surrogate) == 0


def test_a_partition_separates_similar_classes():
    vectors = torch.eye(3).repeat_interleave(2, 0) + 0.01 * torch.rand(6, 3)
    groups = partition([10, 11, 20, 21, 30, 31], vectors, group_size=3)
    assert [sorted(target // 10 for target in group) for group in groups] == [[1, 2, 3]] * 2


def test_per_image_attacks_fool_their_surrogate_each_in_its_own_way():
    surrogate, images, targets = Classifier(ModelSpec(RESNET, size=64)).tuned(True), batch(4, 64), [150, 426, 843, 62]
    changes = {}
    for method in METHODS:
        adversarial = PerImageAttack(method, [surrogate], iterations=40).perturb(images, targets)
        assert surrogate.score(adversarial, torch.tensor(targets)).prediction.tolist() == targets
        changes[method] = adversarial.float() - images
        assert changes[method].abs().max() == 16
    roughness = {method: change.diff().abs().mean() / change.abs().mean() for method, change in changes.items()}
    assert roughness["logit"] < 0.8 * roughness["dim"]
    assert not torch.equal(changes["mim"], changes["dim"])


@pytest.mark.parametrize("name", ["fast", "paper"])
def test_no_tensor_is_left_on_the_cpu(name):
    """Meta tensors refuse to mix with the CPU's, as CUDA's do."""
    network = fresh(name).network.to("meta")
    delta = network(torch.empty(2, 3, 32, 32, device="meta"), torch.arange(2))
    assert (delta.device.type, delta.shape) == ("meta", (2, 3, 32, 32))


def one_of_two_ranks(rank, folder):
    torch.set_num_threads(1)
    torch.distributed.init_process_group("gloo", init_method=f"file://{folder}/meeting", rank=rank, world_size=2)
    (folder / f"{rank}.safetensors").write_bytes(train_plainly(rank, 2).to_bytes())


def train_plainly(rank, workers):
    """With no random views, dropout or low precision, so that only the split of the batch differs."""
    surrogate = Classifier(ModelSpec(RESNET, size=32)).tuned(False, torch.device("cpu"))
    recipe = replace(PRESETS["fast"].train, batch=3, views=("centre",), contrast=(1, 1))
    run = Training(fresh("fast"), [surrogate], recipe, Budget(steps=1), rank=rank, workers=workers)
    with (
        patch("torch.randint", lambda high, shape: torch.zeros(shape, dtype=torch.long)),
        patch.object(loop, "autocast", nullcontext),
    ):
        list(run.run(iter([batch(3, 32)[run.rows]])))
    return run.generator


def test_two_ranks_take_the_step_of_one_and_hold_the_same_weights(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torch.multiprocessing.spawn(one_of_two_ranks, (tmp_path,), nprocs=2)
    first, second = (Generator.from_bytes((tmp_path / f"{rank}.safetensors").read_bytes(), "") for rank in range(2))
    alone = train_plainly(0, 1).network.bank.entries
    assert first.hash == second.hash and alone.abs().mean() > 0.05
    assert torch.isclose(first.network.bank.entries, alone, atol=0.01).float().mean() > 0.99


def test_classes_that_share_the_surrogates_passes_learn_what_they_would_alone(surrogate, monkeypatch):
    monkeypatch.setattr("cgnc.training.loop.autocast", lambda _: nullcontext())
    exact, recipe = Classifier(surrogate.spec).tuned(low_precision=False), replace(PRESETS["fast"].finetune, batch=2)

    def trainings():
        children = (random_generator().child(imagenet().target(target)) for target in (150, 426))
        return [Training(child, [exact], recipe, Budget(steps=2)) for child in children]

    alone, together, untrained = trainings(), trainings(), trainings()
    for one in alone:
        list(one.run(stream(2)))
    sizes = []
    with exact.network.register_forward_pre_hook(lambda _, inputs: sizes.append(len(inputs[0]))):
        list(Team(together).run(stream(2)))
    assert sizes == [4, 4]
    for runs in zip(alone, together, untrained):
        first, second, start = (one.network.bank.entries.flatten() for one in runs)
        assert torch.cosine_similarity(first - start, second - start, 0) > 0.99
        assert runs[1].generator.description.history[-1]["step"] == 2


def test_fine_tuning_the_papers_network_goes_on_from_what_the_parent_draws_for_the_class(surrogate):
    parent = random_generator(32, architecture="paper")
    child = parent.child(parent.description.target(426))
    for module in child.network.modules():
        if isinstance(module, nn.Dropout):
            module.p = 0
    images, drawn = batch(2, 32), []
    wanted = parent.network.eval()(images / 255, torch.tensor([1, 1]))
    recipe = replace(PRESETS["paper"].finetune, batch=2, views=("centre",))
    with child.network.register_forward_hook(lambda _, __, output: drawn.append(output.detach())):
        Training(child, [surrogate], recipe, Budget(steps=1)).step(images)
    assert (drawn[0] - wanted).norm() < 0.2 * wanted.norm()
