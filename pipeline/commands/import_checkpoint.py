"""`import`: turn a checkpoint of the CGNC authors into a generator file."""

import io
from typing import Any

from cgnc.classes import imagenet
from cgnc.classifiers.loading import published_size
from cgnc.errors import InputError
from cgnc.generators import authors
from pipeline.io import folders, storage
from pipeline.io.options import configure, output_url
from schemas.configs import ImportConfig


def import_checkpoint(
    checkpoint: storage.Location, out: storage.Location | None = None, **options: Any
) -> dict[str, Any]:
    """The surrogates are only recorded, so that they are known as white-box victims. They are not downloaded."""
    config = configure(ImportConfig, options | {"out": out})
    source, target = storage.absolute(checkpoint), output_url(config)
    if not config.surrogates:
        raise InputError(
            "A checkpoint does not say what it was trained against. Give --surrogates, such as resnet152.tv_in1k."
        )
    sizes = [published_size(name) for name in config.surrogates]
    targets = imagenet().select(config.targets)
    if (storage.info(source) or {}).get("type") != "file":
        raise InputError(f"There is no file {storage.redacted(source)}.")
    if (storage.info(target) or {}).get("type") == "directory":
        target = storage.join(target, folders.GENERATOR)
    file, surrogates = io.BytesIO(storage.read(source)), dict.fromkeys(config.surrogates)
    generator = authors.import_checkpoint(
        file, storage.redacted(source), targets, surrogates, config.eps, config.size or sizes[0]
    )
    content = generator.to_bytes()
    if not storage.publish(target, content, replace=False) and storage.read(target) != content:
        raise InputError(f"{storage.redacted(target)} exists, with other contents. Use another --out.")
    return {"generator": storage.redacted(target)}
