"""The JSON records of a dataset, and of a running job."""

import math
from typing import Any, Literal, NamedTuple

from pydantic import BaseModel, ConfigDict

FORMAT = 2
JobState = Literal["running", "finished", "failed", "interrupted"]


class Record(BaseModel):
    model_config = ConfigDict(frozen=True, defer_build=True)


class GeneratorRecord(Record):
    name: str
    """The value of the `generator` column."""
    hash: str
    kind: Literal["base", "mft", "per-image"]
    targets: list[int]
    """Those that this dataset takes from it."""
    eps: int
    surrogates: dict[str, str | None]
    """Names, and weight hashes where known."""
    parent: str | None = None
    recipe: dict[str, Any] = {}
    history: list[dict[str, float | None]] = []
    """Its training curve."""
    fingerprints: dict[str, dict[str, list[float]]] = {}
    """What each surrogate computes."""
    prompts: dict[int, str] = {}
    """The user's own, by class. A zero-shot victim takes them."""
    addition: int = 0
    """0 for the dataset's first generators, 1 for those that the next command added, and so on."""


class VictimRecord(Record):
    name: str
    hash: str | None
    """A hash of its weights. None for a victim that returns only labels."""
    precision: str
    size: int | tuple[int, int] | None
    mean: list[float]
    std: list[float]
    interpolation: str
    class_map: dict[str, str | int] | None
    is_detector: bool = False


class ShardRecord(Record):
    name: str
    """Relative to the root of the input that first had it. For a folder of images, the subfolder."""
    part: int
    """A large folder is read in parts. 0 otherwise."""
    stamp: str
    """Size and time of the file, when it was first read."""
    digest: str
    """A hash of its keys, labels and image bytes."""
    units: list[int]
    """How many images each of its units has, skipped ones included."""
    scope: str | None = None
    """What its sources' ids are made from, besides their own names and bytes. None for the ids of format 1."""
    label_origins: list[str] = []
    notes: list[str] = []
    """What was left out of it, and why."""
    bundle: str | None = None
    """Small folders share one unit, which has this name."""


class InputRecord(Record):
    """A shard that some job set out to read. Its name in the dataset is fixed here, before it is opened."""

    name: str
    part: int = 0
    location: str | None = None
    """Where it was last seen. None in a dataset of format 1, or in a copy that lost its hidden folder."""
    stamp: str = ""
    size: int = 0
    files: dict[str, int] | None = None
    """For a folder, its images' sizes by name, where they are known."""
    scope: str | None = None
    bundle: str | None = None
    """The unit that it may share with other small folders."""


class Scoring(NamedTuple):
    """A victim behind a defence, on the sources whose ids lie in a range. Ids are taken as numbers from 0 to 1."""

    victim: str
    defence: str
    low: float = 0
    high: float = 1

    def covers(self, source_id: str) -> bool:
        return self.low <= int(source_id[:12], 16) / 16**12 < self.high

    @property
    def is_whole(self) -> bool:
        return (self.low, self.high) == (0, 1)

    def to_json(self) -> list[Any]:
        return list(self[:2] if self.is_whole else self)


Part = list[tuple[str, int, list[int]]]
"""The generators' names, each with an eps and targets, whose samples of one unit lie in one file."""


class Plan(Record):
    """What fixes a dataset's rows. A command that adds to it stores a new version, which keeps every earlier part."""

    format: int = FORMAT
    settings: dict[str, Any]
    class_names: list[str]
    generators: list[GeneratorRecord]
    parts: list[Part] = []
    """Empty until it grows: all generators are then one part."""

    def all_parts(self) -> list[Part]:
        return self.parts or [[(one.name, one.eps, one.targets) for one in self.generators]]

    def part(self, number: int) -> list[GeneratorRecord]:
        """With only the targets that this part has."""
        records = {(one.name, one.eps): one for one in self.generators}
        return [records[name, eps].model_copy(update={"targets": own}) for name, eps, own in self.all_parts()[number]]

    def draws_targets(self) -> bool:
        """Whether each source gets only some of the targets."""
        return (self.settings["targets_per_image"] or math.inf) < len(self.targets())

    def distinct_generators(self) -> list[GeneratorRecord]:
        """`generators` has a record for each eps of each generator. This has one for each generator."""
        return list({generator.name: generator for generator in self.generators}.values())

    def targets(self) -> tuple[int, ...]:
        return tuple(sorted({target for generator in self.generators for target in generator.targets}))

    def prompts(self) -> tuple[tuple[int, str], ...]:
        """The user's own, by class. Where generators differ, a multi-target one's holds. Additions change none."""
        ordered = sorted(self.part(0), key=lambda generator: generator.kind == "base")
        return tuple({index: text for generator in ordered for index, text in generator.prompts.items()}.items())


class Manifest(Plan):
    """The plan, and a summary of what the files held when a job last started or ended."""

    victims: list[VictimRecord]
    scored: list[list[Any]]
    """Each a victim and a defence, and under --score-share the rest of its `Scoring`."""
    margins: dict[str, float | None] = {}
    """For each victim that was tried in bf16, the lead in logits under which fp32 decides. None if it always does."""
    shards: list[ShardRecord]
    counts: dict[str, int] | None
    """Rows by table. None while a job runs."""
    complete: bool
    gaps: list[str] = []
    """What an incomplete dataset lacks, in words."""
    unread: list[str] = []
    """Shards that a job set out to read, and that have no rows yet."""
    versions: dict[str, str]


class Heartbeat(Record):
    command: str
    state: JobState
    done: float
    total: float | None
    detail: str
    host: str
    pid: int
    updated: float
    """Unix time."""
