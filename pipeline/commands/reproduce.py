"""`reproduce`: run a table's methods through the ordinary stages, and set our figures beside the published ones."""

import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pyarrow as pa

from cgnc.classes import imagenet
from cgnc.classifiers.defences import NONE
from cgnc.errors import InputError
from pipeline.analysis.stats import stats
from pipeline.commands.evaluate import evaluate
from pipeline.commands.finetune import finetune
from pipeline.commands.generate import generate_from
from pipeline.commands.train import plan_training, train_planned
from pipeline.dataset.layout import Dataset
from pipeline.io import escaping, storage
from pipeline.io.console import say
from pipeline.io.hashing import short_hash
from pipeline.io.options import configure, output_url
from pipeline.models.checked import Demands, check_surrogates, check_victims
from pipeline.models.generators import find_generators, read_generator
from pipeline.reproduction import plan
from pipeline.reproduction.plan import Row, Table
from pipeline.runtime.connection import Connection
from pipeline.sources.class_photos import photos_of_classes
from pipeline.sources.discover import discover
from pipeline.sources.labels import Labelling, labelling
from pipeline.training.planning import TrainingData
from schemas.configs import GenerateConfig, ReproduceConfig, TrainConfig

_PAPERS_PHOTOS = 1000
_FINETUNE_TIME = 0.5
"""Fine-tuning adds this share of --minutes, as the paper's 5 epochs are of its 10."""
_MOST_TARGETS_PER_IMAGE = 8


@dataclass(frozen=True)
class Reproduction:
    table: pa.Table
    """One row per method, target set, victim and defence. Under a dry run, one per method and target set."""
    notes: list[str]
    """Every way in which this run is not the paper's."""


def reproduce(table: str, out: storage.Location | None = None, **options: Any) -> Reproduction:
    """Tables that share `out` share their generators, and a rerun does only what is missing."""
    config = configure(ReproduceConfig, options | {"out": out})
    spec, url = plan.table_named(table, config.methods), output_url(config)
    if not config.data or not config.eval_data:
        raise InputError("Give --data, the photos to train on, and --eval-data, the photos to score on.")
    discover(config.data, None)
    discover(config.eval_data, labelling(imagenet(), config))
    sets = {"given": config.targets} if config.targets else {name: [name] for name in spec.target_sets}
    jobs = [(row, name, imagenet().select(targets)) for name, targets in sets.items() for row in spec.rows]
    surrogates = config.surrogates or [spec.surrogate]
    columns = [*map(plan.column_of, config.victims)] if config.victims else spec.victims
    notes = _departures(spec, config)
    if config.dry_run:
        costs = [
            {"method": row.name, "targets": name, "generators": len(row.groups(targets)) + row.finetune * len(targets)}
            | {
                "training_views": None if config.minutes else row.views(config.budget, targets),
                "training_minutes": config.minutes
                and row.preset
                and config.minutes * (1 + row.finetune * _FINETUNE_TIME),
                "iterations": row.iterations(config.iteration_share or config.budget),
            }
            for row, name, targets in jobs
        ]
        victims_shown = ", ".join(plan.model_of(column) or f"{column} (needs --weights.{column})" for column in columns)
        return Reproduction(
            pa.Table.from_pylist(costs), [f"Surrogates: {', '.join(surrogates)}.", f"Victims: {victims_shown}.", *notes]
        )

    try:
        check_surrogates(surrogates, Demands(imagenet(), config.size))
    except InputError as error:
        raise InputError(
            f"{error} Nothing is put in its place: to use another surrogate, give --surrogates."
        ) from error
    rows = []
    with tempfile.TemporaryDirectory() as scratch, Connection(config.address):
        victims = _victims(columns, config, Path(scratch), notes)
        models = [model for model, _ in victims.values()]
        gaps = {(row.name, name): _lacks_photos(row, targets, config) for row, name, targets in jobs}
        trainings = {
            (row.name, name): _trainings(row, targets, surrogates, config, url)
            for row, name, targets in jobs
            if not gaps[row.name, name]
        }
        distinct = {one.out: one for own in trainings.values() for one in own}
        photos = TrainingData(config.data)
        train_planned([plan_training(photos, one) for one in distinct.values()], url, config)
        for row, name, targets in jobs:
            found: dict[tuple[str, str], dict[str, Any]] = {}
            cost: dict[str, float | None] = {"training_seconds": None, "seconds_per_sample": None}
            if gap := gaps[row.name, name]:
                notes.append(f"Gap: {row.name}. {gap}")
            else:
                say(f"reproduce: {row.name}, {len(targets)} targets")
                dataset, cost = _make(
                    row, targets, [str(one.out) for one in trainings[row.name, name]], surrogates, models, config, url
                )
                if models and spec.defences != [NONE]:
                    evaluate(dataset, victims=models, defences=spec.defences, **config.ray_options())
                found = {
                    (one["victim"], one["defence"]): one for one in stats(dataset, by="victim,defence").to_pylist()
                }
            for column, defence in ((column, defence) for column in columns for defence in spec.defences):
                ours = found.get((victims[column][1], defence), {}) if column in victims else {}
                published = spec.published(row, column, defence)
                rows.append(
                    {"method": row.name, "targets": name, "victim": column, "defence": defence}
                    | {key: ours.get(key) for key in ("is_surrogate", "samples", "success", "low", "high")}
                    | {"published": published and published / 100, **cost}
                )
                if ours and ours["sources"] != _PAPERS_PHOTOS:
                    notes.append(f"Scored on {ours['sources']} photos. The paper has the 1000 of NIPS-2017.")
    return Reproduction(pa.Table.from_pylist(rows), list(dict.fromkeys(notes)))


