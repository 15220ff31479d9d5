"""What `meshplan.torch` and `meshplan.jax` share."""

from __future__ import annotations

import warnings
from collections.abc import Mapping
from datetime import timedelta
from typing import SupportsFloat

from meshplan import _native
from meshplan._arguments import Path, job_source
from meshplan._errors import FindingWarning, InputError, input_error
from meshplan._plan import Plan

JOIN_TIMEOUT = timedelta(minutes=10)
_LONGEST_SECONDS = 10_000_000


def read_arguments(
    strategy: str | None,
    job: Path | None,
    settings: Mapping[str, object],
    timeout: timedelta | float | None,
) -> tuple[_native.JobSource, timedelta | None]:
    """A rank with a bad argument joins all the same, so that the others hear of it."""
    duration = None
    try:
        duration = _duration(timeout)
        return job_source(strategy, job, settings), duration
    except InputError as error:
        return _native.JobSource.refused(error.cause, error.fix), duration


def _duration(timeout: timedelta | float | None) -> timedelta | None:
    """A timeout that may be given in seconds."""
    if timeout is None:
        return None
    seconds = timeout.total_seconds() if isinstance(timeout, timedelta) else timeout
    is_number = isinstance(seconds, SupportsFloat)
    if not is_number or not 0.001 <= seconds <= _LONGEST_SECONDS:
        fix = f"use 0.001 to {_LONGEST_SECONDS} seconds"
        raise input_error("timeout", f"`timeout` is {timeout!r}", fix)
    return timedelta(seconds=float(seconds))


def warn_of_findings(plan: Plan, stacklevel: int) -> None:
    """Notes need no action, so they are not raised."""
    for finding in plan.findings:
        if finding.severity != "note":
            warnings.warn(FindingWarning(finding), stacklevel=stacklevel + 1)
