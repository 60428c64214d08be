"""What an audit's datasets say about one model, as figures."""

from dataclasses import dataclass
from statistics import fmean
from typing import Any, Literal

from pipeline.analysis.headline import WEAK_BELOW
from pipeline.analysis.stats import stats_table
from pipeline.dataset.layout import Dataset
from schemas.configs import StatsConfig
from schemas.manifest import VictimRecord

Row = dict[str, Any]
_MEASURES = ("eps", "samples", "success", "low", "high", "accuracy", "clean_accuracy")


@dataclass(frozen=True)
class Findings:
    victim: VictimRecord
    rows: list[Row]
    """Those of audit.json: by attack, then by rising eps."""
    photos: int
    targets: list[Row]
    """Rows of `stats` for the transfer attack at the largest eps, from the most to the least success."""
    classes: int
    surrogates: list[str]
    is_black_box: bool
    on_surrogate: dict[int, float]
    """By eps, the generator's success on its own surrogate, where that was scored."""
    strength: float | None
    """The best that the generator is known to do on its own surrogate, here or in training."""

    def of(self, attack: str) -> list[Row]:
        """Those with a rate: a model may have taken every photo for its target already."""
        return [row for row in self.rows if row["attack"] == attack and row["samples"]]

    @property
    def is_inconclusive(self) -> bool:
        """A weak generator that fools this model all the same has shown something."""
        fooled = max((row["success"] for row in self.of("transfer")), default=0)
        return not self.of("transfer") or max(self.strength or 0, fooled) < WEAK_BELOW


def gather(victim: VictimRecord, transfer: Dataset, noise: Dataset, white_box: Dataset | None) -> Findings:
    def stats(dataset: Dataset, by: str) -> list[Row]:
        return stats_table([dataset], StatsConfig(by=by.split(","))).to_pylist()

    def own(rows: list[Row]) -> list[Row]:
        return [row for row in rows if row["victim"] == victim.name]

    measures = [*_MEASURES, *["vanished"] * victim.is_detector]
    datasets = {"transfer": transfer, "white-box": white_box, "noise": noise}
    tables = {attack: stats(dataset, "victim,eps") for attack, dataset in datasets.items() if dataset}
    rows = [
        {"victim": victim.name, "attack": attack} | {name: row[name] for name in measures}
        for attack, table in tables.items()
        for row in own(table)
    ]
    generators = transfer.plan.generators
    largest = max(one.eps for one in generators)
    targets = [row for row in own(stats(transfer, "victim,eps,target")) if row["eps"] == largest and row["samples"]]
    on_surrogate: dict[int, float] = {}
    for row in (row for row in tables["transfer"] if row["is_surrogate"] and row["samples"]):
        on_surrogate[row["eps"]] = max(row["success"], on_surrogate.get(row["eps"], 0))
    trained = [rate for one in generators if one.history and (rate := one.history[-1].get("held_out")) is not None]
    # What was measured on these photos counts, unless every eps here is below the usual one.
    known = [*on_surrogate.values(), *([fmean(trained)] if trained and (largest < 16 or not on_surrogate) else [])]
    return Findings(
        victim=victim,
        rows=rows,
        photos=sum(transfer.rows("sources").values()),
        targets=sorted(targets, key=lambda row: -row["success"]),
        classes=len(transfer.plan.class_names),
        surrogates=list(dict.fromkeys(name for one in generators for name in one.surrogates)),
        is_black_box=not any(row["is_surrogate"] for row in own(tables["transfer"])),
        on_surrogate=on_surrogate,
        strength=max(known, default=None),
    )


def gate(found: list[Findings], limit: float) -> Literal["passed", "failed", "inconclusive"]:
    """A generator that does not work must not let a model pass."""
    if any(row["success"] > limit for one in found for row in one.of("transfer")):
        return "failed"
    return "inconclusive" if any(one.is_inconclusive for one in found) else "passed"
