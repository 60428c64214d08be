"""What any training here has in common: a budget, a curve, checkpoints, and ranks that stay in step."""

import hashlib
import math
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor, distributed, nn

from cgnc.errors import JobError
from cgnc.tensor_files import packed, unpack
from cgnc.training.recipe import Budget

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
    """The progress at which a second stage took over."""
    loss: float | None = None
    held_out: float | None = None
    """The latest score of the held-out photos."""
    history: list[dict[str, float | None]] = field(default_factory=list)


class Loop:
    """With `workers` above 1, each rank of the default process group passes its own `rows` of every global batch."""

    network: nn.Module
    optimiser: torch.optim.Optimizer

    def __init__(self, batch: int, budget: Budget, device: torch.device, seed: int, rank: int, workers: int) -> None:
        self.batch, self.budget, self.device = batch, budget, device
        self.seed, self.rank, self.workers = seed, rank, workers
        self.rows = slice(batch * rank // workers, batch * (rank + 1) // workers)
        self.state = State()
        # The clock is shared through the CPUs. Through the GPUs, each step would wait for the one before it.
        self._clock_group: Any = distributed.new_group(backend="gloo") if workers > 1 else None

    def step(self, photos: Tensor) -> Tensor:
        """Learn from one batch. Returns its loss, which is the same on all ranks."""
        raise NotImplementedError

    def _score(self, held_out: Tensor | None) -> dict[str, float | None]:
        """For a point of the curve: `held_out`, and whatever else is worth keeping."""
        raise NotImplementedError

    def remarks(self) -> str:
        """What the latest point of the curve adds to a line of progress."""
        raise NotImplementedError

    def _after_step(self) -> None:
        """The state is that of the next step now."""

    def _finish(self) -> None:
        """The budget is spent."""

    @property
    def views_seen(self) -> int:
        return self.state.step * self.batch

    def run(self, batches: Iterator[Tensor], held_out: Tensor | None = None) -> Iterator[State]:
        """Take a batch of uint8 photos for each step, until the budget is spent.

        Yields about once a second and at the end, always with finite weights, so that the caller may checkpoint.
        """
        state = self.state
        started = time.monotonic() - state.seconds
        reported, losses = state.seconds, []
        while state.progress < 1:
            photos = next(batches)
            began = time.perf_counter()
            losses.append(self.step(photos))
            state.step_seconds += time.perf_counter() - began
            state.step += 1
            state.seconds, is_due = self._shared_clock(time.monotonic() - started, reported)
            state.progress = self.budget.progress(state.step, state.seconds)
            self._after_step()
            scoring = self._scoring_is_due(held_out)
            if scoring or is_due:
                # The host waits for a GPU here.
                state.loss = torch.stack(losses).mean().item()
                if not math.isfinite(state.loss + sum(p.detach().sum() for p in self.network.parameters())):
                    raise Diverged(f"The loss or the weights stopped being finite by step {state.step}.")
                reported, losses = state.seconds, []
                if scoring:
                    self._record(held_out)
                yield state
        self.network.eval()
        self._finish()

    def checkpoint(self, path: Path) -> None:
        """To a file, since as bytes it would be held twice more, and it is three times the network's size."""
        plain, about = packed(self.tensors(), asdict(self.state))
        save_file(plain, path, about)

    def resume(self, checkpoint: Path, name: str) -> None:
        tensors, state = unpack(checkpoint, name)
        self.restore(tensors)
        self.state = State(**state)

    def tensors(self) -> dict[str, Tensor]:
        """All that a checkpoint holds, but for the state."""
        tensors = prefixed("network", self.network.state_dict())
        for number, moments in self.optimiser.state_dict()["state"].items():
            tensors |= prefixed(f"optimiser.{number}", moments)
        return tensors

    def restore(self, tensors: dict[str, Tensor]) -> None:
        parameters = [parameter for group in self.optimiser.param_groups for parameter in group["params"]]
        moments: dict[int, dict[str, Tensor]] = {}
        for key in list(own := taken("optimiser", tensors)):
            (number, kind), stored = key.split("."), own.pop(key)
            # The fused optimiser walks raw memory, so a moment needs its parameter's layout.
            laid_out = torch.empty_like(stored if kind == "step" else parameters[int(number)]).copy_(stored)
            moments.setdefault(int(number), {})[kind] = laid_out
        self.network.load_state_dict(taken("network", tensors))
        self.optimiser.load_state_dict(self.optimiser.state_dict() | {"state": moments})

    def _seed(self, *parts: object) -> int:
        return int.from_bytes(hashlib.sha256(repr((self.seed, *parts)).encode()).digest()[:7])

    def _zoom_draw(self) -> float:
        """From 0 to 1, and the same on all ranks."""
        return self._seed("zoom", self.state.step) / 2**56

    @contextmanager
    def _draws_of_the_step(self) -> Iterator[None]:
        """Every draw follows from the step, so that a resumed run is the unbroken one. Dropout uses torch's stream."""
        with self._forked_draws():
            torch.manual_seed(self._seed("step", self.state.step, self.rank))
            yield

    def _forked_draws(self, enabled: bool = True) -> AbstractContextManager[None]:
        return torch.random.fork_rng([self.device] if self.device.type == "cuda" else [], enabled)

    def _shared_clock(self, seconds: float, reported: float) -> tuple[float, bool]:
        """The time, and whether a report is due. Ranks that stop at different steps hang, so all go by rank 0's."""
        if self.workers > 1:
            shared = torch.tensor(seconds, dtype=torch.float64)
            distributed.broadcast(shared, 0, self._clock_group)
            seconds = shared.item()
        return seconds, seconds - reported >= REPORT_SECONDS

    def _scoring_is_due(self, held_out: Tensor | None) -> bool:
        last = self.state.history[-1] if self.state.history else {}
        cost = 0 if held_out is None else 3 * len(held_out)
        return self.state.progress >= 1 or (
            self.state.progress - (last.get("progress") or 0) >= 1 / MOST_CURVE_POINTS
            and (self.views_seen - (last.get("views") or 0)) * _EVALUATION_SHARE >= cost
        )

    def _record(self, held_out: Tensor | None) -> None:
        state, scores = self.state, self._score(held_out if self.rank == 0 else None)
        state.held_out = scores["held_out"]
        point = {
            "step": state.step,
            "views": self.views_seen,
            "seconds": round(state.seconds, 1),
            "step_seconds": round(state.step_seconds, 1),
            "progress": state.progress,
            "loss": state.loss,
        }
        state.history.append(point | scores)


def prefixed(prefix: str, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    return {f"{prefix}.{name}": tensor for name, tensor in tensors.items()}


def taken(prefix: str, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Move what `prefixed` added out of `tensors`."""
    return {key.removeprefix(f"{prefix}."): tensors.pop(key) for key in list(tensors) if key.startswith(f"{prefix}.")}
