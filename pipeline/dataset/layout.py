"""Where a dataset's files are, and the records that jobs agree on by being the first to write them."""

import re
from contextlib import suppress
from functools import cached_property
from importlib.metadata import PackageNotFoundError, version

import pyarrow as pa
import pyarrow.parquet as pq

from cgnc.errors import InputError
from pipeline.dataset.card import card
from pipeline.io import folders, storage
from pipeline.io.claims import claim, require_same
from pipeline.io.console import first_few, say
from pipeline.io.hashing import short_hash
from pipeline.io.status import last_heartbeat
from schemas.manifest import FORMAT, InputRecord, Manifest, Plan, ShardRecord, VictimRecord
from schemas.tables import ALL_SCHEMAS, SCHEMAS, schema

EMPTY = "empty"
"""A file with no rows in each table, so that its glob reads from the first moment."""


def shard_id(name: str, part: int) -> str:
    return short_hash(name, part)


def unit_name(shard: ShardRecord, number: int) -> str:
    return f"{shard_id(shard.name, shard.part)}-{number:05d}"


def units_of(shard: ShardRecord) -> list[str]:
    return [unit_name(shard, number) for number in range(len(shard.units))]


def victim_id(name: str) -> str:
    return f"{re.sub(r'[^a-z0-9_]+', '_', name.lower())[:40]}_{short_hash(name, digits=8)}"


def transfer_name(unit: str, victim: str, defence: str) -> str:
    return f"{unit}-{victim_id(victim)}-{defence}"


