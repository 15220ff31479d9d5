"""One unchanged script trains as a single process does, however it is started."""

import pytest
from launching import alone, mpirun, plain, script, srun, torchrun

FINETUNE = script("finetune.py")
CYCLIC = "--nodes 2 --ntasks 4 --ntasks-per-node 2 --distribution cyclic"
LAUNCHES = {
    "no launcher": (lambda: alone(FINETUNE), [0]),
    "torchrun with 2 ranks": (lambda: torchrun([2], FINETUNE), [0, 1]),
    "torchrun on uneven nodes": (lambda: torchrun([3, 1], FINETUNE), [0]),
    "plain variables and cyclic": (lambda: plain("abab", FINETUNE), [0, 2]),
    "mpirun on two nodes": (lambda: mpirun("abba", FINETUNE), [0, 3]),
    "srun and cyclic": (lambda: srun(CYCLIC, FINETUNE), [0, 2]),
}


@pytest.fixture(scope="module")
def reference():
    losses = alone(script("finetune.py", "reference")).results()[0]["losses"]
    assert len(set(losses)) == 3
    return losses


@pytest.mark.parametrize("launch", LAUNCHES)
def test_the_losses_are_those_of_one_process(reference, launch):
    start, first_shard_group = LAUNCHES[launch]
    results = start().results()
    assert results[0]["shard_group"] == first_shard_group
    for result in results:
        assert result["losses"] == pytest.approx(reference, abs=1e-5)


def test_fsdp1_hybrid_shard_on_2_ranks_of_8_devices_fails_without_us():
    for problem in torchrun([2], script("fsdp1_hybrid.py")).results():
        assert "must not exceed the world size" in problem
    gradients = torchrun([2], script("fsdp1_hybrid.py", "meshplan")).results()
    assert gradients == [0.5, 0.5]


def test_accelerate_builds_the_plans_mesh():
    for result in torchrun([2, 2], script("on_accelerate.py")).results():
        assert result["theirs"] == result["ours"]
        assert (result["reshard"], result["steps"]) == (False, 2)
        assert "no pipeline axis" in result["refusal"]
