"""A program that starts its own ranks, and makes its own default group."""

import torch.distributed as dist
import torch.multiprocessing
from reporting import ARGUMENTS, report

import meshplan.torch


def main(rank):
    address = f"tcp://127.0.0.1:{ARGUMENTS[0]}"
    dist.init_process_group("gloo", init_method=address, rank=rank, world_size=2)
    default = dist.group.WORLD
    meshes = meshplan.torch.init(tp=2)
    report(rank, [meshes["tp"].get_local_rank(), dist.group.WORLD is default])
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    torch.multiprocessing.spawn(main, nprocs=2)
