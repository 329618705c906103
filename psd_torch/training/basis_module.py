"""The LightningModule that learns shift-invariant bases."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from psd_torch.sparse.lasso import LassoSolver
from psd_torch.sparse.shift_invariant.bases import (
    Statistics,
    solve_bases_by_dual,
    update_bases_by_gradient,
)
from psd_torch.sparse.shift_invariant.coder import ShiftInvariantCoder
from psd_torch.training.base_module import Batch
from psd_torch.training.modules import DictionaryModule

# Step t scales earlier statistics by (1 − 1/t)^exponent, because their codes used worse bases.
FORGETTING_EXPONENT = 4.0


class BasisUpdate(torch.optim.Optimizer):
    """Solve for the bases from accumulated statistics, which the optimizer state stores."""

    def __init__(self, coder: ShiftInvariantCoder) -> None:
        super().__init__([coder.dictionary.atoms], {})
        self.coder = coder

    def accumulate(self, energy: Tensor, cross: Tensor, step: int) -> None:
        state = self.state[self.coder.dictionary.atoms]
        for name, value in (("energy", energy), ("cross", cross)):
            state[name] = value + (1 - 1 / (step + 1)) ** FORGETTING_EXPONENT * state.get(name, 0)

    def step(self, closure: Callable[[], float]) -> float:  # type: ignore[override]
        loss, coder, settings = closure(), self.coder, self.coder.settings
        state = self.state[coder.dictionary.atoms]
        energy, cross = (torch.view_as_complex(state[name]) for name in ("energy", "cross"))
        statistics = Statistics(energy, cross, coder.excerpt)
        with torch.no_grad():
            if settings.update == "dual":
                coder.bases.copy_(
                    solve_bases_by_dual(statistics, settings.length, settings.bound, 0.05)
                )
            else:
                coder.bases.copy_(update_bases_by_gradient(statistics, coder.bases, settings.bound))
        return loss


class BasisModule(DictionaryModule):
    """Alternate between encoding a batch and solving for the bases given all codes so far.

    A batch is (batch, 1, frames, channels).
    """

    def __init__(self, coder: ShiftInvariantCoder, solver: LassoSolver, name: str) -> None:
        super().__init__(coder.dictionary, solver, target_l0=coder.settings.target_l0, name=name)
        self.basis_update = BasisUpdate(coder)
        self.length, self.bound = coder.settings.length, coder.settings.bound

    def compute_loss(self, *inputs: Tensor) -> tuple[Tensor, Tensor]:
        loss, codes = super().compute_loss(*inputs)
        if self.training:
            local = Statistics.from_codes(inputs[0][0], codes[0])
            parts = (torch.view_as_real(part).contiguous() for part in (local.energy, local.cross))
            energy, cross = (self.trainer.strategy.reduce(part, reduce_op="sum") for part in parts)
            self.basis_update.accumulate(energy, cross, self.global_step)
        return loss, codes

    def initialize_parameters(self, batch: Batch) -> None:
        """Initialize the bases from data patches, because random bases would yield zero codes."""
        self._reinitialize_bases(torch.ones_like(self.used), batch)
        super().initialize_parameters(batch)

    def on_before_optimizer_step(self, *_: object) -> None:
        """Do nothing, since the update does not use the gradient."""

    def revive_atoms(self, batch: Batch) -> None:
        squared_norms = self.dictionary.atoms.detach().square().sum(-1)
        self._reinitialize_bases(squared_norms < 1e-6 * self.bound, batch)
        self.broadcast_parameters()

    @torch.no_grad()
    def _reinitialize_bases(self, dead_mask: Tensor, batch: Batch) -> None:
        (signals,) = self.unpack_batch(batch)
        patches = signals.unfold(2, self.length, self.length).mT.transpose(1, 2)
        self.dictionary.revive(dead_mask, patches.flatten(3).flatten(1, 2))
        norms = self.dictionary.atoms.norm(dim=2, keepdim=True).clamp_min(1e-12)
        self.dictionary.atoms.mul_(torch.where(dead_mask[..., None], self.bound**0.5 / norms, 1.0))

    def configure_optimizers(self) -> Any:
        return self.basis_update
