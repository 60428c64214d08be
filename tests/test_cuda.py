"""What cgnc/ promises, on a GPU. `make gpu` runs this on machines without pytest, a network or model weights."""

import itertools
import tempfile
import unittest
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from unittest.mock import patch

import timm
import torch
import torch.nn.functional as F

import cgnc
from cgnc.baselines.per_image import METHODS, PerImageAttack
from cgnc.baselines.ttp import DistributionLoss
from cgnc.classes import imagenet
from cgnc.classifiers.classifier import Classifier
from cgnc.classifiers.loading import ModelSpec
from cgnc.generators.generator import Generator
from cgnc.training.loop import Training
from cgnc.training.losses import LOSSES
from cgnc.training.recipe import PRESETS, Budget
from tests.untrained import TARGETS, fresh, random_generator


def photos(count, size):
    """Smooth shapes with some grain."""
    random = torch.Generator().manual_seed(0)
    shapes = F.interpolate(torch.rand(count, 3, 6, 6, generator=random), (size, size), mode="bilinear")
    return (240 * shapes + 15 * torch.rand(shapes.shape, generator=random)).byte()


def untrained(name):
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        return timm.create_model(name)


def resnet():
    """With the norm statistics of some photos. Without them its logits hardly depend on the image."""
    model = untrained("resnet18.tv_in1k")
    torch.optim.swa_utils.update_bn([photos(16, 64) / 64 - 2], model)
    return model


def transformer():
    return untrained("deit_tiny_patch16_224.fb_in1k")


def classifier(factory, size=None):
    return Classifier(ModelSpec(f"{__file__}:{factory}", size=size))


def within_a_level(first, second):
    """The share of pixels that differ by at most one grey level."""
    return ((first.cpu().int() - second.cpu().int()).abs() <= 1).float().mean().item()


def losses_before_and_after(generator, surrogates, recipe, steps, loss=None):
    """The mean loss of the first and the last fifth of a run, on one photo, so that only learning changes it."""
    losses = []

    def recorded(logits, targets):
        each = (loss or LOSSES[recipe.loss])(logits, targets)
        losses.append(each.detach().mean())
        return each

    batch = photos(1, generator.description.size).repeat(recipe.batch, 1, 1, 1)
    run = Training(generator, surrogates, recipe, Budget(steps=steps), loss=recorded)
    list(run.run(itertools.repeat(batch), held_out=batch[:1]))
    first, *_, last = torch.stack(losses).view(5, -1).mean(1).tolist()
    return first, last


