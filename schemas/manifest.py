"""The JSON records of a dataset, and of a running job."""

from typing import Any, Literal

from pydantic import BaseModel, ConfigDict

FORMAT = 1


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


class VictimRecord(Record):
    name: str
    hash: str | None
    """Of its weights. None for a victim that returns only labels."""
    precision: str
    size: int | None
    mean: list[float]
    std: list[float]
    interpolation: str
    class_map: dict[str, str | int] | None


class ShardRecord(Record):
    name: str
    """Relative to the input's root. For a folder of images, the subfolder."""
    part: int
    """A large folder is read in parts. 0 otherwise."""
    stamp: str
    """Size and time of the file. While it stays the same, the content is not read again."""
    digest: str
    """Of its keys, labels and image bytes."""
    units: list[int]
    """How many images each of its units has, skipped ones included."""


class Plan(Record):
    """What fixes a dataset's rows. It is written once, before any of them."""

    format: int = FORMAT
    settings: dict[str, Any]
    class_names: list[str]
    generators: list[GeneratorRecord]


class Manifest(Plan):
    """The plan, and a summary of what the files held when a job last started or ended."""

    victims: list[VictimRecord]
    scored: list[tuple[str, str]]
    """Pairs of a victim and a defence."""
    shards: list[ShardRecord]
    counts: dict[str, int] | None
    """Rows by table. None while a job runs."""
    complete: bool
    versions: dict[str, str]


class Heartbeat(Record):
    command: str
    state: Literal["running", "finished", "failed", "interrupted"]
    done: float
    total: float | None
    unit: str
    detail: str
    host: str
    pid: int
    updated: float
    """Unix time."""
