"""Which class each view of a batch is for. Classes that lag behind the others get more of the views."""

from collections.abc import Callable

import torch
from torch import Tensor

from cgnc.devices import upload

_LAGGING_BELOW = 2 / 3
"""A class lags when its success is under this share of the mean."""
_ROUND_VIEWS = 100
"""A round gives each class about so many views. Shares change only between rounds."""
_KEPT = 0.6
"""How much of its weight a round's result keeps in the next."""
_USUAL_CARDS, _MOST_CARDS = 2, 6
_SMOOTHING = 0.05
"""Added to each success, so that the ratio of two that are both near zero means nothing."""


def lagging_class(point: dict[str, float | None]) -> int | None:
    """The class that lags at this point of a training curve, if one does."""
    return int(point["weakest"] or 0) if (point.get("weakest_standing") or 1) < _LAGGING_BELOW else None


class Dealer:
    """Deals from shuffled decks. In the first round, and without `balance`, a deck has each class once."""

    def __init__(self, classes: int, batch: int, balance: bool, seed: Callable[..., int], device: torch.device) -> None:
        self.batch, self.balance, self.seed = batch, balance and classes > 1, seed
        self.round_steps = -(-_ROUND_VIEWS * classes // batch)
        self.cards = torch.ones(classes, dtype=torch.long)
        """How often each class is in a deck."""
        self.tally = torch.zeros(2, classes, device=device)
        """For each class, its recent successes and views."""

    def slots(self, step: int) -> Tensor:
        """Those of the whole batch."""
        number, place = divmod(step, self.round_steps) if self.balance else (0, step)
        deck, first = torch.repeat_interleave(self.cards), place * self.batch
        decks = range(first // len(deck), (first + self.batch - 1) // len(deck) + 1)
        draws = (torch.Generator().manual_seed(self.seed("deck", one, *[number] * bool(number))) for one in decks)
        dealt = torch.cat([deck[torch.randperm(len(deck), generator=draw)] for draw in draws])
        return dealt[first % len(deck) :][: self.batch]

    def counted(self, slots: Tensor, hits: Tensor) -> Tensor:
        """Some views as an addition to `tally`."""
        both = torch.stack([hits.float(), torch.ones_like(hits, dtype=torch.float32)])
        return torch.zeros_like(self.tally).index_add_(1, upload(slots, hits.device), both)

    def note(self, step: int, counted: Tensor) -> None:
        """Take in the results of a whole batch."""
        self.tally += counted
        if self.balance and (step + 1) % self.round_steps == 0:
            self.cards = (_USUAL_CARDS / self.standing().square()).round().clamp(1, _MOST_CARDS).long()
            self.tally *= _KEPT

    def standing(self) -> Tensor:
        """Each class's recent success on the surrogates, as a share of the mean."""
        hits, views = self.tally.cpu()
        success = hits / views.clamp(min=1) + _SMOOTHING
        return success / success.mean()

    def has_judged(self, step: int) -> bool:
        """Whether every class has had enough views for its standing to mean something."""
        return len(self.cards) > 1 and step >= self.round_steps
