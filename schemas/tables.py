"""The Arrow schemas of a dataset's tables."""

import json
from collections import Counter

import pyarrow as pa

# Hugging Face `datasets` shows a picture only for exactly this struct.
IMAGE = pa.struct([("bytes", pa.binary()), ("path", pa.string())])

_SAMPLE = [
    ("sample_id", pa.string()),
    ("source_id", pa.string()),
    ("label", pa.int64()),
    ("target", pa.int64()),
    ("generator", pa.string()),
]

SCHEMAS = {
    "sources": pa.schema(
        [
            ("source_id", pa.string()),
            ("key", pa.string()),
            ("shard", pa.string()),
            ("label", pa.int64()),
            ("image", IMAGE),
        ]
    ),
    "samples": pa.schema(
        [*_SAMPLE, ("eps", pa.int32()), ("linf", pa.int32()), ("psnr", pa.float32()), ("image", IMAGE)]
    ),
    "transfers": pa.schema(
        [
            *_SAMPLE,
            ("surrogate", pa.string()),
            ("eps", pa.int32()),
            ("victim", pa.string()),
            ("defence", pa.string()),
            ("is_surrogate", pa.bool_()),
            ("clean_pred", pa.int64()),
            ("adv_pred", pa.int64()),
            ("target_prob", pa.float32()),
            ("target_rank", pa.int32()),
            ("success", pa.bool_()),
        ]
    ),
    "skipped": pa.schema([("key", pa.string()), ("shard", pa.string()), ("reason", pa.string())]),
}

DETECTIONS = pa.schema(
    [
        ("sample_id", pa.string()),
        ("victim", pa.string()),
        ("defence", pa.string()),
        ("detections", pa.int32()),
        ("clean_detections", pa.int32()),
        ("vanished", pa.int32()),
    ]
)
"""Only a dataset that has a detector among its victims has this table."""
ALL_SCHEMAS = SCHEMAS | {"detections": DETECTIONS}

COPIED_TO_TRANSFERS = [name for name in SCHEMAS["samples"].names if name in SCHEMAS["transfers"].names]


def schema(table: str, class_names: list[str]) -> pa.Schema:
    """A table's schema, with the metadata from which `datasets` takes images and class names."""
    plain = ALL_SCHEMAS[table]
    if "image" not in plain.names:
        return plain
    label = {"_type": "ClassLabel", "names": unique_names(class_names)}
    features = {"image": {"_type": "Image"}} | {name: label for name in ("label", "target") if name in plain.names}
    return plain.with_metadata({"huggingface": json.dumps({"info": {"features": features}})})


def unique_names(names: list[str]) -> list[str]:
    """ImageNet has two "crane" and two "maillot". Each of a repeated name gets its index appended."""
    counts = Counter(names)
    return [f"{name} ({index})" if counts[name] > 1 else name for index, name in enumerate(names)]
