import datetime
from unittest import mock

import pytest
import torch
from lightning.pytorch.utilities import rank_zero_only

from psd_torch import InputError
from psd_torch.runtime import ranks
from psd_torch.runtime.cluster import Placement, get_master_address, get_placement, parse_first_host
from psd_torch.settings.training import TrainerSettings
from psd_torch.training.run_setup import select_training_device
from psd_torch.training.trainer import open_trainer

SLURM_ENVIRONMENT = {
    "SLURM_STEP_NUM_TASKS": "4",
    "SLURM_STEP_NUM_NODES": "2",
    "SLURM_JOB_NAME": "interactive",
}
SLURM_ENVIRONMENT |= {
    "SLURM_PROCID": "3",
    "SLURM_LOCALID": "1",
    "SLURM_STEP_NODELIST": "gpu[03-04]",
}


@pytest.fixture
def mock_gpus(monkeypatch):
    """Return a function that mocks `count` GPUs and returns the `set_device` mock."""

    def patch_cuda(count, is_available=True):
        return_values = {"device_count": count, "is_available": is_available, "set_device": None}
        return_values |= {"get_device_capability": (9, 0), "get_device_name": "H100"}
        return_values |= {"get_arch_list": ["sm_75", "sm_90", "sm_120"]}
        for name, value in return_values.items():
            monkeypatch.setattr(torch.cuda, name, mock.Mock(return_value=value))
        monkeypatch.setattr(torch, "ones", mock.MagicMock())  # the test computation on the GPU
        return torch.cuda.set_device

    return patch_cuda


def test_placement_parses_srun_task_and_defaults_for_batch_script():
    with mock.patch.dict("os.environ", SLURM_ENVIRONMENT):
        assert get_placement() == Placement(3, 4, 1, 2) and get_master_address()[0] == "gpu03"
    with mock.patch.dict("os.environ", {"SLURM_NTASKS": "4", "SLURM_PROCID": "0"}):
        assert get_placement() == Placement()


@pytest.mark.parametrize(
    ("nodes", "host"),
    [("a1", "a1"), ("a1,b[2-3]", "a1"), ("n[07,09-11],m1", "n07"), ("r[1-2]n[05-6]", "r1n05")],
)
def test_parse_first_host_expands_slurm_ranges(nodes, host):
    assert parse_first_host(nodes) == host


def test_process_group_uses_slurm_ranks_and_long_timeout():
    with (
        mock.patch.dict("os.environ", SLURM_ENVIRONMENT),
        mock.patch("torch.distributed.init_process_group") as init_process_group,
        mock.patch("torch.distributed.destroy_process_group"),
        mock.patch.object(ranks, "run_on_all_ranks"),
        ranks.join_process_group(),
    ):
        assert init_process_group.call_args.kwargs["timeout"] >= datetime.timedelta(days=1)
        assert (
            init_process_group.call_args.kwargs["rank"],
            init_process_group.call_args.kwargs["world_size"],
        ) == (3, 4)


@pytest.mark.parametrize(("gpu_count", "expected"), [(1, 0), (2, 1)])
def test_training_device_maps_local_rank_to_visible_gpu(mock_gpus, gpu_count, expected):
    set_device = mock_gpus(gpu_count)
    with (
        mock.patch.dict("os.environ", SLURM_ENVIRONMENT),
        mock.patch.object(ranks, "get_rank", return_value=3),
        mock.patch.object(ranks, "get_world_size", return_value=4),
        mock.patch.object(rank_zero_only, "rank", 0),  # the strategy sets it for the process
    ):
        device = select_training_device(TrainerSettings())
        set_device.assert_called_once_with(expected)
        with open_trainer(TrainerSettings(), device, 1) as trainer:
            trainer.strategy.set_world_ranks()
            assert trainer.strategy.root_device == torch.device("cuda", expected)
            assert (trainer.global_rank, trainer.world_size) == (3, 4)


def test_training_device_never_selects_mps(mock_gpus):
    mock_gpus(0, is_available=False)
    with mock.patch("torch.backends.mps.is_available", return_value=True):
        assert select_training_device(TrainerSettings()).type == "cpu"
        with pytest.raises(InputError, match="NVIDIA"):
            select_training_device(TrainerSettings(accelerator="gpu"))
