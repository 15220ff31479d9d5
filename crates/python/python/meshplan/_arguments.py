"""From keyword arguments to the text that a job's keys take."""

from __future__ import annotations

import json
import operator
import os
from collections.abc import Mapping
from typing import Any, TypeAlias

from meshplan import _native
from meshplan._errors import input_error

Path: TypeAlias = "str | os.PathLike[str]"
_MOST = 2**32 - 1


def job_source(
    strategy: str | None,
    job: Path | None,
    settings: Mapping[str, object],
) -> _native.JobSource:
    """A job file, with the keys that replace its own. A value of None is left out."""
    if isinstance(strategy, os.PathLike) or str(strategy).endswith((".toml", ".json")):
        cause = f"the strategy {str(strategy)!r} is a file"
        raise input_error("strategy", cause, "give it as `job`")
    given = {"strategy": strategy, **settings}
    model_config = None
    model = given.pop("model", None)
    if isinstance(model, os.PathLike) or (isinstance(model, str) and _is_path(model)):
        if not os.path.exists(model):
            fix = "for a model on the hub, give `AutoConfig.from_pretrained(name)`"
            raise input_error("model", f"there is no file {str(model)!r}", fix)
        given["config"] = model
    elif isinstance(model, str):
        given["preset"] = model
    elif model is not None:
        model_config = _config_text(model)

    pairs = []
    for key, value in given.items():
        # This one key is set once for each of its files.
        repeats = key == "measured" and isinstance(value, list | tuple)
        values: Any = value if repeats else [value]
        pairs += [(key, _text(each)) for each in values if each is not None]
    return _native.JobSource(job, pairs, model_config)


def count(name: str, value: int, least: int = 0) -> int:
    """`value`, if the native module can take it as a rank or a count."""
    if least <= operator.index(value) <= _MOST:
        return value
    raise input_error(name, f"`{name}` is {value}", f"use {least} to {_MOST}")


def _is_path(model: str) -> bool:
    return os.sep in model or model.endswith(".json") or os.path.isdir(model)


def _config_text(model: Any) -> str:
    """The config.json of a transformers config, of a model that has one, or of a dict."""
    config = getattr(model, "config", model)
    if isinstance(config, Mapping):
        return json.dumps(dict(config), default=str)
    if hasattr(config, "to_json_string"):
        return str(config.to_json_string(use_diff=False))
    raise input_error(
        "model",
        f"`model` is of the type {type(model).__name__}",
        "give a transformers config, a dict, a preset's name or a config.json",
    )


def _text(value: object) -> str:
    if isinstance(value, os.PathLike):
        return os.fsdecode(value)
    if isinstance(value, Mapping):
        sizes = value.items()
        return ",".join(f"{name}={'_' if n is None else n}" for name, n in sizes)
    if isinstance(value, list | tuple):
        return ",".join(map(_text, value))
    return str(value)
