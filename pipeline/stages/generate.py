"""`generate`: stream images through generators and victims into a dataset."""

from typing import Any

from cgnc.classes import Classes
from cgnc.defences import NONE
from cgnc.errors import InputError, JobError
from pipeline import storage
from pipeline.cluster import Connection
from pipeline.dataset.inputs import Input, match_inputs
from pipeline.dataset.layout import Dataset, footer, units_of
from pipeline.dataset.row_groups import row_groups
from pipeline.model_checks import Exam
from pipeline.models import DEFAULT_VICTIMS, check_surrogates, check_victims, remember_models
from pipeline.progress import say, say_notes, tracked
from pipeline.settings import configure, output_url
from pipeline.sources.discover import Shard, discover, roots
from pipeline.sources.images import too_many_unreadable
from pipeline.sources.labels import Labelling, labelling
from pipeline.sources.listing import Data
from pipeline.sources.preview import describe_labels, describe_preview, preview
from pipeline.sources.reader import read_shard
from pipeline.stages.attacks import Attacks, choose_attacks
from pipeline.stages.fanout import fan_out, read_failures
from pipeline.stages.units import MAX_UNIT_IMAGES, Piece, Splitter, Unit, unscored
from pipeline.stages.worker import Job
from schemas.configs import GenerateConfig
from schemas.manifest import Plan

_STORED_BYTES_PER_PIXEL = 2.2


