"""A command's options, from keywords and a TOML file."""

import os
import tomllib
from typing import Any, get_args

from pydantic import TypeAdapter, ValidationError

from cgnc.errors import InputError, did_you_mean
from pipeline.io import live_models, storage
from schemas.configs import (
    COMMANDS,
    ExportConfig,
    GenerateConfig,
    Options,
    OutputOptions,
    RunConfig,
    ScoringOptions,
    TableFormat,
)

_ONE_OF = ({"steps", "minutes", "budget"}, {"generator", "method"})
"""Setting one of these unsets the others that a lower layer set."""


def configure[C: Options](kind: type[C], options: dict[str, Any]) -> C:
    """Keywords win over the file that `config` names. In it, a [command] table wins over the top level.

    Tables such as `recipe` are merged key by key.
    """
    given = {
        key: os.fspath(value) if isinstance(value, os.PathLike) else live_models.named(value)
        for key, value in options.items()
        if value is not None
    }
    layers = _file_layers(kind, storage.absolute(given.pop("config"))) if "config" in given else []
    merged: dict[str, Any] = {}
    for layer in [*layers, given]:
        for rivals in _ONE_OF:
            if layer.keys() & rivals:
                merged = {key: value for key, value in merged.items() if key not in rivals}
        for key, value in layer.items():
            value = _underscored(value) if key == "recipe" and isinstance(value, dict) else value
            is_table = isinstance(value, dict) and isinstance(merged.get(key), dict)
            merged[key] = merged[key] | value if is_table else value
    if kind is GenerateConfig and layers and not merged.get("method"):
        # At the top level these are meant for training, or for a per-image method.
        for key in {"surrogates", "iterations"} - layers[1].keys() - given.keys():
            merged.pop(key, None)
    if kind is RunConfig and layers and "generator" not in layers[1].keys() | given.keys():
        merged.pop("generator", None)  # At the top level it is meant for finetune or generate.
    return validated(kind, merged, "option")


def model_names(models: Any) -> list[str]:
    """From a command's first argument: names with commas between them, paths or live modules, or a list of those."""
    names = configure(ScoringOptions, {"victims": models}).victims
    if not names or names == ["none"]:
        raise InputError("Give a model.")
    return names


def output_url(config: OutputOptions) -> str:
    if not config.out:
        raise InputError("Give --out, or `out` in the config file.")
    return storage.absolute(config.out)


def _file_layers(kind: type[Options], url: str) -> list[dict[str, Any]]:
    top = read_toml(url)
    tables = {name: _underscored(top.pop(name)) for name in COMMANDS if isinstance(top.get(name), dict)}
    known = {field for config in COMMANDS.values() for field in config.model_fields}
    for key in top.keys() - known:
        raise InputError(
            f"{storage.redacted(url)} has the unknown key {key!r}.{did_you_mean(key, [*known, *COMMANDS])}"
        )
    own = next(name for name, config in COMMANDS.items() if config is kind)
    if own == "run" and (stages := tables.keys() & {"train", "finetune", "generate"}):
        raise InputError(
            f"run does not read the table [{min(stages)}] of {storage.redacted(url)}. Put its keys under [run]."
        )
    shared = {key: value for key, value in top.items() if key in kind.model_fields}
    # Two keys mean different things to different commands. Each takes only a value that is meant for it.
    others = get_args(TableFormat if own == "export" else ExportConfig.model_fields["format"].annotation)
    if shared.get("format") in others:
        del shared["format"]
    if "out" in shared and str(shared["out"]).lower().endswith((".html", ".htm")) != (own == "report"):
        del shared["out"]
    return [shared, tables.get(own, {})]


def read_toml(url: str) -> dict[str, Any]:
    try:
        return _underscored(tomllib.loads(storage.read_text(url)))
    except tomllib.TOMLDecodeError as error:
        raise InputError(f"{storage.redacted(url)} is not valid TOML: {error}.") from error


def _underscored(table: dict[str, Any]) -> dict[str, Any]:
    return {key.replace("-", "_"): value for key, value in table.items()}


def validated[T](kind: type[T], values: dict[str, Any], what: str) -> T:
    """A pydantic model or a dataclass from `values`, or one message about the first that is wrong."""
    fields = getattr(kind, "model_fields", None) or getattr(kind, "__dataclass_fields__")  # noqa: B009
    for key in values.keys() - fields.keys():
        raise InputError(f"There is no {what} {key!r}.{did_you_mean(key, fields)}")
    for key, value in values.items():
        # pydantic takes true for the number 1.
        is_switch = bool in (getattr(fields[key], "annotation", None), getattr(fields[key], "type", None))
        if not is_switch and any(
            isinstance(one, bool) for one in (value if isinstance(value, list | tuple) else [value])
        ):
            raise InputError(f"The {what} {key} cannot be {value!r}: it is not a switch.")
    try:
        return TypeAdapter(kind).validate_python(values)
    except ValidationError as error:
        raise InputError(explain(error, what)) from error


def explain(error: ValidationError, what: str) -> str:
    first = error.errors()[0]
    cause = first["msg"].removeprefix("Value error, ")
    if not first["loc"]:
        return f"Bad {what}s: {cause}."
    if first["type"] == "missing":
        return f"The {what} {first['loc'][0]} is missing."
    return f"The {what} {first['loc'][0]} cannot be {first['input']!r}: {cause[0].lower()}{cause[1:]}."
