"""A differentiable loss of features: that of a ridge's predictions for held-out groups.

A linear head on thousands of features fits any batch, so its own loss gives no gradient. Labels
are class indices (n,), or tags or standardised numbers (n, outputs).
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from psd_torch.heads.ranking import rank_tags

PENALTY = 0.3
MIN_RELATIVE_DEVIATION = 0.1  # of a feature, as a fraction of the mean deviation
TRAINING_SLOPE = 8.0  # log-odds for one unit of margin
VALIDATION_SLOPES = (4.0, 6.0, 8.0, 11.0, 16.0, 23.0)


class Score(NamedTuple):
    losses: Tensor  # (n,)
    metric: float  # accuracy, ROC-AUC or R²


def predict_held_out(features: Tensor, labels: Tensor, groups: Tensor) -> Tensor:
    """Predict each row (n, outputs) by a ridge that was fitted without the row's group.

    With U the `features` (n, dim), standardised, bounded and of unit length, Y the centred targets
    and S the mask of pairs in one group, that is Y − (G ⊙ S)⁻¹GY for G = (UUᵀ + `PENALTY`·I)⁻¹.
    """
    centred = features - features.mean(0)
    variance = centred.square().mean(0)
    floor = (MIN_RELATIVE_DEVIATION * variance.detach().sqrt().mean()).square() + 1e-20
    units = functional.normalize((centred * (variance + floor).rsqrt()).tanh(), dim=1)
    identity = torch.eye(len(units), device=units.device, dtype=units.dtype)
    inverse = torch.linalg.inv(units @ units.T + PENALTY * identity)
    targets = (functional.one_hot(labels) if labels.ndim == 1 else labels).to(units)
    residuals = inverse @ (targets - targets.mean(0))
    return targets - torch.linalg.solve(inverse * (groups[:, None] == groups), residuals)


def compute_losses(predictions: Tensor, labels: Tensor, slope: float = TRAINING_SLOPE) -> Tensor:
    """Return each row's loss (n,): cross-entropy for classes, and otherwise the squared error."""
    if labels.ndim == 1:
        return functional.cross_entropy(slope * predictions, labels, reduction="none")
    return (predictions - labels.to(predictions)).square().sum(1)


def score_predictions(predictions: Tensor, labels: Tensor) -> Score:
    """Score held-out `predictions` at their best slope, so larger margins alone gain nothing."""
    candidates = (compute_losses(predictions, labels, slope) for slope in VALIDATION_SLOPES)
    losses = min(candidates, key=lambda values: float(values.mean()))
    if labels.ndim == 1:
        return Score(losses, float((predictions.argmax(1) == labels).float().mean()))
    if labels.dtype != torch.bool:
        return Score(losses, float(1 - losses.mean() / labels.var(correction=0).clamp_min(1e-12)))
    areas = rank_tags(labels.cpu().numpy(), predictions.cpu().numpy())[:, 0]
    return Score(losses, float(np.nanmean(areas)) if np.isfinite(areas).any() else 0.5)
