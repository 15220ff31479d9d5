"""Measurements for `cargo xtask bench python`. It prints names and nanoseconds."""

import os
import socket
import statistics
import subprocess
import sys
import time
import timeit

RANKS = 8
SHAPE = {"pp": 32, "replicate": 32, "shard": 32, "tp": 32}


def import_time() -> float:
    timed = "import time; t = time.perf_counter(); import meshplan; "
    timed += "print(time.perf_counter() - t)"
    command = [sys.executable, "-c", timed]
    return statistics.median(float(subprocess.check_output(command)) for _ in range(15))


def group_times() -> tuple[float, float]:
    """One rank's four groups, by meshplan and as DeviceMesh finds them."""
    import torch

    import meshplan

    rank = 777_777

    def ours() -> list[list[int]]:
        plan = meshplan.plan(world=2**20, devices_per_node=8, **SHAPE)
        axes = ["pp", "dp_replicate", "dp_shard", "tp"]
        return [plan.group(axis, rank) for axis in axes]

    def theirs() -> list[list[int]]:
        mesh = torch.arange(2**20, dtype=torch.int).view(*SHAPE.values())
        own = []
        for dim, size in enumerate(SHAPE.values()):
            for row in mesh.swapdims(-1, dim).reshape(-1, size):
                if rank in (ranks := row.tolist()):
                    own.append(ranks)
        return own

    assert ours() == theirs()
    return (
        min(timeit.repeat(ours, number=100, repeat=15)) / 100,
        min(timeit.repeat(theirs, number=1, repeat=5)),
    )


def one_rank(way: str) -> None:
    """Prints when its mesh was ready. All start at once, when their input ends."""
    import torch.distributed as dist
    from torch.distributed.device_mesh import init_device_mesh

    import meshplan.torch

    print(flush=True)
    sys.stdin.read()
    if way == "meshplan":
        meshplan.torch.init("hybrid")
    else:
        dist.init_process_group("gloo")
        init_device_mesh("cpu", (2, 4), mesh_dim_names=("dp_replicate", "dp_shard"))
    print(time.monotonic(), flush=True)
    dist.barrier()
    dist.destroy_process_group()


def init_time(way: str) -> float:
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        port = listener.getsockname()[1]
    meeting = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port)}
    ranks = []
    for rank in range(RANKS):
        place = {"RANK": str(rank), "WORLD_SIZE": str(RANKS)}
        variables = {**os.environ, **meeting, **place, "NCCL_HOSTID": f"n{rank // 4}"}
        command = [sys.executable, __file__, way]
        pipe = subprocess.PIPE
        ranks.append(subprocess.Popen(command, env=variables, stdin=pipe, stdout=pipe))
    for process in ranks:
        process.stdout.readline()
    start = time.monotonic()
    for process in ranks:
        process.stdin.close()
    end = max(float(process.stdout.readline()) for process in ranks)
    assert all(process.wait() == 0 for process in ranks)
    return end - start


def main() -> None:
    figures = {"import": import_time()}
    figures["groups"], figures["torch_groups"] = group_times()
    # PyTorch sleeps for up to a second if a rank finds no store yet, so its best counts.
    rounds = [(init_time("meshplan"), init_time("torch")) for _ in range(5)]
    figures["init"], figures["torch_init"] = map(min, zip(*rounds, strict=True))
    for name, seconds in figures.items():
        print(name, round(seconds * 1e9))


if __name__ == "__main__":
    one_rank(sys.argv[1]) if sys.argv[1:] else main()