@unittest.skipUnless(torch.cuda.is_available(), "needs CUDA")
class Generating(unittest.TestCase):
    def test_samples_are_those_of_the_fp32_network_on_a_cpu(self):
        for architecture, size in itertools.product(["fast", "paper"], [32, 224, 299]):
            with self.subTest(architecture=architecture, size=size), torch.no_grad():
                generator, images = random_generator(size, architecture=architecture), photos(2, size)
                delta = generator.network.eval()(images / 255, torch.tensor([1, 0]))
                exact = (images + 16 * delta).round().clamp(0, 255)
                made = generator.to("cuda").perturb(images, [TARGETS[1], TARGETS[0]])
                self.assertGreaterEqual(within_a_level(made, exact), 0.99)
                self.assertLess(within_a_level(made, images), 0.99)
                self.assertLessEqual((made.int() - images).abs().max(), 16)

    def test_the_result_lies_where_the_images_do(self):
        images = photos(3, 64)
        expected = random_generator().perturb(images, TARGETS)
        layouts = [torch.contiguous_format, torch.channels_last]
        for own, theirs, layout in itertools.product(["cpu", "cuda"], ["cpu", "cuda"], layouts):
            with self.subTest(generator=own, images=theirs, layout=layout):
                made = random_generator().to(own).perturb(images.to(theirs, memory_format=layout), TARGETS)
                self.assertEqual(made.device.type, theirs)
                self.assertTrue(made.is_contiguous(memory_format=layout))
                self.assertFalse(made.is_pinned())
                self.assertGreaterEqual(within_a_level(made, expected), 0.99)

    def test_many_batches_keep_their_order_and_give_the_same_bytes_on_any_thread(self):
        generator, images = random_generator().to("cuda"), photos(50, 64)
        count = 3 * generator.batch_size(images) + 5
        sources, targets = [n * 7 // 3 % 50 // 2 * 2 for n in range(count)], [TARGETS[n % 3] for n in range(count)]
        made = generator.perturb(images, targets, sources=sources)
        on_cpu = random_generator().perturb(images[sources], targets)
        self.assertGreaterEqual(min(map(within_a_level, made, on_cpu)), 0.99)
        with ThreadPoolExecutor(4) as pool:
            for again in pool.map(lambda _: generator.perturb(images, targets, sources=sources), range(8)):
                self.assertTrue(torch.equal(again, made))

    def test_a_file_opens_on_the_gpu_with_its_hash(self):
        generator = random_generator()
        with tempfile.TemporaryDirectory() as folder:
            generator.save(path := Path(folder, "g.safetensors"))
            loaded = cgnc.load(path)
        self.assertEqual((loaded.device.type, loaded.hash), ("cuda", generator.hash))

    def test_the_batch_transform_takes_a_batch_on_the_gpu(self):
        images, labels = photos(40, 64).cuda(), torch.full((40,), 150).cuda()
        made = cgnc.RandomPerturbation(random_generator().to("cuda"), share=0.5, seed=0)(images, labels)
        on_cpu = cgnc.RandomPerturbation(random_generator(), share=0.5, seed=0)(images.cpu(), labels.cpu())
        self.assertTrue(made.is_cuda)
        self.assertGreaterEqual(within_a_level(made, on_cpu), 0.99)
        self.assertLess(within_a_level(made, images), 0.9)


@unittest.skipUnless(torch.cuda.is_available(), "needs CUDA")
class Scoring(unittest.TestCase):
    def test_a_victim_scores_as_the_plain_fp32_model_does_on_a_cpu(self):
        images, targets = photos(6, 299), torch.arange(6)
        for factory in ("resnet", "transformer"):
            with self.subTest(factory):
                plain = classifier(factory).score(images, targets)
                tuned = classifier(factory).tuned(low_precision=False)
                scores = tuned.score(images, targets)
                self.assertEqual(tuned.device.type, "cuda")
                self.assertEqual(scores.prediction.tolist(), plain.prediction.tolist())
                torch.testing.assert_close(scores.target_probability, plain.target_probability, rtol=1e-5, atol=0)

    def test_per_image_attacks_raise_the_targets_probability(self):
        surrogate, images = classifier("resnet", 64).tuned(low_precision=True), photos(3, 64)
        before = surrogate.score(images, torch.tensor(TARGETS)).target_probability
        for method in METHODS:
            with self.subTest(method):
                made = PerImageAttack(method, [surrogate], iterations=20).perturb(images, TARGETS)
                self.assertTrue((surrogate.score(made, torch.tensor(TARGETS)).target_probability > before).all())
                self.assertEqual((made.int() - images).abs().max(), 16)


@unittest.skipUnless(torch.cuda.is_available(), "needs CUDA")
class Learning(unittest.TestCase):
    def test_every_preset_lowers_its_objective_and_runs_on_a_cpu_afterwards(self):
        surrogate, images = classifier("resnet", 32).tuned(low_precision=True), photos(2, 32)
        for name, preset in PRESETS.items():
            with self.subTest(name):
                generator = fresh(name)
                recipe = replace(preset.train, batch=4, contrast=(1, 1), views=preset.train.views[:1])
                own = DistributionLoss([surrogate], {426: images[1:]}, 32) if recipe.loss == "distribution" else None
                before, after = losses_before_and_after(generator, [surrogate], recipe, 30, own)
                self.assertEqual(generator.device.type, "cuda")
                self.assertLess(after, before)
                on_cpu = Generator.from_bytes(generator.to_bytes(), name)
                self.assertGreaterEqual(
                    within_a_level(on_cpu.perturb(images, 426), generator.perturb(images, 426)), 0.99
                )

    def test_fine_tuning_takes_masks_every_view_and_two_kinds_of_surrogate(self):
        surrogates = [classifier(factory).tuned(low_precision=True) for factory in ("resnet", "transformer")]
        for name, target in itertools.product(["fast", "paper"], [426, 952]):
            with self.subTest(name, target=target):
                child = fresh(name, 224).to("cuda").child(imagenet().target(target))
                untouched = child.hash
                before, after = losses_before_and_after(child, surrogates, replace(PRESETS[name].finetune, batch=8), 60)
                self.assertLess(after, before)
                self.assertNotEqual(child.hash, untouched)
                on_gpu = child.perturb(images := photos(4, 32), target)
                self.assertGreaterEqual(within_a_level(child.to("cpu").perturb(images, target), on_gpu), 0.99)

    @patch("cgnc.training.steps.REPORT_SECONDS", 0)
    def test_a_checkpoint_restores_the_weights_and_the_optimiser(self):
        surrogate = classifier("resnet", 32).tuned(low_precision=True)
        for name in ("fast", "paper"):
            with self.subTest(name), tempfile.TemporaryDirectory() as folder:
                recipe, batches = replace(PRESETS[name].finetune, batch=2), itertools.repeat(photos(2, 32))
                broken, resumed = (Training(fresh(name), [surrogate], recipe, Budget(steps=3)) for _ in range(2))
                next(broken.run(batches))
                broken.checkpoint(path := Path(folder, "checkpoint"))
                resumed.resume(path, "checkpoint")
                for part in (lambda run: run.network.state_dict(), lambda run: run.optimiser.state_dict()["state"]):
                    torch.testing.assert_close(part(resumed), part(broken), rtol=0, atol=0)
                self.assertEqual([state.step for state in resumed.run(batches)], [2, 3])
