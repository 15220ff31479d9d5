"""What `init` does where there are GPUs, with PyTorch's CUDA calls imitated."""

from unittest import mock

import pytest
import torch
import torch.distributed as dist
from launching import plain, script

import meshplan.torch
from meshplan import _torch_meshes


@pytest.mark.parametrize(
    ("variables", "current", "count", "expected"),
    [
        ({"MESHPLAN_DEVICE": "2"}, None, 4, 2),
        ({"MESHPLAN_DEVICE": "2"}, 0, 4, 2),
        ({"MESHPLAN_DEVICE": "2"}, 3, 4, 3),
        ({"MESHPLAN_DEVICE": "2"}, None, 2, "is to use GPU 2, but sees 2 GPUs"),
        ({"CUDA_VISIBLE_DEVICES": "0,0"}, None, 0, "CUDA sees no device"),
    ],
)
def test_the_device_is_the_launchers_unless_the_program_chose_another(
    monkeypatch, variables, current, count, expected
):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    cuda = mock.Mock()
    cuda.is_initialized.return_value = current is not None
    cuda.current_device.return_value = current
    cuda.device_count.return_value = count
    monkeypatch.setattr(torch, "get_device_module", lambda _: cuda)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: expected)
    start = mock.Mock(side_effect=ConnectionError)
    monkeypatch.setattr(dist, "init_process_group", start)

    if isinstance(expected, str):
        with pytest.raises(meshplan.InputError, match=expected):
            meshplan.torch.init(device_type="cuda")
        return
    with pytest.raises(ConnectionError):
        meshplan.torch.init(device_type="cuda")
    cuda.set_device.assert_called_once_with(expected)
    assert start.call_args.kwargs["device_id"] == torch.device("cuda", expected)


def test_without_a_local_rank_the_device_is_the_position_on_the_node():
    assert plain("aba", script("devices.py")).results() == [0, 0, 1]


@pytest.mark.parametrize("wrong", [{"device_type": "cuda:0"}, {"timeout": "5"}])
def test_a_bad_argument_is_named(wrong):
    with pytest.raises(meshplan.InputError, match=next(iter(wrong))):
        meshplan.torch.init(**wrong)


def test_a_group_is_split_in_one_call_and_then_checked(monkeypatch):
    split = mock.create_autospec(dist.split_group)
    split.return_value.rank.return_value = 1
    monkeypatch.setattr(_torch_meshes, "_can_split", lambda: True)
    monkeypatch.setattr(dist, "split_group", split)
    monkeypatch.setattr(dist, "ProcessGroupNCCL", nccl := mock.Mock(), raising=False)
    monkeypatch.setattr(dist, "get_world_size", lambda: 4)
    monkeypatch.setattr(dist, "get_rank", lambda: 3)
    monkeypatch.setattr(dist, "get_process_group_ranks", lambda _: [2, 3])
    groups = [[0, 1], [2, 3]]
    assert _torch_meshes._new_group("tp", groups, None) is split.return_value
    split.assert_called_once_with(
        split_ranks=groups, timeout=None, group_desc="tp", pg_options=nccl.Options()
    )
    with pytest.raises(RuntimeError, match="where the plan has"):
        _torch_meshes._new_group("dp", [[0, 2], [1, 3]], None)
