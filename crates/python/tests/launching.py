"""Starts ranks as each launcher does, and collects what they report."""

import json
import os
import shutil
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

SCRIPTS = Path(__file__).parent / "scripts"


def free_port():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return listener.getsockname()[1]


class Job:
    """Processes that run one script. Each rank writes its result to the folder OUT."""

    def __init__(self, commands):
        self.folder = tempfile.TemporaryDirectory()
        self.processes = [
            subprocess.Popen(
                [str(word) for word in command],
                env={**os.environ, "OUT": self.folder.name, **variables},
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                text=True,
            )
            for variables, command in commands
        ]

    def results(self):
        """By rank."""
        try:
            printed = [it.communicate(timeout=120)[0] for it in self.processes]
        finally:
            for process in self.processes:
                process.kill()
        assert all(it.returncode == 0 for it in self.processes), "\n".join(printed)
        files = sorted(Path(self.folder.name).iterdir(), key=lambda it: int(it.name))
        return [json.loads(file.read_text()) for file in files]


def script(name, *arguments):
    return [sys.executable, SCRIPTS / name, *map(json.dumps, arguments)]


def alone(program):
    return Job([({}, program)])


def plain(hosts, program, world=None):
    """`hosts` has a letter for each rank. `program` may be a function of the rank."""
    meeting = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    commands = []
    for rank, host in enumerate(hosts):
        place = {"RANK": str(rank), "WORLD_SIZE": str(world or len(hosts))}
        variables = {**meeting, **place, "NCCL_HOSTID": host}
        commands.append((variables, program(rank) if callable(program) else program))
    return Job(commands)


def torchrun(ranks_of_nodes, program):
    """One agent for each entry, with that many ranks."""
    meeting = f"--master-addr 127.0.0.1 --master-port {free_port()}"
    commands = []
    for node, ranks in enumerate(ranks_of_nodes):
        flags = f"--nnodes {len(ranks_of_nodes)} --node-rank {node} {meeting}"
        flags += f" --nproc-per-node {ranks} --no-python"
        agent = [sys.executable, "-m", "torch.distributed.run", *flags.split()]
        commands.append(({"NCCL_HOSTID": f"node{node}"}, agent + program))
    return Job(commands)


def mpirun(hosts, program):
    if not shutil.which("mpirun"):
        pytest.skip("it needs Open MPI")
    command = ["mpirun", "--oversubscribe"]
    for host in hosts:
        command += ["-n", "1", "env", f"NCCL_HOSTID={host}", *program, ":"]
    return Job([({}, command[:-1])])


def srun(flags, program):
    if "SLURM_CONF" not in os.environ:
        pytest.skip("it needs the Slurm of `cargo xtask test-python srun`")
    return Job([({}, ["srun", *flags.split(), *program])])
