"""Load from the Hugging Face cache without asking the hub."""

from collections.abc import Callable
from contextlib import suppress
from unittest.mock import patch


def cached_first[T](load: Callable[[], T]) -> T:
    """Only a model that is not cached goes to the network.

    The hub's client would ask about every cached file, from every worker, and could swap weights in mid-job.
    """
    with suppress(Exception), patch("huggingface_hub.constants.HF_HUB_OFFLINE", True):
        return load()
    return load()
