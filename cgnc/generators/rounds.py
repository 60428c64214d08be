"""A generator that trains for longer gets a new file beside the old: NAME.longer1.safetensors, and so on."""

import re
from collections.abc import Iterable

_MARK = re.compile(r"\.longer(\d+)(?=\.|$)")


def in_round(name: str, number: int) -> str:
    """The name of a file or folder after so many further rounds of training."""
    stem, dot, suffix = name.partition(".")
    return f"{stem}.longer{number}{dot}{suffix}" if number else name


def round_of(name: str) -> int:
    return int(found[1]) if (found := _MARK.search(name)) else 0


def latest(names: Iterable[str]) -> dict[str, str]:
    """By each first round's name, the name of the last."""
    return {_MARK.sub("", name): name for name in sorted(names, key=round_of)}
