"""`report`: one HTML file that works offline."""

from collections import defaultdict
from contextlib import suppress
from statistics import fmean
from typing import Any

from cgnc.errors import InputError
from pipeline.analysis import gallery
from pipeline.analysis.charts import training_curves
from pipeline.analysis.formats import undefended
from pipeline.analysis.headline import attack_of, attack_title, headline
from pipeline.analysis.pages import class_namer, render_page
from pipeline.analysis.sql import query_table
from pipeline.analysis.stats import stats_table
from pipeline.dataset.layout import Dataset
from pipeline.io import folders, storage
from pipeline.io.options import configure
from schemas.configs import ReportConfig, StatsConfig

_MOST_TARGETS = 40


def report(dataset: storage.Location, out: storage.Location | None = None, **options: Any) -> str:
    """Write the page, by default as report.html in the dataset's folder, and return where it is."""
    opened = Dataset.open(dataset)
    out = configure(ReportConfig, options | {"out": out}).out
    url = storage.absolute(out) if out else storage.join(opened.url, folders.REPORT)
    if not url.lower().endswith((".html", ".htm")):
        raise InputError(f"--out names the page, and must end in .html, not {storage.redacted(url)}.")
    plan = opened.plan

    def rows(**options: Any) -> list[dict[str, Any]]:
        return stats_table([opened], StatsConfig(**options)).to_pylist()

    summary = headline(opened)
    by_defence = rows(by="victim,defence,kind,eps")
    kinds = {generator.kind for generator in plan.generators}
    # With two additions of one kind, a pair's side would be the mean of both.
    paired, is_one_pair = [], len({(one.kind, one.addition) for one in plan.generators}) == len(kinds)
    with suppress(InputError):  # The two kinds may share no target.
        paired = undefended(rows(by="victim", compare="kind")) if {"base", "mft"} <= kinds and is_one_pair else []
    examples = gallery.examples(opened)
    totals = "count(*) AS samples, max(linf) AS linf, avg(psnr) FILTER (isfinite(psnr)) AS psnr"
    counts = "(SELECT count(*) FROM sources) AS sources, (SELECT count(*) FROM skipped) AS skipped"
    page = render_page(
        "report",
        plan=plan,
        name=class_namer(plan),
        totals=query_table(opened, f"SELECT {totals}, {counts} FROM samples").to_pylist()[0],
        surrogates=sorted({name for generator in plan.generators for name in generator.surrogates}),
        gaps=opened.warn_if_incomplete(),
        caveats=summary.caveats,
        by_victim=summary.rows,
        heat=_grids(undefended(rows(by="victim,target,kind,eps")), "target"),
        defences=_grids(by_defence, "defence") if any(row["defence"] != "none" for row in by_defence) else None,
        paired=sorted(
            (row for row in paired if (row["first"], row["second"]) == ("base", "mft")),
            key=lambda row: row["is_surrogate"],
        ),
        curves=training_curves(plan.distinct_generators()),
        ssim=fmean(example.ssim() for example in examples) if examples else None,
        ssim_samples=len(examples),
        examples=gallery.shown(examples),
        victims=opened.victims(),
    )
    storage.publish(url, page.encode())
    return storage.redacted(url)


def _grids(rows: list[dict[str, Any]], key: str) -> dict[str, dict[str, Any]]:
    """One grid for each attack, by its title."""
    groups = defaultdict(list)
    for row in sorted((row for row in rows if row["samples"]), key=attack_of):
        groups[attack_title(row)].append(row)
    return {title: _grid(own, key) for title, own in groups.items()}


def _grid(rows: list[dict[str, Any]], key: str) -> dict[str, Any]:
    """Values of `key` against victims, strongest first. Of many, the strongest and the weakest are kept."""
    cells: dict[Any, dict[tuple[bool, str], Any]] = defaultdict(dict)
    for row in rows:
        cells[row[key]][row["is_surrogate"], row["victim"]] = row

    def strength(value: Any) -> float:
        return fmean([row["success"] for (white, _), row in cells[value].items() if not white] or [0])

    order = sorted(cells, key=strength, reverse=True)
    kept = order if len(order) <= _MOST_TARGETS else order[: _MOST_TARGETS // 2] + order[-_MOST_TARGETS // 2 :]
    victims = sorted({victim for own in cells.values() for victim in own})
    return {"victims": victims, "rows": {value: cells[value] for value in kept}, "left_out": len(order) - len(kept)}
