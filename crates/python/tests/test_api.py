"""The functions that need no job, held against the command."""

import json
import pickle
import signal
import subprocess
import sys
import time
from pathlib import Path
from xml.etree import ElementTree

import pytest

import meshplan

COMMAND = str(Path(sys.executable).with_name("meshplan"))
WORK = {"gpu": "H100", "seq_len": "8k", "nodes": 2, "devices_per_node": 8}
WORK_FLAGS = "--gpu H100 --seq-len 8k --nodes 2 --devices-per-node 8 --preset llama3-8b"
MATRIX = """\tGPU0\tGPU1\tNIC0\tCPU Affinity
GPU0\t X \tNV18\tPIX\t0-7
GPU1\tNV18\t X \tSYS\t0-7
NIC0\tPIX\tSYS\t X \t
"""


def command(line):
    return subprocess.run(
        [COMMAND, *line.split()], capture_output=True, text=True, check=False
    )


def assert_is_printed(report, line):
    """The command's findings name flags, so only their codes are compared."""
    printed = json.loads(command(f"{line} --format json").stdout)
    for each in [report, printed]:
        each["findings"] = [finding["code"] for finding in each["findings"]]
    assert report == printed


def assert_has_every_field(record):
    fields = record.to_dict()
    fields.pop("format", None)
    attributes = {name for name in vars(record) if not name.startswith("_")}
    assert attributes - {"plan"} == set(fields), type(record)
    for value in (getattr(record, name) for name in attributes - {"variables"}):
        for each in value if isinstance(value, list) else [value]:
            assert not (isinstance(each, dict) and each), (type(record), each)
            if isinstance(each, meshplan.reports.Record):
                assert_has_every_field(each)


def test_a_plan_is_the_commands():
    plan = meshplan.plan("hybrid", hosts=["a", "b", "a", "b"], tp=2)
    assert_is_printed(plan.to_dict(), "plan --hosts a,b,a,b --tp 2")
    assert_is_printed(plan.to_dict(rank=2), "plan --hosts a,b,a,b --tp 2 --rank 2")
    assert (plan.groups("tp"), plan.index("tp", 2)) == ([[0, 2], [1, 3]], 1)
    assert (plan.world, plan.nodes, plan.node_of(3), plan.views["dp"]) == (4, 2, 1, 2)
    assert [it.code for it in meshplan.plan(world=16).findings] == ["assumed-devices"]


def test_a_notebook_gets_a_picture_in_which_names_stay_text():
    picture = meshplan.plan(hosts=["<b>&", "b"])._repr_svg_()
    assert "<b>&" in "".join(ElementTree.fromstring(picture).itertext())


def test_a_saved_plan_comes_back(tmp_path):
    plan = meshplan.plan(world=12, nodes=3, axes={"data": None, "model": 2})
    plan.save(tmp_path / "plan.toml")
    again = meshplan.plan(job=tmp_path / "plan.toml")
    assert (again.fingerprint, again.axes) == (plan.fingerprint, plan.axes)
    assert plan.axes == {"data": 6, "model": 2}


def test_an_estimate_and_a_search_are_the_commands():
    estimate = meshplan.estimate(model="llama3-8b", **WORK)
    assert_is_printed(estimate.to_dict(), f"estimate {WORK_FLAGS}")
    assert estimate.memory.total == estimate.to_dict()["memory"]["total"]
    assert estimate.plan.axes["dp_shard"] == 8
    ranking = meshplan.search(model="llama3-8b", top=3, global_batch=64, **WORK)
    assert_is_printed(
        ranking.to_dict(), f"search {WORK_FLAGS} --top 3 --global-batch 64"
    )
    assert len(ranking.candidates) == 3
    assert_has_every_field(estimate)
    assert_has_every_field(ranking)


