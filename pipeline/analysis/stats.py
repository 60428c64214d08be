"""`stats`: success rates and paired differences, with intervals that respect that samples share sources.

The source is the independent draw, so every figure is first summed per source. A source lies in one unit only, so
the files are read a few units at a time, and memory does not grow with the dataset.
"""

import itertools
import math
import os
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

import duckdb
import pyarrow as pa
from scipy.special import stdtrit

from cgnc.errors import InputError
from pipeline.analysis.sql import connect, scan
from pipeline.dataset.layout import Dataset
from pipeline.dataset.names import unit_of, victim_id
from pipeline.io import storage
from pipeline.io.console import say
from pipeline.io.options import configure
from schemas.configs import StatsConfig

KEYS = ("dataset", "victim", "target", "generator", "kind", "surrogate", "defence", "eps", "label", "addition")
Z = 1.959964
_FILES_AT_ONCE = 256
_COUNTED = ("success", "target_rank", "adv_pred", "clean_pred", "label", "target", "counts")

Datasets = storage.Location | Iterable[storage.Location]


def stats(datasets: Datasets, **options: Any) -> pa.Table:
    """One row per group. Rates are fractions. docs/queries.md defines the columns and their denominators.

    Groups are always split by `is_surrogate` too, and by dataset, addition, eps and defence where there are several,
    so that no mean mixes white-box with black-box rows, one bound with another, or defended with undefended rows.
    """
    config = configure(StatsConfig, options)
    opened = [Dataset.open(one) for one in ([datasets] if isinstance(datasets, str | os.PathLike) else datasets)]
    if not opened:
        raise InputError("No dataset was given.")
    for dataset in opened:
        dataset.warn_if_incomplete()
    return stats_table(opened, config)


def stats_table(opened: list[Dataset], config: StatsConfig) -> pa.Table:
    keys = _keys(config, opened)
    if (config.compare or {"target", "label"} & set(keys)) and len({tuple(d.plan.class_names) for d in opened}) > 1:
        raise InputError("These datasets have different classes, so they cannot be compared by target or label.")
    with connect(*opened, bounded=True) as database:
        kinds = [
            {"dataset": number, "generator": one.name, "kind": one.kind, "addition": one.addition}
            for number, dataset in enumerate(opened)
            for one in dataset.plan.distinct_generators()
        ]
        database.register("kinds", pa.Table.from_pylist(kinds))
        rows = _paired(database, opened, config, keys) if config.compare else _rates(database, opened, config, keys)
    titles = _titles(opened)
    for row in rows:  # Until here a dataset is its place among the arguments, so that it sorts as it was given.
        for key in {"dataset", *(["first", "second"] if config.compare == "dataset" else [])} & row.keys():
            row[key] = titles[row[key]]
    if config.compare == "dataset":
        _name_unpaired(opened, titles)
    if "defence" not in (config.by or ()) and all(row["defence"] == "none" for row in rows):
        keys.remove("defence")
    return _as_table(rows, keys, config, opened)


def _keys(config: StatsConfig, datasets: list[Dataset]) -> list[str]:
    generators = [generator for dataset in datasets for generator in dataset.plan.generators]
    has_kinds = any(len({one.kind for one in dataset.plan.generators}) > 1 for dataset in datasets)
    by = config.by or ["victim", "target", *["kind"] * (has_kinds and config.compare in (None, "dataset"))]
    for key in set(by) - {*KEYS, "none"}:
        raise InputError(f"stats cannot group by {key!r}. It takes none, or any of {', '.join(KEYS)}.")
    keys = ["dataset"] * (len(datasets) > 1 and not config.compare) + by
    if config.compare:  # The two sides may differ in eps, as long as neither has several.
        has_bounds = config.compare == "dataset" and all(len({g.eps for g in d.plan.generators}) > 1 for d in datasets)
    else:
        has_bounds = len({generator.eps for generator in generators}) > 1
    # Last week's generators and this week's are two attacks.
    is_grown = any(len({one.addition for one in dataset.plan.generators}) > 1 for dataset in datasets)
    keys += ["addition"] * (is_grown and "generator" not in by and config.compare in (None, "eps"))
    keys += ["eps"] * has_bounds + ["defence", "is_surrogate"]
    return [key for key in dict.fromkeys(keys) if key not in ("none", config.compare)]


