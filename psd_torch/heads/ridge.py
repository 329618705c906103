"""One-against-rest ridge regression, for classes and for tags."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from psd_torch.heads.base import BLOCK_SIZE, SQUARING_BLOCK_SIZE, Head, TrainingSet
from psd_torch.heads.calibration import Calibration, ClassCalibration, TagCalibration
from psd_torch.heads.nuisance import Suppression
from psd_torch.heads.ridge_fits import RidgeFits
from psd_torch.runtime.checks import require
from psd_torch.settings.classifier import RegressionSettings, RidgeSettings

MAX_CLASSES = 5000
MAX_TREND_WINDOWS = 2400  # windows on which the trend features are evaluated
MIN_DEVIATION_RATIO = 0.25  # of a feature's deviation to that among synthetic negatives
MAX_THRESHOLD_FRACTION = 0.65
NETWORK_WEIGHTS = (0.0, 0.1, 0.3, 0.5, 0.7, 0.9, 1.0)
DEFAULT_NETWORK_WEIGHT = 0.5
DEFAULT_PENALTY = 0.1  # used if no example can be held out


class Ridge(Head):
    """margins = W·u + b, where u is the standardised features, optionally bounded, at unit norm.

    W and b regress the one-hot labels on u. Whole groups of clips are held out, in closed form, to
    select the penalty on ‖W‖², to calibrate margins to probabilities, and to set `threshold`. Trend
    features and speed-perturbed windows are used only if they lower the held-out loss. Synthetic
    negatives have the target 0 for every class, which lowers the margins of unknown sounds. The
    `nuisance` directions get a higher penalty.

    Beside other features, those of a pretrained network are normalised separately. The similarity
    of two windows is then (1 − a)·that of the others + a·that of the network's, and the held-out
    groups select the network weight a.
    """

    setting = "penalty"
    is_open_set = True
    grid: tuple[float, ...] = (0.01, 0.03, 0.1, 0.3, 1.0, 3.0)
    weight: Tensor  # (classes, dim)
    bias: Tensor  # (classes,)
    threshold: Tensor  # (): the score above which a sound counts as known, or a tag as present
    network_mask: Tensor | None  # (dim,): the features of a pretrained network, beside others

    def __init__(
        self, dim: int, classes: int, settings: RidgeSettings | RegressionSettings
    ) -> None:
        super().__init__(dim, classes, settings.penalty, settings.vote)
        require(
            classes <= MAX_CLASSES,
            f"classifier=ridge supports at most {MAX_CLASSES} classes, not {classes}",
        )
        self._block_size, self.bounded = BLOCK_SIZE, settings.bounded
        self.calibration: Calibration = TagCalibration() if self.tags else ClassCalibration()
        self.register_buffer("weight", torch.zeros(classes, dim))
        self.register_buffer("bias", torch.zeros(classes))
        self.register_buffer("threshold", torch.tensor(0.5))
        self.register_buffer("network_mask", None)
        self.register_load_state_dict_pre_hook(_allocate_network_mask)

    def compute_margins(self, standardised: Tensor) -> Tensor:
        """Map `standardised` features (windows, dim) to W·u + b (windows, classes)."""
        bounded = standardised.tanh() if self.bounded else standardised
        return functional.linear(
            bounded / compute_row_norms(bounded, self.network_mask), self.weight, self.bias
        )

    def compute_window_logits(self, standardised: Tensor) -> Tensor:
        return self.calibration.scale_margins(self.compute_margins(standardised))

    def score(self, standardised: Tensor) -> tuple[Tensor, Tensor]:
        margins = self.compute_margins(standardised)
        return margins.argmax(1), self.calibration(margins)

    def get_threshold(self) -> float:
        return float(self.threshold)

    def get_feature_importance(self) -> Tensor:
        return self.weight

    @torch.no_grad()
    def fit(self, examples: TrainingSet) -> dict[str, float]:
        """Scale `examples` in place, fit, and return the penalty and the validation metric."""
        examples, dim = self._prepare(examples)
        suppression = None
        if examples.nuisance is not None:
            directions = examples.nuisance / self.deviation[: examples.nuisance.shape[1]]
            suppression = Suppression(functional.pad(directions, (0, dim - directions.shape[1])))
            suppression.apply_(examples.features)
        fits = RidgeFits(examples, self.classes)
        penalty, used, metrics = self.value or DEFAULT_PENALTY, ~fits.speed_perturbed, {}
        if self.network_mask is not None:
            metrics["network_weight"] = self._select_network_weight(fits, self.network_mask[:dim])
        if fits.scored.any():
            penalty, used = self._select_hyperparameters(fits)
            held_out = fits.predict_held_out(used, penalty)
            self.calibration.fit(held_out)
            metrics[f"validation_{self.metric_name}"], threshold = self.calibration.evaluate(
                held_out
            )
            self.threshold.fill_(threshold)
        weight, bias = fits.solve(used, penalty).compute_weight_and_bias()
        self.weight.zero_()[:, :dim] = suppression.apply_(weight) if suppression else weight
        self.bias.copy_(bias)
        if fits.scored.any() and examples.labels.ndim == 1:
            self.threshold.clamp_(max=self._compute_max_threshold(held_out.margins))
        return {self.setting: penalty} | metrics

    def _prepare(self, examples: TrainingSet) -> tuple[TrainingSet, int]:
        """Convert the features to u. Return the examples and the count of leading features used."""
        self._standardise(examples)
        self.network_mask = None
        if examples.network_columns:
            self.network_mask = torch.zeros_like(self.mean, dtype=torch.bool)
            self.network_mask[examples.network_columns] = True
        if (negatives := examples.synthetic_negatives) is not None:
            # In a homogeneous corpus many features are nearly constant. Without a floor on their
            # deviation, a small change in one of them would dominate u.
            deviation = self.deviation.maximum(MIN_DEVIATION_RATIO * negatives.std(0))
            examples.features.mul_((self.deviation / deviation).nan_to_num(0))
            self.deviation.copy_(deviation)
            if not self.tags:
                examples = _append_negatives(examples, (negatives - self.mean) / self.deviation)
        if self.bounded:
            examples.features.tanh_()
        dim = len(self.mean)
        if examples.trend_count and not self._should_use_trends(examples):
            dim = self._drop_trends(examples)
        return self._normalise_features(examples, dim), dim

    def _normalise_features(self, examples: TrainingSet, dim: int) -> TrainingSet:
        """Keep the first `dim` features, and normalise each row in place."""
        features = examples.features[:, :dim]
        network_mask = None if self.network_mask is None else self.network_mask[:dim]
        for block in features.split(SQUARING_BLOCK_SIZE):
            block /= compute_row_norms(block, network_mask)
        return replace(examples, features=features)

    def _should_use_trends(self, examples: TrainingSet) -> bool:
        """Return whether the trend features lower the loss on a sample of held-out clips."""
        all_fits = RidgeFits(examples, self.classes, MAX_TREND_WINDOWS)
        if not all_fits.scored.any():
            return False
        subset, losses = examples.select_rows(all_fits.sample & all_fits.original), []
        for dim in (len(self.mean), len(self.mean) - examples.trend_count):
            fits = RidgeFits(self._normalise_features(subset, dim), self.classes)
            losses.append(self.calibration.fit(fits.predict_held_out(fits.sample, DEFAULT_PENALTY)))
        return losses[0] < losses[1]

    def _compute_max_threshold(self, held_out_margins: Tensor) -> Tensor:
        """Return the score at `MAX_THRESHOLD_FRACTION` from the mean bias to the median top margin.

        If all held-out clips score high, a quantile of their scores would reject many new clips.
        """
        margins = torch.zeros_like(self.bias)
        margins[0] = self.bias.mean().lerp(
            held_out_margins.amax(1).median(), MAX_THRESHOLD_FRACTION
        )
        return self.calibration(margins[None])[0, 0]

    def _compute_held_out_loss(self, fits: RidgeFits, used: Tensor, penalty: float) -> float:
        return self.calibration.fit(fits.predict_held_out(used & fits.sample, penalty))

    def _select_network_weight(self, fits: RidgeFits, network_mask: Tensor) -> float:
        """Select the network weight, apply it to `fits`, and return it."""

        def apply_weight(weight: float) -> None:
            fits.set_scales(torch.where(network_mask, weight, 1 - weight).sqrt())

        def compute_loss(weight: float) -> float:
            apply_weight(weight)
            # At a fixed penalty, weight on uninformative features would act as a higher penalty.
            return self._select_penalty(fits)[1]

        weight = DEFAULT_NETWORK_WEIGHT
        if fits.scored.any():
            weight, _ = _descend_grid(NETWORK_WEIGHTS, weight, compute_loss)
        apply_weight(weight)
        return weight

    def _select_penalty(self, fits: RidgeFits) -> tuple[float, float]:
        """Return the best penalty without the speed-perturbed examples, and its loss."""
        return _descend_grid(
            self.grid if self.value is None else (),
            self.value or DEFAULT_PENALTY,
            partial(self._compute_held_out_loss, fits, ~fits.speed_perturbed),
        )

    def _select_hyperparameters(self, fits: RidgeFits) -> tuple[float, Tensor]:
        """Return the penalty, and the mask (n,) of the examples to train on."""
        (penalty, best_loss), unperturbed = self._select_penalty(fits), ~fits.speed_perturbed
        all_examples = torch.ones_like(unperturbed)
        use_perturbed = (
            fits.speed_perturbed.any()
            and self._compute_held_out_loss(fits, all_examples, penalty) <= best_loss
        )
        return penalty, all_examples if use_perturbed else unperturbed


class RidgeTagger(Ridge):
    """A `Ridge` for clips with several labels. A window's label is its highest-scoring tag."""

    tags = True
    metric_name = "roc_auc"


