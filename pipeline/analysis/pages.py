"""Fill the templates in `templates/`. Every value is escaped, and every picture is part of the page."""

import base64
from collections.abc import Callable
from typing import Any

import jinja2

from pipeline.analysis.formats import cell
from schemas.manifest import Plan

_PAGES = jinja2.Environment(
    loader=jinja2.PackageLoader("pipeline.analysis"), autoescape=True, undefined=jinja2.StrictUndefined
)
_PAGES.filters["percent"] = lambda value: cell(None if value is None else float(value), percent=True) or "n/a"
_PAGES.filters["data"] = lambda content, kind: f"data:image/{kind};base64,{base64.b64encode(content).decode()}"


def render_page(template: str, /, **values: Any) -> str:
    return _PAGES.get_template(f"{template}.html.j2").render(**values)


def class_namer(plan: Plan) -> Callable[[int | None], str]:
    return lambda index: "unknown" if index is None else "another class" if index < 0 else plan.class_names[index]
