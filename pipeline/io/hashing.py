"""Short, stable names for things."""

import hashlib


def short_hash(*parts: object, digits: int = 16) -> str:
    return hashlib.sha256("\0".join(map(str, parts)).encode()).hexdigest()[:digits]
