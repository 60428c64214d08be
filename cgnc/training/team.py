"""Fine-tune several classes side by side, so that a surrogate's pass has enough images to fill a GPU."""

from collections.abc import Sequence
from dataclasses import replace

from torch import Tensor, nn

from cgnc.training.loop import Training
from cgnc.training.recipe import Budget
from cgnc.training.steps import Loop


class Team(Loop):
    """`members` are at the same step of one recipe, with one seed and one target each.

    Each learns what it would alone, and keeps a state of its own to checkpoint. Each is charged its share of the time.
    """

    def __init__(self, members: Sequence[Training]) -> None:
        first, count = members[0], len(members)
        budget = first.budget if first.budget.steps else Budget(seconds=count * (first.budget.seconds or 0))
        super().__init__(first.batch, budget, first.device, first.seed, rank=0, workers=1)
        self.members, self.network = members, nn.ModuleList(one.network for one in members)
        own = first.state
        self.state = replace(own, seconds=own.seconds * count, step_seconds=own.step_seconds * count)

    def step(self, photos: Tensor) -> Tensor:
        self._losses = self.members[0].step_together(self.members, photos)
        return self._losses.mean()

    def remarks(self) -> str:
        return f", with {len(self.members)} classes at once"

    def _after_step(self) -> None:
        state, count = self.state, len(self.members)
        for own in (one.state for one in self.members):
            own.step, own.progress = state.step, state.progress
            own.seconds, own.step_seconds = state.seconds / count, state.step_seconds / count

    def _record(self, held_out: Tensor | None) -> None:
        """The team's own curve is the first member's, since they share that list."""
        for one, loss in zip(self.members, self._losses.tolist()):
            one.state.loss = loss
            one._record(held_out)

    def _finish(self) -> None:
        for one in self.members:
            one.network.eval()
            one._finish()
