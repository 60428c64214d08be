"""`evaluate`: add victims and defences to a dataset, without generating again."""

from typing import Any

from cgnc import defences
from cgnc.classes import Classes
from cgnc.errors import InputError
from pipeline import storage
from pipeline.cluster import Connection
from pipeline.dataset.layout import Dataset
from pipeline.model_checks import stored_exam
from pipeline.models import check_victims, recall_models, remember_models, table_name
from pipeline.progress import say_notes, tracked
from pipeline.settings import configure
from pipeline.stages.fanout import fan_out
from pipeline.stages.generate import default_victims, finish, victim_failures
from pipeline.stages.units import unscored
from pipeline.stages.worker import Job
from schemas.configs import EvaluateConfig


def evaluate(dataset: storage.Location, **options: Any) -> dict[str, Any]:
    """Score the stored samples on each victim behind each defence, where that is not done yet. Returns the counts."""
    config = configure(EvaluateConfig, options)
    for defence in set(config.defences) - {defences.NONE}:
        defences.parse(defence)
    opened = Dataset.open(dataset)
    classes = Classes.named(opened.plan.class_names)
    targets = tuple({target for generator in opened.plan.generators for target in generator.targets})
    if config.drop:
        return _drop(opened, config)
    stored = [victim.name for victim in opened.victims()]
    names = config.victims or recall_models(opened.url, stored) or default_victims(None, classes)
    try:
        prompts, exam = opened.plan.prompts(), stored_exam(opened)
        victims = check_victims(names, classes, targets, config.precision, prompts, exam, opened)
        if not config.victims and (other := [name for name in stored if name not in {v.record.name for v in victims}]):
            raise InputError(f"{other[0]} is the name of another model now.")
    except InputError as error:
        if config.victims or not stored:
            raise
        raise InputError(f"The dataset's victims cannot be loaded as they were. Give --victims. {error}") from error
    if not victims:
        raise InputError("evaluate needs at least one victim.")
    records = [victim.record for victim in victims]
    pairs = [(record.name, defence) for record in records for defence in config.defences]
    work = unscored(opened, pairs)
    if config.dry_run:
        return {
            "units": len(work),
            "files to write": sum(len(unit.pairs) for unit in work),
            "victims": [r.name for r in records],
        }
    with Connection(config.address) as connection:
        if work:
            connection.start(opened.url, [path for victim in victims for path in victim.paths])
        opened.begin(None, records, config.defences)
        remember_models(opened.url, victims)
        if not work:
            return finish(opened, pairs, [])
        with tracked("evaluate", opened.url, "samples", len(work)) as tally:
            failures = fan_out(work, None, Job(opened.url, {}, victims, tally), config.workers, len(work))
            return finish(opened, pairs, failures + victim_failures(tally))


def _drop(dataset: Dataset, config: EvaluateConfig) -> dict[str, Any]:
    """A victim is named as in the tables, or as it was given to --victims."""
    stored = [victim.name for victim in dataset.victims()]
    by_reference = dict(one for one in recall_models(dataset.url, stored) if not isinstance(one, str))
    names = []
    for given in config.drop or ():
        name = given if given in stored else by_reference.get(storage.absolute(given))
        try:
            names.append(name or table_name(given))
        except InputError as error:
            raise InputError(f"{dataset} has no victim {given!r}. It has {', '.join(stored) or 'none'}.") from error
    say_notes(f"{dataset} has no rows of {name}." for name in names if name not in stored)
    if config.dry_run:
        return {"victims to drop": [name for name in names if name in stored]}
    for name in names:
        dataset.drop(name)
    result = finish(dataset, [], [])
    # A victim that is dropped and named again is scored afresh.
    return evaluate(dataset.url, **config.model_dump(exclude={"drop"})) if config.victims else result
