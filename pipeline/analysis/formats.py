"""An Arrow table as text: for a terminal, a spreadsheet, a program, a README or a paper."""

import csv
import io
import json
import math
from collections.abc import Collection
from typing import Any

import pyarrow as pa
from rich.cells import cell_len

from pipeline import escaping

RATES = frozenset(
    ["success", "low", "high", "top5", "fooling", "clean_accuracy", "first_success", "second_success", "difference"]
)
"""The columns of `stats` that people read as percentages."""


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
    right = [pa.types.is_integer(kind) or pa.types.is_floating(kind) for kind in table.schema.types]
    widths = [max(3, *map(cell_len, column)) for column in zip(header, *body)]

    def line(cells: list[str], between: str) -> str:
        gaps = (" " * (width - cell_len(text)) for text, width in zip(cells, widths))
        return between.join(gap + text if flush else text + gap for text, gap, flush in zip(cells, gaps, right))

    if format == "table":
        return "\n".join(line(cells, "  ").rstrip() for cells in [header, ["-" * width for width in widths], *body])
    if format == "markdown":
        rule = ["-" * (width - 1) + (":" if flush else "-") for width, flush in zip(widths, right)]
        return "\n".join(f"| {line(cells, ' | ')} |" for cells in [header, rule, *body])
    head, *lines = (line(cells, " & ") + r" \\" for cells in [header, *body])
    begin = r"\begin{tabular}{" + "".join("r" if flush else "l" for flush in right) + "}"
    return "\n".join([begin, r"\hline", head, r"\hline", *lines, r"\hline", r"\end{tabular}"])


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
