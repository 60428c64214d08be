"""Change a setting of another library for the length of a `with` block."""

from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def attribute_set(owner: object, name: str, value: object) -> Iterator[None]:
    before = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, before)
