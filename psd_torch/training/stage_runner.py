"""Run training stages under Lightning, with logging, checkpoints and a time limit."""

import contextlib
import datetime
import pickle
import signal
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from lightning import Callback, LightningDataModule, Trainer
from torch import Tensor

from psd_torch.runtime import ranks
from psd_torch.runtime.checks import InputError, TimeLimitExceeded, require
from psd_torch.runtime.precision import use_full_precision
from psd_torch.runtime.seeding import seed_torch
from psd_torch.settings.training import Schedule, StageSettings, TrainerSettings
from psd_torch.training.base_module import StageModule
from psd_torch.training.batches import Source, StageData
from psd_torch.training.callbacks import (
    AtomicCheckpointIO,
    FinalValidation,
    StageProgress,
    StepSeeder,
    TimeLeft,
)
from psd_torch.training.run_setup import StageRun
from psd_torch.training.trainer import create_optimizer_factory, open_trainer, parse_max_time

STOPPED_EARLY = "stopped_early"  # a key of the checkpoint of a stage that a callback has ended


@dataclass
class Stage:
    """A module, with the examples that it trains on.

    Args:
        key: the name of `schedule` under `training`.
        seed_offset: gives each stage an independent random stream.
        solve: gives the codes that are stored beside the signals.
        precision: overrides that of the trainer.
    """

    key: str
    module: StageModule
    schedule: Schedule
    source: Source
    seed_offset: int
    solve: Callable[[Tensor], Tensor] | None = None
    callbacks: Sequence[Callback] = ()
    precision: Any = None


class StageRunner:
    """Run the stages of one model. `max_time` applies to their total duration."""

    def __init__(
        self, settings: TrainerSettings, seed: int, device: torch.device, run: StageRun
    ) -> None:
        self.settings, self.seed, self.device, self.stage_run = settings, seed, device, run
        max_time = parse_max_time(settings)
        self.deadline = None if max_time is None else run.start_time + max_time.total_seconds()

    def run(self, stage: Stage) -> None:
        """Run the remaining steps of `stage`, and leave its module frozen and in eval mode.

        Raises:
            TimeLimitExceeded: if `max_time` expires.
        """
        module, schedule = stage.module, stage.schedule
        require(
            schedule.batch_size >= ranks.get_world_size(),
            f"training.{stage.key}.batch_size must be at least the number of ranks, "
            f"{ranks.get_world_size()}, not {schedule.batch_size}",
        )
        epoch_steps = self.settings.epoch_steps
        data = StageData(
            stage.source, schedule, self.seed, stage.seed_offset, epoch_steps, stage.solve
        )
        if module.needs_initialization and not self._find_checkpoint(module):
            with use_full_precision(self.device):  # from the whole batch, as one rank would
                module.initialize_parameters(data.batches.get_batch(0))
        module.needs_initialization = False
        self.fit(stage.key, module, schedule, data, stage.callbacks, stage.precision)

    def fit(
        self,
        key: str,
        module: StageModule,
        schedule: StageSettings,
        data: LightningDataModule,
        callbacks: Sequence[Callback] = (),
        precision: Any = None,
    ) -> None:
        """Do the work of `run`, for any `data`."""
        resume_from = self._find_checkpoint(module)
        if not schedule.steps or (resume_from and _restore_module(resume_from, module)):
            return
        module.optimizer_factory = create_optimizer_factory(key, schedule)
        callbacks, timer = [*callbacks, FinalValidation()], None
        if self.settings.enable_progress_bar:
            description = module.name.replace("_", " ").capitalize()
            callbacks.append(StageProgress(description, schedule.steps))
        if self.deadline is not None:
            timer = TimeLeft(datetime.timedelta(seconds=self.deadline - time.monotonic()))
            callbacks.append(timer)
        with contextlib.ExitStack() as stack:
            if _has_outside_code(module):
                stack.enter_context(seed_torch(self.seed))
                callbacks.append(StepSeeder(self.seed))
                module.uses_cuda_graph = False
            stack.enter_context(use_full_precision(self.device))  # the backward passes too
            checkpoint = self._get_checkpoint_path(module)
            trainer = stack.enter_context(
                open_trainer(
                    replace(self.settings, precision=precision or self.settings.precision),
                    self.device,
                    schedule.steps,
                    self.stage_run.get_loggers(self.settings),
                    callbacks,
                    checkpoint,
                    self.stage_run.tensorboard_directory,
                )
            )
            _fit_module(trainer, module, data, resume_from)
        if trainer.global_step < schedule.steps:
            if timer and timer.has_expired:
                raise TimeLimitExceeded(
                    f"trainer.max_time expired at step {trainer.global_step} of the "
                    f"{module.name} stage"
                )
            if checkpoint:
                state = {"state_dict": module.state_dict(), STOPPED_EARLY: True}
                ranks.run_on_rank_zero(
                    lambda: AtomicCheckpointIO().save_checkpoint(state, checkpoint)
                )
        is_finite = all(parameter.isfinite().all() for parameter in module.trained.parameters())
        require(is_finite, f"training diverged; lower training.{key}.learning_rate")

    def _get_checkpoint_path(self, module: StageModule) -> Path | None:
        directory = self.stage_run.checkpoint_directory
        is_enabled = directory and self.settings.enable_checkpointing
        return directory / f"{module.name}.ckpt" if directory and is_enabled else None

    def _find_checkpoint(self, module: StageModule) -> Path | None:
        path = self._get_checkpoint_path(module)
        return path if path and ranks.run_on_rank_zero(path.exists) else None


