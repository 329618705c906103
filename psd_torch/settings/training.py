"""Settings for feature learning and head fitting."""

import math
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from psd_torch.runtime.checks import check_integer, check_positive, require_setting

EPOCH_STEPS = 100  # interval of checkpoints, figures and validation losses
RESERVED_TRAINER_ARGUMENTS = ("plugins", "default_root_dir", "use_distributed_sampler")


@dataclass(frozen=True)
class StageSettings:
    """Hyperparameters of one training stage."""

    steps: int  # 0 leaves the dictionary random
    batch_size: int  # summed over all ranks
    learning_rate: float
    # A `_target_` and its arguments, in place of AdamW. `lr` defaults to `learning_rate`.
    optimizer: dict[str, Any] | None = field(default=None, kw_only=True)

    def __post_init__(self) -> None:
        check_integer(0, steps=self.steps)
        check_integer(1, 2**22, batch_size=self.batch_size)
        check_positive(learning_rate=self.learning_rate)


@dataclass(frozen=True)
class FineTuningSettings(StageSettings):
    seconds: float  # the maximum duration of an excerpt

    def __post_init__(self) -> None:
        super().__post_init__()
        check_integer(8, 4096, batch_size=self.batch_size)
        check_positive(seconds=self.seconds)


@dataclass(frozen=True)
class Schedule(StageSettings):
    """A stage whose batches are slices of a pool."""

    pool: int  # number of examples in device memory at a time
    passes: int  # passes over a pool before the next is sampled

    def __post_init__(self) -> None:
        super().__post_init__()
        check_integer(pool=self.pool, passes=self.passes)


@dataclass(frozen=True)
class SolverSchedule(Schedule):
    iterations: int  # maximum solver iterations

    def __post_init__(self) -> None:
        super().__post_init__()
        check_integer(iterations=self.iterations)


@dataclass(frozen=True)
class FrameTrainingSettings:
    """The `Schedule` of the frame head, whose examples are scenes of 3 s."""

    steps: int | None = None  # null derives it from the labels; 0 omits the frame head
    batch_size: int = 12
    learning_rate: float = 0.004
    pool: int = 480
    passes: int = 6
    optimizer: dict[str, Any] | None = None

    def __post_init__(self) -> None:
        self.to_schedule(self.steps or 0)

    def to_schedule(self, steps: int) -> Schedule:
        return Schedule(**{**vars(self), "steps": steps})


@dataclass(frozen=True)
class FittingSettings:
    """Settings for sampling, weighting and cross-validating the head's training examples."""

    max_windows: int | None = None  # null: 40,000, or fewer to keep features within 0.8 GB
    folds: int = 3  # cross-validation folds for the head's hyperparameter
    balanced: bool = True  # whether every class has the same total weight
    transpose: bool = True  # whether to augment pitch-class features with all transpositions

    def __post_init__(self) -> None:
        if self.max_windows is not None:
            check_integer(1000, max_windows=self.max_windows)
        check_integer(2, folds=self.folds)

    def get_max_window_count(self, dim: int) -> int:
        """Return the maximum number of training windows, given `dim` features per window."""
        return self.max_windows or max(min(40_000, 200_000_000 // dim), 1000)


@dataclass(frozen=True)
class TrainingSettings:
    dictionary: SolverSchedule = SolverSchedule(
        steps=300, batch_size=1024, learning_rate=0.12, pool=131072, passes=1, iterations=16
    )
    encoder: SolverSchedule = SolverSchedule(
        steps=300, batch_size=256, learning_rate=0.01, pool=16384, passes=8, iterations=60
    )
    fine_tune: FineTuningSettings = FineTuningSettings(
        steps=300, batch_size=64, learning_rate=0.03, seconds=2.0
    )
    frames: FrameTrainingSettings = FrameTrainingSettings()
    classifier: FittingSettings = FittingSettings()


@dataclass(frozen=True)
class TrainerSettings:
    """Arguments of Lightning's Trainer. Those in `others` are forwarded unchanged."""

    accelerator: Literal["auto", "cpu", "gpu", "cuda"] = "auto"
    devices: int | tuple[int, ...] | Literal["auto"] = 1
    num_nodes: int = 1
    # Regardless of this value, one process uses no strategy and multiple processes use DDP.
    strategy: Literal["auto", "ddp", "ddp_find_unused_parameters_true"] = "auto"
    # The solvers and the stored weights need float32, so the other precisions must be mixed.
    precision: Literal["32-true", "bf16-mixed", "16-mixed", "bf16", "32", "16", 32, 16] = "32-true"
    max_steps: int | None = None  # overrides the step count of every stage
    max_epochs: int | None = None
    max_time: str | dict[str, float] | None = None  # DD:HH:MM:SS, total for all stages
    limit_train_batches: int | float | None = None  # steps per epoch
    fast_dev_run: bool | int = False
    log_every_n_steps: int = 10
    # true logs to TensorBoard. These two take a `_target_`, or a list or a mapping of them.
    logger: bool | dict[str, Any] | tuple[dict[str, Any], ...] | None = True
    callbacks: dict[str, Any] | tuple[dict[str, Any], ...] | None = None
    enable_checkpointing: bool = True
    enable_progress_bar: bool = True
    others: dict[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        check_integer(num_nodes=self.num_nodes, limit_train_batches=self.epoch_steps)
        check_integer(-1, max_steps=self.max_steps or 0, max_epochs=self.max_epochs or 0)
        if isinstance(self.devices, int) and self.devices != -1:
            check_integer(1, 256, devices=self.devices)
        require_setting(self.devices != (), "devices", "is an empty list")
        for name in RESERVED_TRAINER_ARGUMENTS:
            require_setting(name not in self.others, name, "is reserved by psd_torch")
        require_setting(
            self.others.get("accumulate_grad_batches", 1) == 1,
            "accumulate_grad_batches",
            "is not supported; increase training.*.batch_size instead",
        )
        interval = self.others.get("val_check_interval")
        require_setting(
            not isinstance(interval, int)
            or interval <= self.epoch_steps
            or self.others.get("check_val_every_n_epoch", 1) is None,
            "val_check_interval",
            f"must be at most an epoch, {self.epoch_steps} steps, not {interval}",
        )

    @property
    def epoch_steps(self) -> int:
        if isinstance(self.limit_train_batches, float):
            return math.ceil(self.limit_train_batches * EPOCH_STEPS)
        return self.limit_train_batches or EPOCH_STEPS

    def resolve_step_count(self, steps: int) -> int:
        """Return the trainer's step count if it is set and `steps` is nonzero, else `steps`."""
        max_steps = int(self.fast_dev_run) or self.max_steps
        limits = [] if max_steps is None or max_steps < 0 else [max_steps]
        if self.max_epochs is not None and self.max_epochs >= 0:
            limits.append(self.max_epochs * self.epoch_steps)
        return min(limits) if limits and steps else steps

    def override_schedule[ScheduleT: StageSettings](self, schedule: ScheduleT) -> ScheduleT:
        return replace(schedule, steps=self.resolve_step_count(schedule.steps))
