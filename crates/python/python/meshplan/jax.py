"""The mesh of a JAX job, from its own devices.

jax.distributed.initialize()  # with several processes
mesh = meshplan.jax.mesh("hybrid", tp=2)
"""

from __future__ import annotations

from collections.abc import Sequence
from datetime import timedelta
from typing import Any, TypeAlias

import jax
import numpy as np
from jax._src import distributed
from jax.sharding import Mesh

from meshplan import _native
from meshplan._arguments import Path
from meshplan._errors import input_error
from meshplan._joining import JOIN_TIMEOUT, read_arguments, warn_of_findings
from meshplan._plan import Plan

__all__ = ["Meshes", "Rules", "init", "mesh", "rules"]

Rules: TypeAlias = "tuple[tuple[str, str | tuple[str, ...] | None], ...]"
"""Logical axes and their mesh axes, as Flax's `logical_axis_rules` takes them."""


def mesh(
    strategy: str | None = None,
    *,
    job: Path | None = None,
    devices: Sequence[Any] | None = None,
    axis_types: Any = None,
    timeout: timedelta | float | None = None,
    **settings: object,
) -> Mesh:
    """The `Mesh` of all the plan's axes. The arguments are those of `init`."""
    source, timeout = read_arguments(strategy, job, settings, timeout)
    return _init(source, devices, axis_types, timeout).mesh


def init(
    strategy: str | None = None,
    *,
    job: Path | None = None,
    devices: Sequence[Any] | None = None,
    axis_types: Any = None,
    timeout: timedelta | float | None = None,
    **settings: object,
) -> Meshes:
    """Plans the mesh for the nodes that the devices are on. Every process must call it.

    `strategy` is "hybrid" by default. `settings` are the keys of a job file, such as
    `tp` or `global_batch`, and replace those of the file `job`. A rank is one of
    `devices`, by default all of them, process by process. `axis_types` is one
    `AxisType` for all axes, or a tuple of them. `timeout` bounds the wait for the other processes, and is
    10 minutes by default.
    """
    source, timeout = read_arguments(strategy, job, settings, timeout)
    return _init(source, devices, axis_types, timeout)


def rules(strategy: str = "hybrid") -> Rules:
    """The logical-axis rules of a strategy. `init(job=...).rules` has a job file's."""
    return _for_flax(_native.strategy_rules(strategy))


class Meshes:
    """A job's meshes, from `init`."""

    def __init__(
        self, member: _native.Member, devices: Sequence[Any], axis_type: Any
    ) -> None:
        self._native = member.plan
        self._devices = devices
        self._axis_type = axis_type
        self.plan = Plan(member.plan)
        """The plan for the real cluster, with all its findings."""
        self.mesh = self._mesh(*member.plan.layout())
        """The `Mesh` of all the plan's axes."""
        self.views = {name: tuple(axes) for name, axes in member.plan.jax_views()}
        """The axes of each view, which stand for it in a `PartitionSpec`."""
        self.rules = _for_flax(member.plan.rules())
        """The job file's logical-axis rules, or else the strategy's."""
        self.micro_batch = member.micro_batch
        """The sequences on each data-parallel device at once."""
        self.grad_accum = member.grad_accum
        """The micro-batches in a step, which keep a stated `global_batch`."""

    @property
    def expert_mesh(self) -> Mesh:
        """The same devices, regrouped to have the axes `edp_shard` and `ep`."""
        return self._mesh(*self._native.expert_layout())

    def _mesh(self, sizes: list[tuple[str, int]], ranks: list[int]) -> Mesh:
        names, shape = zip(*sizes, strict=True)
        grid = np.array([self._devices[rank] for rank in ranks]).reshape(shape)
        if self._axis_type is None:
            return Mesh(grid, names)
        types = self._axis_type
        if not isinstance(types, tuple):
            types = (types,) * len(names)
        return Mesh(grid, names, axis_types=types)

    def __repr__(self) -> str:
        return f"Meshes(axes={self.plan.axes})"


def _init(
    source: _native.JobSource,
    devices: Sequence[Any] | None,
    axis_type: Any,
    timeout: timedelta | None,
) -> Meshes:
    if devices is None:
        devices = sorted(jax.devices(), key=lambda it: (it.process_index, it.id))
    devices = list(np.ravel(devices))
    if not devices or len(set(devices)) != len(devices):
        cause = "`devices` is empty or repeats a device"
        source = _native.JobSource.refused(cause, "list each once")
    count = jax.process_count()
    store = _CoordinatorStore() if count > 1 else _LocalStore()
    member = _native.join_devices(
        source,
        timeout or JOIN_TIMEOUT,
        (jax.process_index(), count, store),
        [device.process_index for device in devices],
    )
    member.leave(None)
    meshes = Meshes(member, devices, axis_type)
    warn_of_findings(meshes.plan, stacklevel=3)
    return meshes


def _for_flax(listed: list[tuple[str, list[str]]]) -> Rules:
    return tuple(
        (logical, axes[0] if len(axes) == 1 else tuple(axes) or None)
        for logical, axes in listed
    )


class _CoordinatorStore:
    """The key-value store of JAX's coordinator, with the calls that joining needs."""

    def __init__(self) -> None:
        self._client = distributed.global_state.client
        if self._client is None:
            cause = "the processes of this JAX job share no coordinator"
            raise input_error("devices", cause, "call jax.distributed.initialize first")

    def set(self, key: str, value: bytes) -> None:
        self._client.key_value_set_bytes(key, value, allow_overwrite=True)

    def set_if_absent(self, key: str, value: bytes) -> bool:
        try:
            self._client.key_value_set_bytes(key, value)
        except jax.errors.JaxRuntimeError:
            held = self.get(key)
            if held is None:
                raise
            return held == value
        return True

    def get(self, key: str) -> bytes | None:
        try:
            return bytes(self._client.key_value_try_get_bytes(key))
        except jax.errors.JaxRuntimeError:
            # JAX has one exception for a missing key and a lost coordinator. It ends
            # the process itself in the second case.
            return None

    def remove(self, key: str) -> None:
        self._client.key_value_delete(key)


class _LocalStore:
    """The store of a job that has one process."""

    def __init__(self) -> None:
        self._values: dict[str, bytes] = {}

    def set(self, key: str, value: bytes) -> None:
        self._values[key] = value

    def set_if_absent(self, key: str, value: bytes) -> bool:
        return self._values.setdefault(key, value) == value

    def get(self, key: str) -> bytes | None:
        return self._values.get(key)

    def remove(self, key: str) -> None:
        self._values.pop(key, None)
