"""Keep what was found out about one of timm's models, since loading and probing it takes the driver seconds."""

import os
from collections.abc import Callable
from contextlib import suppress
from importlib.metadata import version

from pydantic import TypeAdapter

from cgnc.classifiers.loading import ModelSpec
from pipeline.io import storage
from pipeline.io.hashing import short_hash


def remembered[T](kind: type[T], spec: ModelSpec, question: object, find: Callable[[], T]) -> T:
    """What `find` gives, or gave for the same `question` about the same downloaded weights.

    Any other model is a user's own, whose code may have changed. A cache that cannot be used only costs time.
    """
    adapter = TypeAdapter(kind)
    with suppress(OSError, ValueError):
        if file := _file_for(spec, question):
            return adapter.validate_json(storage.read(file))
    found = find()
    with suppress(OSError, ValueError):
        if file := _file_for(spec, question):  # `find` may have downloaded the weights.
            storage.publish(file, adapter.dump_json(found))
    return found


def _file_for(spec: ModelSpec, question: object) -> str | None:
    from huggingface_hub import cached_assets_path, try_to_load_from_cache

    weights = spec == ModelSpec(spec.model) and try_to_load_from_cache(f"timm/{spec.model}", "model.safetensors")
    if not isinstance(weights, str):
        return None
    key = (os.path.realpath(weights), os.stat(weights).st_mtime_ns, version("timm"), version("cgnc"), question)
    return str(cached_assets_path("cgnc", "checks") / f"{short_hash(*key)}.json")
