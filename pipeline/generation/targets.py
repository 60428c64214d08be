"""Which targets each source gets."""

import random


def draw_targets(targets: list[int], wanted: int | None, label: int | None, seed: str, position: int) -> list[int]:
    """The targets of the image at `position` in the shard that `seed` names. Its own label is never one.

    Neighbouring images are dealt from one shuffled deck, so that targets stay balanced. Each deck is shuffled anew,
    since shards sorted by class would otherwise tie targets to labels, which poisons a classifier trained on them.
    """
    if wanted is None or wanted >= len(targets):
        return [target for target in targets if target != label]
    deal, hand = divmod(position, len(targets) // wanted)
    deck = random.Random(f"{seed} {deal}").sample(targets, len(targets))
    start = hand * wanted
    return sorted([target for target in deck[start:] + deck[:start] if target != label][:wanted])
