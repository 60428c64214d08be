"""An audit's findings about one model, in a few plain sentences."""

from pipeline.analysis.findings import Findings, Row
from pipeline.analysis.headline import WEAK_BELOW

_FAILS_FROM = 0.05
"""A model starts to fail where this share of samples reach their target, clearly more often than under noise."""
_ACCURACY_LOSS = 0.1
"""Or where the attack costs it this much more accuracy than noise does."""
_WEAKEST = 3


def verdict(found: Findings) -> list[str]:
    parts = (_transfer, _white_box, _weakest_targets, _vanishing, _attacker, _untested)
    return [sentence for part in parts if (sentence := part(found))]


def _transfer(found: Findings) -> str:
    rows = found.of("transfer")
    if not rows:
        return "The audit is inconclusive: the model took every photo for its target before any attack."
    if found.is_inconclusive:
        cause = (
            "nothing shows that the generator fools even its own surrogate"
            if found.strength is None
            else f"the generator reaches its target on only {found.strength:.0%} of photos on its own surrogate"
        )
        return (
            f"The audit is inconclusive: {cause}, so its {rows[-1]['success']:.0%} on this model shows nothing. "
            "Train it for longer, or give another --generator."
        )
    noise = {row["eps"]: row for row in found.of("noise")}
    first = next((row for row in rows if _fails(row, noise.get(row["eps"]))), None)
    if first is None:
        text = (
            f"The transfer attack did not make it fail up to eps {rows[-1]['eps']}, where {_outcome(found, rows[-1])}. "
            "That does not show that it is robust: a stronger attack may succeed."
        )
    elif first is rows[0]:
        text = f"It already fails at eps {first['eps']}, the smallest that was tried: {_outcome(found, first)}."
    else:
        text = f"It starts to fail at eps {first['eps']}: {_outcome(found, first)}."
    if first and first is not rows[-1]:
        text += f" At eps {rows[-1]['eps']}, {_outcome(found, rows[-1])}."
    held = [row["eps"] for row in rows if not first or row["eps"] < first["eps"]]
    if weak := [eps for eps in held if found.on_surrogate.get(eps, 1) < WEAK_BELOW]:
        text += f" Up to eps {max(weak)} the generator is weak on its own surrogate too, so that is inconclusive."
    return text


def _fails(row: Row, noise: Row | None) -> bool:
    floor = noise or {"success": 0, "accuracy": row["clean_accuracy"]}
    is_hit = row["success"] >= _FAILS_FROM and row["low"] > floor["success"]
    return is_hit or (row["accuracy"] is not None and floor["accuracy"] - row["accuracy"] >= _ACCURACY_LOSS)


def _outcome(found: Findings, row: Row) -> str:
    verb = "make it detect the attacker's target" if found.victim.is_detector else "are taken for the attacker's target"
    text = f"{row['success']:.0%} of samples {verb} ({row['low']:.0%} to {row['high']:.0%})"
    if row["accuracy"] is None:
        return text
    return f"{text}, and its accuracy goes from {row['clean_accuracy']:.0%} to {row['accuracy']:.0%}"


def _white_box(found: Findings) -> str:
    rows = found.of("white-box")
    if not any(row["attack"] == "white-box" for row in found.rows):
        return "It gives no gradients, so there was no white-box attack. Someone who has its file may do far better."
    if not rows:
        return ""
    row = next((row for row in rows if row["success"] >= 0.5), max(rows, key=lambda row: row["success"]))
    count = f"{round(row['success'] * row['samples'])} of {row['samples']} photos"
    text = f"An attacker who has its weights reaches the target on {count} at eps {row['eps']}."
    if any(one["low"] > rows[-1]["high"] for one in found.of("transfer")):
        text += " That is less than the transfer attack does, so its gradients mislead, and this is no ceiling."
    return text


def _weakest_targets(found: Findings) -> str:
    named = [f"{row['target_name']} ({row['success']:.0%})" for row in found.targets[:_WEAKEST] if row["success"]]
    return f"Its weakest targets at eps {found.targets[0]['eps']}: {', '.join(named)}." if named else ""


def _vanishing(found: Findings) -> str:
    rows, noise = found.of("transfer"), found.of("noise")
    if not rows or not noise or None in (rows[-1].get("vanished"), noise[-1].get("vanished")):
        return ""
    return (
        f"At eps {rows[-1]['eps']}, {rows[-1]['vanished']:.0%} of its detections in the clean photos vanish, "
        f"against {noise[-1]['vanished']:.0%} under noise."
    )


def _attacker(found: Findings) -> str:
    learnt = f"The generator learnt from {', '.join(found.surrogates) or 'models that it does not name'}"
    if found.is_black_box:
        return f"{learnt}, and never saw this model, so the attack was black-box."
    return f"{learnt}. That includes this model, so the attack was not black-box, and an outsider may do less."


def _untested(found: Findings) -> str:
    rows, others = found.of("transfer"), found.classes - len(found.targets)
    gaps = [
        *["accuracy, since no photo has a label"]
        * any(r["accuracy"] is None and not found.victim.is_detector for r in rows),
        *[f"the other {others} targets"] * (others > 0 and not found.victim.is_detector),
        *["other targets"] * found.victim.is_detector,
        f"changes above eps {max(row['eps'] for row in found.rows)}",
        "attacks that query the model",
        "patches and other visible or physical changes",
    ]
    return f"Not tested: {'; '.join(gaps)}. The figures rest on {found.photos:,} photos."
