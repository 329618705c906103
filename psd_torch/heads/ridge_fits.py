"""Ridge regressions on subsets of a training set, and their predictions for held-out groups."""

from functools import partial

import torch
from torch import Tensor

from psd_torch.heads.base import TrainingSet
from psd_torch.heads.calibration import HeldOut
from psd_torch.heads.least_squares import RidgeProblem

MAX_HELD_OUT_WINDOWS = 3500  # windows for the penalty search, excluding speed-perturbed ones
MIN_GROUPS = 5  # held-out groups, regardless of their window count


def _build_targets(labels: Tensor, classes: int, rows: Tensor) -> Tensor:
    """Return the targets (rows, classes): one-hot for class indices, otherwise `labels`."""
    if labels.ndim == 2:
        return labels[rows].float()
    return (labels[rows, None] == torch.arange(classes, device=labels.device)).float()


class RidgeFits:
    """Regressions on subsets of the examples. Only the latest is cached, since each is large.

    The masks `speed_perturbed`, `sample` and `scored` are (n,). The sample is a bounded number of
    whole groups. Its unaugmented windows are scored if their class also occurs in another group,
    and if they have not tuned the features.
    """

    def __init__(self, examples: TrainingSet, classes: int, max_windows: int | None = None) -> None:
        self.examples, self.classes = examples, classes
        indices = torch.arange(len(examples.weights), device=examples.weights.device)
        all_false = torch.zeros_like(indices, dtype=torch.bool)
        self.clips = indices if examples.clips is None else examples.clips
        self.speed_perturbed = (
            all_false if examples.speed_perturbed is None else examples.speed_perturbed
        )
        self.original = ~all_false if examples.augmented is None else ~examples.augmented
        self.groups = self.clips if examples.groups is None else examples.groups
        self.tuned = all_false if examples.tuned is None else examples.tuned
        self.sample = self._draw_sample(max_windows or MAX_HELD_OUT_WINDOWS)
        self.scored = self._select_scorable(self.sample & self.original) & ~self.tuned
        # Sort by group, with the held-out groups last, where holding out is cheapest.
        self.is_held_out = torch.isin(self.groups, self.groups[self.scored])
        by_group = self.groups.argsort(stable=True)
        self.order = by_group[self.is_held_out[by_group].int().argsort(stable=True)]
        self._scales: Tensor | None = None
        self._problem: RidgeProblem | None = None
        self._held_out: HeldOut | None = None

    def set_scales(self, scales: Tensor) -> None:
        """Set the `scales` (dim,) of `RidgeProblem` for all later fits."""
        self._scales, self._problem = scales, None

    def _select_scorable(self, candidates: Tensor) -> Tensor:
        """Restrict the mask `candidates` to the windows whose class occurs in another group.

        With tags or numbers, any candidate in another group suffices.
        """
        labels = self.examples.labels
        labels = labels if labels.ndim == 1 else torch.zeros_like(self.groups)
        pairs = torch.stack([labels[candidates], self.groups[candidates]]).unique(dim=1)
        return candidates & (pairs[0].bincount(minlength=self.classes)[labels] > 1)

    def _draw_sample(self, max_windows: int) -> Tensor:
        _, groups = self.groups.unique(return_inverse=True)
        sizes = groups[~self.speed_perturbed].bincount(minlength=int(groups.max()) + 1)
        order = torch.randperm(len(sizes), generator=torch.Generator().manual_seed(0))
        order = order.to(sizes.device)
        order = order[torch.isin(order, groups[self.tuned]).int().argsort(stable=True)]
        group_count = int((sizes[order].cumsum(0) <= max_windows).sum())
        return torch.isin(groups, order[: max(group_count, MIN_GROUPS)])

    def solve(self, used: Tensor, penalty: float) -> RidgeProblem:
        """Return the regression on the `used` examples, scaling `penalty` up for augmentations."""
        features, weights = self.examples.features, self.examples.weights
        rows = self.order[used[self.order]]
        if self._problem is None or not torch.equal(self._problem.rows, rows):
            self._problem = None
            targets = partial(_build_targets, self.examples.labels, self.classes)
            self._problem = RidgeProblem(features, targets, weights, rows, self._scales)
        is_from_clip = used & (self.clips >= 0)
        penalty *= float(weights[is_from_clip].sum() / weights[used & self.original].sum())
        if penalty != self._problem.penalty:
            self._problem.solve(penalty)
            self._held_out = None
        return self._problem

    def predict_held_out(self, used: Tensor, penalty: float) -> HeldOut:
        """Return the margins of the scored windows, each from `solve` without its group."""
        problem = self.solve(used, penalty)
        if self._held_out is None:
            rows = problem.rows[self.is_held_out[problem.rows]]
            _, sizes = self.groups[rows].unique_consecutive(return_counts=True)
            margins = problem.predict_held_out(rows.split(sizes.tolist()))[self.scored[rows]]
            self._held_out = HeldOut.from_windows(self.examples, rows[self.scored[rows]], margins)
        return self._held_out
