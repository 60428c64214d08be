"""The report's training curves."""

import io

from schemas.manifest import GeneratorRecord

_MOST_CURVES = 24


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
    buffer = io.BytesIO()
    figure.savefig(buffer, format="svg", metadata={"Date": None})
    return buffer.getvalue()
