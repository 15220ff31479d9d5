"""Makes the mesh for each set of arguments in turn, and gathers along every axis."""

import os

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec
from reporting import ARGUMENTS, fields_of, report

import meshplan.jax

devices_per_process, *cases = ARGUMENTS
jax.config.update("jax_num_cpu_devices", devices_per_process)
if "RANK" in os.environ:
    jax.distributed.initialize(
        f"127.0.0.1:{os.environ['MASTER_PORT']}",
        int(os.environ["WORLD_SIZE"]),
        int(os.environ["RANK"]),
    )
DEVICES = sorted(jax.devices(), key=lambda it: (it.process_index, it.id))


def groups(mesh, axes):
    """The group of each device of this process, as a collective over `axes` has it."""
    every = PartitionSpec(mesh.axis_names)
    own = [DEVICES.index(device) for device in mesh.devices.flat]
    ranks = jax.make_array_from_callback(
        (mesh.size,), NamedSharding(mesh, every), lambda at: np.array(own)[at]
    )
    gather = jax.shard_map(
        lambda rank: jax.lax.all_gather(rank, axes, tiled=True),
        mesh=mesh,
        in_specs=every,
        out_specs=every,
    )
    shards = jax.jit(gather)(ranks).addressable_shards
    return {DEVICES.index(it.device): it.data.tolist() for it in shards}


def run(arguments):
    try:
        meshes = meshplan.jax.init(**arguments)
    except meshplan.Error as error:
        return fields_of(error)
    found = {name: groups(meshes.mesh, name) for name in meshes.plan.axes}
    found["dp"] = groups(meshes.mesh, meshes.views["dp"])
    found["ep"] = groups(meshes.expert_mesh, "ep")
    return found


report(jax.process_index(), [run(arguments) for arguments in cases])
