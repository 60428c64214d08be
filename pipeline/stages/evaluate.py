"""`evaluate`: add victims and defences to a dataset, without generating again."""

from typing import Any

from cgnc import defences
from cgnc.classes import Classes
from cgnc.errors import InputError
from pipeline import storage
from pipeline.cluster import Connection
from pipeline.dataset.layout import Dataset
from pipeline.models import check_victims
from pipeline.progress import tracked
from pipeline.settings import configure
from pipeline.stages.fanout import fan_out
from pipeline.stages.generate import default_victims, finish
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
    names = default_victims(config.victims or [victim.name for victim in opened.victims()] or None, classes)
    victims = check_victims(names, classes, targets, config.precision)
    if not victims:
        raise InputError("evaluate needs at least one victim.")
    records = [victim.record for victim in victims]
    opened.check(None, records)
    pairs = [(record.name, defence) for record in records for defence in config.defences]
    work = unscored(opened, pairs)
    if config.dry_run:
        return {"units": len(work), "files to write": sum(len(unit.pairs) for unit in work), "victims": names}
    if not work:
        return finish(opened, pairs, [])
    with Connection(config.address) as connection:
        connection.start(opened.url, [path for victim in victims for path in victim.paths])
        opened.begin(None, records, config.defences)
        with tracked("evaluate", opened.url, "samples", len(work)) as tally:
            return finish(
                opened, pairs, fan_out(work, None, Job(opened.url, {}, victims, tally), config.workers, len(work))
            )
