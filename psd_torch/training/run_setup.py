"""Set up a training run, and validate all its settings before any audio is decoded."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING

import torch

from psd_torch.datasets.clips import Clip
from psd_torch.heads.kinds import build_head
from psd_torch.model.branch_transfer import replace_branches
from psd_torch.model.extractor import Extractor, build_extractor
from psd_torch.model.file import read_model
from psd_torch.model.model import Model
from psd_torch.runtime import ranks
from psd_torch.runtime.checks import require, require_setting
from psd_torch.runtime.cluster import get_placement
from psd_torch.runtime.devices import choose_device
from psd_torch.runtime.targets import find_targets
from psd_torch.settings.commands import RunSettings
from psd_torch.settings.parse import to_plain
from psd_torch.settings.training import TrainerSettings
from psd_torch.tasks.registry import select_task
from psd_torch.training.transposition import Transposer, check_chords, uses_transposition

if TYPE_CHECKING:
    from lightning.pytorch.loggers import Logger


@dataclass(frozen=True)
class StageRun:
    """The state that all Lightning stages of one model share."""

    tensorboard_directory: Path | None = None  # None disables logging
    checkpoint_directory: Path | None = None  # for saving and resuming each stage
    start_time: float = field(default_factory=time.monotonic)  # the origin of `trainer.max_time`
    _loggers: list["Logger"] = field(default_factory=list)

    def get_loggers(self, settings: TrainerSettings) -> list["Logger"]:
        """Return the loggers of all stages, which the first call creates."""
        from psd_torch.training.trainer import create_loggers  # Lightning takes seconds to import

        if not self._loggers:
            self._loggers.extend(create_loggers(settings, self.tensorboard_directory))
        return self._loggers

    def log_results(self, settings: RunSettings, results: Mapping[str, object]) -> None:
        """Give the user's loggers the settings and the final `results`."""
        if isinstance(settings.trainer.logger, bool) or ranks.get_rank():
            return
        metrics = {f"summary/{k}": value for k, value in results.items() if type(value) is float}
        for logger in self.get_loggers(settings.trainer):
            logger.log_hyperparams(to_plain(settings))
            logger.log_metrics(metrics, 0)
            logger.finalize("success")


def select_training_device(trainer: TrainerSettings) -> torch.device:
    """Return this process's device. A list in `trainer.devices` has one GPU per local rank."""
    local_rank = get_placement().local_rank
    if isinstance(trainer.devices, tuple):
        require_setting(
            trainer.accelerator != "cpu",
            "trainer.devices",
            f"must be an integer when trainer.accelerator=cpu, not {list(trainer.devices)}",
        )
        return choose_device(f"cuda:{trainer.devices[local_rank % len(trainer.devices)]}")
    return choose_device(trainer.accelerator, local_rank)


def build_initial_model(settings: RunSettings, device: torch.device) -> Model:
    """Return the stored model with the run's branches, or else an untrained one.

    Building the model validates the settings of its components.
    """
    if settings.model is not None:
        model = read_model(
            settings.model,
            Model,
            settings.time_expansion,
            settings.classifier,
            settings.trusted_modules,
        )
        if settings.model_settings.branches != model.settings.branches:
            model = replace_branches(model, settings.model_settings.branches)
    else:
        model = Model(
            settings.model_settings, build_extractor(settings.model_settings, settings.seed)
        )
    select_task(settings)
    build_head(settings.classifier, model.dim, 2)
    if settings.fine_tune:
        model.extractor.reject_pretrained_branches("fine_tune=true")
        require(
            model.extractor.encoders, "fine_tune=true trains encoders, and these features have none"
        )
    if (
        settings.learns_features
        or settings.fine_tune
        or any(find_targets(to_plain((settings.trainer, settings.training))))
    ):
        from psd_torch.training.trainer import check_training  # Lightning takes seconds to import

        check_training(settings, device)
    return model.to(device)


def adopt_learned_settings[Settings: RunSettings](
    settings: Settings, extractor: Extractor
) -> Settings:
    """Return `settings` with the branches of `extractor`, in which `target_l0` has chosen λ."""
    branches = zip(extractor.branches, extractor.branch_list, strict=True)
    learned = {name: branch.settings for name, branch in branches}
    return replace(settings, branches=settings.branches | learned)


def check_classes(
    name: str, clips: Sequence[Clip], settings: RunSettings, extractor: Extractor
) -> list[str]:
    """Validate the labels of the corpus `name` for the run's head, and return its classes."""
    task = select_task(settings, clips)
    classes = task.check_labels(name, clips, settings.data)
    require(
        settings.window.dwell is None or not task.multi_label,
        f"window.dwell requires one label at a time, but {name} has multi-label clips",
    )
    require(
        not settings.fine_tune or not (task.timed or task.reads_embeddings),
        "fine_tune=true needs a class, tags or a number for each whole clip, which the task "
        f"{task.name} does not have",
    )
    if classes and uses_transposition(settings):
        check_chords(name, clips, settings)
        classes = Transposer(classes).classes
    if classes:
        with torch.device("meta"):
            build_head(
                settings.classifier,
                extractor.dim,
                max(len(classes), 2),
                task.multi_label,
            )
    return classes
