"""`generate`: stream images through generators and victims into a dataset."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from cgnc.classifiers.defences import NONE
from cgnc.classifiers.loading import ModelSpec
from pipeline.dataset.inputs import match_inputs
from pipeline.dataset.layout import Dataset
from pipeline.generation import planning
from pipeline.generation.attacks import Attacks, choose_attacks
from pipeline.generation.outcome import finish, report_on_input
from pipeline.generation.units import MAX_UNIT_IMAGES, Piece, Splitter, Unit, unscored
from pipeline.generation.worker import Worker
from pipeline.io import storage
from pipeline.io.console import say_notes
from pipeline.io.options import configure, output_url
from pipeline.models.accuracy import Exam
from pipeline.models.checked import CheckedModel, Demands, check_surrogates, check_victims, default_victims
from pipeline.models.names import remember_models
from pipeline.runtime import resources
from pipeline.runtime.connection import Connection
from pipeline.runtime.fanout import fan_out
from pipeline.runtime.tracking import tracked
from pipeline.sources.discover import Sources, discover, roots
from pipeline.sources.labels import Labelling, labelling
from pipeline.sources.listing import Data
from pipeline.sources.preview import describe_preview, preview
from schemas.configs import GenerateConfig


def generate(data: Data, out: storage.Location | None = None, **options: Any) -> dict[str, Any]:
    """Write a sample for each image and target to the dataset `out`, and return its counts. A rerun resumes."""
    config = configure(GenerateConfig, options | {"out": out})
    storage.require_folder(output_url(config))
    attacks = choose_attacks(config)
    return _generate(config, attacks, lambda labels: discover(data, labels, config.split), config.victims)


def scored_dataset(
    config: GenerateConfig, out: str, attacks: Attacks, sources: Sources, victims: list[CheckedModel]
) -> Dataset:
    """`generate`, for a command that chooses the attacks, the photos and the victims itself."""
    specs = {one.name: one.spec for one in reversed(victims)}  # Of two with one name, the first.
    _generate(config.model_copy(update={"out": out}), attacks, lambda _: sources, list(specs.values()))
    return Dataset.open(out)


def _generate(
    config: GenerateConfig,
    attacks: Attacks,
    find: Callable[[Labelling | None], Sources],
    models: Sequence[str | ModelSpec] | None,
) -> dict[str, Any]:
    dataset = Dataset(output_url(config))
    labels = labelling(attacks.classes, config)
    shards, notes = find(labels)
    planning.require_apart(dataset.url, shards)
    version, known = dataset.inputs()
    matched = match_inputs(dataset, known, shards, labels)
    pieces = planning.limited(matched.inputs, labels, config.limit)
    inputs = matched.inputs[: len(pieces)]
    plan = planning.make_plan(config, attacks, pieces)
    dataset.check(plan, [])

    names = models or default_victims(attacks.classes)
    seen = preview(shards, labels if names != ["none"] or config.dry_run or config.method else None)
    prompts = (dataset.stored_plan() or plan).prompts()
    demands = Demands(attacks.classes, attacks.size, plan.targets(), prompts, Exam(seen.photos))
    check_surrogates([model.spec for model in attacks.surrogates], demands, detectors_too=True)
    victims = check_victims(names, demands, config.precision, dataset)
    pairs = [(victim.name, NONE) for victim in victims]

    per_image = plan.settings["samples_per_image"]
    per_unit = max(1, min(config.unit_samples // per_image, MAX_UNIT_IMAGES))
    pieces = planning.unfinished(dataset, pieces)
    work: list[Piece | Unit] = [*unscored(dataset, pairs), *pieces]
    say_notes([*notes, *matched.notes])
    if config.dry_run:
        say_notes([describe_preview(seen)] if labels else [])
        workers = {"workers": config.workers or resources.DEFAULT_WORKERS, "victims": [one.name for one in victims]}
        return {"shards": len(inputs)} | planning.estimate(plan, work, per_unit) | workers

    with Connection(config.address) as connection:
        if work:
            connection.start(
                dataset.url, [*roots(shards), *attacks.paths, *(p for one in victims for p in one.spec.paths)]
            )
        dataset.begin(plan, [victim.record for victim in victims], [NONE])
        remember_models(dataset.url, [victim.spec for victim in victims])
        # `begin` stores the first list of a dataset that had none.
        if not dataset.claim_inputs(version or bool(known), [*matched.others, *(one.record for one in inputs)]):
            # Another job added its input meanwhile, which may overlap ours.
            return _generate(config, attacks, find, models)
        if not work:
            return report_on_input(dataset, inputs, finish(dataset, pairs))
        with tracked("generate", dataset.url, "samples", len(work), config.verbose) as progress:
            splitter = Splitter(dataset.url, labels, per_unit, per_image, pairs, progress)
            start = partial(Worker, dataset.url, attacks.loaders, victims, progress)
            # No image is under about 1 KiB, which bounds the units of shards that nobody has opened yet.
            most = len(work) + sum(
                (one.take or len(one.shard.files) or one.shard.size >> 10) // per_unit for one in pieces
            )
            failures = fan_out(work, splitter, start, config.workers, most, progress)
            failures = failures or [
                f"{one.shard.name} is not finished." for one in planning.unfinished(dataset, pieces)
            ]
            return report_on_input(dataset, inputs, finish(dataset, pairs, failures, progress))
