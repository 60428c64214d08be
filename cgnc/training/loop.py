"""The one training loop: for every architecture, for many targets or one, on one process or several."""

import hashlib
import math
import time
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from safetensors.torch import save_file
from torch import Tensor, distributed
from torch.nn.parallel import DistributedDataParallel

from cgnc.classifiers.classifier import Classifier
from cgnc.devices import autocast, upload
from cgnc.errors import JobError
from cgnc.generators.generator import Generator
from cgnc.tensor_files import packed, unpack
from cgnc.training import views
from cgnc.training.dealing import Dealer
from cgnc.training.losses import LOSSES, Loss
from cgnc.training.masks import patch_mask, patch_side
from cgnc.training.recipe import Budget, Recipe

REPORT_SECONDS = 1.0
MOST_CURVE_POINTS = 20
_EVALUATION_SHARE = 0.02
"""Held-out scoring takes about this share of the views."""


class Diverged(JobError):
    pass


@dataclass
class State:
    step: int = 0
    seconds: float = 0.0
    step_seconds: float = 0.0
    """The part of `seconds` that was not spent waiting for photos, scoring or saving. A GPU's work may spill over."""
    progress: float = 0.0
    """Through the budget, from 0 to 1."""
    handover: float | None = None
    """The progress at which the second recipe took over."""
    loss: float | None = None
    held_out: float | None = None
    """Latest targeted success of the held-out photos, on the first surrogate."""
    history: list[dict[str, float | None]] = field(default_factory=list)
    data: Any = None
    """The caller's place in its stream of photos, which checkpoints keep."""


