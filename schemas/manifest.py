"""The JSON records of a dataset, and of a running job."""

from typing import Any, Literal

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


class Plan(Record):
    """What fixes a dataset's rows. It is written once, before any of them."""

    format: int = FORMAT
    settings: dict[str, Any]
    class_names: list[str]
    generators: list[GeneratorRecord]

    def distinct_generators(self) -> list[GeneratorRecord]:
        """`generators` has a record for each eps of each generator. This has one for each generator."""
        return list({generator.name: generator for generator in self.generators}.values())

    def targets(self) -> tuple[int, ...]:
        return tuple(sorted({target for generator in self.generators for target in generator.targets}))

    def prompts(self) -> tuple[tuple[int, str], ...]:
        """The user's own, by class. Where generators differ, a multi-target one's holds."""
        ordered = sorted(self.generators, key=lambda generator: generator.kind == "base")
        return tuple({index: text for generator in ordered for index, text in generator.prompts.items()}.items())


class Manifest(Plan):
    """The plan, and a summary of what the files held when a job last started or ended."""

    victims: list[VictimRecord]
    scored: list[tuple[str, str]]
    """Pairs of a victim and a defence."""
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
