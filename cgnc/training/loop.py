"""How a generator trains: for every architecture, for many targets or one, on one process or several."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, distributed, nn
from torch.nn.parallel import DistributedDataParallel

from cgnc.classifiers.classifier import Classifier
from cgnc.devices import autocast, upload
from cgnc.generators.generator import Generator
from cgnc.generators.network import Network
from cgnc.training import views
from cgnc.training.dealing import Dealer, lagging_class
from cgnc.training.losses import LOSSES, Loss
from cgnc.training.masks import patch_mask, patch_side
from cgnc.training.recipe import Budget, Recipe
from cgnc.training.steps import Loop


class Training(Loop):
    """Trains `generator` in place, on the surrogates' device.

    `later` gets the budget that is left when the schedule of `recipe` ends. It keeps the batch, views, loss and betas.

        surrogate = Classifier("resnet50.tv_in1k").tuned(low_precision=True)
        training = Training(generator, [surrogate], PRESETS["fast"].train, Budget(steps=500))
        for state in training.run(batches):
            print(state.progress, state.loss)
    """

    network: Network

    def __init__(
        self,
        generator: Generator,
        surrogates: Sequence[Classifier],
        recipe: Recipe,
        budget: Budget,
        seed: int = 0,
        rank: int = 0,
        workers: int = 1,
        loss: Loss | None = None,
        later: Recipe | None = None,
    ) -> None:
        super().__init__(recipe.batch, budget, surrogates[0].device, seed, rank, workers)
        self.generator, self.surrogates, self.recipe = generator, surrogates, recipe
        self.network = generator.to(self.device).network.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
        # Each rank keeps its own BatchNorm statistics.
        self._parallel = DistributedDataParallel(self.network, broadcast_buffers=False) if workers > 1 else None
        self.loss = loss or LOSSES[recipe.loss]
        self.targets = torch.tensor(generator.description.targets)
        groups = self._parameter_groups(recipe)
        self.optimiser = torch.optim.AdamW(groups, betas=recipe.betas, weight_decay=0, fused=True)
        self.later = later and recipe.followed_by(later)
        self.dealer = Dealer(len(self.targets), recipe.batch, recipe.balance, self._seed, self.device)

    @property
    def views_seen(self) -> int:
        return super().views_seen * len(self.recipe.views)

    def remarks(self) -> str:
        last = self.state.history[-1] if self.state.history else {}
        text = "" if last.get("held_out") is None else f", held-out success {last['held_out']:.0%}"
        if (lagging := lagging_class(last)) is not None:
            text += f", {self.generator.description.classes.names[lagging]} lags"
        return text

    def tensors(self) -> dict[str, Tensor]:
        return super().tensors() | {"dealer.cards": self.dealer.cards, "dealer.tally": self.dealer.tally}

    def restore(self, tensors: dict[str, Tensor]) -> None:
        self.dealer.cards, self.dealer.tally = tensors.pop("dealer.cards"), tensors.pop("dealer.tally").to(self.device)
        super().restore(tensors)

    def _after_step(self) -> None:
        state = self.state
        if self.later and state.handover is None and state.progress < 1 <= self._scheduled()[1]:
            state.handover = state.progress
            self.optimiser.state.clear()  # The second recipe's gradients are of another size.

    def _finish(self) -> None:
        self.generator.description = replace(self.generator.description, history=self.state.history)
        self.generator.weights_changed()

    def _parameter_groups(self, recipe: Recipe) -> list[dict[str, Any]]:
        decay = recipe.weight_decay * recipe.batch / len(self.targets)
        return self.network.parameter_groups(recipe.learning_rate, decay, recipe.steps_per_two_views(len(self.targets)))

    def _scheduled(self) -> tuple[Recipe, float]:
        """The recipe in force, and the progress through its own schedule."""
        state = self.state
        if self.later and state.handover is not None:
            return self.later, (state.progress - state.handover) / (1 - state.handover)
        if self.later:
            return self.recipe, self.recipe.first_stage_progress(state.progress, state.step, len(self.targets))
        return self.recipe, state.progress

    def step(self, photos: Tensor) -> Tensor:
        return self.step_together([self], photos)[0]

    def step_together(self, team: Sequence["Training"], photos: Tensor) -> Tensor:
        """A step for each of `team`, which differ from this one only in their networks and targets. Returns the losses.

        They see the same views, so one pass of a surrogate serves them all.
        """
        (recipe, progress), size = self._scheduled(), self.generator.description.size
        difficulty = recipe.difficulty_at(progress, self.views_seen / len(self.targets))
        slots = self.dealer.slots(self.state.step)[self.rows]
        targets = upload(torch.cat([one.targets[slots] for one in team]), self.device)
        surrogates = recipe.surrogates_at(self.surrogates, self.state.step)
        totals = torch.zeros(len(team), device=self.device)
        counted = torch.zeros(len(team), *self.dealer.tally.shape, device=self.device)
        with self._draws_of_the_step():
            zoom = self._zoom_draw()
            whole = not all(surrogate.takes_window(recipe.window) for surrogate in surrogates)
            for view in views.draw(upload(photos, self.device) / 255, size, recipe, difficulty, whole, zoom):
                parts = []
                for one in team:
                    with self._forked_draws(enabled=one is not team[-1]):  # So each draws as it would alone.
                        parts.append(one._adversarial(view.images, slots, recipe))
                adversarial = torch.cat(parts)
                if recipe.ensemble == "in-turn":
                    adversarial.register_hook(self._evened)
                logits = [view.logits(adversarial, one, recipe.softness) for one in surrogates]
                losses = torch.stack([self.loss(one, targets) for one in logits]).mean(0).view(len(team), -1)
                for own, hits in zip(counted, (logits[0].argmax(1) == targets).chunk(len(team))):
                    own.add_(self.dealer.counted(slots, hits))
                # One view at a time, so that only one view's activations are held.
                # DistributedDataParallel takes the mean of the ranks' gradients, and their sum is wanted.
                (losses.sum() / recipe.batch * self.workers).backward()
                totals += losses.detach().sum(1) / recipe.batch
        if self.workers > 1:
            distributed.all_reduce(totals)
            distributed.all_reduce(counted)
        for one, own in zip(team, counted):
            one.dealer.note(self.state.step, own)
            for group, full in zip(one.optimiser.param_groups, one._parameter_groups(recipe)):
                group |= full | {"lr": full["lr"] * recipe.rate_at(progress)}
            one.optimiser.step()
            one.optimiser.zero_grad()
        return totals

    def _adversarial(self, images: Tensor, slots: Tensor, recipe: Recipe) -> Tensor:
        own = self.generator.description
        self.network.train()
        if own.parent:
            # In a batch for one target, the target's code is part of the mean, which BatchNorm would take away.
            for module in self.network.modules():
                if isinstance(module, nn.BatchNorm2d):
                    module.eval()
        with autocast(self.device):
            delta = (self._parallel or self.network)(images, slots) * (max(own.eps, recipe.least_eps) / 255)
        if recipe.mask_ratio:
            mask = patch_mask(len(delta), delta.shape[2], delta.shape[3], recipe.mask_ratio, patch_side(own.size))
            delta = delta * upload(mask, self.device)
        return (images + delta).clamp(0, 1)

    def _evened(self, gradient: Tensor) -> Tensor:
        """Each view's gradient at one length. A transformer's can be many times a CNN's, and would drown it."""
        return F.normalize(gradient, dim=(1, 2, 3), eps=1e-30) * self.workers

    def _score(self, held_out: Tensor | None) -> dict[str, float | None]:
        """Targeted success on the first surrogate, and the class that does worst in training."""
        self.network.store_derived()
        scores = {"held_out": None if held_out is None else success(self.generator, held_out, self.surrogates[0])}
        if self.dealer.has_judged(self.state.step):
            standing, slot = self.dealer.standing().min(0)
            scores |= {"weakest": int(self.targets[slot]), "weakest_standing": round(float(standing), 3)}
        return scores


def success(generator: Generator, photos: Tensor, judge: Classifier) -> float:
    """Targeted success of uint8 photos, each towards one target, spread evenly over the generator's.

    A photo that the judge already takes for its target does not count.
    """
    own = generator.description
    targets = torch.tensor(own.targets)[
        torch.arange(len(photos)) * max(1, len(own.targets) // len(photos)) % len(own.targets)
    ]
    generator.weights_changed()
    clean = views.centre(photos, own.size)
    counted = judge.score(clean).prediction != targets
    fooled = judge.score(generator.perturb(clean, targets)).prediction == targets
    return int((fooled & counted).sum()) / max(1, int(counted.sum()))