class Training:
    """Trains `generator` in place, on the surrogates' device.

    With `workers` above 1, each rank of the default process group passes its own `rows` of every global batch.
    `later` gets the budget that is left when the schedule of `recipe` ends. It keeps the batch, views, loss and betas.

        surrogate = Classifier("resnet50.tv_in1k").tuned(low_precision=True)
        training = Training(generator, [surrogate], PRESETS["fast"].train, Budget(steps=500))
        for state in training.run(batches):
            print(state.progress, state.loss)
    """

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
        self.generator, self.surrogates, self.recipe, self.budget = generator, surrogates, recipe, budget
        self.seed, self.rank, self.workers = seed, rank, workers
        self.rows = slice(recipe.batch * rank // workers, recipe.batch * (rank + 1) // workers)
        self.device = surrogates[0].device
        self.network = generator.to(self.device).network.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
        # Each rank keeps its own BatchNorm statistics.
        self._parallel = DistributedDataParallel(self.network, broadcast_buffers=False) if workers > 1 else None
        self.loss = loss or LOSSES[recipe.loss]
        self.targets = torch.tensor(generator.description.targets)
        groups = self._parameter_groups(recipe)
        self.optimiser = torch.optim.AdamW(groups, betas=recipe.betas, weight_decay=0, fused=True)
        self.later = later and recipe.followed_by(later)
        self.dealer = Dealer(len(self.targets), recipe.batch, recipe.balance, self._seed, self.device)
        self.state = State()

    def run(self, batches: Iterator[tuple[Tensor, Any]], held_out: Tensor | None = None) -> Iterator[State]:
        """Take uint8 photos, each batch with the stream's place after it, until the budget is spent.

        Yields about once a second and at the end, always with finite weights, so that the caller may checkpoint.
        """
        state = self.state
        started = time.monotonic() - state.seconds
        reported, losses = state.seconds, []
        while state.progress < 1:
            photos, state.data = next(batches)
            began = time.perf_counter()
            losses.append(self._step(photos))
            state.step_seconds += time.perf_counter() - began
            state.step, state.seconds = state.step + 1, self._shared_clock(time.monotonic() - started)
            state.progress = self.budget.progress(state.step, state.seconds)
            if self.later and state.handover is None and state.progress < 1 <= self._scheduled()[1]:
                state.handover = state.progress
                self.optimiser.state.clear()  # The second recipe's gradients are of another size.
            scoring = self._scoring_is_due(held_out)
            if scoring or state.seconds - reported >= REPORT_SECONDS:
                # The only place where the host waits for a GPU.
                state.loss = torch.stack(losses).mean().item()
                if not math.isfinite(state.loss + sum(p.detach().sum() for p in self.network.parameters())):
                    raise Diverged(f"The loss or the weights stopped being finite by step {state.step}.")
                reported, losses = state.seconds, []
                if scoring:
                    self._record(held_out)
                yield state
        self.network.eval()
        self.generator.description = replace(self.generator.description, history=state.history)
        self.generator.weights_changed()

    def checkpoint(self, path: Path) -> None:
        """To a file, since as bytes it would be held twice more, and it is three times the generator's size."""
        tensors = {f"network.{name}": tensor for name, tensor in self.network.state_dict().items()}
        tensors |= {"dealer.cards": self.dealer.cards, "dealer.tally": self.dealer.tally}
        for number, moments in self.optimiser.state_dict()["state"].items():
            tensors |= {f"optimiser.{number}.{name}": tensor for name, tensor in moments.items()}
        plain, about = packed(tensors, asdict(self.state))
        save_file(plain, path, about)

    def resume(self, checkpoint: Path, name: str) -> None:
        tensors, state = unpack(checkpoint, name)
        parameters = [parameter for group in self.optimiser.param_groups for parameter in group["params"]]
        moments: dict[int, dict[str, Tensor]] = {}
        for key in [key for key in tensors if key.startswith("optimiser.")]:
            _, number, kind = key.split(".")
            stored = tensors.pop(key)
            # The fused optimiser walks raw memory, so a moment needs its parameter's layout.
            laid_out = torch.empty_like(stored if kind == "step" else parameters[int(number)]).copy_(stored)
            moments.setdefault(int(number), {})[kind] = laid_out
        self.dealer.cards, self.dealer.tally = tensors.pop("dealer.cards"), tensors.pop("dealer.tally").to(self.device)
        self.network.load_state_dict({key.removeprefix("network."): tensor for key, tensor in tensors.items()})
        self.optimiser.load_state_dict(self.optimiser.state_dict() | {"state": moments})
        self.state = State(**state)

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

    def _step(self, photos: Tensor) -> Tensor:
        (recipe, progress), own = self._scheduled(), self.generator.description
        for group, full in zip(self.optimiser.param_groups, self._parameter_groups(recipe)):
            group |= full | {"lr": full["lr"] * recipe.rate_at(progress)}
        difficulty = recipe.difficulty_at(progress, self.views_seen / len(self.targets))
        slots = self.dealer.slots(self.state.step)[self.rows]
        targets = upload(self.targets[slots], self.device)
        self.network.train()
        surrogates = recipe.surrogates_at(self.surrogates, self.state.step)
        total, counted = torch.zeros((), device=self.device), torch.zeros_like(self.dealer.tally)
        # Every draw follows from the step, so that a resumed run is the unbroken one. Dropout uses torch's own stream.
        with torch.random.fork_rng([self.device] if self.device.type == "cuda" else []):
            torch.manual_seed(self._seed("step", self.state.step, self.rank))
            zoom = self._seed("zoom", self.state.step) / 2**56
            whole = not all(surrogate.takes_window(recipe.window) for surrogate in surrogates)
            for view in views.draw(upload(photos, self.device) / 255, own.size, recipe, difficulty, whole, zoom):
                with autocast(self.device):
                    delta = (self._parallel or self.network)(view.images, slots) * (
                        max(own.eps, recipe.least_eps) / 255
                    )
                if recipe.mask_ratio:
                    mask = patch_mask(
                        len(delta), delta.shape[2], delta.shape[3], recipe.mask_ratio, patch_side(own.size)
                    )
                    delta = delta * upload(mask, self.device)
                adversarial = (view.images + delta).clamp(0, 1)
                if recipe.ensemble == "in-turn":
                    adversarial.register_hook(self._evened)
                logits = [view.logits(adversarial, one, recipe.softness) for one in surrogates]
                loss = torch.stack([self.loss(one, targets) for one in logits]).mean(0).sum() / recipe.batch
                counted += self.dealer.counted(slots, logits[0].argmax(1) == targets)
                # One view at a time, so that only one view's activations are held.
                # DistributedDataParallel takes the mean of the ranks' gradients, and their sum is wanted.
                (loss * self.workers).backward()
                total += loss.detach()
        if self.workers > 1:
            distributed.all_reduce(total)
            distributed.all_reduce(counted)
        self.dealer.note(self.state.step, counted)
        self.optimiser.step()
        self.optimiser.zero_grad()
        return total

    def _evened(self, gradient: Tensor) -> Tensor:
        """Each view's gradient at one length. A transformer's can be many times a CNN's, and would drown it."""
        return F.normalize(gradient, dim=(1, 2, 3), eps=1e-30) * self.workers

    def _seed(self, *parts: object) -> int:
        return int.from_bytes(hashlib.sha256(repr((self.seed, *parts)).encode()).digest()[:7])

    def _shared_clock(self, seconds: float) -> float:
        """Under a budget of time, all ranks go by rank 0's clock, since ranks that stop at different steps hang."""
        if self.workers == 1 or self.budget.steps:
            return seconds
        shared = torch.tensor(seconds, dtype=torch.float64, device=self.device)
        distributed.broadcast(shared, 0)
        return shared.item()

    @property
    def views_seen(self) -> int:
        return self.state.step * self.recipe.batch * len(self.recipe.views)

    def _scoring_is_due(self, held_out: Tensor | None) -> bool:
        last = self.state.history[-1] if self.state.history else {}
        cost = 0 if held_out is None else 3 * len(held_out)
        return self.state.progress >= 1 or (
            self.state.progress - (last.get("progress") or 0) >= 1 / MOST_CURVE_POINTS
            and (self.views_seen - (last.get("views") or 0)) * _EVALUATION_SHARE >= cost
        )

    def _record(self, held_out: Tensor | None) -> None:
        state = self.state
        self.network.store_derived()
        if held_out is not None and self.rank == 0:
            state.held_out = success(self.generator, held_out, self.surrogates[0])
        point = {
            "step": state.step,
            "views": self.views_seen,
            "seconds": round(state.seconds, 1),
            "step_seconds": round(state.step_seconds, 1),
            "progress": state.progress,
        }
        if self.dealer.has_judged(state.step):
            standing, slot = self.dealer.standing().min(0)
            point |= {"weakest": int(self.targets[slot]), "weakest_standing": round(float(standing), 3)}
        state.history.append(point | {"loss": state.loss, "held_out": state.held_out})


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
