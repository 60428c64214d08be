"""Load from the Hugging Face cache without asking the hub."""

from collections.abc import Callable
from contextlib import suppress

from cgnc.overrides import attribute_set


def cached_first[T](load: Callable[[], T]) -> T:
    """Only a model that is not cached goes to the network.

    The hub's client would ask about every cached file, from every worker, and could swap weights in mid-job.
    """
    from huggingface_hub import constants

    with suppress(Exception), attribute_set(constants, "HF_HUB_OFFLINE", True):
        return load()
    return load()