def _chunks(datasets: list[Dataset], config: StatsConfig, keys: list[str]) -> Iterator[str]:
    """SQL for the rows of a few units at a time. The rows of one source always come together."""
    names = [dataset.names("transfers") for dataset in datasets]
    # Datasets may have one source in shards of different names, so pairing them needs all rows at once.
    is_across = len(datasets) > 1 and config.compare
    groups: dict[str, list[tuple[int, str]]] = defaultdict(list)
    for number, own in enumerate(names):
        for name in own:
            groups["" if is_across else unit_of(name)].append((number, name))
    chunks: list[list[tuple[int, str]]] = [[]]
    for members in groups.values():
        if len(chunks[-1]) >= _FILES_AT_ONCE:
            chunks.append([])
        chunks[-1] += members
    condition = "clean_pred = label" if config.only_correct else "true"
    counts = "clean_pred <> target" if config.exclude_already_target else "clean_pred IS NOT NULL"
    # The ids of format 1 come from the shard's name and the key, so with such a dataset those are what is paired.
    by_name = is_across and any(shard.scope is None for dataset in datasets for shard in dataset.shards())
    join = "JOIN kinds USING (dataset, generator)" if {"kind", "addition"} & {*keys, config.compare} else ""
    has_detectors = _has_detectors(datasets)
    for chunk in chunks:
        selects = []
        for number, dataset in enumerate(datasets):
            files = scan(dataset, "transfers", own := [name for owner, name in chunk if owner == number])
            if by_name:
                files = f"""(SELECT t.* REPLACE (shard || chr(0) || key AS source_id)
                    FROM {files} t JOIN {scan(dataset, "sources")} USING (source_id))"""
            if has_detectors:
                files = _with_detections(dataset, files, own)
            selects.append(f"SELECT *, {number} AS dataset, {counts} AS counts FROM {files}")
        yield f"(SELECT * FROM ({' UNION ALL '.join(selects)}) {join} WHERE {condition})"


def _has_detectors(datasets: list[Dataset]) -> bool:
    return any(dataset.detectors for dataset in datasets)


def _with_detections(dataset: Dataset, transfers: str, names: list[str]) -> str:
    """SQL for `transfers` with two more columns. A detector names no class of a photo, so it has no accuracy."""
    if not dataset.detectors:
        return f"(SELECT *, NULL::INT AS clean_detections, NULL::INT AS vanished FROM {transfers})"
    own = [name for name in names if dataset.is_of_a_detector(name)]
    return f"""(SELECT t.* REPLACE (if(vanished IS NULL, label, NULL) AS label), clean_detections, vanished
        FROM {transfers} t LEFT JOIN {scan(dataset, "detections", own)} USING (sample_id, victim, defence))"""


def _name_unpaired(datasets: list[Dataset], titles: list[str]) -> None:
    scored = [
        {(name.split("-")[2], name.split("-")[-1]) for name in dataset.names("transfers")} for dataset in datasets
    ]
    for dataset, title, own in zip(datasets, titles, scored):
        names = {victim_id(victim.name): victim.name for victim in dataset.victims()}
        for victim, defence in sorted(pair for pair in own if sum(pair in other for other in scored) == 1):
            behind = "" if defence == "none" else f" behind {defence}"
            say(
                f"{names.get(victim, victim)}{behind} is left out: only {title} has it. evaluate adds it to the others."
            )


def _titles(datasets: list[Dataset]) -> list[str]:
    paths = [str(dataset).split("/") for dataset in datasets]
    shared = min(len(os.path.commonprefix(paths)), min(map(len, paths)) - 1)  # type: ignore[type-var]
    if len({*map(tuple, paths)}) < len(paths):
        raise InputError("The same dataset is given twice.")
    return ["/".join(path[shared:]) for path in paths]


def _summed(database: duckdb.DuckDBPyConnection, queries: Iterable[str], keys: list[str]) -> list[dict[str, Any]]:
    """Add up the chunks' sums, which are every column but `keys`."""
    grouping = ", ".join(keys)
    total: Any = None
    for query in queries:
        part = database.sql(query).to_arrow_table()
        database.register(
            "parts", part if total is None else pa.concat_tables([total, part.select(total.column_names)])
        )
        sums = ", ".join(
            f"coalesce(sum({name}), 0)::DOUBLE AS {name}" for name in part.schema.names if name not in keys
        )
        total = database.sql(f"SELECT {grouping}, {sums} FROM parts GROUP BY ALL ORDER BY {grouping}").to_arrow_table()
    return total.to_pylist()