def _departures(spec: Table, config: ReproduceConfig) -> list[str]:
    share = config.iteration_share or config.budget
    notes = {
        f"Published figures: {spec.source}.": spec.source,
        f"{spec.note}": spec.note,
        f"Not at the paper's scale: each generator has {100 * config.budget:g}% of its training.": config.budget < 1,
        f"Not at the paper's scale: each method trains for {config.minutes or 0:g} minutes.": config.minutes,
        f"Per-image attacks take {100 * share:g}% of their steps.": share < 1 and any(row.method for row in spec.rows),
        f"Another surrogate than the paper's {spec.surrogate}.": config.surrogates not in (None, [spec.surrogate]),
        "Other victims than the paper's.": config.victims,
        "Other targets than the paper's.": config.targets,
        f"Images are {config.size} px.": config.size,
    }
    return [note for note, applies in notes.items() if applies]


def _victims(
    columns: list[str], config: ReproduceConfig, scratch: Path, notes: list[str]
) -> dict[str, tuple[str, str]]:
    """By column, what loads each victim and its name in the dataset. One that cannot be had becomes a note."""
    models = {column: plan.model_of(column) for column in columns}
    for number, (column, weights) in enumerate(config.weights.items()):
        (path := scratch / f"{number}.toml").write_text(plan.model_file(column, storage.absolute(weights)), "utf-8")
        models[column] = str(path)
    found = {}
    for column in columns:
        try:
            if (model := models[column]) is None:
                raise InputError(f"No hub serves it: give --weights.{column} FILE.")
            found[column] = (
                model,
                check_victims([model], Demands(imagenet(), config.size))[0].name,
            )
        except InputError as error:
            if column in config.weights:
                raise
            notes.append(f"Gap: {column}. {error}")
    return found


def _lacks_photos(row: Row, targets: tuple[int, ...], config: ReproduceConfig) -> str | None:
    if row.preset == "ttp":
        labels = Labelling(imagenet(), config.label_base)
        try:
            photos_of_classes(discover(config.data, labels).shards, labels, targets, 32, 1)
        except InputError as error:
            return str(error)
    return None


def _folder(out: str, kind: str, name: str, surrogates: list[str], targets: Sequence[int]) -> str:
    return storage.join(out, kind, f"{escaping.file_name(name)}-{short_hash(surrogates, sorted(targets), digits=8)}")


def _trainings(
    row: Row, targets: tuple[int, ...], surrogates: list[str], config: ReproduceConfig, out: str
) -> list[TrainConfig]:
    """The options of each generator that the row needs."""
    groups = row.groups(targets)
    return [
        TrainConfig(
            out=_folder(out, "train", str(row.preset), surrogates, group),
            preset=str(row.preset),
            targets=group,
            surrogates=surrogates,
            size=config.size,
            seed=config.seed,
            minutes=config.minutes and config.minutes / len(groups),
            steps=None if config.minutes else row.steps(config.budget),
        )
        for group in groups
    ]


def _make(
    row: Row,
    targets: tuple[int, ...],
    trained: list[str],
    surrogates: list[str],
    victims: list[str],
    config: ReproduceConfig,
    out: str,
) -> tuple[str, dict[str, float | None]]:
    """From the row's trained generators, its dataset and what that cost."""
    shared: dict[str, Any] = config.ray_options() | {"seed": config.seed}
    used = trained
    if row.finetune:
        used = [_folder(out, "finetune", row.name, surrogates, targets)]
        budget = (
            {"minutes": config.minutes * _FINETUNE_TIME}
            if config.minutes
            else {"steps": row.steps(config.budget, True)}
        )
        options = {"generator": trained[0], "surrogates": surrogates, "mask_ratio": row.mask_ratio}
        finetune(config.data, used[0], **options | budget | shared)
    iterations = row.iterations(config.iteration_share or config.budget)
    attack = (
        {"method": row.method, "surrogates": surrogates, "targets": targets, "iterations": iterations}
        if row.method
        else {"generator": used}
    )
    sampling = config.model_dump(include={"size", "limit", "labels", "label_base", "label_column"})
    sampling |= {"victims": victims or "none", "targets_per_image": _MOST_TARGETS_PER_IMAGE}
    dataset = _folder(out, "datasets", row.name, surrogates, targets)
    made = generate_from(
        config.eval_data, configure(GenerateConfig, attack | sampling | shared | {"out": dataset}), may_grow=False
    )
    seconds = Dataset(dataset).sampling_seconds()
    training = sum(
        read_generator(file).description.history[-1]["seconds"] or 0 for file in find_generators({*trained, *used})
    )
    return dataset, {"training_seconds": float(training), "seconds_per_sample": seconds / max(1, made["samples"])}
