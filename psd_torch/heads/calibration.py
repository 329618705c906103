"""Calibration of margins to probabilities, fitted on held-out clips."""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from psd_torch.heads.base import TrainingSet
from psd_torch.heads.ranking import rank_tags
from psd_torch.runtime.precision import sum_by_group

DEFAULT_SLOPE = 16.0  # log-odds per unit of margin; the centre of the prior
TIE_SLOPE = 32.0  # maximum log-odds per unit of margin over the second-best class
REJECTED_FRACTION = 0.1  # of correctly labelled held-out clips, which fall below the threshold
MAX_SCORE_RATIO = 0.999  # caps the other classes' scores, relative to the best class's
MIN_PROBABILITY = 1e-30


class HeldOut(NamedTuple):
    """The margins of windows, each predicted by a fit that excluded the window's group."""

    margins: Tensor  # (windows, classes)
    clips: Tensor  # (windows,): clip indices from 0
    weights: Tensor  # (windows,): each window's weight, normalised within its clip
    truth: Tensor  # (clips,); or, for tags or numbers, (clips, outputs)

    @classmethod
    def from_windows(cls, examples: TrainingSet, rows: Tensor, margins: Tensor) -> "HeldOut":
        """Group the `margins` (windows, classes) of `rows` (windows,) of `examples` by clip."""
        clip_ids = rows if examples.clips is None else examples.clips[rows]
        clip_ids, clips = clip_ids.unique(return_inverse=True)
        weights, labels = examples.weights[rows], examples.labels[rows]
        totals = sum_by_group(clips, weights, len(clip_ids))
        truth = labels.new_zeros(len(clip_ids), *labels.shape[1:]).index_copy(0, clips, labels)
        return cls(margins, clips, weights / totals[clips], truth)

    def average_by_clip(self, values: Tensor) -> Tensor:
        """Return the weighted means (clips, n) of `values` (windows, n)."""
        return sum_by_group(self.clips, values * self.weights[:, None], len(self.truth))

    def max_by_clip(self) -> Tensor:
        """Return the maximum (clips, tags) of each clip's margins."""
        clips, maxima = (
            self.clips[:, None].expand_as(self.margins),
            self.margins.new_zeros(self.truth.shape),
        )
        return maxima.scatter_reduce(0, clips, self.margins, "amax", include_self=False)


class Calibration(nn.Module):
    """Map margins (windows, classes) to probabilities, by a curve with the parameters `shape`.

    `shape` has a standard normal prior, so zeros give a usable curve.
    """

    shape: Tensor

    def __init__(self, parameter_count: int) -> None:
        super().__init__()
        self.register_buffer("shape", torch.zeros(parameter_count))

    def scale_margins(self, margins: Tensor) -> Tensor:
        """Map `margins` (windows, classes) to logits, by an affine function."""
        raise NotImplementedError

    def compute_loss(self, held_out: HeldOut, shape: Tensor) -> Tensor:
        """Return the negative log-likelihood of the held-out clips."""
        raise NotImplementedError

    def evaluate(self, held_out: HeldOut) -> tuple[float, float]:
        """Return the validation metric of the held-out clips, from 0 to 1, and a threshold."""
        raise NotImplementedError

    def fit(self, held_out: HeldOut) -> float:
        """Set `shape` to its maximum a posteriori estimate, and return its loss."""
        from scipy.optimize import minimize

        def compute_loss_and_gradient(values: np.ndarray) -> tuple[float, np.ndarray]:
            with torch.inference_mode(False), torch.enable_grad():
                shape = self.shape.new_tensor(values).requires_grad_()
                loss = self.compute_loss(held_out, shape) + shape.square().sum() / 2
                (gradient,) = torch.autograd.grad(loss, shape)
            return loss.item(), gradient.double().cpu().numpy()

        start, bounds = np.zeros(len(self.shape)), [(-6, 6)] * len(self.shape)
        result = minimize(compute_loss_and_gradient, start, jac=True, bounds=bounds, tol=1e-5)
        self.shape.copy_(torch.from_numpy(result.x))
        return float(result.fun)


