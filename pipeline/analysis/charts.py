"""The charts of the pages, as SVG."""

import io
from typing import Any

from schemas.manifest import GeneratorRecord

_MOST_CURVES = 24
_ATTACKS = {"white-box": ("#e07b39", "s--"), "transfer": ("#1f4e8c", "o-"), "noise": ("#8a8f99", "^:")}


def training_curves(generators: list[GeneratorRecord]) -> bytes | None:
    """An SVG of loss and held-out success against views. None if no generator has a history."""
    trained = sorted((one for one in generators if one.history), key=lambda one: one.kind)[:_MOST_CURVES]
    if not trained:
        return None
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 3), layout="constrained")
    panels = {"held_out": "Held-out success on the surrogate, %", "loss": "Training loss"}
    for axes, (column, title) in zip(figure.subplots(1, 2), panels.items()):
        ends = {one.hash: one.history[-1]["views"] or 0 for one in trained}
        for one in trained:
            # A fine-tuned generator's curve goes on from where its parent's ends.
            start, scale = ends.get(one.parent or "", 0), 100 if column == "held_out" else 1
            points = [
                (start + (p["views"] or 0), scale * value) for p in one.history if (value := p[column]) is not None
            ]
            colour, width = ("#1f4e8c", 2.0) if one.kind == "base" else ("#e07b39", 1.0)
            label = "multi-target" if one.kind == "base" else "per class (MFT)"
            axes.plot(*zip(*points) if points else ([], []), ".-", color=colour, lw=width, markersize=3, label=label)
        axes.set_title(title, loc="left", fontsize=10)
        axes.set_xlabel("surrogate views")
        axes.spines[["top", "right"]].set_visible(False)
    handles, labels = axes.get_legend_handles_labels()
    legend = dict(zip(labels, handles))
    axes.legend(list(legend.values()), list(legend), frameon=False)
    return _svg(figure)


def against_eps(rows: list[dict[str, Any]], column: str, title: str) -> bytes:
    """One line for each attack of an audit. Success gets its interval as a band."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(4.4, 3.1), layout="constrained")
    axes = figure.subplots()
    for attack, (colour, style) in _ATTACKS.items():
        if own := [row for row in rows if row["attack"] == attack and row[column] is not None]:
            bounds = [row["eps"] for row in own]
            axes.plot(bounds, [100 * row[column] for row in own], style, color=colour, label=attack, clip_on=False)
            if column == "success":
                low, high = ([100 * row[end] for row in own] for end in ("low", "high"))
                axes.fill_between(bounds, low, high, color=colour, alpha=0.15, linewidth=0)
    if column == "accuracy":
        axes.axhline(100 * rows[0]["clean_accuracy"], color="black", linewidth=0.8, label="clean")
    ticks = sorted({row["eps"] for row in rows})
    axes.set_xscale("log", base=2)
    axes.set_xticks(ticks, map(str, ticks))
    axes.minorticks_off()
    axes.set(xlabel="eps", ylim=(0, 100))
    axes.set_title(title, loc="left", fontsize=10, pad=10)
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside lower center", ncols=4, frameon=False, fontsize=9, columnspacing=1)
    return _svg(figure)


def _svg(figure: Any) -> bytes:
    buffer = io.BytesIO()
    figure.savefig(buffer, format="svg", metadata={"Date": None})
    return buffer.getvalue()