def unit_of(name: str) -> str:
    """From the name of any table's file."""
    return "-".join(name.split("-")[:2])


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
        stored = storage.read_json(self._record("plan")) or self.manifest()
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
        return sorted((ShardRecord(**stored) for stored in self._records("shards")), key=lambda s: (s.name, s.part))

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

    def scored(self) -> list[tuple[str, str]]:
        """The pairs of a victim and a defence that some job set out to score."""
        return sorted((victim, defence) for victim, defence in self._records("scored"))

    def check(self, plan: Plan | None, victims: list[VictimRecord]) -> None:
        """Refuse what does not belong with the rows that are here. Nothing is written."""
        stored = self.stored_plan()
        if plan and stored:
            require_same(self.url, stored.settings, plan.settings)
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
        versions = [name for name in storage.names(folders.hidden(self.url, "inputs")) if name.endswith(".json")]
        if versions:
            stored = storage.read_json(self._record("inputs", f"{len(versions) - 1:06d}"))
            return len(versions), [InputRecord(**one) for one in stored]
        # Format 1 has no such list, and a copy may have lost it.
        manifest, beat = self.manifest(), last_heartbeat(self.url)
        was_cut_short = manifest.get("complete") is False and (not beat or beat.command == "generate")
        unread = manifest.get("unread", ["the rest of an earlier generate's input"] * was_cut_short)
        records = [InputRecord(name=s.name, part=s.part, stamp=s.stamp, scope=s.scope) for s in self.shards()]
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
        for defence in (defence for name, defence in self.scored() if name == victim):
            storage.remove(self._record("scored", f"{victim_id(victim)}-{defence}"))
        storage.remove(self._record("victims", victim_id(victim)))

    def warn_if_incomplete(self) -> str | None:
        """Say so, and return what it lacks, if the last job did not leave the dataset whole."""
        if (manifest := self.manifest()).get("complete"):
            return None
        gaps = " ".join(manifest.get("gaps") or ["A job is running in it, or did not finish."])
        say(f"{self} is incomplete. {gaps}")
        return gaps

    def begin(self, plan: Plan | None, victims: list[VictimRecord], defences: list[str]) -> None:
        """Claim the folder for this plan and these victims. If another job claimed it first, it must agree."""
        self._restore_records()
        if plan:
            claim(self._record("plan"), plan.model_dump(mode="json"))
        self.check(plan, [])
        if not (listed := self.inputs())[0] and listed[1]:
            self.claim_inputs(*listed)
        self._claim_victims(victims, [(victim.name, defence) for victim in victims for defence in defences])
        for table in ALL_SCHEMAS if any(victim.is_detector for victim in victims) else SCHEMAS:
            sink = pa.BufferOutputStream()
            pq.ParquetWriter(sink, self.schema(table)).close()
            storage.publish(self.file(table, EMPTY), sink.getvalue().to_pybytes(), replace=False)
        self.summarise(count=False)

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

    def require_same_shard(self, stored: ShardRecord, digest: str) -> None:
        way_out = "Its images or their labels have changed. Use another --out, or put new images in a new shard."
        require_same(self.url, {"digest": stored.digest}, {"digest": digest}, f"contents of {stored.name}", way_out)

    def rows(self, table: str) -> dict[str, int]:
        """By file, from the footers."""
        names = self.names(table)
        return dict(zip(names, storage.in_parallel(lambda name: footer(self.file(table, name)).num_rows, names)))

    def summarise(self, count: bool = True) -> Manifest:
        """Write the manifest and the card, from the files alone."""
        counts, samples = None, {}
        if count:
            samples = self.rows("samples")
            counts = {table: sum(self.rows(table).values()) for table in ("sources", "skipped")}
            transfers = sum(samples.get(unit_of(name), 0) for name in self.names("transfers"))
            counts |= {"samples": sum(samples.values()), "transfers": transfers}
        shards, scored = self.shards(), self.scored()
        read = {(shard.name, shard.part) for shard in shards}
        unread = sorted({one.name for one in self.inputs()[1] if (one.name, one.part) not in read})
        gaps = self._gaps(shards, unread, scored, set(samples)) if count else []
        manifest = Manifest(
            **dict(self.plan),
            victims=self.victims(),
            scored=scored,
            shards=shards,
            counts=counts,
            complete=count and not gaps,
            gaps=gaps,
            unread=unread,
            versions=_versions(),
        )
        storage.publish(storage.join(self.url, "manifest.json"), manifest.model_dump_json(indent=1).encode())
        storage.publish(storage.join(self.url, "README.md"), card(manifest).encode())
        return manifest

    def _gaps(
        self, shards: list[ShardRecord], unread: list[str], scored: list[tuple[str, str]], made: set[str]
    ) -> list[str]:
        lacking = sorted({*unread, *(shard.name for shard in shards if not made.issuperset(units_of(shard)))})
        stored = set(self.names("transfers"))
        victims = sorted({pair[0] for pair in scored if any(transfer_name(unit, *pair) not in stored for unit in made)})
        gaps = [f"{name} has not scored all samples: run evaluate with it, or with --drop {name}." for name in victims]
        if lacking:
            gaps.insert(0, f"It lacks samples of {first_few(lacking, 5)}: run generate on that input again.")
        return gaps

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
        storage.in_parallel(self.claim_shard, self.shards())
        self._claim_victims(self.victims(), self.scored())
        claim(self._record("plan"), plan.model_dump(mode="json"))

    def _claim_victims(self, victims: list[VictimRecord], scored: list[tuple[str, str]]) -> None:
        for victim in victims:
            claim(self._record("victims", victim_id(victim.name)), victim.model_dump())
        self.check(None, victims)
        for name, defence in scored:
            claim(self._record("scored", f"{victim_id(name)}-{defence}"), [name, defence])


@storage.retrying
def footer(url: str) -> pq.FileMetaData:
    with storage.opened(url, cache_type="none") as file:
        return pq.read_metadata(file)


def _versions() -> dict[str, str]:
    found = {}
    for package in ("cgnc", "torch", "timm", "ray", "pillow", "pyarrow"):
        with suppress(PackageNotFoundError):  # Run from a checkout, as `ray job submit` does.
            found[package] = version(package)
    return found
