"""Judge a finished job by the files that are there, not by what its workers said."""

from collections.abc import Sequence
from typing import Any

from cgnc.errors import JobError
from pipeline.dataset.inputs import Input
from pipeline.dataset.layout import Dataset
from pipeline.dataset.names import units_of
from pipeline.dataset.row_groups import row_groups
from pipeline.generation.units import stored_work
from pipeline.io import storage
from pipeline.io.console import first_few, say, say_notes
from pipeline.io.progress import Progress
from pipeline.sources.images import too_many_unreadable
from pipeline.sources.preview import describe_labels
from schemas.manifest import Scoring


def finish(
    dataset: Dataset, scorings: list[Scoring], failures: Sequence[str] = (), progress: Progress | None = None
) -> dict[str, Any]:
    """Write the manifest and return the counts, or raise if a shard, a victim or a unit failed."""
    lines = [*failures]
    for victim, cause in progress.failures().items() if progress else ():
        lines.append(f"{cause}\nTo go on without that victim, run evaluate with --drop {victim}.")
    if not lines and (left := stored_work(dataset, [], scorings)):
        lines.append(f"{len(left)} units are not scored.")
    counts = dataset.summarise().counts or {}
    storage.sweep_drafts(dataset.url)
    if lines:
        kept = f"The other work is kept ({counts['samples']:,} samples): the same command does what is missing."
        raise JobError(f"{first_few(lines, 20, '\n')}\n{kept}")
    dataset.warn_if_incomplete()
    return {"dataset": str(dataset), **counts}


def report_on_input(dataset: Dataset, inputs: list[Input], counts: dict[str, Any]) -> dict[str, Any]:
    """Say what became of this command's own photos, and return `counts` unless too many were unreadable."""
    names = {shard.name for shard, _ in inputs}
    stored = dataset.shards()
    bundles = {record.bundle for record in stored if record.name in names} - {None}
    records = [record for record in stored if record.name in names or record.bundle in bundles]
    units = sorted({unit for record in records for unit in units_of(record)} & set(dataset.names("sources")))
    groups = row_groups(dataset, ["sources"], units)
    sources, images = sum(group.rows for group in groups), sum(sum(record.units) for record in records)
    if inputs and not images:
        raise JobError("The input holds no images: each of its shards is empty.")
    say_notes(note for record in records for note in record.notes)
    origins = (origin for record in records for origin in record.label_origins)
    if inputs:
        say(describe_labels(sum(group.labelled for group in groups), sources, origins))
    if skipped := images - sources:
        see = f'For the reasons: cgnc sql {dataset} "FROM skipped"'
        if too_many_unreadable(skipped, images):
            raise JobError(f"{skipped:,} of {images:,} images could not be read. The others' samples are kept. {see}")
        say(f"{skipped:,} of {images:,} images could not be read, and were skipped. {see}")
    return counts