def test_a_model_may_be_a_transformers_config(tmp_path):
    transformers = pytest.importorskip("transformers")
    config = transformers.Qwen2Config(num_hidden_layers=4, vocab_size=1000)
    config.save_pretrained(tmp_path)
    models = [config, config.to_dict(), tmp_path, str(tmp_path / "config.json")]
    counts = {meshplan.estimate(model=model, **WORK).params for model in models}
    torch = pytest.importorskip("torch")
    with torch.device("meta"):
        assert counts == {transformers.Qwen2ForCausalLM(config).num_parameters()}
    assert meshplan.search(model=config, **WORK).candidates[0].params in counts
    with pytest.raises(meshplan.InputError, match="given twice"):
        meshplan.estimate(model=config, preset="llama3-8b", **WORK)


def test_a_diagnosis_is_the_commands(tmp_path):
    file = tmp_path / "matrix.txt"
    file.write_text(MATRIX)
    diagnosis = meshplan.doctor(file, nodes=2, nccl="2.26.2", tp=2)
    assert_is_printed(
        diagnosis.to_dict(), f"doctor {file} --nodes 2 --nccl 2.26.2 --tp 2"
    )
    assert meshplan.doctor(text=MATRIX).gpu_gpu == diagnosis.gpu_gpu
    assert diagnosis.to_html().lower().startswith("<!doctype html>")
    assert_has_every_field(diagnosis)


def test_an_error_has_its_parts_as_fields(tmp_path):
    file = tmp_path / "job.toml"
    file.write_text("format = 1\n[cluster]\nworld = 8\n[mesh]\ntp = 3\n")
    with pytest.raises(meshplan.InputError) as raised:
        meshplan.plan(job=file)
    error = pickle.loads(pickle.dumps(raised.value))
    assert (error.file, error.line, error.settings[0]) == (str(file), 5, "tp")
    assert error.cause in str(error) and error.fix in str(error)


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda: meshplan.plan(world=8, shrad=2), "shard"),
        (lambda: meshplan.plan(world=2**80), "16777216"),
        (lambda: meshplan.plan(world=8, tp=True), "tp"),
        (lambda: meshplan.plan(world=8).group("dp_shrad", 0), "dp_shard"),
        (lambda: meshplan.plan(world=8).group("tp", -1), "`rank` is -1"),
        (lambda: meshplan.plan(world=8).to_svg(rank=8), "rank 8"),
        (lambda: meshplan.plan(job="/no/such/job.toml"), "/no/such/job.toml"),
        (lambda: meshplan.estimate(model=7, **WORK), "`model` is of the type int"),
        (lambda: meshplan.search(model="llama3-8b", top=0, **WORK), "`top` is 0"),
        (lambda: meshplan.doctor(text="hello"), "text"),
    ],
)
def test_bad_input_is_named(call, words):
    with pytest.raises(meshplan.InputError, match=words):
        call()


def test_importing_it_loads_no_framework():
    check = (
        "import meshplan, sys; assert not {'torch', 'jax', 'numpy'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", check], check=True)


def test_the_command_has_its_exit_codes():
    too_large = WORK_FLAGS.replace("llama3-8b", "llama3-70b")
    lines = ["plan --world 2", f"estimate {too_large}", "plan --world 0", "--help"]
    assert [command(line).returncode for line in lines] == [0, 1, 2, 0]
    assert meshplan.__version__ in command("--version").stdout


def test_ctrl_c_ends_the_command():
    train = subprocess.Popen(
        # A job in a shell's background inherits a signal that is ignored.
        ["env", "--default-signal=INT", COMMAND, "train", "--steps", "1000000"],
    )
    try:
        # The ranks are threads, so with a second thread it has left Python.
        while len(list(Path(f"/proc/{train.pid}/task").iterdir())) < 2:
            assert train.poll() is None
            time.sleep(0.05)
        train.send_signal(signal.SIGINT)
        assert train.wait(timeout=60) == -signal.SIGINT
    finally:
        train.kill()
