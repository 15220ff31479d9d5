"""JAX on CPU devices gets the plan's groups."""

import jax
import pytest
from flax import linen
from jax.sharding import PartitionSpec
from launching import alone, plain, script

import meshplan
import meshplan.jax


def assert_groups(processes, case, plan):
    seen = set()
    for results in processes:
        for axis, groups in results[case].items():
            for rank, group in groups.items():
                assert group == plan.group(axis, int(rank)), (axis, rank)
                seen.add(int(rank))
    assert len(seen) == plan.world


def test_processes_dealt_to_nodes_in_turn():
    cases = [{}, {"tp": 2, "ep": 2}, {"hosts": "a*4,b*4"}, {"nodes": 4}]
    processes = plain("abab", script("on_jax.py", 2, *cases)).results()
    hosts = list("aabbaabb")
    assert meshplan.plan(hosts=hosts).group("dp_shard", 0) == [0, 1, 4, 5]
    for case in [0, 1]:
        assert_groups(processes, case, meshplan.plan(hosts=hosts, **cases[case]))
    for results in processes:
        assert "does not have device 2 where it is" in results[2]["text"]
        assert "nodes" in results[3]["settings"]


def test_one_process():
    settings = {"shard": 2, "tp": 2, "order": ["tp", "dp"]}
    processes = alone(script("on_jax.py", 8, settings)).results()
    assert_groups(processes, 0, meshplan.plan(world=8, **settings))


def test_processes_that_disagree():
    def program(rank):
        return script("on_jax.py", 2, {"tp": 1 + rank})

    for (error,) in plain("ab", program).results():
        assert (error["type"], error["settings"]) == ("DisagreementError", ["tp"])


def test_flax_takes_the_rules():
    def spec(names, rules):
        return linen.logical_to_mesh_axes(names, rules)

    hybrid = meshplan.jax.rules("hybrid")
    assert spec(("embed", "mlp"), hybrid) == PartitionSpec(("dp_shard", "cp"), "tp")
    activations = spec(("batch", "seq", "embed"), hybrid)
    assert activations == PartitionSpec(("dp_replicate", "dp_shard"), "cp", None)
    assert spec(("embed",), meshplan.jax.rules("replicate")) == PartitionSpec(None)
    assert meshplan.jax.init("hybrid").rules == hybrid
    with pytest.raises(meshplan.InputError, match="hybrid"):
        meshplan.jax.rules("hybird")


def test_the_mesh_takes_a_type_for_its_axes():
    explicit = jax.sharding.AxisType.Explicit
    mesh = meshplan.jax.mesh(axes={"data": None, "model": 1}, axis_types=explicit)
    assert (mesh.axis_names, mesh.axis_types) == (("data", "model"), (explicit,) * 2)
