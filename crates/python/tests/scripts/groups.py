"""Makes the meshes for each set of arguments in turn, and uses every group."""

import os
import warnings

import torch
import torch.distributed as dist
from reporting import ARGUMENTS, fields_of, report

import meshplan.torch


def describe(group):
    gathered = [torch.zeros((), dtype=torch.int64) for _ in range(group.size())]
    dist.all_gather(gathered, torch.tensor(dist.get_rank()), group=group)
    backend = group._get_backend(torch.device("cpu"))
    return {
        "ranks": [int(rank) for rank in gathered],
        "name": group.group_desc,
        "timeout": backend.options._timeout.total_seconds(),
    }


def run(arguments):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            meshes = meshplan.torch.init(**arguments)
        except meshplan.Error as error:
            return fields_of(error)
    plan, rank = meshes.plan, dist.get_rank()
    names = [*plan.axes, *plan.views]
    ours = [it for it in caught if it.category is meshplan.FindingWarning]
    return {
        "groups": {name: describe(meshes[name].get_group()) for name in names},
        "planned": {name: plan.group(name, rank) for name in names},
        "dedicated": {label: describe(it) for label, it in meshes.dedicated.items()},
        "data": [meshes.data_rank, meshes.data_size, meshes.grad_accum],
        "warnings": [[it.message.finding.code, it.filename] for it in ours],
    }


results = [run(arguments) for arguments in ARGUMENTS]
report(os.environ.get("RANK", "0"), results)
if dist.is_initialized():
    dist.barrier()
    dist.destroy_process_group()
