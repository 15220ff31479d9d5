"""Has accelerate build its mesh from our options."""

from types import SimpleNamespace

import torch.distributed as dist
from reporting import report

import meshplan.torch

meshes = meshplan.torch.init("hybrid-zero2", global_batch=8)
options = meshes.accelerate_options()
config, plugin = options["parallelism_config"], options["fsdp_plugin"]
# An Accelerator takes FSDP only on GPUs, so this stands for one.
config._validate_accelerator(
    SimpleNamespace(
        multi_device=True,
        num_processes=dist.get_world_size(),
        is_fsdp2=plugin.fsdp_version == 2,
        is_main_process=False,
    )
)
theirs = config.build_device_mesh("cpu")
names = ["dp_replicate", "dp_shard"]
try:
    meshplan.torch.init(pp=2).accelerate_options()
    refusal = None
except meshplan.InputError as error:
    refusal = error.cause
report(
    dist.get_rank(),
    {
        "theirs": [theirs[name].mesh.tolist() for name in names],
        "ours": [meshes[name].mesh.tolist() for name in names],
        "reshard": plugin.reshard_after_forward,
        "steps": options["gradient_accumulation_steps"],
        "refusal": refusal,
    },
)
dist.barrier()
dist.destroy_process_group()
