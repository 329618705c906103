"""The base class of heads: standardisation, hyperparameter search and voting."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from psd_torch.runtime.checks import check_positive
from psd_torch.settings.classifier import Vote

BLOCK_SIZE = 4096  # windows per block
SQUARING_BLOCK_SIZE = 64  # rows squared per block, so that the result stays in the cache
CHANCE_MULTIPLE = 2.5  # the default threshold, as a multiple of the chance score 1 / classes
TIE_MARGIN = 0.02  # vote fractions closer than this are decided by the scores

Fitter = Callable[[Tensor, float], None]


@dataclass
class TrainingSet:
    """The labelled windows that a head is fitted to."""

    features: Tensor  # (n, dim)
    # (n,) class indices, sorted except for augmented windows; (n, tags) booleans; or (n, 1) numbers
    labels: Tensor
    weights: Tensor  # (n,)
    folds: Tensor  # (n,): for the hyperparameter search; −1 is never held out
    clips: Tensor | None = None  # (n,): each window's clip index
    groups: Tensor | None = None  # (n,): shared by clips that must be held out together
    augmented: Tensor | None = None  # (n,): whether a window is from an augmentation of its clip
    speed_perturbed: Tensor | None = None  # (n,): whether that changed its speed
    times: Tensor | None = None  # (n, 2): each window's start and end in its clip, in seconds
    tuned: Tensor | None = None  # (n,): whether its label shaped the features; never held out
    # Optional regularisation inputs:
    synthetic_negatives: Tensor | None = None  # (m, dim): features of no class
    nuisance: Tensor | None = None  # (rank, dim − trend_count): recording variation
    ignored: Tensor | None = None  # (dim,): mask of the features to exclude
    trend_count: int = 0  # the number of trailing features that encode temporal order
    network_columns: slice | None = None  # the features of a pretrained network, beside others

    def select_rows(self, selection: Tensor) -> "TrainingSet":
        """Return a copy with only the windows in `selection`, a mask or indices."""
        names = "features", "labels", "weights", "folds", "clips", "groups", "augmented"
        columns = {
            name: getattr(self, name) for name in (*names, "speed_perturbed", "times", "tuned")
        }
        return replace(
            self,
            **{name: column[selection] for name, column in columns.items() if column is not None},
        )


class Head(nn.Module):
    """Predict window labels from (features − mean) / deviation, and clip labels from windows.

    A head has one hyperparameter, named by `setting`. Cross-validation selects it from `grid`
    unless `value` is given. `vote` is `majority`, with ties broken by the mean score, or the `mean`
    or `product` of scores. With tags, a clip's score is the maximum over its windows.
    """

    setting: str
    grid: tuple[float, ...]
    centred = True
    tags = False  # whether a clip may have several labels
    is_open_set = False  # whether its scores are low for a sound unlike every class
    metric_name = "accuracy"  # the name of the result of `compute_metric`
    mean: Tensor
    deviation: Tensor

    def __init__(self, dim: int, classes: int, value: float | None, vote: Vote) -> None:
        super().__init__()
        if value is not None:
            check_positive(or_zero=False, **{self.setting: value})
        self.classes, self.value, self.vote_rule = classes, value, vote
        self._block_size = BLOCK_SIZE if self.tags else max(min(BLOCK_SIZE, 2**24 // classes**2), 1)
        self.register_buffer("mean", torch.zeros(dim))
        self.register_buffer("deviation", torch.ones(dim))

    def build_fitter(self, examples: TrainingSet) -> Fitter:
        """Return a function (weights, hyperparameter value) that fits this head to `examples`."""
        raise NotImplementedError

    def compute_margins(self, standardised: Tensor) -> Tensor:
        """Map windows (windows, dim) to each class's evidence (windows, classes).

        Unlike scores, margins do not saturate, so their gradient does not vanish.
        """
        raise NotImplementedError

    def compute_window_logits(self, standardised: Tensor) -> Tensor:
        """Return (windows, classes), whose softmax gives the scores; for tags, its sigmoid does.

        A ridge's softmax has the same best class as its calibrated scores, but approximates them.
        """
        return self.compute_margins(standardised)

    def score(self, standardised: Tensor) -> tuple[Tensor, Tensor]:
        """Compute `forward` for windows that are already standardised."""
        logits = self.compute_window_logits(standardised)
        return logits.argmax(1), logits.sigmoid() if self.tags else logits.softmax(1)

    def get_threshold(self) -> float:
        """Return the minimum score at which a sound counts as known, or a tag as present."""
        return 0.5 if self.tags else min(0.5, CHANCE_MULTIPLE / self.classes)

    def get_feature_importance(self) -> Tensor:
        """Return the importance (classes, dim) of each standardised feature for each class."""
        raise NotImplementedError

    def compute_metric(
        self, labels: Tensor, scores: Tensor, truth: Tensor, weights: Tensor
    ) -> float:
        """Return the validation metric, from 0 to 1, of held-out `labels` and `scores`."""
        return float(weights @ (labels == truth).float() / weights.sum())

    @torch.no_grad()
    def fit(self, examples: TrainingSet) -> dict[str, float]:
        """Standardise `examples` in place, fit, and return the hyperparameter and its metric."""
        self._standardise(examples)
        self._drop_trends(examples)
        fit = self.build_fitter(examples)
        result = (
            self._search_grid(examples, fit) if self.value is None else {self.setting: self.value}
        )
        fit(examples.weights, result[self.setting])
        return result

    def _standardise(self, examples: TrainingSet) -> None:
        features = examples.features
        if self.centred:
            features.sub_(self.mean.copy_(features.mean(0)))
        squares = sum(block.square().sum(0) for block in features.split(SQUARING_BLOCK_SIZE))
        deviation = torch.as_tensor(squares / len(features)).sqrt()
        # Floor the deviation, so that a code that is rare in training stays bounded at inference.
        self.deviation.copy_(deviation.maximum(deviation.mean() * 1e-2).clamp_min(1e-12))
        if examples.ignored is not None:
            self.deviation.masked_fill_(examples.ignored, torch.inf)
        features.div_(self.deviation)

    def _drop_trends(self, examples: TrainingSet) -> int:
        """Zero the trend features and return the remaining feature count."""
        dim = len(self.mean) - examples.trend_count
        self.deviation[dim:], examples.features[:, dim:] = torch.inf, 0
        return dim

    def _search_grid(self, examples: TrainingSet, fit: Fitter) -> dict[str, float]:
        metric_sums = [0.0] * len(self.grid)
        for fold in range(int(examples.folds.max()) + 1):
            is_held_out = examples.folds == fold
            truth, weights = examples.labels[is_held_out], examples.weights[is_held_out]
            for index, value in enumerate(self.grid if len(truth) else ()):
                fit(examples.weights * ~is_held_out, value)
                blocks = is_held_out.nonzero()[:, 0].split(self._block_size)
                outputs = self._score_blocks(examples.features[rows] for rows in blocks)
                metric_sums[index] += float(weights.sum()) * self.compute_metric(
                    *outputs, truth, weights
                )
        # On a tie, or without held-out windows, prefer the middle of the grid.
        best_index = max(
            range(len(metric_sums)), key=lambda k: (metric_sums[k], -abs(k - len(metric_sums) // 2))
        )
        total_weight = float(examples.weights[examples.folds >= 0].sum())
        metrics = (
            {f"validation_{self.metric_name}": metric_sums[best_index] / total_weight}
            if total_weight
            else {}
        )
        return {self.setting: self.grid[best_index], **metrics}

    def forward(self, features: Tensor) -> tuple[Tensor, Tensor]:
        """Map (windows, dim) to labels (windows,), and scores (windows, classes) from 0 to 1."""
        blocks = [features] if torch.compiler.is_compiling() else features.split(self._block_size)
        return self._score_blocks((block - self.mean) / self.deviation for block in blocks)

    def _score_blocks(self, blocks: Iterable[Tensor]) -> tuple[Tensor, Tensor]:
        labels, scores = zip(*map(self.score, blocks), strict=True)
        return torch.cat(labels), torch.cat(scores)

    def score_clips(self, values: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
        """Score windows (clips, windows, dim), and aggregate them by `weights` (clips, windows).

        Returns:
            The labels (clips,), and the scores (clips, classes), which are 0 if all weights are.
        """
        labels, scores = self(values.flatten(0, 1))
        labels, scores = labels.view(weights.shape), scores.view(*weights.shape, self.classes)
        is_active = weights.amax(1, keepdim=True) > 0
        labels, scores = self.vote(labels, scores, weights.where(is_active, 1))
        return labels, scores * is_active

    def compute_logits(self, values: Tensor, weights: Tensor) -> Tensor:
        """Return the logits (clips, classes) of the arguments of `score_clips`, with gradients.

        With window logits ℓ and weights w that sum to 1, they are log Σ w·softmax(ℓ) +
        Σ w·logsumexp(ℓ): the mean vote, which is ℓ itself for one window. They are Σ w·ℓ under the
        `product` vote, and max ℓ for tags.
        """
        standardised = (values.flatten(0, 1) - self.mean) / self.deviation
        logits = torch.cat(
            [self.compute_window_logits(block) for block in standardised.split(self._block_size)]
        ).unflatten(0, weights.shape)
        weights = weights.where(weights.amax(1, keepdim=True) > 0, 1)[..., None]
        if self.tags:
            return logits.masked_fill(weights == 0, -torch.inf).amax(1)
        fractions = weights / weights.sum(1, keepdim=True)
        if self.vote_rule == "product":
            return (fractions * logits).sum(1)
        offsets = logits.logsumexp(2, keepdim=True)
        return (logits - offsets + fractions.log()).logsumexp(1) + (fractions * offsets).sum(1)

    def vote(self, labels: Tensor, scores: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
        """Aggregate `forward`'s outputs for a clip's windows. Leading batch axes are allowed.

        Args:
            labels: (windows,).
            scores: (windows, classes).
            weights: (windows,), at least one of them positive.

        Returns:
            The clip's label, and its scores (classes,).
        """
        if self.tags:
            max_scores = (scores * (weights > 0)[..., None]).amax(-2)
            return max_scores.argmax(-1), max_scores
        fractions = (weights / weights.sum(-1, keepdim=True))[..., None]
        mean = support = (fractions * scores).sum(-2)
        if self.vote_rule == "majority":
            one_hot = labels[..., None] == torch.arange(self.classes, device=labels.device)
            support = (fractions * one_hot).sum(-2) + TIE_MARGIN * mean
        elif self.vote_rule == "product":
            support = (fractions * scores.clamp_min(1e-37).log()).sum(-2)
        return support.argmax(-1), mean
