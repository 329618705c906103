"""Lightning callbacks and plugins for checkpoints, the time limit, seeding and progress."""

import contextlib
import io
from pathlib import Path
from typing import Any

import numpy as np
import torch
from lightning import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import ModelCheckpoint, Timer
from lightning.pytorch.plugins.io import TorchCheckpointIO

from psd_torch.runtime import ranks
from psd_torch.runtime.atomic import write_atomically
from psd_torch.runtime.progress import create_progress_bar


class AtomicCheckpointIO(TorchCheckpointIO):
    """Write checkpoints atomically. Lightning's move from the temporary directory is not atomic."""

    def save_checkpoint(
        self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None
    ) -> None:
        buffer = io.BytesIO()
        torch.save(checkpoint, buffer)
        write_atomically(Path(path), buffer.getvalue())


class StageCheckpoint(ModelCheckpoint):
    """Overwrite `path` after each epoch. As a subclass, it coexists with a user's checkpoints."""

    def __init__(self, path: Path) -> None:
        super().__init__(
            path.parent, path.stem, save_on_train_epoch_end=True, enable_version_counter=False
        )


class FinalValidation(Callback):
    """Validate after the last step, which Lightning does only if that step ends an epoch."""

    def on_train_batch_end(self, trainer: Trainer, *_: Any) -> None:
        trainer.should_stop |= trainer.global_step == trainer.max_steps


class StepSeeder(Callback):
    """Seed torch from the step, so that a user's module with dropout resumes exactly."""

    def __init__(self, seed: int) -> None:
        self.seed = seed

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, *_: Any) -> None:
        entropy = [self.seed, trainer.global_step, trainer.global_rank]
        seed = int(np.random.SeedSequence(entropy).generate_state(1)[0])
        torch.default_generator.manual_seed(seed)
        if pl_module.device.type == "cuda":
            torch.cuda.manual_seed(seed)


class TimeLeft(Timer):
    """Stop after the run's remaining time.

    Unlike Lightning's `Timer`, this does not restore the elapsed time from a checkpoint.
    """

    @property
    def has_expired(self) -> bool:
        """Whether the time has run out on any rank."""
        return any(ranks.run_on_all_ranks(lambda: (self.time_remaining() or 0) <= 0))

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        pass

    def on_fit_start(self, trainer: Trainer, *args: Any, **kwargs: Any) -> None:
        """Skip the initial time check, so that every run takes at least one step."""


class StageProgress(Callback):
    """Show one progress bar for the stage. Lightning's bar would restart at every epoch."""

    def __init__(self, description: str, step_count: int) -> None:
        self.description, self.step_count = description, step_count
        self._stack = contextlib.ExitStack()

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        bar = create_progress_bar(self.description, self.step_count, "step", trainer.global_step)
        self.bar = self._stack.enter_context(bar)

    def on_train_batch_end(self, *_: Any) -> None:
        self.bar.update()

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._stack.close()

    def on_exception(self, *_: Any) -> None:
        self._stack.close()
