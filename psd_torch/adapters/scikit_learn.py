"""The pipeline as a scikit-learn transformer."""

import os
from collections.abc import Sequence
from typing import Any, Self

import numpy as np
from sklearn.base import BaseEstimator, TransformerMixin
from sklearn.utils.validation import check_is_fitted

from psd_torch.adapters.in_memory import fit
from psd_torch.inference.loaded import load
from psd_torch.model.features import Features
from psd_torch.runtime.devices import choose_device


class SparseFeatures(TransformerMixin, BaseEstimator):
    """An unsupervised transformer from clips to the mean features of their active windows.

    Args:
        experiment: the recipe whose features `fit` learns.
        atoms: overrides the recipe's `coder.atoms`.
        sparsity: overrides the recipe's `coder.sparsity`.
        overrides: any other settings of `psd-train`, as "name=value".
        seed: the random seed of training.
        sample_rate: of the clips that are waveforms and not paths.
        model: a trained model, which `fit` then loads instead of training one.

    Attributes:
        model_: the fitted model.

    Example:
        >>> clips = [np.random.randn(8000), np.random.randn(9000)]
        >>> SparseFeatures(model="general", sample_rate=8000).fit_transform(clips).ndim
        2
    """

    def __init__(
        self,
        experiment: str = "octave",
        atoms: int | None = None,
        sparsity: float | None = None,
        overrides: Sequence[str] = (),
        seed: int = 0,
        sample_rate: int | None = None,
        model: str | os.PathLike[str] | None = None,
    ) -> None:
        self.experiment, self.atoms, self.sparsity = experiment, atoms, sparsity
        self.overrides, self.seed = overrides, seed
        self.sample_rate, self.model = sample_rate, model

    def fit(self, X: Any, y: object = None) -> Self:
        """Learn features from `X`, a list of paths or of waveforms. `y` is ignored."""
        if self.model is not None:
            self.model_ = load(self.model).to(choose_device())
            return self
        parameters = {"coder.atoms": self.atoms, "coder.sparsity": self.sparsity, "seed": self.seed}
        overrides = [f"{name}={value}" for name, value in parameters.items() if value is not None]
        overrides = [f"experiment={self.experiment}", *overrides, *self.overrides]
        self.model_ = fit(X, None, self.sample_rate, None, overrides)
        return self

    def transform(self, X: Any) -> np.ndarray:
        """Return the features (clips, dim) of `X`, a list of paths or of waveforms."""
        check_is_fitted(self)
        means = self.model_.map_features(X, self.sample_rate, Features.mean)
        return np.reshape([mean.numpy() for mean in means], (-1, self.model_.dim))

    def get_feature_names_out(self, input_features: object = None) -> np.ndarray:
        check_is_fitted(self)
        return np.array([f"psd{k}" for k in range(self.model_.dim)], dtype=object)
