"""Where a dataset's files are, and the records that jobs agree on by being the first to write them."""

import itertools
from contextlib import suppress
from functools import cached_property
from importlib.metadata import PackageNotFoundError, version

import pyarrow as pa
import pyarrow.parquet as pq

from cgnc.errors import InputError
from pipeline.dataset.card import card
from pipeline.dataset.names import (
    EMPTY,
    samples_name,
    samples_of,
    scoring_id,
    shard_id,
    transfer_name,
    unit_of,
    units_of,
    victim_id,
)
from pipeline.io import folders, storage
from pipeline.io.claims import claim, require_same
from pipeline.io.console import first_few, say
from pipeline.io.status import last_heartbeat
from schemas.manifest import FORMAT, InputRecord, Manifest, Plan, Scoring, ShardRecord, VictimRecord
from schemas.tables import ALL_SCHEMAS, SCHEMAS, schema


class Dataset:
    def __init__(self, location: storage.Location) -> None:
        self.url = storage.absolute(location)

    def __str__(self) -> str:
        return storage.redacted(self.url)

    @classmethod
    def open(cls, location: storage.Location) -> Dataset:
        """A dataset that exists. The folder of a whole run stands for the dataset in it."""
        if (dataset := cls.find(location)) is None:
            raise InputError(f"There is no dataset at {cls(location)}: it has no manifest.json.")
        return dataset

    @classmethod
    def find(cls, location: storage.Location) -> Dataset | None:
        for dataset in (cls(location), cls(storage.join(storage.absolute(location), folders.DATASET))):
            if stored := dataset.stored_plan():
                dataset.plan = stored
                return dataset
        return None

    @cached_property
    def plan(self) -> Plan:
        return Dataset.open(self.url).plan

    def stored_plan(self) -> Plan | None:
        later = self._versions("plans")
        stored = (
            storage.read_json(self._record("plans", later[-1]) if later else self._record("plan")) or self.manifest()
        )
        if stored and stored.get("format", 0) > FORMAT:
            raise InputError(f"{self} has format {stored['format']}, and needs a newer cgnc.")
        return Plan(**stored) if stored and "generators" in stored else None

    def file(self, table: str, name: str) -> str:
        return storage.join(self.url, table, f"{name}.parquet")

    def names(self, table: str) -> list[str]:
        found = (name for name in storage.names(storage.join(self.url, table)) if name != f"{EMPTY}.parquet")
        return [name.removesuffix(".parquet") for name in found if name.endswith(".parquet")]

    def undefended(self) -> list[str]:
        """The files of `transfers` that were scored without a defence."""
        return [name for name in self.names("transfers") if name.endswith("-none")]

    def schema(self, table: str) -> pa.Schema:
        return schema(table, self.plan.class_names)

    def shards(self) -> list[ShardRecord]:
        # A bundle's file is a list of records.
        stored = (one for own in self._records("shards") for one in (own if isinstance(own, list) else [own]))
        return sorted((ShardRecord(**one) for one in stored), key=lambda shard: (shard.name, shard.part))

    def victims(self) -> list[VictimRecord]:
        return sorted((VictimRecord(**stored) for stored in self._records("victims")), key=lambda victim: victim.name)

    @cached_property
    def detectors(self) -> list[str]:
        """The names of the victims that are detectors, when this was first asked."""
        return [victim.name for victim in self.victims() if victim.is_detector]

    @property
    def tables(self) -> dict[str, pa.Schema]:
        return ALL_SCHEMAS if self.detectors else SCHEMAS

    def is_of_a_detector(self, transfer: str) -> bool:
        """Whether this file of `transfers` has one of the same name in `detections`."""
        return any(f"-{victim_id(name)}-" in transfer for name in self.detectors)

    def scored(self) -> list[Scoring]:
        """What some job set out to score."""
        return sorted(Scoring(*stored) for stored in self._records("scored"))

    def margins(self) -> dict[str, float | None]:
        stored = self._records("margins")
        return stored if isinstance(stored, dict) else dict(sorted(stored))

    def claim_margin(self, victim: str, margin: float | None) -> float | None:
        """All workers use the first that was found."""
        return claim(self._record("margins", victim_id(victim)), [victim, margin])[1]

    def check(self, plan: Plan | None, victims: list[VictimRecord]) -> None:
        """Refuse what does not belong with the rows that are here. Nothing is written."""
        stored = self.stored_plan()
        if plan and stored:
            require_same(self.url, _fixed(stored), _fixed(plan))
        elif plan and any(self.names(table) for table in SCHEMAS):
            raise InputError(f"{self} holds Parquet tables that are not a cgnc dataset's. Use another --out.")
        elif plan and (own := {"README.md", "manifest.json"} & set(storage.names(self.url))) and not self.stored_plan():
            raise InputError(f"{self} has a {min(own)} of its own, which a dataset would replace. Use another --out.")
        known = {victim.name: victim.model_dump(mode="json") for victim in self.victims()}
        for victim in victims:
            way_out = f"Use another --out, or take its rows out with evaluate --drop {victim.name}."
            require_same(self.url, known.get(victim.name), victim.model_dump(), f"settings for {victim.name}", way_out)

    def inputs(self) -> tuple[int, list[InputRecord]]:
        """The shards that jobs set out to read, and how many versions of that list have been stored."""
        if versions := self._versions("inputs"):
            stored = storage.read_json(self._record("inputs", versions[-1]))
            return len(versions), [InputRecord(**one) for one in stored]
        # Format 1 has no such list, and a copy may have lost it.
        manifest, beat = self.manifest(), last_heartbeat(self.url)
        was_cut_short = manifest.get("complete") is False and (not beat or beat.command == "generate")
        unread = manifest.get("unread", ["the rest of an earlier generate's input"] * was_cut_short)
        records = [
            InputRecord(name=s.name, part=s.part, stamp=s.stamp, scope=s.scope, bundle=s.bundle) for s in self.shards()
        ]
        return 0, records + [InputRecord(name=name, part=-1) for name in unread]

    def claim_inputs(self, version: int, records: list[InputRecord]) -> bool:
        """Store the next version of the list. False if another job stored a different one first."""
        wanted = [record.model_dump() for record in sorted(records, key=lambda one: (one.name, one.part))]
        if version and storage.read_json(self._record("inputs", f"{version - 1:06d}")) == wanted:
            return True
        return claim(self._record("inputs", f"{version:06d}"), wanted) == wanted

    def drop(self, victim: str) -> None:
        """Its rows go first, so that a dropping that is cut short leaves no rows of an unknown victim."""
        self.begin(None, [], [])
        own = f"-{victim_id(victim)}-"
        for table in ("transfers", "detections"):
            storage.in_parallel(storage.remove, [self.file(table, name) for name in self.names(table) if own in name])
        for scoring in (one for one in reversed(self.scored()) if one.victim == victim):
            storage.remove(self._record("scored", scoring_id(scoring)))
        storage.remove(self._record("margins", victim_id(victim)))
        storage.remove(self._record("victims", victim_id(victim)))

    def warn_if_incomplete(self) -> str | None:
        """Say so, and return what it lacks, if the last job did not leave the dataset whole."""
        if (manifest := self.manifest()).get("complete"):
            return None
        gaps = " ".join(manifest.get("gaps") or ["A job is running in it, or did not finish."])
        say(f"{self} is incomplete. {gaps}")
        return gaps

    def begin(self, plan: Plan | None, victims: list[VictimRecord], scorings: list[Scoring], base: int = 0) -> bool:
        """Claim the folder for this work. False if another job added to it meanwhile, so that it needs planning again.

        `base` is the number of parts of the stored plan that `plan` adds to, or 0 if it adds to none.
        """
        self._restore_records()
        if plan:
            claim(self._record("plans", f"{base:06d}") if base else self._record("plan"), plan.model_dump(mode="json"))
            self.check(plan, [])
            if (stored := self.stored_plan()) and stored.all_parts()[: len(plan.all_parts())] != plan.all_parts():
                return False
        if not (listed := self.inputs())[0] and listed[1]:
            self.claim_inputs(*listed)
        if not self._claim_victims(victims, scorings):
            return False
        for table in ALL_SCHEMAS if any(victim.is_detector for victim in victims) else SCHEMAS:
            sink = pa.BufferOutputStream()
            pq.ParquetWriter(sink, self.schema(table)).close()
            storage.publish(self.file(table, EMPTY), sink.getvalue().to_pybytes(), replace=False)
        self.summarise(count=False)
        return True

    def record_seconds(self, unit: str, seconds: float) -> None:
        """Beside the unit's files, whose bytes must not depend on the run that made them."""
        storage.publish(self._record("seconds", unit), storage.to_json(seconds))

    def sampling_seconds(self) -> float:
        """How long its workers took to make the samples, without their start-up."""
        return sum(storage.read_json(self._record("seconds", unit)) for unit in self.names("samples"))

    def claim_shard(self, shard: ShardRecord) -> ShardRecord:
        stored = ShardRecord(**claim(self._record("shards", shard_id(shard.name, shard.part)), shard.model_dump()))
        self.require_same_shard(stored, shard.digest)
        return stored

    def claim_bundle(self, shards: list[ShardRecord]) -> list[ShardRecord]:
        """Returns the folders that are in it for good, which are those of the first job that read it."""
        stored = claim(self._record("shards", str(shards[0].bundle)), [shard.model_dump() for shard in shards])
        return [ShardRecord(**one) for one in stored]

    def require_same_shard(self, stored: ShardRecord, digest: str) -> None:
        way_out = "Its images or their labels have changed. Use another --out, or put new images in a new shard."
        require_same(self.url, {"digest": stored.digest}, {"digest": digest}, f"contents of {stored.name}", way_out)

    def rows(self, table: str) -> dict[str, int]:
        """By file, from the footers."""
        names = self.names(table)
        return dict(zip(names, storage.in_parallel(lambda name: self._rows(table, name), names)))

    def _rows(self, table: str, name: str) -> int:
        return footer(self.file(table, name)).num_rows

    def summarise(self, count: bool = True) -> Manifest:
        """Write the manifest and the card, from the files alone."""
        counts, samples = None, {}
        self.__dict__.pop("plan", None)  # Another job may have added to it.
        if count:
            samples = self.rows("samples")
            counts = {table: sum(self.rows(table).values()) for table in ("sources", "skipped")}
            whole = {transfer_name(name, one) for one in self.scored() if one.is_whole for name in samples}
            transfers = sum(
                storage.for_each(
                    self.url,
                    lambda name: samples[samples_of(name)] if name in whole else self._rows("transfers", name),
                    [name for name in self.names("transfers") if samples_of(name) in samples],
                )
            )
            counts |= {"samples": sum(samples.values()), "transfers": transfers}
        shards, scored = self.shards(), self.scored()
        read = {(shard.name, shard.part) for shard in shards}
        unread = sorted({one.name for one in self.inputs()[1] if (one.name, one.part) not in read})
        gaps = self._gaps(shards, unread, scored, set(samples)) if count else []
        manifest = Manifest(
            **dict(self.plan),
            victims=self.victims(),
            scored=[one.to_json() for one in scored],
            margins=self.margins(),
            shards=shards,
            counts=counts,
            complete=count and not gaps,
            gaps=gaps,
            unread=unread,
            versions=versions(),
        )
        storage.publish(storage.join(self.url, "manifest.json"), manifest.model_dump_json(indent=1).encode())
        storage.publish(storage.join(self.url, "README.md"), card(manifest).encode())
        return manifest

    def _gaps(self, shards: list[ShardRecord], unread: list[str], scored: list[Scoring], made: set[str]) -> list[str]:
        gaps, units, stored = [], {*map(unit_of, made)}, set(self.names("transfers"))
        if lacking := sorted({*unread, *(shard.name for shard in shards if not units.issuperset(units_of(shard)))}):
            gaps.append(f"It lacks samples of {first_few(lacking, 5)}: run generate on that input again.")
        parts = [
            own for n, own in enumerate(self.plan.all_parts()) if any(samples_name(u, n) not in made for u in units)
        ]
        if attacks := list(dict.fromkeys(f"{name} at eps {eps}" for part in parts for name, eps, _ in part)):
            gaps.append(f"Some photos lack the samples of {first_few(attacks, 5)}: run generate with that again.")
        victims = sorted({one.victim for one in scored if any(transfer_name(name, one) not in stored for name in made)})
        return gaps + [
            f"{one} has not scored all samples: run evaluate with it, or with --drop {one}." for one in victims
        ]

    def _versions(self, kind: str) -> list[str]:
        names = storage.names(folders.hidden(self.url, kind))
        return [name.removesuffix(".json") for name in names if name.endswith(".json")]

    def _record(self, *names: str) -> str:
        return folders.hidden(self.url, *names) + ".json"

    def manifest(self) -> dict:
        return storage.read_json(storage.join(self.url, "manifest.json")) or {}

    def _records(self, kind: str) -> list:
        # Copies often leave hidden folders behind. The manifest repeats what .cgnc holds.
        if not storage.exists(self._record("plan")):
            return self.manifest().get(kind, [])
        folder = folders.hidden(self.url, kind)
        urls = [storage.join(folder, name) for name in storage.names(folder) if name.endswith(".json")]
        return storage.for_each(folder, storage.read_json, urls)

    def _restore_records(self) -> None:
        if storage.exists(self._record("plan")) or not (plan := self.stored_plan()):
            return
        shards = sorted(self.shards(), key=lambda shard: shard.bundle or "")
        for bundle, own in itertools.groupby(shards, lambda shard: shard.bundle):
            records = list(own)
            self.claim_bundle(records) if bundle else storage.in_parallel(self.claim_shard, records)
        for victim, margin in self.margins().items():
            self.claim_margin(victim, margin)
        self._claim_victims(self.victims(), self.scored())
        claim(self._record("plan"), plan.model_dump(mode="json"))

    def _claim_victims(self, victims: list[VictimRecord], scored: list[Scoring]) -> bool:
        for victim in victims:
            claim(self._record("victims", victim_id(victim.name)), victim.model_dump())
        self.check(None, victims)
        return all(Scoring(*claim(self._record("scored", scoring_id(one)), one.to_json())) == one for one in scored)


def _fixed(plan: Plan) -> dict[str, object]:
    """What no later command may change."""
    settings = {key: value for key, value in plan.settings.items() if key not in ("generators", "samples_per_image")}
    return settings | {"classes": plan.class_names}


@storage.retrying
def footer(url: str) -> pq.FileMetaData:
    with storage.opened(url, cache_type="none") as file:
        return pq.read_metadata(file)


def versions() -> dict[str, str]:
    found = {}
    for package in ("cgnc", "torch", "timm", "ray", "pillow", "pyarrow"):
        with suppress(PackageNotFoundError):  # Run from a checkout, as `ray job submit` does.
            found[package] = version(package)
    return found
