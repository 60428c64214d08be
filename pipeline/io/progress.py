"""What workers tell the driver while a job runs."""

import traceback
from collections import Counter

from cgnc.errors import InputError, JobError
from pipeline.io import storage

_MOST_ATTEMPTS = 10


class Progress:
    """The one record of a job's progress. Work is named by keys, so that a retry overwrites its own figure.

    Workers get a stand-in that forwards each call to this object, so they use only its methods.
    """

    def __init__(self) -> None:
        self._done: dict[str, float] = {}
        self._expected: dict[str, float] = {}
        self._failures: dict[str, str] = {}
        self._unreadable: dict[str, str] = {}
        self._attempts: Counter[str] = Counter()
        self._log: list[str] = []
        self._detail = ""
        self._is_told: dict[str, bool] = {}

    def expect(self, key: str, total: float) -> None:
        self._expected[key] = total

    def update(self, key: str, done: float, detail: str = "") -> None:
        self._done[key], self._detail = done, detail or self._detail

    def read(self, pieces: int) -> tuple[float, float | None, str]:
        """Done, total and a line of detail. Pieces whose size is not known yet count as the mean of the others."""
        total = sum(self._expected.values()) * pieces / len(self._expected) if self._expected else None
        return sum(self._done.values()), total, self._detail

    def attempt(self, key: str) -> int:
        self._attempts[key] += 1
        return self._attempts[key]

    def failures(self, new: dict[str, str] | None = None) -> dict[str, str]:
        """Why each part of the job failed, while the rest went on. `new` adds to them."""
        self._failures |= new or {}
        return self._failures

    def unreadable(self, new: dict[str, str] | None = None) -> dict[str, str]:
        """Why each training photo could not be read. `new` adds to them."""
        self._unreadable |= new or {}
        return self._unreadable

    def announce(self, place: str) -> None:
        """What a worker runs on. The user hears of each kind once."""
        self._is_told.setdefault(place, False)

    def take_announcements(self) -> list[str]:
        new = [place for place, is_told in self._is_told.items() if not is_told]
        self._is_told |= dict.fromkeys(new, True)
        return new

    def log(self, text: str) -> None:
        self._log.append(text)

    def take_log(self) -> list[str]:
        taken, self._log = self._log, []
        return taken


def log_error(progress: Progress, error: Exception) -> str:
    """Put the traceback in the job's log, and return one message for the user."""
    progress.log("".join(traceback.format_exception(error)))
    is_ours = isinstance(error, InputError | JobError)
    return storage.redacted(str(error) if is_ours else f"{type(error).__name__}: {error}")


def count_attempt(progress: Progress, work: str) -> None:
    """Ray retries for ever, which suits lost nodes but not work that kills its own process."""
    if progress.attempt(work) > _MOST_ATTEMPTS:
        raise JobError(f"{work} killed its worker {_MOST_ATTEMPTS} times. If memory ran out, ask for fewer --workers.")
