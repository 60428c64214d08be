"""An Arrow table as text: for a terminal, a spreadsheet, a program, a README or a paper."""

import csv
import io
import json
import math
from collections.abc import Collection
from typing import Any

import pyarrow as pa
from tabulate import tabulate

from pipeline.io import escaping

RATES = frozenset(
    [
        "success",
        "low",
        "high",
        "top5",
        "fooling",
        "clean_accuracy",
        "accuracy",
        "vanished",
        *(f"{measure}_{stage}" for measure in ("accuracy", "success") for stage in ("before", "after")),
        "first_success",
        "second_success",
        "difference",
        "published",
    ]
)
"""The columns of `stats` and `reproduce` that people read as percentages."""


def render(table: pa.Table, format: str, percent: Collection[str] = ()) -> str:
    """`percent` names the columns of fractions that the formats for people show as percentages."""
    rows = list(zip(*(column.to_pylist() for column in table.columns)))
    if format == "json":
        finite = [[None if isinstance(v, float) and not math.isfinite(v) else v for v in row] for row in rows]
        return json.dumps(
            [dict(zip(table.column_names, row)) for row in finite], indent=1, default=str, ensure_ascii=False
        )
    if format == "csv":
        buffer = io.StringIO()
        safe = (
            [escaping.spreadsheet(v) if isinstance(v, str) else v for v in row] for row in [table.column_names, *rows]
        )
        csv.writer(buffer, lineterminator="\n").writerows(safe)
        return buffer.getvalue().removesuffix("\n")

    escape = {"table": escaping.one_line, "markdown": escaping.markdown, "latex": escaping.latex}[format]
    scaled = [name in percent for name in table.column_names]
    header = [escape(f"{name} %" if share else name) for name, share in zip(table.column_names, scaled)]
    body = [[escape(cell(value, share)) for value, share in zip(row, scaled)] for row in rows]
    is_number = [pa.types.is_integer(kind) or pa.types.is_floating(kind) for kind in table.schema.types]
    aligned = ["right" if number else "left" for number in is_number] if body else None
    style = {"table": "simple", "markdown": "pipe", "latex": "latex_raw"}[format]
    return tabulate(body, header, style, disable_numparse=True, colalign=aligned)


def cell(value: Any, percent: bool = False) -> str:
    if value is None:
        return ""
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, float):
        return f"{100 * value:.1f}" if percent else f"{value:.6g}" if abs(value) < 1e6 else f"{value:.0f}"
    return str(value)


def undefended(rows: list[dict[str, Any]]) -> list[dict[str, Any]]:
    return [row for row in rows if row.get("defence", "none") == "none"]
