"""FSDP1's HYBRID_SHARD, on a node that has 8 devices but runs 2 ranks."""

from unittest import mock

import torch
import torch.distributed as dist
from reporting import ARGUMENTS, report
from torch.distributed.fsdp import FullyShardedDataParallel, ShardingStrategy
from torch.distributed.fsdp.wrap import ModuleWrapPolicy

import meshplan.torch

if ARGUMENTS == ["meshplan"]:
    options = meshplan.torch.init("hybrid").fsdp1_options()
else:
    dist.init_process_group("gloo")
    options = {"sharding_strategy": ShardingStrategy.HYBRID_SHARD}

with mock.patch("torch.cpu.device_count", return_value=8):
    try:
        layer = torch.nn.Linear(1, 1, bias=False)
        model = FullyShardedDataParallel(
            layer,
            device_id=torch.device("cpu"),
            auto_wrap_policy=ModuleWrapPolicy([]),
            use_orig_params=True,
            **options,
        )
        model(torch.tensor([float(dist.get_rank())])).backward()
        with FullyShardedDataParallel.summon_full_params(model, with_grads=True):
            outcome = layer.weight.grad.item()
    except ValueError as error:
        outcome = str(error)
report(dist.get_rank(), outcome)
dist.barrier()
dist.destroy_process_group()