def generate(data: Data, out: storage.Location | None = None, **options: Any) -> dict[str, Any]:
    """Write a sample for each image and target to the dataset `out`, and return its counts. A rerun resumes."""
    config = configure(GenerateConfig, options | {"out": out})
    dataset = Dataset(output_url(config))
    storage.require_folder(dataset.url)
    attacks = choose_attacks(config)
    labels = labelling(attacks.classes, config)
    shards, notes = discover(data, labels, config.split)
    require_apart(dataset.url, shards)
    version, known = dataset.inputs()
    matched = match_inputs(dataset, known, shards, labels)
    takes = _takes(matched.inputs, labels, config.limit)
    inputs = matched.inputs[: len(takes)]
    targets = tuple(sorted({target for record in attacks.records for target in record.targets}))
    plan = _plan(config, attacks, len(targets), {f"{s.name}:{s.part}": take for (s, _), take in zip(inputs, takes)})
    dataset.check(plan, [])

    names = default_victims(config.victims, attacks.classes)
    needs_a_look = names != ["none"] or config.dry_run or config.method
    seen = preview(shards, labels if needs_a_look else None)
    exam = Exam(seen.photos, attacks.size)
    if config.method:
        check_surrogates([model.reference for model in attacks.surrogates], exam=exam)
    prompts = (dataset.stored_plan() or plan).prompts()
    victims = check_victims(names, attacks.classes, targets, config.precision, prompts, exam, dataset)
    records = [victim.record for victim in victims]
    pairs = [(record.name, NONE) for record in records]

    per_image = plan.settings["samples_per_image"]
    per_unit = max(1, min(config.unit_samples // per_image, MAX_UNIT_IMAGES))
    pieces = _pieces(dataset, inputs, takes)
    work: list[Piece | Unit] = [*unscored(dataset, pairs), *pieces]
    say_notes([*notes, *matched.notes])
    if config.dry_run:
        say_notes([describe_preview(seen)] if labels else [])
        return _estimate(config, plan, len(inputs), work, per_unit) | {"victims": [record.name for record in records]}

    with Connection(config.address) as connection:
        if work:
            connection.start(
                dataset.url, [*roots(shards), *attacks.paths, *(p for victim in victims for p in victim.paths)]
            )
        dataset.begin(plan, records, [NONE])
        remember_models(dataset.url, victims)
        # `begin` stores the first list of a dataset that had none.
        if not dataset.claim_inputs(version or bool(known), [*matched.others, *(one.record for one in inputs)]):
            return generate(data, out, **options)  # Another job added its input meanwhile, which may overlap ours.
        if not work:
            return _judge(dataset, pairs, inputs, [])
        with tracked("generate", dataset.url, "samples", len(work)) as tally:
            splitter = Splitter(dataset.url, labels, per_unit, per_image, pairs, tally)
            # No image is under about 1 KiB, which bounds the units of shards that nobody has opened yet.
            most = len(work) + sum(
                (piece.take or len(piece.shard.files) or piece.shard.size >> 10) // per_unit for piece in pieces
            )
            failures = fan_out(work, splitter, Job(dataset.url, attacks.loaders, victims, tally), config.workers, most)
            failures = failures or [f"{piece.shard.name} is not finished." for piece in _pieces(dataset, inputs, takes)]
            return _judge(dataset, pairs, inputs, failures + victim_failures(tally))


def default_victims(named: list[str] | None, classes: Classes) -> list[str]:
    if named is None and not classes.is_imagenet:
        raise InputError(
            f"The default victims know ImageNet, and this job has {classes}. Give --victims, or --victims none."
        )
    return named or DEFAULT_VICTIMS


def require_apart(out: str, shards: list[Shard]) -> None:
    """Our own tables would be taken for input on the next run. Beside tars or loose images, Parquet is ignored."""
    if shards[0].kind == "parquet" and any(shard.url.startswith(f"{out}/") for shard in shards):
        raise InputError(
            f"The input includes files in {storage.redacted(out)}. Write the dataset outside the input's folder."
        )


def victim_failures(tally: Any) -> list[str]:
    return [
        f"{cause}\nTo go on without that victim, run evaluate with --drop {victim}."
        for victim, cause in read_failures(tally).items()
    ]


def finish(dataset: Dataset, pairs: list[tuple[str, str]], failures: list[str]) -> dict[str, Any]:
    """Judge the job by the files that are there, not by what the workers said."""
    if not failures and (left := unscored(dataset, pairs)):
        failures = [f"{len(left)} units are not scored."]
    counts = dataset.summarise().counts or {}
    storage.sweep_drafts(dataset.url)
    if failures:
        listed = "\n".join(failures[:20]) + (f"\nand {len(failures) - 20} more" if failures[20:] else "")
        raise JobError(
            f"{listed}\nThe other work is kept ({counts['samples']:,} samples): the same command does what is missing."
        )
    dataset.warn_if_incomplete()
    return {"dataset": str(dataset), **counts}


def _judge(dataset: Dataset, pairs: list[tuple[str, str]], inputs: list[Input], failures: list[str]) -> dict[str, Any]:
    """As `finish`, and say what became of this command's own input."""
    result = finish(dataset, pairs, failures)
    names = {shard.name for shard, _ in inputs}
    records = [record for record in dataset.shards() if record.name in names]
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
    return result


def _takes(inputs: list[Input], labels: Labelling | None, limit: int | None) -> list[int | None]:
    """How many images to take of each shard that is needed. None is all."""
    if limit is None:
        return [None] * len(inputs)
    takes: list[int | None] = []
    for shard, _ in inputs:
        if limit:
            takes.append(take := min(limit, len(shard.files) or len(read_shard(shard, labels).entries)))
            limit -= take
    return takes


def _plan(config: GenerateConfig, attacks: Attacks, targets: int, takes: dict[str, int | None]) -> Plan:
    drawn = min(config.targets_per_image or targets, targets)
    settings = {
        "generators": {
            record.name: {"eps": record.eps, "targets": sorted(record.targets)} for record in attacks.records
        },
        "size": attacks.size,
        "samples_per_image": -(-sum(len(record.targets) for record in attacks.records) * drawn // targets),
        "labels": config.labels != "none",
        "split": None if config.split == "all" else config.split,
        "limited_to": takes if config.limit else None,
        **config.model_dump(include={"targets_per_image", "limit", "seed", "unit_samples", "label_base"}),
    }
    return Plan(settings=settings, class_names=list(attacks.classes.names), generators=attacks.records)


def _pieces(dataset: Dataset, inputs: list[Input], takes: list[int | None]) -> list[Piece]:
    """The shards that have units left to make."""
    known = {(record.name, record.part): record for record in dataset.shards()}
    made = set(dataset.names("samples"))
    pieces = []
    for (shard, planned), take in zip(inputs, takes):
        record = known.get((shard.name, shard.part))
        if record is None or not made.issuperset(units_of(record)):
            done = frozenset(made.intersection(units_of(record)) if record else ())
            pieces.append(Piece(shard, planned.scope, take, done))
    return pieces


def _estimate(
    config: GenerateConfig, plan: Plan, shards: int, work: list[Piece | Unit], per_unit: int
) -> dict[str, Any]:
    """Tars are not opened, but for the first: the others are taken to have images of its mean size."""
    pieces = [piece for piece in work if isinstance(piece, Piece)]
    images = []
    per_byte = 0.0
    for shard, _, take, made in pieces:
        if not (take or shard.files or per_byte):
            count = footer(shard.url).num_rows if shard.kind == "parquet" else len(read_shard(shard, None).entries)
            per_byte = count / shard.size
        images.append(max(0, (take or len(shard.files) or round(shard.size * per_byte)) - len(made) * per_unit))
    samples = sum(images) * plan.settings["samples_per_image"]
    return {
        "shards": shards,
        "shards to read": len(pieces),
        "input bytes": sum(piece.shard.size for piece in pieces),
        "units, about": len(work) - len(pieces) + sum(-(-count // per_unit) for count in images),
        "samples, about": samples,
        "output bytes, about": round((samples + sum(images)) * plan.settings["size"] ** 2 * _STORED_BYTES_PER_PIXEL),
        "generators": len(plan.generators),
        "workers": config.workers or "one per GPU, or per 4 cores",
    }
