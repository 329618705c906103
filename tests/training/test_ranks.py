"""Compare the first gradients of several ranks with those of a single process.

Whole runs cannot be compared. Ranks sum in another order, and learning amplifies rounding: atoms
that start 1e-7 apart are thousands of times further apart after 300 steps.
"""

import gc
import os
import weakref
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from lightning.pytorch.strategies import DDPStrategy, SingleDeviceStrategy

import psd_torch
from psd_torch.training import base_module
from psd_torch.training.graphs import can_capture
from tests.commands import run_cli_checked, start_process, wait_for_process
from tests.machines import LOG_NAME, mock_machine_in_subprocesses
from tests.sounds import compute_relative_error

# The batches do not divide evenly, and the dictionary hardly moves before the encoder's step.
ONE_STEP = ["trainer.max_steps=1", "training.dictionary.learning_rate=1e-9", "trainer.logger=false"]
ONE_STEP += ["training.dictionary.batch_size=7", "training.encoder.batch_size=33", "coder.atoms=16"]
ONE_STEP += ["trainer.accelerator=cpu", "workers=0", "training.frames.pool=12"]


def load_optimizer_state(run_directory, stage):
    checkpoint = torch.load(Path(run_directory, "checkpoints", f"{stage}.ckpt"), weights_only=True)
    return checkpoint["optimizer_states"][0]["state"]


def launch_two_ranks(launcher, settings):
    if launcher == "devices":
        environment = mock_machine_in_subprocesses(Path.cwd())
        wait_for_process(start_process("psd-train", *settings, "trainer.devices=2", **environment))
        assert Path(LOG_NAME).read_text() == "", "a rank on the CPU initialised CUDA"
    elif launcher == "torchrun":
        ranks = "--nproc-per-node=2", "--master-addr=127.0.0.1", "--master-port=29531"
        wait_for_process(start_process("torchrun", *ranks, "--no-python", "psd-train", *settings))
    else:
        Path("hpc_ckpt_1.ckpt").write_text("left by another job")
        job = {"SLURM_NTASKS": "2", "SLURM_STEP_NUM_TASKS": "2", "SLURM_JOB_ID": str(os.getpid())}
        tasks = [
            start_process("psd-train", *settings, **job, SLURM_PROCID=k, SLURM_LOCALID=k)
            for k in "01"
        ]
        assert ["Saved" in wait_for_process(task) for task in tasks] == [True, False]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("launcher", "experiment"),
    [("devices", "octave"), ("srun", "sisc"), ("torchrun", "sisc")],
)
def test_two_ranks_match_single_process_step(corpus, launcher, experiment):
    settings = f"data.root={corpus}", f"experiment={experiment}", *ONE_STEP
    run_cli_checked("train", *settings, "output_dir=one")
    launch_two_ranks(launcher, (*settings, "cache.dir=cold"))
    (two_rank_directory,) = Path("outputs").iterdir()

    # After one step, Adam's exp_avg is proportional to the gradient. Bases store batch sums.
    state_key_by_stage = {"dictionary": "cross"}
    if experiment == "octave":
        state_key_by_stage = {"dictionary": "exp_avg", "encoder": "exp_avg"}
    for stage, name in state_key_by_stage.items():
        for index, state in load_optimizer_state("one", stage).items():
            assert (
                compute_relative_error(
                    load_optimizer_state(two_rank_directory, stage)[index][name], state[name]
                )
                < 2e-3
            )
    assert psd_torch.load(two_rank_directory).classes == psd_torch.load("one").classes


def test_can_capture_requires_single_gpu_full_precision():
    gpu = torch.device("cuda", 0)

    def is_capturable(strategy, precision="32-true"):
        return can_capture(SimpleNamespace(strategy=strategy, precision=precision))

    assert is_capturable(SingleDeviceStrategy(gpu))
    assert not is_capturable(SingleDeviceStrategy("cpu"))
    assert not is_capturable(SingleDeviceStrategy(gpu), "16-mixed")
    assert not is_capturable(DDPStrategy(parallel_devices=[gpu], cluster_environment=None))
    with torch.autograd.set_detect_anomaly(True):
        assert not is_capturable(SingleDeviceStrategy(gpu))


def test_stage_graph_is_freed_before_next_capture(corpus):
    graphs, alive_at_capture = [], []

    def capture_graph(trained, loss, batch):
        alive_at_capture.append(sum(graph() is not None for graph in graphs))

        def replay(*batch):
            return loss(*batch)

        graphs.append(weakref.ref(replay))
        return replay

    gc.disable()
    try:
        with mock.patch.multiple(
            base_module, capture_graph=capture_graph, can_capture=lambda trainer: True
        ):
            run_cli_checked("train", f"data.root={corpus}", *ONE_STEP)
    finally:
        gc.enable()
    assert alive_at_capture == [0, 0, 0]  # the dictionary, the encoder and the frame head
