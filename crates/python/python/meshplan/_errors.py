"""Exceptions and warnings."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from meshplan.reports import Finding


class Error(Exception):
    """Any error of meshplan. It prints its cause and its fix."""

    cause: str
    fix: str | None = None
    settings: Sequence[str] = ()
    """The keyword arguments or job-file keys that it is about."""
    ranks: Sequence[int] = ()
    """The ranks at fault, where they are known."""
    hosts: Sequence[str] = ()
    sizes: Mapping[str, int] = {}
    """The numbers that the cause mentions, by name."""

    def __init__(self, message: str) -> None:
        super().__init__(message)
        self.cause = message


class InputError(Error, ValueError):
    """An argument or a file is wrong, or does not fit the job."""

    file: str | None = None
    """The job file, if the fault is in one."""
    line: int | None = None


class LaunchError(InputError):
    """The launcher's variables are wrong, or leave this rank without a device."""


class JoinError(Error, RuntimeError):
    """The ranks could not meet and agree. All that came get the same error."""

    code: str
    """The code of the finding that `meshplan check` would give."""


class MissingRankError(JoinError):
    """Some ranks did not arrive in time, or died first."""


class DisagreementError(JoinError):
    """Ranks have different plans, batches or world sizes, or share a rank."""


class FindingWarning(UserWarning):
    """Something is wrong or risky about a job, though it has its mesh."""

    def __init__(self, finding: Finding) -> None:
        super().__init__(finding)
        self.finding = finding


def from_native(code: str, text: str) -> Error:
    """The exception for an error of the native module."""
    fields = json.loads(text)
    kinds = {
        "input": InputError,
        "launch": LaunchError,
        "missing-rank": MissingRankError,
        "ranks-disagree": DisagreementError,
    }
    error: Error = kinds.get(code, JoinError)(fields.pop("message"))
    if isinstance(error, JoinError):
        fields["code"] = code
        del fields["file"], fields["line"]
    vars(error).update(fields)
    return error


def input_error(setting: str, cause: str, fix: str) -> InputError:
    """The exception for an argument that the native module cannot be given."""
    error = InputError(f"{cause}; {fix}")
    error.cause, error.fix, error.settings = cause, fix, [setting]
    return error
