"""The errors that users see as one message, without a traceback."""

import shlex
import sys
from collections.abc import Iterable
from difflib import get_close_matches
from importlib import import_module
from importlib.util import find_spec
from typing import Any


class InputError(ValueError):
    """Something that the user gave cannot be used. Trying again will not help."""


class JobError(RuntimeError):
    """A job did not finish. What it finished is kept, and the same command resumes it."""


def did_you_mean(word: str, known: Iterable[str]) -> str:
    """A sentence that offers the closest of `known`, or nothing when none is close."""
    close = get_close_matches(word, list(known), n=4)
    return f" Did you mean {', '.join(map(repr, close))}?" if close else ""


def extra(module: str, name: str) -> Any:
    """Import a library that comes with the extra `name`, or say how to install it."""
    if find_spec(module) is None:
        raise InputError(
            f"This model needs {module}, from the extra cgnc[{name}]. Install it with: "
            f"uv pip install --python {shlex.quote(sys.executable)} {module}"
        )
    return import_module(module)
