"""What hardening did: the same attacks on a model before and after it."""

from typing import Any

from pipeline.analysis.pages import render_page
from pipeline.analysis.stats import stats_table
from pipeline.dataset.layout import Dataset
from schemas.configs import StatsConfig

_MEASURES = ("accuracy", "success")


def before_and_after(datasets: dict[str, dict[str, Dataset]], names: dict[str, str]) -> list[dict[str, Any]]:
    """A row for the clean photos, and one for each attack. `datasets` are by attack and stage, and `names` by stage."""
    rows: dict[str, dict[str, Any]] = {}
    for attack, stages in datasets.items():
        for stage, dataset in stages.items():
            table = stats_table([dataset], StatsConfig(by=["victim"])).to_pylist()
            (own,) = (row for row in table if row["victim"] == names[stage])
            photos = sum(dataset.rows("sources").values())
            clean = rows.setdefault("none", _empty("none", photos))
            if attack == next(iter(datasets)):
                clean[f"accuracy_{stage}"] = own["clean_accuracy"]
            row = rows.setdefault(attack, _empty(attack, photos))
            row |= {f"{measure}_{stage}": own[measure] for measure in _MEASURES}
    return list(rows.values())


def hardening_page(rows: list[dict[str, Any]], **facts: Any) -> str:
    return render_page("hardening", rows={row["attack"]: row for row in rows}, **facts)


def _empty(attack: str, photos: int) -> dict[str, Any]:
    columns = (f"{measure}_{stage}" for measure in _MEASURES for stage in ("before", "after"))
    return {"attack": attack, "photos": photos} | dict.fromkeys(columns)