def _moments(n: str, s: str) -> str:
    terms = {"sources": "1", "n": n, "s": s, "nn": f"{n} * {n}", "ns": f"{n} * {s}", "ss": f"{s} * {s}"}
    return ", ".join(f"sum({term})::DOUBLE AS {name}" for name, term in terms.items())


def _variance(sums: dict[str, Any]) -> float:
    """The variance of the success rate, s / n, with each source's samples as one cluster."""
    mean, sources = sums["s"] / sums["n"], sums["sources"]
    spread = max(sums["ss"] - 2 * mean * sums["ns"] + mean**2 * sums["nn"], 0)
    return spread / sums["n"] ** 2 * sources / (sources - 1) if sources > 1 else 0


def _t(sums: dict[str, Any]) -> float:
    """Wider than Z, since the variance is itself estimated from the sources."""
    return float(stdtrit(sums["sources"] - 1, 0.975))


def _wilson(sums: dict[str, Any]) -> tuple[float, float]:
    """Wilson's interval, at the number of independent samples that would have the same variance."""
    p, variance = sums["s"] / sums["n"], _variance(sums)
    n = min(p * (1 - p) / variance, sums["n"]) * (Z / _t(sums)) ** 2 if variance > 1e-18 else sums["sources"]
    centre, half = p + Z**2 / (2 * n), Z * math.sqrt(p * (1 - p) / n + Z**2 / (4 * n**2))
    return max(0, min(p, (centre - half) / (1 + Z**2 / n))), min(1, max(p, (centre + half) / (1 + Z**2 / n)))


def _rates(
    database: duckdb.DuckDBPyConnection, datasets: list[Dataset], config: StatsConfig, keys: list[str]
) -> list[dict[str, Any]]:
    counts = {
        "already": "count(*) FILTER (clean_pred = target)",
        "ranked": "count(target_rank) FILTER (counts)",
        "top5": "count(*) FILTER (counts AND target_rank <= 5)",
        "fooled": "count(*) FILTER (counts AND adv_pred <> clean_pred)",
        "labelled": "count(label)",
        "correct": "count(*) FILTER (clean_pred = label)",
        "still_correct": "count(*) FILTER (adv_pred = label)",
    }
    detected = ["clean_detections", "vanished"] * _has_detectors(datasets)
    counts |= {f"all_{name}": f"coalesce(sum({name}), 0)" for name in detected}
    totals, grouping = ", ".join(f"{count}::DOUBLE AS {name}" for name, count in counts.items()), ", ".join(keys)
    # Summing per source is most of the cost, so that pass has two counts and two 64-bit keys, and no more.
    # A chunk has far too few groups and sources for two hashes to collide.
    queries = (
        f"""WITH narrow AS MATERIALIZED (
                SELECT {", ".join(dict.fromkeys([*keys, *_COUNTED, *detected]))},
                    hash({grouping}) AS own, hash(source_id) AS source
                FROM {rows}),
            per_source AS (
                SELECT own, count(*) AS n, count(*) FILTER (success) AS s FROM narrow WHERE counts GROUP BY own, source)
            SELECT * EXCLUDE own FROM (SELECT own, {_moments("n", "s")} FROM per_source GROUP BY own)
            RIGHT JOIN (SELECT own, {grouping}, {totals} FROM narrow GROUP BY ALL) USING (own)"""
        for rows in _chunks(datasets, config, keys)
    )
    # Among five classes or fewer, every target is in the top five.
    has_top5 = all(len(dataset.plan.class_names) > 5 for dataset in datasets)
    return [
        {key: sums[key] for key in keys}
        | dict(zip(("low", "high"), _wilson(sums) if sums["n"] else (None, None)))
        | {
            "samples": int(sums["n"]),
            "sources": int(sums["sources"]),
            "success": _ratio(sums["s"], sums["n"]),
            "top5": _ratio(sums["top5"], sums["ranked"]) if has_top5 else None,
            "fooling": _ratio(sums["fooled"], sums["n"]),
            "labelled": int(sums["labelled"]),
            "accuracy": _ratio(sums["still_correct"], sums["labelled"]),
            "vanished": _ratio(sums.get("all_vanished", 0), sums.get("all_clean_detections", 0)),
            "clean_accuracy": _ratio(sums["correct"], sums["labelled"]),
            "already_target": int(sums["already"]),
        }
        for sums in _summed(database, queries, keys)
    ]


