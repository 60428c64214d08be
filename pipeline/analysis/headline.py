"""The figures that people read first: each victim's own, with what would make them misleading."""

from typing import Any, NamedTuple

from pipeline.analysis.formats import undefended
from pipeline.analysis.stats import stats_table
from pipeline.dataset.layout import Dataset
from schemas.configs import StatsConfig

WEAK_BELOW = 0.2
"""A generator that fools its own surrogate less often than this says nothing about other models."""
KINDS = {"base": "multi-target", "mft": "fine-tuned", "per-image": "per-image"}


class Headline(NamedTuple):
    rows: list[dict[str, Any]]
    """Undefended rows of `stats`, by victim, kind and eps. `attack` names the last two where there are several, and
    `inconclusive` marks a low figure that comes from a weak generator."""
    caveats: list[str]


def headline(dataset: Dataset, config: StatsConfig | None = None) -> Headline:
    """`config` gives the filters."""
    config = (config or StatsConfig()).model_copy(update={"by": ["kind", "eps", "victim"], "compare": None})
    rows = sorted(undefended(stats_table([dataset], config).to_pylist()), key=lambda row: row["is_surrogate"])
    attacks = sorted({(one.kind, one.eps, one.addition) for one in dataset.plan.generators})
    caveats, weak = [], set()
    for attack in attacks:
        kind, eps, _ = attack
        own = [one for one in dataset.plan.generators if (one.kind, one.eps, one.addition) == attack]
        white = [row for row in rows if row["is_surrogate"] and attack_of(row) == attack and row["samples"]]
        trained = [rate for one in own if one.history and (rate := one.history[-1].get("held_out")) is not None]
        rates = [row["success"] for row in white] or trained
        if rates and (rate := sum(rates) / len(rates)) < WEAK_BELOW:
            weak.add(attack)
            caveats.append(
                f"Inconclusive: at eps {eps}, the {KINDS[kind]} attack reaches its target on only {rate:.0%} of photos "
                "on its own surrogate. It is stuck, too short or too tightly bounded, so low success does not show "
                "that a victim is robust."
            )
        elif stuck := sum(rate < WEAK_BELOW for rate in trained if len(trained) > 1):
            caveats.append(
                f"{stuck} of {len(own)} {KINDS[kind]} generators were stuck in training, which lowers success."
            )
    for row in rows:
        row["attack"] = attack_title(row) if len(attacks) > 1 else ""
        row["inconclusive"] = attack_of(row) in weak and (row["success"] or 0) < WEAK_BELOW
    return Headline(rows, caveats)


def attack_of(row: dict[str, Any]) -> tuple[str, int, int]:
    return row["kind"], row["eps"], row.get("addition", 0)


def attack_title(row: dict[str, Any]) -> str:
    kind, eps, addition = attack_of(row)
    return f"{KINDS[kind]}, eps {eps}" + f", addition {addition}" * bool(addition)


def headline_text(found: Headline) -> str:
    lines = []
    for row in found.rows:
        if not row["is_surrogate"] and row["samples"]:
            name = row["victim"] + (f" ({row['attack']})" if row["attack"] else "")
            rate = "{success:.1%} ({low:.1%} to {high:.1%})".format(**row)
            lines.append(f"  {name}: {rate}{', inconclusive' * row['inconclusive']}")
    return "\n".join(["Black-box targeted success, undefended:"] * bool(lines) + lines + found.caveats)
