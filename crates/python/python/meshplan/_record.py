"""Typed access to a report's JSON."""

from __future__ import annotations

import copy
import functools
from typing import Any, get_args, get_type_hints


class Record:
    """A JSON object, whose fields are the attributes that a subclass annotates."""

    def __init__(self, fields: dict[str, Any]) -> None:
        self._fields = fields
        for name, kind in self._nested_kinds().items():
            setattr(self, name, _wrapped(fields[name], kind))

    def to_dict(self) -> dict[str, Any]:
        """The fields as the command prints them with `--format json`."""
        return copy.deepcopy(self._fields)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, type(self)) and self._fields == other._fields

    def __repr__(self) -> str:
        names = self._nested_kinds()
        fields = ", ".join(f"{name}={getattr(self, name)!r}" for name in names)
        return f"{type(self).__name__}({fields})"

    @classmethod
    @functools.cache
    def _nested_kinds(cls) -> dict[str, type[Record] | None]:
        """For each field, the kind of record that it holds, alone or in a list."""
        return {name: _kind_in(hint) for name, hint in get_type_hints(cls).items()}


def _kind_in(hint: Any) -> type[Record] | None:
    if not get_args(hint):
        return hint if isinstance(hint, type) and issubclass(hint, Record) else None
    return next(filter(None, map(_kind_in, get_args(hint))), None)


def _wrapped(value: Any, kind: type[Record] | None) -> Any:
    if kind is None or value is None:
        return copy.deepcopy(value)
    return [kind(each) for each in value] if isinstance(value, list) else kind(value)
