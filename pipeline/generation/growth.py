"""What a command adds to a dataset: generators, bounds and targets, or a larger share of sources to score.

A dataset has every attack on every source. A stored file never changes, so each addition gets files of its own.
"""

import itertools
from collections import defaultdict

from cgnc.errors import InputError
from pipeline.dataset.layout import Dataset
from pipeline.io.claims import require_same
from schemas.manifest import FORMAT, Part, Plan, Scoring

_Attack = tuple[str, int, int]
"""A generator's name, an eps and a target."""


def _attacks(*parts: Part) -> list[_Attack]:
    return [(name, eps, target) for part in parts for name, eps, targets in part for target in targets]


def grown(stored: Plan, wanted: Plan) -> Plan:
    """`stored`, with new parts for what `wanted` has beyond it."""
    parts = stored.all_parts()
    known = set(_attacks(*parts))
    if not (new := [attack for attack in _attacks(*wanted.all_parts()) if attack not in known]):
        return stored
    records, additions = (
        {(one.name, one.eps): one for one in stored.generators},
        {one.name: one.addition for one in stored.generators},
    )
    for one in wanted.generators:
        before = records.get((one.name, one.eps))
        targets = list(dict.fromkeys([*(before.targets if before else ()), *one.targets]))
        addition = additions.get(one.name, 1 + max(additions.values()))
        records[one.name, one.eps] = one.model_copy(update={"targets": targets, "addition": addition})
    # The units were cut for the first part, so larger parts would make larger files than were asked for.
    for own in itertools.batched(new, max(len(_attacks(parts[0])), 8)):
        by_generator = itertools.groupby(own, lambda attack: attack[:2])
        parts = [*parts, [(name, eps, [one[2] for one in attacks]) for (name, eps), attacks in by_generator]]
    settings = {key: value for key, value in stored.settings.items() if key != "generators"}
    plan = Plan(
        format=FORMAT, settings=settings, class_names=stored.class_names, generators=[*records.values()], parts=parts
    )
    if plan.draws_targets() and plan.targets() != stored.targets():
        raise InputError(
            "This dataset drew each photo's targets with --targets-per-image, and further targets would change that "
            "draw. Use another --out for them."
        )
    return plan


def require_same_attacks(out: str, stored: Plan, wanted: Plan) -> None:
    before, now = (
        {f"{one.name} at eps {one.eps}": sorted(one.targets) for one in plan.generators} for plan in (stored, wanted)
    )
    require_same(out, before, now, "attacks")


def parts_asked_for(plan: Plan, wanted: Plan) -> list[int]:
    """The parts of `plan` that have some of `wanted`. Where targets are drawn, the first part holds that draw."""
    attacks = set(_attacks(*wanted.all_parts()))
    own = [number for number, part in enumerate(plan.all_parts()) if not attacks.isdisjoint(_attacks(part))]
    return sorted({0, *own}) if plan.draws_targets() else own


def require_generators(plan: Plan, parts: set[int], given: set[str]) -> None:
    if missing := sorted({name for number in parts for name, _, _ in plan.all_parts()[number]} - given):
        raise InputError(
            f"The samples that are left to make share their files with those of {missing[0]}"
            f"{f' and {len(missing) - 1} more' * (len(missing) > 1)}. Give that --generator too."
        )


def scorings_for(dataset: Dataset, victims: list[str], defences: list[str], share: float | None) -> list[Scoring]:
    """The stored ranges of each victim and defence, and one more where `share` reaches past them."""
    stored: dict[tuple[str, str], list[Scoring]] = defaultdict(list)
    for one in dataset.scored():
        stored[one.victim, one.defence].append(one)
    usual = max((own[-1].high for own in stored.values()), default=1)
    scorings = []
    for pair in itertools.product(victims, defences):
        low = stored[pair][-1].high if stored[pair] else 0
        high = round(share or low or usual, 12)
        scorings += stored[pair] + [Scoring(*pair, low, high)] * (high > low)
    return scorings
