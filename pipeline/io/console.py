"""Messages and progress bars, on stderr. Results go to stdout."""

from collections.abc import Iterable

from rich.console import Console
from rich.progress import track

from pipeline.io import storage

_MOST_NOTES = 8

console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)


def say(message: str) -> None:
    console.print(storage.redacted(message))


def say_notes(notes: Iterable[str]) -> None:
    """Many folders or shards may each have the same kind of note, so only the first few are shown."""
    if distinct := list(dict.fromkeys(notes)):
        say(first_few(distinct, _MOST_NOTES, "\n"))


def first_few(items: list[str], most: int, between: str = ", ") -> str:
    return between.join(items[:most] + [f"and {len(items) - most:,} more"] * (len(items) > most))


def with_progress_bar[T](items: Iterable[T], command: str, total: int | None = None) -> Iterable[T]:
    """For work that runs in this process."""
    return track(items, command, total, console=console, transient=True, disable=not console.is_terminal)
