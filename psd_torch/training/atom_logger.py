"""Log a branch's atoms, their use and a reconstruction to TensorBoard during training."""

from typing import Any

import numpy as np
import torch
from lightning import Callback, LightningModule, Trainer
from lightning.pytorch.loggers import TensorBoardLogger
from torch import Tensor

from psd_torch.inspection.atoms import compute_atom_patterns
from psd_torch.model.branch import SecondLayer
from psd_torch.plots.mosaic import apply_colormap, render_mosaic
from psd_torch.training.modules import DictionaryModule
from psd_torch.training.sampling import Sampler

MAX_IMAGE_COUNT = 10  # of each kind, in one stage
RECONSTRUCTED_STEPS = 200


class AtomLogger(Callback):
    """After a validation, log `NAME/atom_usage`, and `NAME/atoms` if the atoms are being trained.

    `NAME/reconstruction` has an excerpt of the branch's input above the same from its codes.

    Args:
        reconstructs: whether this stage gives the branch's final codes.
    """

    def __init__(self, sampler: Sampler, reconstructs: bool) -> None:
        self.sampler, self.branch = sampler, sampler.branch
        self.reconstructs = reconstructs and not isinstance(self.branch, SecondLayer)
        self._next_step = 0

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        for writer in _get_writers(trainer) if isinstance(pl_module, DictionaryModule) else ():
            image = self._render_atoms()
            writer.add_image(f"{pl_module.name}/atoms", image, trainer.global_step, None, "HWC")

    def on_validation_batch_end(
        self, trainer: Trainer, pl_module: Any, outputs: Any, *_: Any, **__: Any
    ) -> None:
        step, writers = trainer.global_step, _get_writers(trainer)
        if not writers or step < min(self._next_step, trainer.max_steps):
            return
        self._next_step = step + trainer.max_steps // MAX_IMAGE_COUNT
        usage = (pl_module.group_by_band(outputs) != 0).float().mean(1).cpu().numpy()
        images = {"reconstruction": self._render_reconstruction()} if self.reconstructs else {}
        if isinstance(pl_module, DictionaryModule):
            images["atoms"] = self._render_atoms()
        for writer in writers:
            writer.add_histogram(f"{pl_module.name}/atom_usage", usage, step, bins=30)
            for name, image in images.items():
                writer.add_image(f"{pl_module.name}/{name}", image, step, None, "HWC")

    def _render_atoms(self) -> np.ndarray:
        """Return each band's atoms in the order of their peak frequency."""
        patterns = compute_atom_patterns(self.branch)
        order = patterns.max(2).argmax(2).argsort(1, kind="stable")
        return render_mosaic(np.take_along_axis(patterns, order[..., None, None], 1))

    @torch.no_grad()
    def _render_reconstruction(self) -> np.ndarray:
        branch = self.branch
        frames: Tensor = self.sampler.draw_spectrogram(RECONSTRUCTED_STEPS * branch.bands.hop)
        panels = branch.reconstruct(branch(frames), frames), branch.bands.join(branch.bands(frames))
        separator = torch.full_like(panels[0][:, :1], torch.nan)
        values = torch.cat([panels[0], separator, panels[1]], 1)[0].float().cpu().numpy()[::-1]
        scale = np.nanquantile(np.abs(values), 0.995) or 1
        return (255 * apply_colormap(values / scale)).astype(np.uint8)


def _get_writers(trainer: Trainer) -> list[Any]:
    loggers = trainer.loggers if trainer.is_global_zero else []
    return [logger.experiment for logger in loggers if isinstance(logger, TensorBoardLogger)]
