"""How jobs agree with no lock: the first to store a record wins, and every later job must want the same."""

import json
from typing import Any

from cgnc.errors import InputError
from pipeline.io import folders, storage
from pipeline.io.console import first_few


def claim(url: str, value: Any) -> Any:
    """Store `value` unless something is stored already, and return what is stored."""
    if (stored := storage.read_json(url)) is None:
        storage.publish(url, storage.to_json(value), replace=False)
        return storage.read_json(url)
    return stored


def require_same(
    out: str, stored: Any, wanted: Any, what: str = "settings", way_out: str = "Use another --out."
) -> None:
    """Refuse to go on in `out` with anything but what it was started with. Nothing stored passes."""
    if stored is not None and (lines := _differences(stored, json.loads(json.dumps(wanted)), "")):
        shown = first_few(lines, 10, "\n  ")
        raise InputError(f"{storage.redacted(out)} was started with other {what}. {way_out}\n  {shown}")


def check_folder(out: str, settings: dict[str, Any]) -> None:
    """Refuse an output that cannot be written, or that belongs to a job with other settings. Nothing is written."""
    storage.require_folder(out)
    require_same(out, storage.read_json(folders.hidden(out, "settings.json")), settings)


def claim_folder(out: str, settings: dict[str, Any], must_be_empty: bool = False) -> None:
    """Tie `out` to these settings for good."""
    storage.require_folder(out)
    url = folders.hidden(out, "settings.json")
    if must_be_empty and not storage.exists(url) and any(not name.startswith(".") for name in storage.names(out)):
        raise InputError(f"{storage.redacted(out)} is not empty. Use another --out.")
    require_same(out, claim(url, settings), settings)


def _differences(stored: Any, wanted: Any, name: str) -> list[str]:
    if isinstance(stored, dict) and isinstance(wanted, dict):
        keys = dict.fromkeys([*stored, *wanted])
        return [line for key in keys for line in _differences(stored.get(key), wanted.get(key), f"{name}.{key}")]
    return [] if stored == wanted else [f"{name[1:]}: was {_brief(stored)}, now {_brief(wanted)}"]


def _brief(value: Any) -> str:
    text = "absent" if value is None else json.dumps(value, ensure_ascii=False)
    return text if len(text) <= 100 else f"{text[:100]}..."
