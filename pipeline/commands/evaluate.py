"""`evaluate`: add victims and defences to a dataset, or drop a victim, without generating again."""

from contextlib import nullcontext
from functools import partial
from typing import Any

from cgnc.classes import Classes
from cgnc.classifiers import defences
from cgnc.errors import InputError
from pipeline.dataset.layout import Dataset
from pipeline.generation.growth import scorings_for
from pipeline.generation.outcome import finish
from pipeline.generation.units import stored_work
from pipeline.generation.worker import Worker
from pipeline.io import storage
from pipeline.io.console import say_notes
from pipeline.io.options import configure
from pipeline.models.accuracy import stored_exam
from pipeline.models.checked import Demands, check_victims, default_victims
from pipeline.models.names import recall_models, remember_models, table_name
from pipeline.runtime.fanout import fan_out
from pipeline.runtime.site import working_in
from pipeline.runtime.tracking import tracked
from schemas.configs import EvaluateConfig


def evaluate(dataset: storage.Location, **options: Any) -> dict[str, Any]:
    """Score the stored samples on each victim behind each defence, where that is not done yet. Returns the counts."""
    config = configure(EvaluateConfig, options)
    for defence in set(config.defences) - {defences.NONE}:
        defences.parse(defence)
    opened = Dataset.open(dataset)
    if config.drop:
        result = _drop(opened, config.drop, config.dry_run)
        if config.dry_run or not config.victims:
            return result
    plan, stored = opened.plan, [victim.name for victim in opened.victims()]
    classes = Classes.named(plan.class_names)
    demands = Demands(classes, plan.settings["size"], plan.targets(), plan.prompts(), stored_exam(opened))
    try:
        names = config.victims or recall_models(opened.url, stored) or default_victims(classes)
        victims = check_victims(names, demands, config.precision, opened)
        if not config.victims and (others := set(stored) - {victim.name for victim in victims}):
            raise InputError(f"{min(others)} is the name of another model now.")
    except InputError as error:
        if config.victims or not stored:
            raise
        raise InputError(f"The dataset's victims cannot be loaded as they were. Give --victims. {error}") from error
    if not victims:
        raise InputError("evaluate needs at least one victim.")
    scorings = scorings_for(opened, [victim.name for victim in victims], config.defences, config.score_share)
    work = stored_work(opened, [], scorings)
    if config.dry_run:
        files = sum(len(unit.scorings) for unit in work)
        return {"units": len(work), "files to write": files, "victims": [victim.name for victim in victims]}
    paths = [path for victim in victims for path in victim.spec.paths]
    with working_in(opened.url, paths, config) if work else nullcontext() as site:
        if opened.begin(None, [victim.record for victim in victims], scorings):
            remember_models(opened.url, [victim.spec for victim in victims])
            if not site:
                return finish(opened, scorings)
            with tracked("evaluate", opened.url, "samples", len(work), config.verbose) as progress:
                start = partial(Worker, opened.url, {}, victims, config.precision, progress)
                failures = fan_out(site, work, None, start, config.workers, len(work), progress)
                return finish(opened, scorings, failures, progress)
    return evaluate(dataset, **options | {"drop": None})  # Another job claimed another share meanwhile.


def _drop(dataset: Dataset, victims: list[str], dry_run: bool) -> dict[str, Any]:
    """A victim is named as in the tables, or as it was given to --victims."""
    stored = [victim.name for victim in dataset.victims()]
    try:
        names = [given if given in stored else table_name(given) for given in victims]
    except InputError as error:
        raise InputError(f"{dataset} has no such victim. It has {', '.join(stored) or 'none'}. {error}") from error
    say_notes(f"{dataset} has no rows of {name}." for name in names if name not in stored)
    if dry_run:
        return {"victims to drop": [name for name in names if name in stored]}
    for name in names:
        dataset.drop(name)
    return finish(dataset, [])
