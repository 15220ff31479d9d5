"""Device meshes that follow where the ranks really are.

`meshplan.torch.init` and `meshplan.jax.mesh` give a running job its mesh. The functions
here need no job: they lay one out, estimate it, and diagnose its cluster.
"""

from meshplan import reports
from meshplan._api import doctor, estimate, plan, search
from meshplan._errors import (
    DisagreementError,
    Error,
    FindingWarning,
    InputError,
    JoinError,
    LaunchError,
    MissingRankError,
)
from meshplan._native import VERSION as _VERSION
from meshplan._plan import Plan
from meshplan.reports import Diagnosis, Estimate, Finding, Ranking

__version__ = _VERSION
__all__ = [
    "Diagnosis",
    "DisagreementError",
    "Error",
    "Estimate",
    "Finding",
    "FindingWarning",
    "InputError",
    "JoinError",
    "LaunchError",
    "MissingRankError",
    "Plan",
    "Ranking",
    "doctor",
    "estimate",
    "plan",
    "reports",
    "search",
]