class ClassCalibration(Calibration):
    """The best class has probability σ(a·(its margin − 1/classes) + b); the others divide the rest.

    That score depends on the class's own margin, so it is low for a sound unlike every class, where
    a softmax would be high. Only a close second class lowers it, to ½ in a tie. The other scores
    are capped below the best one, so the scores of an unknown sound sum to less than 1.
    """

    def __init__(self) -> None:
        super().__init__(3)

    def _compute_probabilities(
        self, margins: Tensor, shape: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Return a mask of the best class, its probability, and the other probabilities."""
        classes = margins.shape[1]
        max_margin, best = margins.max(1, keepdim=True)
        is_best = torch.arange(classes, device=margins.device) == best
        slope, others_slope = DEFAULT_SLOPE * shape[0].exp(), DEFAULT_SLOPE * shape[1].exp()
        logits = slope * (max_margin - 1 / classes) + shape[2] - math.log(classes - 1)
        second_margin = margins.masked_fill(is_best, -1e9).amax(1, keepdim=True)
        logits = torch.minimum(logits, TIE_SLOPE * (max_margin - second_margin))
        other_fractions = (others_slope * margins).masked_fill(is_best, -1e9).softmax(1)
        return is_best, logits.sigmoid(), (-logits).sigmoid() * other_fractions

    def scale_margins(self, margins: Tensor) -> Tensor:
        """Use the slope at which a softmax matches `forward`, if the other margins are equal."""
        return DEFAULT_SLOPE * self.shape[0].exp() * (1 - 1 / margins.shape[1]) * margins

    def forward(self, margins: Tensor) -> Tensor:
        is_best, best, others = self._compute_probabilities(margins, self.shape)
        return torch.where(is_best, best, torch.minimum(others, MAX_SCORE_RATIO * best))

    def compute_loss(self, held_out: HeldOut, shape: Tensor) -> Tensor:
        scores = torch.where(*self._compute_probabilities(held_out.margins, shape))
        classes = torch.arange(scores.shape[1], device=scores.device)
        true_class_scores = (scores * (classes == held_out.truth[held_out.clips, None])).sum(
            1, keepdim=True
        )
        return -held_out.average_by_clip(true_class_scores).clamp_min(MIN_PROBABILITY).log().sum()

    def evaluate(self, held_out: HeldOut) -> tuple[float, float]:
        scores, labels = held_out.average_by_clip(self(held_out.margins)).max(1)
        is_correct = labels == held_out.truth
        threshold = (
            float(scores[is_correct].quantile(REJECTED_FRACTION)) if is_correct.any() else 0.5
        )
        return float(is_correct.float().mean()), threshold


class TagCalibration(Calibration):
    """Each tag has probability σ(a·(margin − ½) + b). A clip's margin is its windows' maximum."""

    def __init__(self) -> None:
        super().__init__(2)

    def _compute_logits(self, margins: Tensor, shape: Tensor) -> Tensor:
        return DEFAULT_SLOPE * shape[0].exp() * (margins - 0.5) + shape[1]

    def scale_margins(self, margins: Tensor) -> Tensor:
        return self._compute_logits(margins, self.shape)

    def forward(self, margins: Tensor) -> Tensor:
        return self.scale_margins(margins).sigmoid()

    def compute_loss(self, held_out: HeldOut, shape: Tensor) -> Tensor:
        logits = self._compute_logits(held_out.max_by_clip(), shape)
        truth = held_out.truth.to(logits)
        return functional.binary_cross_entropy_with_logits(logits, truth, reduction="sum")

    def evaluate(self, held_out: HeldOut) -> tuple[float, float]:
        """Return the mean ROC-AUC, and the threshold that maximises the micro-averaged F1."""
        margins, truth = held_out.max_by_clip(), held_out.truth
        areas = rank_tags(truth.cpu().numpy(), margins.cpu().numpy())[:, 0]
        threshold = select_tag_threshold(self(margins), truth) if truth.any() else 0.5
        return (float(np.nanmean(areas)) if np.isfinite(areas).any() else 0.5), threshold


def select_tag_threshold(scores: Tensor, truth: Tensor) -> float:
    """Return the threshold on `scores` (clips, tags) with the best micro-averaged F1."""
    scores, order = scores.flatten().sort(descending=True)
    true_positives = truth.flatten()[order].cumsum(0)
    predicted_counts = torch.arange(1, len(scores) + 1, device=scores.device)
    best_index = int((true_positives / (predicted_counts + true_positives[-1])).argmax())
    return float(scores[best_index : best_index + 2].mean())