def _has_outside_code(module: StageModule) -> bool:
    """Return whether `module` has a user's layer, which may be random or may synchronise."""
    packages = {type(layer).__module__.partition(".")[0] for layer in module.trained.modules()}
    root_package = type(module.trained).__module__.partition(".")[0]
    return root_package != "psd_torch" or not packages <= {"psd_torch", "torch"}


def _fit_module(
    trainer: Trainer, module: StageModule, data: LightningDataModule, resume_from: Path | None
) -> None:
    module.train().trained.requires_grad_(True)
    try:
        trainer.fit(module, datamodule=data, ckpt_path=resume_from, weights_only=True)
    except SystemExit:
        if trainer.interrupted and not trainer.received_sigterm:
            raise KeyboardInterrupt from None
        raise SystemExit(128 + signal.SIGTERM) from None  # Lightning would exit with 0
    finally:
        module.release_graph()
        module.eval().requires_grad_(False).zero_grad()


def _restore_module(path: Path, module: StageModule) -> bool:
    """Load a checkpoint's weights, and return whether its stage has stopped early.

    It is read on the CPU, so that a GPU error is not reported as file corruption.
    """
    try:
        checkpoint = torch.load(path, map_location="cpu", weights_only=True)
        if is_outdated := any(name.startswith("trained.") for name in checkpoint["state_dict"]):
            checkpoint["state_dict"] = _upgrade_state(checkpoint["state_dict"], module)
        module.load_state_dict(checkpoint["state_dict"])
    except (RuntimeError, EOFError, KeyError, pickle.UnpicklingError):
        raise InputError(f"{path} is damaged; delete it to redo that stage") from None
    ranks.run_on_all_ranks(lambda: None)  # every rank has read the file before it is replaced
    if is_outdated:
        ranks.run_on_rank_zero(lambda: AtomicCheckpointIO().save_checkpoint(checkpoint, path))
    return STOPPED_EARLY in checkpoint


def _upgrade_state(stored: dict[str, Tensor], module: StageModule) -> dict[str, Any]:
    """Convert the state of a checkpoint up to 0.3.0, which had only the submodule `trained`."""
    prefix = next(name for name, layer in module.named_modules() if layer is module.trained)
    renamed = {name.replace("trained", prefix, 1): value for name, value in stored.items()}
    return module.state_dict() | renamed
