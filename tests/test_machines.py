"""Whole commands on machines where the run must use the CPU."""

import os
from dataclasses import replace
from unittest import mock

import pytest
import torch

import psd_torch
from psd_torch.cli import jobs
from tests.commands import (
    QUICK_LOGGED_OVERRIDES,
    ROOT,
    read_scalars,
    run_cli,
    run_cli_checked,
    run_cli_evaluate,
)
from tests.machines import MACHINES, Machine, mock_machine

pytestmark = pytest.mark.slow

SHORT_TRAINING_OVERRIDES = (
    *QUICK_LOGGED_OVERRIDES,
    "trainer.max_steps=10",
    "training.dictionary.pool=512",
    "training.encoder.pool=512",
    "training.frames.steps=0",
)
CUDA_12_6 = '"torch==2.14.*" torchaudio --index-url https://download.pytorch.org/whl/cu126'
CUDA_12_8 = '"torch==2.11.*" torchaudio --index-url https://download.pytorch.org/whl/cu128'
PARALLEL_FOLD_OVERRIDES = ("protocol.folds=2", "workers=2", "trainer.logger=false")


@pytest.mark.parametrize(
    ("name", "accelerator", "warning_count"),
    [
        ("no_driver", "auto", 0),
        ("old_driver", "auto", 1),
        ("old_gpu", "auto", 1),
        ("new_gpu", "auto", 1),
        ("supported_gpu", "cpu", 0),
    ],
)
def test_commands_finish_without_initialising_cuda(
    name, accelerator, warning_count, corpus, tmp_path
):
    arguments = (
        f"data.root={corpus}",
        f"trainer.accelerator={accelerator}",
        *SHORT_TRAINING_OVERRIDES,
    )
    clip = min(corpus.glob("*/*.wav"))
    with mock_machine(MACHINES[name], tmp_path) as get_initialised_pids:
        training = run_cli_checked("train", "output_dir=run", *arguments)
        assert run_cli_evaluate(*arguments, *PARALLEL_FOLD_OVERRIDES)["accuracy"] > 0.5
        prediction = run_cli_checked(
            "predict", "model=run", f"input={clip}", f"device={accelerator}"
        )
        assert get_initialised_pids() == set()
    assert training.err.count("Using the CPU") == warning_count
    assert clip.parent.name in prediction.out.split()
    assert all(
        read_scalars("run/tensorboard", f"{stage}/loss") for stage in ("dictionary", "encoder")
    )


def test_evaluation_finishes_if_only_cuda_can_identify_an_old_gpu(corpus, tmp_path):
    machine = replace(MACHINES["old_gpu"], has_nvidia_smi=False)
    with mock_machine(machine, tmp_path) as get_initialised_pids:
        assert (
            CUDA_12_6
            in run_cli_checked(
                "evaluate",
                f"data.root={corpus}",
                *SHORT_TRAINING_OVERRIDES,
                *PARALLEL_FOLD_OVERRIDES,
            ).err
        )
        assert get_initialised_pids() == {os.getpid()}


def test_fit_on_the_cpu_leaves_the_gpu_available_and_uninitialised(corpus, tmp_path):
    paths = sorted(corpus.glob("*/*.wav"))[::4]
    labels, overrides = (
        [path.parent.name for path in paths],
        [*SHORT_TRAINING_OVERRIDES, "trainer.accelerator=cpu"],
    )
    with mock_machine(Machine(), tmp_path) as get_initialised_pids:
        psd_torch.fit(paths, labels, model=None, overrides=overrides)
        assert get_initialised_pids() == set()
        assert torch.cuda.is_available()


@pytest.mark.parametrize(
    ("command", "arguments", "expected"),
    [
        ("export", [], [(False, "-1")]),
        ("extract", ["input=.", "device=cpu"], [(False, "-1")]),
        ("train", ["-m", "trainer.accelerator=cpu", "seed=1,2"], [(False, "-1")] * 2),
        ("train", ["-m", "trainer.accelerator=cpu,auto"], [(False, None)] * 2),
    ],
)
def test_cpu_job_hides_gpus_from_the_driver_unless_the_device_is_swept(
    command, arguments, expected, tmp_path
):
    actual = []

    def record_visibility(settings):
        actual.append((torch.cuda.is_available(), os.environ.get("CUDA_VISIBLE_DEVICES")))

    with (
        mock_machine(MACHINES["old_gpu"], tmp_path),
        mock.patch.object(jobs, command, record_visibility),
        mock.patch("psd_torch.cli.main.record_overrides"),
    ):
        run_cli_checked(command, *arguments, *(["model=general"] if command == "export" else []))
        assert "CUDA_VISIBLE_DEVICES" not in os.environ
    assert actual == expected


@pytest.mark.parametrize("name", ["old_driver", "old_gpu"])
def test_devices_auto_starts_one_process_if_the_gpus_are_unusable(name, tmp_path):
    with (
        mock_machine(replace(MACHINES[name], gpu_count=4), tmp_path),
        mock.patch.object(jobs, "train") as train,
        mock.patch("torch.multiprocessing.spawn") as spawn,
    ):
        run_cli_checked("train", "trainer.devices=auto")
    assert train.call_count == 1 and not spawn.called


@pytest.mark.parametrize(
    ("machine", "expected"),
    [
        (MACHINES["old_driver"], CUDA_12_6),
        (replace(MACHINES["old_driver"], capability=(12, 0)), CUDA_12_8),
        (replace(MACHINES["old_driver"], capability=(7, 0)), CUDA_12_6),
        (replace(MACHINES["old_driver"], has_nvidia_smi=False), "see Installing in the README"),
        (MACHINES["old_gpu"], CUDA_12_6),
        (Machine("Tesla K80", (3, 7)), "No supported torch release has any"),
        (MACHINES["new_gpu"], "Upgrade torch: https://pytorch.org/get-started/locally/"),
        (Machine(driver_error="CUDA unknown error\nmore"), "initialise (CUDA unknown error)"),
    ],
)
def test_requesting_an_unusable_gpu_gives_one_line_of_advice(machine, expected, tmp_path):
    with mock_machine(machine, tmp_path):
        assert run_cli("train", "trainer.accelerator=gpu").error.endswith(expected)


@pytest.mark.parametrize("command", [CUDA_12_6, CUDA_12_8])
def test_readme_gives_the_same_install_commands(command):
    assert command in (ROOT / "README.md").read_text()
