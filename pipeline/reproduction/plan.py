"""From a table's name to its rows, its victims and the training that each row needs."""

import json
import tomllib
from dataclasses import dataclass, field, replace
from importlib.resources import files
from typing import Any

from cgnc import text
from cgnc.baselines.partition import partition
from cgnc.baselines.per_image import METHODS
from cgnc.classes import comparable, imagenet
from cgnc.errors import InputError, did_you_mean
from cgnc.training.recipe import PRESETS

_DATA = tomllib.loads((files("pipeline.reproduction") / "tables.toml").read_text("utf-8"))


@dataclass(frozen=True)
class Row:
    name: str
    preset: str | None = None
    method: str | None = None
    finetune: bool = False
    mask_ratio: float | None = None
    published: list[float] = field(default_factory=list)

    def groups(self, targets: tuple[int, ...]) -> list[list[int]]:
        """The targets of each generator that it trains."""
        if self.preset is None:
            return []
        if PRESETS[self.preset].single_target:
            return [[target] for target in targets]
        if self.preset == "c-gsp":
            return partition(targets, text.embed([*map(imagenet().prompt, targets)]) - text.common_direction())
        return [list(targets)]

    def steps(self, budget: float, finetuning: bool = False) -> int:
        """A share of the paper's epochs. `fast` has no epochs of its own, and gets as many views as CGNC does."""
        paper, own = PRESETS["paper"], PRESETS[self.preset or "paper"]
        steps = (paper.finetune_budget if finetuning else paper.train_budget).steps or 0
        if own.architecture == "fast":
            steps = (
                steps * paper.train.batch * len(paper.train.views) // (own.finetune if finetuning else own.train).batch
            )
        return max(1, round(budget * steps))

    def views(self, budget: float, targets: tuple[int, ...]) -> int:
        if self.preset is None:
            return 0
        train, tune = PRESETS[self.preset].train, PRESETS[self.preset].finetune
        tuning = self.finetune * len(targets) * self.steps(budget, True) * tune.batch * len(tune.views)
        return len(self.groups(targets)) * self.steps(budget) * train.batch * len(train.views) + tuning

    def iterations(self, share: float) -> int | None:
        return max(1, round(share * METHODS[self.method].iterations)) if self.method else None


@dataclass(frozen=True)
class Table:
    surrogate: str
    victims: list[str]
    rows: list[Row]
    source: str | None = None
    note: str | None = None
    defences: list[str] = field(default_factory=lambda: ["none"])
    target_sets: list[str] = field(default_factory=lambda: ["N8"])

    def published(self, row: Row, victim: str, defence: str) -> float | None:
        columns = [(one, other) for one in self.victims for other in self.defences]
        return dict(zip(columns, row.published)).get((victim, defence))


def table_named(name: str, methods: list[str] | None) -> Table:
    if name not in _DATA["tables"]:
        raise InputError(
            f"There is no table {name!r}. There are {', '.join(_DATA['tables'])}.{did_you_mean(name, _DATA['tables'])}"
        )
    fields: dict[str, Any] = _DATA["tables"][name]
    rows = {comparable(row["name"]): Row(**row) for row in fields["rows"]}
    for method in {*map(comparable, methods or ())} - rows.keys():
        raise InputError(f"{name} has no row {method!r}. It has {', '.join(row.name for row in rows.values())}.")
    chosen = [row for key, row in rows.items() if not methods or key in map(comparable, methods)]
    return replace(Table(**fields), rows=chosen)


def column_of(model: str) -> str:
    return next((column for column, name in _DATA["models"].items() if name == model), model)


def model_of(column: str) -> str | None:
    """None for a victim that only a weights file can give."""
    return None if column in _DATA["architectures"] else _DATA["models"].get(column, column)


def model_file(column: str, weights: str) -> str:
    """TOML for one of the paper's victims, with its weights from a file."""
    known = _DATA["architectures"] | _DATA["models"]
    if column not in known:
        raise InputError(
            f"--weights names {column!r}, which is none of the paper's victims.{did_you_mean(column, known)}"
        )
    fields = {"model": known[column], "name": column, "weights": weights, "classes": "imagenet"}
    return "".join(f"{key} = {json.dumps(value, ensure_ascii=False)}\n" for key, value in fields.items())
