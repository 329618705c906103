"""Linear SVMs: one against one for classes, and one against the rest for tags."""

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from psd_torch.heads.base import Fitter, Head, TrainingSet
from psd_torch.heads.calibration import HeldOut, select_tag_threshold
from psd_torch.heads.hinge import HingeProblem, OneAgainstOne, OneAgainstRest, build_pair_table
from psd_torch.heads.ranking import rank_tags
from psd_torch.runtime.checks import require
from psd_torch.settings.classifier import SVMSettings

MAX_CLASSES = 500
C_TIMES_DIM = (0.3, 1.0, 3.0, 10.0, 30.0)  # standardised windows have ‖x‖² ≈ dim
SLOPE = 3.0  # log-odds for one unit of margin, in the scores


def _couple_pairs(pair_margins: Tensor) -> Tensor:
    """Map pairwise margins (windows, classes, classes) to logits (windows, classes)."""
    return -(-SLOPE * pair_margins).logsumexp(-1)


class LinearSVM(Head):
    """One hyperplane per pair of classes; a window's label is the class with the most votes.

    Fitted in torch with the squared hinge. Scores are pᵢ ∝ 1 / Σⱼ exp(−SLOPE·marginᵢⱼ).
    """

    setting = "C"
    weight: Tensor
    bias: Tensor

    def __init__(self, dim: int, classes: int, settings: SVMSettings) -> None:
        super().__init__(dim, classes, settings.C, settings.vote)
        require(
            classes <= MAX_CLASSES or self.tags,
            f"the SVM supports at most {MAX_CLASSES} classes, not {classes}; use classifier=ridge",
        )
        self.grid = tuple(value / dim for value in C_TIMES_DIM)
        plane_count = classes if self.tags else classes * (classes - 1) // 2
        self.register_buffer("weight", torch.zeros(plane_count, dim))
        self.register_buffer("bias", torch.zeros(plane_count))

    def _compute_pair_margins(self, standardised: Tensor) -> Tensor:
        """Return (windows, classes, classes): the margin of class i against class j."""
        row, sign = build_pair_table(self.classes, standardised.device)
        return functional.linear(standardised, self.weight, self.bias)[:, row] * sign

    def compute_margins(self, standardised: Tensor) -> Tensor:
        """Return each class's mean margin against the other classes."""
        return self._compute_pair_margins(standardised).sum(-1) / (self.classes - 1)

    def compute_window_logits(self, standardised: Tensor) -> Tensor:
        return _couple_pairs(self._compute_pair_margins(standardised))

    def score(self, standardised: Tensor) -> tuple[Tensor, Tensor]:
        margins = self._compute_pair_margins(standardised)
        scores = _couple_pairs(margins).softmax(-1)
        return ((margins > 0).sum(-1) + scores / 2).argmax(-1), scores

    def get_feature_importance(self) -> Tensor:
        row, sign = build_pair_table(self.classes, self.weight.device)
        return torch.stack(
            [signs @ self.weight[rows] for signs, rows in zip(sign, row, strict=True)]
        )

    def build_problem(self, examples: TrainingSet) -> HingeProblem:
        return OneAgainstOne(examples.features, examples.labels, self.classes)

    def build_fitter(self, examples: TrainingSet) -> Fitter:
        problem = self.build_problem(examples)
        previous: tuple[float, Tensor | None] = (0.0, None)

        def fit(weights: Tensor, C: float) -> None:
            nonlocal previous
            # Warm-start only while C increases. A new fold restarts the grid, and the previous
            # solution was fitted on that fold's held-out windows.
            previous = C, problem.solve(C * weights, previous[1] if previous[0] < C else None)
            weight, bias = problem.split_weight_and_bias(previous[1])
            self.weight.copy_(weight)
            self.bias.copy_(bias)

        return fit


class Tagger(LinearSVM):
    """One hyperplane for each tag, against the clips without it. Scores are σ(SLOPE·margin).

    A window's label is its highest-scoring tag. C is chosen by ROC-AUC. Balanced costs overpredict
    rare tags, so the biases are then shifted to the best micro-averaged F1 of held-out clips.
    """

    tags = True
    metric_name = "roc_auc"

    score = Head.score

    @torch.no_grad()
    def fit(self, examples: TrainingSet) -> dict[str, float]:
        result = super().fit(examples)
        if (examples.folds >= 0).any():
            weight, bias = self.weight.clone(), self.bias.clone()
            held_out = self._predict_held_out(examples, result[self.setting])
            self.weight.copy_(weight)
            self.bias.copy_(bias - select_tag_threshold(held_out.max_by_clip(), held_out.truth))
        return result

    def _predict_held_out(self, examples: TrainingSet, C: float) -> HeldOut:
        """Refit without each fold in turn, and return the margins of its windows."""
        fit, margins, rows = self.build_fitter(examples), [], []
        for fold in examples.folds[examples.folds >= 0].unique():
            fit(examples.weights * (examples.folds != fold), C)
            rows.append((examples.folds == fold).nonzero()[:, 0])
            blocks = rows[-1].split(self._block_size)
            margins += [self.compute_margins(examples.features[block]) for block in blocks]
        return HeldOut.from_windows(examples, torch.cat(rows), torch.cat(margins))

    def compute_margins(self, standardised: Tensor) -> Tensor:
        return functional.linear(standardised, self.weight, self.bias)

    def compute_window_logits(self, standardised: Tensor) -> Tensor:
        return SLOPE * self.compute_margins(standardised)

    def get_feature_importance(self) -> Tensor:
        return self.weight

    def build_problem(self, examples: TrainingSet) -> HingeProblem:
        return OneAgainstRest(examples.features, examples.labels)

    def compute_metric(
        self, labels: Tensor, scores: Tensor, truth: Tensor, weights: Tensor
    ) -> float:
        areas = rank_tags(truth.cpu().numpy(), scores.cpu().numpy())[:, 0]
        return float(np.nanmean(areas)) if np.isfinite(areas).any() else 0.5


class LibSVM(LinearSVM):
    """The same hyperplanes, fitted by LIBSVM with the hinge loss, as in the paper."""

    def build_fitter(self, examples: TrainingSet) -> Fitter:
        from sklearn.svm import SVC

        features, labels = examples.features.cpu().numpy(), examples.labels.cpu().numpy()

        def fit(weights: Tensor, C: float) -> None:
            costs = weights.cpu().numpy()
            used = costs > 0
            svc = SVC(C=C, kernel="linear").fit(features[used], labels[used], costs[used])
            sign = -1 if self.classes == 2 else 1  # scikit-learn flips the binary case
            self.weight.copy_(torch.tensor(sign * svc.coef_))
            self.bias.copy_(torch.tensor(sign * svc.intercept_))

        return fit
