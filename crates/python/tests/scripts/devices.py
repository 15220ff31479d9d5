"""Which of four imitated GPUs `init` selects, once CUDA has been used."""

import os
from unittest import mock

import torch
from reporting import report

import meshplan.torch

cuda = mock.Mock()
cuda.device_count.return_value = 4
cuda.current_device.return_value = 0
with (
    mock.patch("torch.get_device_module", return_value=cuda),
    mock.patch("torch.cuda.current_device", return_value=0),
    mock.patch("torch.distributed.init_process_group"),
    mock.patch("meshplan.torch.Meshes"),
):
    meshplan.torch.init(device_type=torch.device("cuda"))
report(os.environ["RANK"], cuda.set_device.call_args.args[0])
