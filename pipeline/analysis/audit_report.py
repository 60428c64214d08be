"""The page of an audit."""

from pipeline.analysis import gallery
from pipeline.analysis.charts import against_eps
from pipeline.analysis.findings import Findings
from pipeline.analysis.pages import class_namer, render_page
from pipeline.analysis.verdict import verdict
from pipeline.dataset.layout import Dataset

_EXAMPLES = 6
_CHARTS = {"success": "Targeted success, %", "accuracy": "Accuracy, %", "vanished": "Clean detections that vanish, %"}


def audit_page(found: list[Findings], transfer: Dataset) -> str:
    """`transfer` is the dataset of the transfer attack, which the examples come from."""
    largest = max(one.eps for one in transfer.plan.generators)
    return render_page(
        "audit",
        models=[(one, verdict(one), _charts(one)) for one in found],
        examples=gallery.shown(gallery.examples(transfer, largest), _EXAMPLES),
        name=class_namer(transfer.plan),
        size=transfer.plan.settings["size"],
    )


def _charts(found: Findings) -> dict[str, bytes]:
    measured = [column for column in _CHARTS if any(row.get(column) is not None for row in found.rows)]
    return {_CHARTS[column]: against_eps(found.rows, column, _CHARTS[column]) for column in measured}
