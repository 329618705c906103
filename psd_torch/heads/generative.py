"""The generative heads of Grosse et al. (2007). Both assume a uniform class prior."""

import torch
from torch import Tensor
from torch.nn import functional

from psd_torch.heads.base import BLOCK_SIZE, Fitter, Head, TrainingSet
from psd_torch.runtime.checks import require, require_setting
from psd_torch.settings.classifier import GDASettings, MultiExpSettings

MAX_COVARIANCE_ELEMENTS = 2**28  # summed over the classes


class GenerativeHead(Head):
    """A head whose scores are the posterior probabilities of the classes."""

    def compute_margins(self, standardised: Tensor) -> Tensor:
        """Return each class's log-likelihood, minus the mean over the classes."""
        log_likelihoods = self.compute_log_likelihoods(standardised)
        return log_likelihoods - log_likelihoods.mean(1, keepdim=True)

    def compute_log_likelihoods(self, standardised: Tensor) -> Tensor:
        """Map (windows, dim) to log P(x | y) (windows, classes), up to a constant."""
        raise NotImplementedError


class GDA(GenerativeHead):
    """Gaussian discriminant analysis: P(x | y) = N(μ_y, Σ_y).

    Σ_y = (1 − s)·S_y + s·T, with S_y the class's covariance and s the `shrinkage`. T is the mean
    covariance, itself shrunk by s towards a multiple of the identity.
    """

    setting = "shrinkage"
    grid = (0.03, 0.15, 0.5, 0.8, 0.97)
    centres: Tensor
    whiteners: Tensor

    def __init__(self, dim: int, classes: int, settings: GDASettings) -> None:
        shrinkage = settings.shrinkage
        super().__init__(dim, classes, shrinkage, settings.vote)
        require_setting((shrinkage or 0) <= 1, "shrinkage", f"must be at most 1, not {shrinkage}")
        require(
            classes * dim**2 <= MAX_COVARIANCE_ELEMENTS,
            f"{classes} covariance matrices of {dim} features exceed the limit of "
            f"{MAX_COVARIANCE_ELEMENTS} elements; use classifier=svm",
        )
        self.register_buffer("centres", torch.zeros(classes, dim))
        self.register_buffer("whiteners", torch.zeros(classes, dim, dim))

    def compute_log_likelihoods(self, standardised: Tensor) -> Tensor:
        distances = [
            ((standardised - centre) @ whitener.T).square().sum(1)
            for centre, whitener in zip(self.centres, self.whiteners, strict=True)
        ]
        log_determinants = self.whiteners.diagonal(dim1=1, dim2=2).log().sum(1)
        return log_determinants - 0.5 * torch.stack(distances, 1)

    def get_feature_importance(self) -> Tensor:
        return self.centres - self.centres.mean(0)

    def build_fitter(self, examples: TrainingSet) -> Fitter:
        class_sizes = torch.bincount(examples.labels, minlength=self.classes).tolist()
        identity = torch.eye(len(self.mean), device=self.mean.device)

        def fit(weights: Tensor, shrinkage: float) -> None:
            blocks = zip(
                examples.features.split(class_sizes), weights.split(class_sizes), strict=True
            )
            for label, (block, class_weights) in enumerate(blocks):
                self.centres[label] = class_weights @ block / class_weights.sum()
                centred = (block - self.centres[label]) * (
                    class_weights / class_weights.sum()
                ).sqrt()[:, None]
                self.whiteners[label] = centred.T @ centred
            pooled = self.whiteners.mean(0)
            target = pooled.lerp(identity * pooled.diagonal().mean().clamp_min(1e-2), shrinkage)
            for covariance in self.whiteners:
                factor = torch.linalg.cholesky(covariance.lerp(target, shrinkage) + 1e-4 * identity)
                covariance.copy_(torch.linalg.solve_triangular(factor, identity, upper=False))

        return fit


class MultiExp(GenerativeHead):
    """For each class and feature: a sign σ ∈ {−, 0, +} with P(σ) = φ_σ, then |x| ~ Exp(mean b_σ).

    Reconstructed from a summary of the paper. Each class's estimates are smoothed with `smoothing`
    pseudo-observations from the distribution of all classes pooled.
    """

    setting = "smoothing"
    grid = (0.1, 1.0, 5.0, 30.0, 200.0)
    centred = False  # exact zeros are modelled
    log_weights: Tensor  # (classes, 3·dim): log φ₀, log(φ₊/b₊), log(φ₋/b₋)
    rates: Tensor  # (classes, 2·dim): 1/b₊, 1/b₋

    def __init__(self, dim: int, classes: int, settings: MultiExpSettings) -> None:
        super().__init__(dim, classes, settings.smoothing, settings.vote)
        self.register_buffer("log_weights", torch.zeros(classes, 3 * dim))
        self.register_buffer("rates", torch.zeros(classes, 2 * dim))

    @staticmethod
    def _split_sign_and_magnitude(x: Tensor) -> tuple[Tensor, Tensor]:
        magnitudes = torch.cat([x, -x], 1).relu_()
        return torch.cat([(x == 0).to(x), magnitudes.sign()], 1), magnitudes

    def compute_log_likelihoods(self, standardised: Tensor) -> Tensor:
        signs, magnitudes = self._split_sign_and_magnitude(standardised)
        return signs @ self.log_weights.T - magnitudes @ self.rates.T

    def get_feature_importance(self) -> Tensor:
        rates = self.rates[:, : len(self.mean)]
        return rates.mean(0) - rates

    def build_fitter(self, examples: TrainingSet) -> Fitter:
        dim = len(self.mean)

        def fit(weights: Tensor, smoothing: float) -> None:
            counts, totals = torch.zeros_like(self.log_weights), torch.zeros_like(self.rates)
            for rows in torch.arange(len(weights), device=weights.device).split(BLOCK_SIZE):
                membership = (
                    functional.one_hot(examples.labels[rows], self.classes).T * weights[rows]
                )
                signs, magnitudes = self._split_sign_and_magnitude(examples.features[rows])
                counts, totals = counts + membership @ signs, totals + membership @ magnitudes
            # One pseudo-observation of unit magnitude per sign keeps unseen signs possible.
            prior_weight = smoothing / (weights.sum() + 3)
            counts, totals = (
                statistic + prior_weight * (statistic.sum(0) + 1) for statistic in (counts, totals)
            )
            self.rates.copy_(counts[:, dim:] / totals)
            probabilities = counts / counts.unflatten(1, (3, dim)).sum(1).repeat(1, 3)
            self.log_weights.copy_(probabilities.log() + functional.pad(self.rates.log(), (dim, 0)))

        return fit
