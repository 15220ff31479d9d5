"""Which ranks form which groups."""

from __future__ import annotations

import json
from typing import Any

from meshplan import _native
from meshplan._arguments import Path, count
from meshplan.reports import Finding


class Plan:
    """A mesh on a cluster, from `meshplan.plan`. A notebook shows it as a picture.

    An `axis` is the name of an axis, of a view such as "dp", or "world".
    """

    def __init__(self, native: _native.Plan) -> None:
        self._native = native

    @property
    def strategy(self) -> str | None:
        """None for a mesh of your own axes."""
        return self._native.strategy()

    @property
    def world(self) -> int:
        """How many ranks there are."""
        return self._native.world()

    @property
    def nodes(self) -> int:
        """How many nodes they are on."""
        return self._native.nodes()

    @property
    def axes(self) -> dict[str, int]:
        """The size of each axis, outermost first."""
        return dict(self._native.axes())

    @property
    def views(self) -> dict[str, int]:
        """The size of each regrouping of the axes."""
        return dict(self._native.views())

    @property
    def fingerprint(self) -> str:
        """What ranks compare before they make any group."""
        return self._native.fingerprint()

    @property
    def findings(self) -> list[Finding]:
        """What is worth knowing, most severe first."""
        findings = json.loads(self._native.findings())["findings"]
        return [Finding(fields) for fields in findings]

    def node_of(self, rank: int) -> int:
        """The node that `rank` is on, counted from 0."""
        return self._native.node_of(count("rank", rank))

    def group(self, axis: str, rank: int) -> list[int]:
        """The group of `rank` along `axis`, in mesh order."""
        return self._native.group(axis, count("rank", rank))

    def groups(self, axis: str) -> list[list[int]]:
        """Every group along `axis`."""
        return self._native.groups(axis)

    def index(self, axis: str, rank: int) -> int:
        """The position of `rank` in its group along `axis`."""
        return self._native.index(axis, count("rank", rank))

    def to_dict(self, rank: int | None = None) -> dict[str, Any]:
        """What `meshplan plan --format json` prints, for all ranks or for one."""
        rank = None if rank is None else count("rank", rank)
        report: dict[str, Any] = json.loads(self._native.report(rank))
        return report

    def to_svg(self, rank: int | None = None) -> str:
        """A picture of the mesh, in which the groups of `rank` stand out."""
        return self._native.svg(None if rank is None else count("rank", rank))

    def save(self, path: Path) -> None:
        """Writes a saved plan, which `job=` takes: JSON for a .json, else TOML."""
        self._native.save(path)

    def _repr_svg_(self) -> str:
        return self.to_svg()

    def __repr__(self) -> str:
        fields = f"world={self.world}, nodes={self.nodes}, axes={self.axes}"
        return f"Plan(strategy={self.strategy!r}, {fields})"