def _ratio(part: float, whole: float) -> float | None:
    return part / whole if whole else None


def _paired(
    database: duckdb.DuckDBPyConnection, datasets: list[Dataset], config: StatsConfig, keys: list[str]
) -> list[dict[str, Any]]:
    """A pair is one source, target, victim and defence. It is white-box if it is so for either side."""
    plain = [key for key in keys if key != "is_surrogate"]
    pair = list(dict.fromkeys(["source_id", "target", "victim", "defence", *plain]))
    grouping = ", ".join([*keys, "first", "second"])
    matched = " AND ".join(f"a.{key} IS NOT DISTINCT FROM b.{key}" for key in pair)
    queries = (
        f"""WITH sides AS (
                SELECT {", ".join(pair)}, {config.compare} AS side,
                    bool_or(is_surrogate) AS white, avg(success::INT) AS hit
                FROM {rows} WHERE counts GROUP BY ALL),
            pairs AS (
                SELECT {", ".join(f"a.{key}" for key in pair)}, a.white OR b.white AS is_surrogate,
                    a.side AS first, b.side AS second, a.hit AS before, b.hit - a.hit AS gain
                FROM sides a JOIN sides b ON {matched} AND a.side < b.side)
            SELECT {grouping}, {_moments("n", "s")}, sum(before)::DOUBLE AS before FROM (
                SELECT {grouping}, count(*) AS n, sum(gain) AS s, sum(before) AS before
                FROM pairs GROUP BY {grouping}, source_id)
            GROUP BY {grouping}"""
        for rows in _chunks(datasets, config, keys)
    )
    found = []
    for sums in _summed(database, queries, [*keys, "first", "second"]):
        difference, before = sums["s"] / sums["n"], sums["before"] / sums["n"]
        # Sources that all agree show no spread. The rule of three bounds what they may hide.
        half = _t(sums) * math.sqrt(variance) if (variance := _variance(sums)) > 1e-18 else 3 / sums["sources"]
        found.append(
            {key: sums[key] for key in (*keys, "first", "second")}
            | {"pairs": int(sums["n"]), "sources": int(sums["sources"])}
            | {"first_success": before, "second_success": before + difference, "difference": difference}
            | {"low": max(-1, difference - half), "high": min(1, difference + half)}
        )
    if not found:
        raise InputError(
            f"No two values of {config.compare} share a source, a target and a victim, so there is nothing to pair."
        )
    return found


def _as_table(rows: list[dict[str, Any]], keys: list[str], config: StatsConfig, datasets: list[Dataset]) -> pa.Table:
    class_names, has_detectors = datasets[0].plan.class_names, _has_detectors(datasets)
    types = {
        "target": pa.int64(),
        "label": pa.int64(),
        "eps": pa.int32(),
        "addition": pa.int32(),
        "is_surrogate": pa.bool_(),
    }
    fields = []
    for key in keys:
        fields.append((key, types.get(key, pa.string())))
        if key in ("target", "label"):
            fields.append((f"{key}_name", pa.string()))
            for row in rows:
                row[f"{key}_name"] = None if row[key] is None else class_names[row[key]]
    count, rate = pa.int64(), pa.float64()
    if config.compare:
        side = types.get(config.compare, pa.string())
        fields += [("first", side), ("second", side), ("pairs", count), ("sources", count)]
        fields += zip(("first_success", "second_success", "difference", "low", "high"), itertools.repeat(rate))
    else:
        fields += [("samples", count), ("sources", count)]
        fields += zip(("success", "low", "high", "top5", "fooling"), itertools.repeat(rate))
        fields += [("labelled", count), ("clean_accuracy", rate), ("already_target", count), ("accuracy", rate)]
        fields += [("vanished", rate)] * has_detectors
    return pa.Table.from_pylist(rows, pa.schema(fields))