def compute_row_norms(features: Tensor, network_mask: Tensor | None) -> Tensor:
    """Return the divisors that give each row of `features` (n, dim) unit norm: (n, 1).

    With `network_mask` (dim,), they are (n, dim), and apply inside and outside of it separately.
    """
    if network_mask is None:
        return features.norm(dim=1, keepdim=True).clamp_min(1e-12)
    network, others = features * network_mask, features * ~network_mask
    return torch.where(
        network_mask, compute_row_norms(network, None), compute_row_norms(others, None)
    )


def _allocate_network_mask(head: Ridge, state: dict[str, Tensor], prefix: str, *_: Any) -> None:
    has_mask = f"{prefix}network_mask" in state
    head.network_mask = torch.zeros_like(head.mean, dtype=torch.bool) if has_mask else None


def _descend_grid(
    grid: Sequence[float], start: float, compute_loss: Callable[[float], float]
) -> tuple[float, float]:
    """Return the minimiser of a unimodal loss among `start` and a sorted `grid`, and its loss."""
    best, best_loss = start, compute_loss(start)
    larger = [value for value in grid if value > start]
    smaller = [value for value in reversed(grid) if value < start]
    for direction in (larger, smaller):
        for value in direction:
            if (loss := compute_loss(value)) >= best_loss:
                break
            best, best_loss = value, loss
        if best != start:
            break
    return best, best_loss


def _append_negatives(examples: TrainingSet, standardised: Tensor) -> TrainingSet:
    """Append the negatives with the label −1, as augmentations of a clip that is never held out."""

    def extend_column(column: Tensor | None, value: float) -> Tensor:
        assert column is not None, "synthetic negatives require every per-window field of examples"
        return torch.cat([column, column.new_full((len(standardised),), value)])

    features = torch.cat([examples.features, standardised])
    examples.features = features[: -len(standardised)]  # a view, which frees the old tensor
    return replace(
        examples,
        features=features,
        labels=extend_column(examples.labels, -1),
        weights=extend_column(examples.weights, 1),
        folds=extend_column(examples.folds, -1),
        clips=extend_column(examples.clips, -1),
        groups=extend_column(examples.groups, -1),
        augmented=extend_column(examples.augmented, True),
        speed_perturbed=extend_column(examples.speed_perturbed, False),
        tuned=None if examples.tuned is None else extend_column(examples.tuned, False),
        times=None,
    )
