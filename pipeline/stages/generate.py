"""`generate`: stream images through generators and victims into a dataset."""

from typing import Any

from cgnc.classes import Classes
from cgnc.defences import NONE
from cgnc.errors import InputError, JobError
from pipeline import storage
from pipeline.cluster import Connection
from pipeline.dataset.layout import Dataset, footer, units_of
from pipeline.models import DEFAULT_VICTIMS, check_victims
from pipeline.progress import say, tracked
from pipeline.settings import configure
from pipeline.sources.discover import Data, Shard, discover, roots
from pipeline.sources.labels import Labelling, labelling
from pipeline.sources.reader import read_shard
from pipeline.stages.attacks import Attacks, choose_attacks
from pipeline.stages.fanout import fan_out
from pipeline.stages.units import MAX_UNIT_IMAGES, Piece, Splitter, Unit, unscored
from pipeline.stages.worker import Job
from schemas.configs import GenerateConfig
from schemas.manifest import Plan

MOST_SKIPPED = 0.9
"""A job that skips more than this share of its images fails."""
_STORED_BYTES_PER_PIXEL = 2.2


def generate(data: Data, out: storage.Location, **options: Any) -> dict[str, Any]:
    """Write a sample for each image and target to the dataset `out`, and return its counts. A rerun resumes."""
    config = configure(GenerateConfig, options)
    dataset = Dataset(out)
    storage.require_folder(dataset.url)
    attacks = choose_attacks(config)
    labels = labelling(attacks.classes, config.labels, config.label_base)
    shards = discover(data, labels)
    require_apart(dataset.url, shards)
    targets = tuple(sorted({target for record in attacks.records for target in record.targets}))
    victims = check_victims(
        default_victims(config.victims, attacks.classes), attacks.classes, targets, config.precision
    )
    records = [victim.record for victim in victims]
    pairs = [(record.name, NONE) for record in records]

    takes = _takes(shards, labels, config.limit)
    shards = shards[: len(takes)]
    plan = _plan(
        config, attacks, len(targets), {f"{shard.name}:{shard.part}": take for shard, take in zip(shards, takes)}
    )
    dataset.check(plan, records)
    per_image = plan.settings["samples_per_image"]
    per_unit = max(1, min(config.unit_samples // per_image, MAX_UNIT_IMAGES))
    pieces = _pieces(dataset, shards, takes, labels)
    work: list[Piece | Unit] = [*unscored(dataset, pairs), *pieces]
    if config.dry_run:
        return _estimate(config, plan, len(shards), work, per_unit) | {"victims": [record.name for record in records]}

    failures: list[str] = []
    with Connection(config.address) as connection:
        if work:
            connection.start(
                dataset.url, [*roots(shards), *attacks.paths, *(p for victim in victims for p in victim.paths)]
            )
        dataset.begin(plan, records, [NONE])
        if not work:
            return finish(dataset, pairs, failures)
        with tracked("generate", dataset.url, "samples", len(work)) as tally:
            splitter = Splitter(dataset.url, labels, per_unit, per_image, pairs, tally)
            # No image is under about 1 KiB, which bounds the units of shards that nobody has opened yet.
            most = len(work) + sum(
                (piece.take or len(piece.shard.files) or piece.shard.size >> 10) // per_unit for piece in pieces
            )
            failures = fan_out(work, splitter, Job(dataset.url, attacks.loaders, victims, tally), config.workers, most)
            failures = failures or [
                f"{piece.shard.name} is not finished." for piece in _pieces(dataset, shards, takes, labels)
            ]
            return finish(dataset, pairs, failures)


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


def finish(dataset: Dataset, pairs: list[tuple[str, str]], failures: list[str]) -> dict[str, Any]:
    """Judge the job by the files that are there, not by what the workers said."""
    if not failures and (left := unscored(dataset, pairs)):
        failures = [f"{len(left)} units are not scored."]
    made = set(dataset.names("samples"))
    whole = all(unit in made for shard in dataset.shards() for unit in units_of(shard))
    counts = dataset.summarise(complete=whole and not failures and not unscored(dataset, dataset.scored())).counts or {}
    storage.sweep_drafts(dataset.url)
    if failures:
        listed = "\n".join(failures[:20]) + (f"\nand {len(failures) - 20} more" if failures[20:] else "")
        raise JobError(
            f"{listed}\nThe other work is kept ({counts['samples']:,} samples): the same command does what is missing."
        )
    if skipped := counts["skipped"]:
        images, see = skipped + counts["sources"], f'For the reasons: cgnc sql {dataset} "FROM skipped"'
        if skipped > MOST_SKIPPED * images:
            raise JobError(f"{skipped:,} of {images:,} images could not be read. {see}")
        say(f"{skipped:,} of {images:,} images could not be read, and were skipped. {see}")
    return {"dataset": str(dataset), **counts}


def _takes(shards: list[Shard], labels: Labelling | None, limit: int | None) -> list[int | None]:
    """How many images to take of each shard that is needed. None is all."""
    if limit is None:
        return [None] * len(shards)
    takes: list[int | None] = []
    for shard in shards:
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
        "limited_to": takes if config.limit else None,
        **config.model_dump(include={"targets_per_image", "limit", "seed", "unit_samples", "label_base"}),
    }
    return Plan(settings=settings, class_names=list(attacks.classes.names), generators=attacks.records)


def _pieces(dataset: Dataset, shards: list[Shard], takes: list[int | None], labels: Labelling | None) -> list[Piece]:
    """The shards that have units left to make. One whose contents changed is refused."""
    known = {(record.name, record.part): record for record in dataset.shards()}
    made = set(dataset.names("samples"))
    pieces = []
    for shard, take in zip(shards, takes):
        record = known.get((shard.name, shard.part))
        if record and record.stamp != shard.stamp:  # A copy has a new time and the same contents.
            dataset.require_same_shard(record, read_shard(shard, labels).digest)
        if record is None or not made.issuperset(units_of(record)):
            pieces.append(Piece(shard, take, frozenset(made.intersection(units_of(record)) if record else ())))
    return pieces


def _estimate(
    config: GenerateConfig, plan: Plan, shards: int, work: list[Piece | Unit], per_unit: int
) -> dict[str, Any]:
    """Tars are not opened, but for the first: the others are taken to have images of its mean size."""
    pieces = [piece for piece in work if isinstance(piece, Piece)]
    images = []
    per_byte = 0.0
    for shard, take, made in pieces:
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
