"""Console script entry points."""

import argparse
import atexit
import gc
import logging
import os
import re
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path

import hydra
from hydra.core.hydra_config import HydraConfig
from hydra.types import RunMode
from omegaconf import DictConfig

from psd_torch.cli import jobs
from psd_torch.cli.console import report_errors, set_up_console
from psd_torch.cli.launch import Job, run_on_all_devices, run_on_device
from psd_torch.cli.output_directory import load_resume_settings
from psd_torch.cli.repeat import format_repeat_command, unescape_overrides
from psd_torch.cli.sweep import read_objective, record_overrides
from psd_torch.runtime.targets import find_targets
from psd_torch.settings.arguments import CONFIG_DIR, escape_overrides, register_resolvers
from psd_torch.settings.commands import SETTINGS_FILE_NAME
from psd_torch.settings.compose import (
    HYDRA_ERRORS,
    check_paths_exist,
    convert_hydra_error,
    get_override_names,
    parse_command_settings,
    resolve_config,
)
from psd_torch.settings.header import MODEL_FILE_NAME
from psd_torch.settings.ignored import reject_unused_overrides
from psd_torch.settings.schemas import register_schemas

log = logging.getLogger(__name__)

# These variables are read at import time, so no module imported above may import torch or NumPy.
DEFAULT_ENVIRONMENT = {
    # Idle OpenMP and OpenBLAS threads spin for milliseconds, competing for the same cores.
    "GOMP_SPINCOUNT": "10000",
    "OPENBLAS_THREAD_TIMEOUT": "20",  # as a power of two, in cycles
}
DEVICE_SWEEP_PATTERN = re.compile(r"\+*(trainer\.accelerator|device)=.*,")


def _skip_final_gc() -> None:
    if "triton" not in sys.modules:  # triton prints a long report of uncollected objects
        gc.freeze()


def _set_up_process() -> None:
    os.environ |= DEFAULT_ENVIRONMENT | os.environ
    # A full garbage collection over the libraries' million objects would take a second, both at
    # start-up and at exit.
    gc.set_threshold(*gc.get_threshold()[:2], 1000)
    atexit.unregister(_skip_final_gc)
    atexit.register(_skip_final_gc)
    set_up_console()


def _run_task(
    command: str, job: Job, launch: Callable[..., None], config: DictConfig
) -> float | None:
    """Run one job of Hydra's, perhaps in a launcher's process, and return its objective."""
    _set_up_process()
    with report_errors():
        values, hydra_config = resolve_config(config), HydraConfig.get()
        override_keys = get_override_names(hydra_config.overrides.task)
        overrides = unescape_overrides(hydra_config.overrides.task, values)
        values["command"] = format_repeat_command(command, overrides, hydra_config)
        if is_sweep := hydra_config.mode == RunMode.MULTIRUN:
            values["output_dir"] = os.path.join(values["output_dir"], str(hydra_config.job.num))
            log.info("\nRun %s: %s", hydra_config.job.num, values["command"])
        if is_resumed := values.get("resume"):
            values = load_resume_settings(values, override_keys)
        directory = Path(values["output_dir"])
        if is_resumed and (directory / MODEL_FILE_NAME).exists():
            log.info("The run in %s has already finished.", directory)
        else:
            check_paths_exist(values)
            # A run's stored settings have its own head, which that of `model=` must not replace.
            has_head = is_resumed and (directory / SETTINGS_FILE_NAME).exists()
            head_keys = ["classifier"] if has_head else []
            settings = parse_command_settings(command, values, [*override_keys, *head_keys])
            # In a sweep, a setting that one run ignores may be meant for another.
            if not is_sweep or "experiment" not in override_keys:
                reject_unused_overrides(settings, override_keys)
            if (
                settings.trusted_modules or any(find_targets(values))
            ) and os.getcwd() not in sys.path:
                sys.path.append(os.getcwd())  # as under `python train.py`
            launch(job, settings)
        if is_sweep:
            record_overrides(directory, overrides)
        if is_sweep or values.get("objective"):
            return read_objective(directory, values.get("objective"))
    return None


def _run_command(command: str, job: Job, launch: Callable[..., None] = run_on_device) -> None:
    is_device_swept = any(map(DEVICE_SWEEP_PATTERN.match, sys.argv[1:]))

    def run_task(config: DictConfig) -> float | None:  # Hydra needs a function, not a partial
        return _run_task(command, job, partial(launch, keep_gpus_visible=is_device_swept), config)

    _set_up_process()
    # Since Python 3.14, argparse rejects Hydra 1.3's lazily generated help text.
    argparse.ArgumentParser._check_help = lambda *_: None  # type: ignore[attr-defined]
    register_resolvers()
    arguments, sys.argv = sys.argv, [sys.argv[0], *escape_overrides(sys.argv[1:])]
    os.environ["HYDRA_FULL_ERROR"] = "1"  # make Hydra raise its errors instead of printing them
    with report_errors(), register_schemas():
        try:
            hydra.main(str(CONFIG_DIR), command, version_base="1.3")(run_task)()
        except HYDRA_ERRORS as error:
            raise convert_hydra_error(error, command) from None
        finally:
            sys.argv = arguments


def train() -> None:
    _run_command("train", jobs.train, run_on_all_devices)


def evaluate() -> None:
    _run_command("evaluate", jobs.evaluate, run_on_all_devices)


def study() -> None:
    _run_command("study", jobs.study)


def inspect() -> None:
    _run_command("inspect", jobs.inspect)


def extract() -> None:
    _run_command("extract", jobs.extract)


def detect() -> None:
    _run_command("detect", jobs.detect)


def search() -> None:
    _run_command("search", jobs.search)


def cluster() -> None:
    _run_command("cluster", jobs.cluster)


def export() -> None:
    _run_command("export", jobs.export)


def predict() -> None:
    _run_command("predict", jobs.predict)
