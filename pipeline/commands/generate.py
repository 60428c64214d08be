"""`generate`: stream images through generators and victims into a dataset."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any

from cgnc.classifiers.defences import NONE
from cgnc.classifiers.loading import ModelSpec
from pipeline.dataset.inputs import match_inputs
from pipeline.dataset.layout import Dataset
from pipeline.generation import growth, planning
from pipeline.generation.attacks import Attacks, choose_attacks
from pipeline.generation.outcome import finish, report_on_input
from pipeline.generation.units import MAX_UNIT_IMAGES, Piece, Splitter, Unit, stored_work
from pipeline.generation.worker import Worker
from pipeline.io import storage
from pipeline.io.console import say_notes
from pipeline.io.options import configure, output_url
from pipeline.models.accuracy import Exam
from pipeline.models.checked import CheckedModel, Demands, check_surrogates, check_victims, default_victims
from pipeline.models.names import remember_models
from pipeline.runtime import resources
from pipeline.runtime.fanout import fan_out
from pipeline.runtime.site import working_in
from pipeline.runtime.tracking import tracked
from pipeline.sources.discover import Sources, discover, roots
from pipeline.sources.labels import Labelling, labelling
from pipeline.sources.listing import Data
from pipeline.sources.preview import describe_preview, preview
from schemas.configs import GenerateConfig


def generate(data: Data, out: storage.Location | None = None, **options: Any) -> dict[str, Any]:
    """Write a sample for each image and target to the dataset `out`, and return its counts. A rerun resumes."""
    return generate_from(data, configure(GenerateConfig, options | {"out": out}), may_grow=True)


def generate_from(data: Data, config: GenerateConfig, may_grow: bool) -> dict[str, Any]:
    """Without `may_grow`, other attacks than the dataset's are refused: a command's figures would mix them."""
    storage.require_folder(output_url(config))
    attacks = choose_attacks(config)
    return _generate(config, attacks, lambda labels: discover(data, labels, config.split), config.victims, may_grow)


def scored_dataset(
    config: GenerateConfig, out: str, attacks: Attacks, sources: Sources, victims: list[CheckedModel]
) -> Dataset:
    """`generate`, for a command that chooses the attacks, the photos and the victims itself."""
    specs = {one.name: one.spec for one in reversed(victims)}  # Of two with one name, the first.
    _generate(config.model_copy(update={"out": out}), attacks, lambda _: sources, list(specs.values()), may_grow=False)
    return Dataset.open(out)


def _generate(
    config: GenerateConfig,
    attacks: Attacks,
    find: Callable[[Labelling | None], Sources],
    models: Sequence[str | ModelSpec] | None,
    may_grow: bool,
) -> dict[str, Any]:
    dataset = Dataset(output_url(config))
    labels = labelling(attacks.classes, config)
    shards, notes = find(labels)
    planning.require_apart(dataset.url, shards)
    version, known = dataset.inputs()
    matched = match_inputs(dataset, known, shards, labels)
    pieces = planning.limited(matched.inputs, labels, config.limit)
    wanted, stored = planning.make_plan(config, attacks, pieces), dataset.stored_plan()
    dataset.check(wanted, [])
    if stored and not may_grow:
        growth.require_same_attacks(dataset.url, stored, wanted)
    plan = growth.grown(stored, wanted) if stored else wanted
    parts = growth.parts_asked_for(plan, wanted)
    per_unit = max(1, min(config.unit_samples // planning.samples_per_image(plan, [0]), MAX_UNIT_IMAGES))
    inputs = planning.bundled(matched.inputs[: len(pieces)], known, per_unit)
    pieces = [piece._replace(bundle=one.record.bundle) for piece, one in zip(pieces, inputs)]

    names = models or default_victims(attacks.classes)
    seen = preview(shards, labels if names != ["none"] or config.dry_run or config.method else None)
    demands = Demands(attacks.classes, attacks.size, plan.targets(), plan.prompts(), Exam(seen.photos))
    check_surrogates([model.spec for model in attacks.surrogates], demands, detectors_too=True)
    victims = check_victims(names, demands, config.precision, dataset)
    scorings = growth.scorings_for(dataset, [victim.name for victim in victims], [NONE], config.score_share)

    units, unread = stored_work(dataset, parts, scorings), planning.unfinished(dataset, pieces)
    to_make = {part for unit in units if not unit.is_made for part in unit.parts} | set(parts if unread else ())
    growth.require_generators(plan, to_make, set(attacks.loaders))
    work: list[list[Piece] | Unit] = [*units, *unread]
    say_notes([*notes, *matched.notes])
    if config.dry_run:
        say_notes([describe_preview(seen)] if labels else [])
        workers = {"workers": config.workers or resources.DEFAULT_WORKERS, "victims": [one.name for one in victims]}
        return {"shards": len(inputs)} | planning.estimate(dataset, plan, parts, work, per_unit) | workers

    paths = [*roots(shards), *attacks.paths, *(path for one in victims for path in one.spec.paths)]
    with working_in(dataset.url, paths, config) if work else nullcontext() as site:
        base = len(stored.all_parts()) if stored and plan is not stored else 0
        # `begin` stores the first list of inputs of a dataset that had none.
        if dataset.begin(plan, [victim.record for victim in victims], scorings, base) and dataset.claim_inputs(
            version or bool(known), [*matched.others, *(one.record for one in inputs)]
        ):
            remember_models(dataset.url, [victim.spec for victim in victims])
            if not site:
                return report_on_input(dataset, inputs, finish(dataset, scorings))
            with tracked("generate", dataset.url, "samples", len(work), config.verbose) as progress:
                each = planning.samples_per_image(plan, parts)
                splitter = Splitter(dataset.url, labels, per_unit, each, parts, scorings, progress)
                start = partial(Worker, dataset.url, attacks.loaders, victims, config.precision, progress)
                most = len(units) + sum(planning.most_units(group, per_unit) for group in unread)
                failures = fan_out(site, work, splitter, start, config.workers, most, progress) or [
                    f"{group[0].shard.name} is not finished." for group in planning.unfinished(dataset, pieces)
                ]
                return report_on_input(dataset, inputs, finish(dataset, scorings, failures, progress))
    return _generate(config, attacks, find, models, may_grow)  # Another job added to the dataset meanwhile.
