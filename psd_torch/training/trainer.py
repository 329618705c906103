"""Build Lightning's Trainer from the `trainer.*` settings."""

import contextlib
import datetime
import inspect
import logging
import tempfile
import warnings
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from lightning import Callback, Trainer
from lightning.fabric.plugins.environments import LightningEnvironment
from lightning.fabric.utilities.exceptions import MisconfigurationException
from lightning.pytorch.callbacks import Checkpoint, ProgressBar, Timer
from lightning.pytorch.loggers import Logger, TensorBoardLogger

from psd_torch.runtime import ranks
from psd_torch.runtime.checks import InputError, SettingError, require_setting
from psd_torch.runtime.devices import hide_cuda
from psd_torch.settings.commands import RunSettings
from psd_torch.settings.instantiate import instantiate, instantiate_all
from psd_torch.settings.training import StageSettings, TrainerSettings
from psd_torch.training.base_module import OptimizerFactory
from psd_torch.training.callbacks import AtomicCheckpointIO, StageCheckpoint


class _ExternalJobEnvironment(LightningEnvironment):
    """Describe the job that `ranks` has joined, or a single process, with one node per process.

    Lightning misreads SLURM's variables under salloc, and miscounts devices under
    --gpus-per-task. One process and one device per node is correct for every launcher.
    """

    @property
    def creates_processes_externally(self) -> bool:
        return True

    def local_rank(self) -> int:
        return 0

    def node_rank(self) -> int:
        return ranks.get_rank()

    def teardown(self) -> None:
        """Do nothing, so that the next stage can reuse the job."""


@contextlib.contextmanager
def suppress_lightning_messages() -> Iterator[None]:
    """Suppress Lightning's tips and warnings about options that users do not control."""
    loggers = [logging.getLogger(f"lightning.{part}") for part in ("pytorch", "fabric")]
    levels = [logger.level for logger in loggers]
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", module=r"lightning\.")
        for logger in loggers:
            logger.setLevel(logging.WARNING)
        try:
            yield
        finally:
            for logger, level in zip(loggers, levels, strict=True):
                logger.setLevel(level)


@contextlib.contextmanager
def open_trainer(
    settings: TrainerSettings,
    device: torch.device,
    steps: int,
    loggers: Sequence[Logger] = (),
    callbacks: Sequence[Callback] = (),
    checkpoint: Path | None = None,
    root_directory: Path | None = None,
) -> Iterator[Trainer]:
    """Yield a Trainer for one stage of `steps` steps.

    The Trainer overwrites `checkpoint` after each epoch. The user's callbacks are built anew, and
    write to `root_directory` by default. Validation runs only if a logger or one of those reads it.
    """
    for name in settings.others:
        is_known = name in inspect.signature(Trainer).parameters
        require_setting(is_known, f"trainer.{name}", "is not an argument of Lightning's Trainer")
    user_callbacks = instantiate_all("trainer.callbacks", settings.callbacks, Callback)
    callbacks = [
        *callbacks,
        *user_callbacks,
        *([StageCheckpoint(checkpoint)] if checkpoint else []),
    ]
    defaults: dict[str, Any] = {
        "num_sanity_val_steps": 0,
        "limit_val_batches": int(bool(loggers or user_callbacks)),
    }
    with (
        hide_cuda() if device.type == "cpu" else contextlib.nullcontext(),
        # Under SLURM, Lightning resumes from any hpc_ckpt_*.ckpt in its root directory.
        tempfile.TemporaryDirectory() as empty_directory,
        suppress_lightning_messages(),
    ):
        arguments: dict[str, Any] = {
            "accelerator": device.type,
            "devices": [device.index or 0] if device.type == "cuda" else 1,
            "num_nodes": ranks.get_world_size(),
            "strategy": "ddp" if ranks.get_world_size() > 1 else "auto",
            "precision": settings.precision,
            "max_steps": steps,
            "max_epochs": -1,
            "log_every_n_steps": settings.log_every_n_steps,
            "logger": list(loggers) or False,
            "callbacks": list(callbacks),
            "plugins": [AtomicCheckpointIO(), _ExternalJobEnvironment()],
            "default_root_dir": root_directory if user_callbacks else empty_directory,
            "enable_checkpointing": any(isinstance(item, Checkpoint) for item in callbacks),
            "enable_progress_bar": any(isinstance(item, ProgressBar) for item in callbacks),
            "enable_model_summary": False,
            "use_distributed_sampler": False,
        }
        try:
            trainer = Trainer(**defaults | settings.others | arguments)
        except (MisconfigurationException, ValueError, TypeError) as error:
            raise InputError(f"trainer: {' '.join(str(error).split())}") from None
        yield trainer


def create_loggers(settings: TrainerSettings, directory: Path | None) -> list[Logger]:
    """Return the user's loggers, or else one for TensorBoard if there is a `directory`."""
    if settings.logger is not True:
        return instantiate_all("trainer.logger", settings.logger, Logger)  # type: ignore[type-abstract]
    if directory is None:
        return []
    logger = TensorBoardLogger(directory, name="", version="", default_hp_metric=False)
    logger.save = lambda: None  # type: ignore[method-assign]  # it adds an empty hparams.yaml
    return [logger]


def create_optimizer_factory(key: str, schedule: StageSettings) -> OptimizerFactory | None:
    """Return the factory of the optimizer that `training.KEY.optimizer` names, if any."""
    if schedule.optimizer is None:
        return None
    config = {"lr": schedule.learning_rate} | schedule.optimizer
    return partial(instantiate, f"training.{key}.optimizer", config, torch.optim.Optimizer)


def parse_max_time(settings: TrainerSettings) -> datetime.timedelta | None:
    try:
        seconds = Timer(settings.max_time).time_remaining()  # type: ignore[arg-type]
    except (MisconfigurationException, TypeError):
        raise SettingError(
            "trainer.max_time", f"must have the format DD:HH:MM:SS, not {settings.max_time!r}"
        ) from None
    return None if seconds is None else datetime.timedelta(seconds=seconds)


def check_training(settings: RunSettings, device: torch.device) -> None:
    """Validate the trainer and the optimizers before the audio is decoded."""
    parse_max_time(settings.trainer)
    with open_trainer(settings.trainer, device, 1, create_loggers(settings.trainer, None)):
        pass
    for key, schedule in vars(settings.training).items():
        if getattr(schedule, "optimizer", None) is not None:
            create_optimizer_factory(key, schedule)([torch.nn.Parameter(torch.zeros(1))])  # type: ignore[misc]
