"""Ridge regression on numeric targets."""

import torch
from torch import Tensor

from psd_torch.heads.base import TrainingSet
from psd_torch.heads.calibration import Calibration, HeldOut
from psd_torch.heads.ridge import Ridge
from psd_torch.settings.classifier import RegressionSettings


class _SquaredError(Calibration):
    """The identity calibration, since the margins are the predictions. Its loss is their MSE."""

    def forward(self, margins: Tensor) -> Tensor:
        return margins

    def fit(self, held_out: HeldOut) -> float:
        return float((held_out.average_by_clip(held_out.margins) - held_out.truth).square().mean())

    def evaluate(self, held_out: HeldOut) -> tuple[float, float]:
        """Return R², and 0 for the unused threshold."""
        return 1 - self.fit(held_out) / max(float(held_out.truth.var(correction=0)), 1e-30), 0


class Regression(Ridge):
    """number = offset + W·u + b, with u as in `Ridge`. A clip's is the mean over its windows.

    It has one output, whose score is the number. Only `offset` is added in float64, which preserves
    the differences between numbers as large as Unix timestamps.
    """

    offset: Tensor  # ()
    metric_name = "r2"
    grid = (0.001, 0.003, *Ridge.grid)

    def __init__(self, dim: int, classes: int, settings: RegressionSettings) -> None:
        super().__init__(dim, 1, settings)
        self.calibration = _SquaredError(0)
        self.register_buffer("offset", torch.tensor(0.0))

    @torch.no_grad()
    def fit(self, examples: TrainingSet) -> dict[str, float]:
        """Fit to `examples`, whose labels (n, 1) are float64 numbers."""
        self.offset.copy_(examples.labels.mean())
        examples.labels = (examples.labels - self.offset).float()
        return super().fit(examples)

    def compute_window_logits(self, standardised: Tensor) -> Tensor:
        return self.compute_margins(standardised) + self.offset

    def score_clips(self, values: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
        labels, residuals = super().score_clips(values, weights)
        return labels, residuals.double() + self.offset * (weights.amax(1, keepdim=True) > 0)
