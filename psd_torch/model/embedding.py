"""Low-dimensional unit vectors whose dot product is the similarity of two sounds."""

import hashlib
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from psd_torch.heads.nuisance import Suppression
from psd_torch.runtime.dispatch import dispatch_to_kernels
from psd_torch.runtime.precision import use_full_precision
from psd_torch.runtime.seeding import seed_torch

MAX_SIZE = 256
WHITENING_STRENGTH = 0.5  # 0 leaves the components' variances unchanged, and 1 equalises them
TANH_SCALE = 1.5  # the scale of the tanh, in standard deviations
MIN_EXAMPLES = 4
MIN_DEVIATION = 0.1  # as a fraction of the median; bounds the gain of rarely active codes
MIN_VARIANCE = 0.1  # of a component, where that of a standardised feature is 1
INT8_MAX = 127
NUISANCE_RANK = 192


class Embedding(nn.Module):
    """x -> e / ‖e‖, where e = gains · axes tanh((x − mean) / (TANH_SCALE · deviation)).

    The tanh prevents a few outlier features from dominating a similarity. `fit` sets the axes to
    principal components, with the `nuisance` directions attenuated. Before `fit` they are a fixed
    random projection, which approximately preserves the angles between feature vectors.

    Args:
        dim: the number of input features. Any further features are trends, and are ignored.

    Attributes:
        size: the length of an embedding: 256, or `dim` if that is less.
    """

    mean: Tensor
    deviation: Tensor
    axes: Tensor  # (size, dim) of int8
    gains: Tensor
    examples: Tensor  # the number of training windows
    nuisance: Tensor  # (rank, dim) of int8: the directions in which augmentation moves features
    nuisance_scales: Tensor  # (rank,)

    def __init__(self, dim: int) -> None:
        super().__init__()
        self.dim, self.size = dim, min(MAX_SIZE, dim)
        self.register_buffer("mean", torch.zeros(dim))
        self.register_buffer("deviation", torch.ones(dim))
        self.register_buffer("axes", _build_fixed_axes(self.size, dim))
        self.register_buffer("gains", torch.ones(self.size))
        self.register_buffer("examples", torch.tensor(0))
        self.register_buffer("nuisance", torch.zeros(0, dim, dtype=torch.int8))
        self.register_buffer("nuisance_scales", torch.zeros(0))
        self.register_load_state_dict_pre_hook(_resize_nuisance_buffers)

    @property
    def is_fitted(self) -> bool:
        return bool(self.examples)

    def forward(self, features: Tensor) -> Tensor:
        """Embed `features` (..., dim) as (..., size). All-zero features (silence) give zeros."""
        return embed(self, features)

    def standardise(self, features: Tensor) -> Tensor:
        return (features[..., : self.dim] - self.mean) / self.deviation

    def get_nuisance_directions(self) -> Tensor:
        """Return D (rank, dim), where DᵀD approximates the covariance of augmentation's changes."""
        return self.nuisance * self.nuisance_scales[:, None] * self.deviation

    def sample_features(self, count: int, generator: torch.Generator) -> Tensor:
        """Sample (count, dim) from the Gaussian with the fitted mean and principal components."""
        axes = self.axes.float()
        components = torch.randn(count, len(axes), generator=generator) * self._get_deviations()
        return self.mean + self.deviation * (components / axes.norm(dim=1) @ axes)

    def _get_deviations(self) -> Tensor:
        """Return the standard deviation (size,) along each axis, by inverting its gain."""
        gains = self.gains * self.axes.float().norm(dim=1)
        return (gains ** (-2 / WHITENING_STRENGTH) - MIN_VARIANCE).relu().sqrt()

    @torch.no_grad()
    def select_features(self, indices: Tensor) -> "Embedding":
        """Return the embedding of only the features at `indices` (n,).

        Its axes are the principal components of the marginal of the Gaussian in `sample_features`.
        """
        selected = Embedding(len(indices)).to(self.mean.device)
        selected.mean, selected.deviation = self.mean[indices], self.deviation[indices]
        if self.examples:
            axes = functional.normalize(self.axes.float(), dim=1)[:, indices]
            _, deviations, axes = torch.linalg.svd(
                self._get_deviations()[:, None] * axes, full_matrices=False
            )
            selected.axes, scales = _quantise_rows(axes.contiguous())
            selected.gains = _compute_gains(deviations.square()) * scales
            selected.nuisance = self.nuisance[:, indices]
            selected.nuisance_scales = self.nuisance_scales.clone()
            selected.examples.copy_(self.examples)
        return selected

    def set_standardisation(self, mean: Tensor, deviation: Tensor) -> None:
        """Set each feature's `mean` and `deviation`, both (dim,)."""
        self.mean.copy_(mean)
        self.deviation.copy_(deviation.maximum(MIN_DEVIATION * deviation[deviation > 0].median()))

    @torch.no_grad()
    def fit(self, windows: Tensor, pairs: tuple[Tensor, Tensor] | None = None) -> None:
        """Fit the embedding to `windows` (n, dim), which are overwritten.

        Nothing is fitted if n < `MIN_EXAMPLES` or if all windows are equal. A component of
        variance λ gets the gain λ^(−WHITENING_STRENGTH / 2). Only n / 2 components are reliable, so
        any other axes are random and represent the remaining subspace.

        Args:
            pairs: the features (m, dim) of some windows, before and after augmentation.
        """
        window_count, dim = windows.shape
        if window_count < MIN_EXAMPLES or torch.equal(windows.amin(0), windows.amax(0)):
            return
        self.set_standardisation(windows.mean(0), windows.std(0))
        windows.sub_(self.mean).div_(self.deviation)
        suppression = None
        if pairs is not None and len(pairs[0]) >= MIN_EXAMPLES:
            suppression = self._fit_nuisance(*pairs)
            suppression.apply_(windows.div_(TANH_SCALE).tanh_())
        # Equalise the row norms, so that outliers do not get a component each.
        windows.mul_(dim**0.5 / windows.norm(dim=1, keepdim=True).clamp_min(1e-12))

        component_count = min(len(self.axes), window_count // 2)
        variances, axes = _compute_principal_components(windows, component_count)
        gains = _compute_gains(variances)
        if random_axis_count := len(self.axes) - component_count:
            basis = torch.linalg.qr(
                torch.cat([axes, _build_fixed_axes(random_axis_count, dim).to(axes)]).T
            ).Q
            axes = torch.cat([axes, basis.T[component_count:]])
            gains = torch.cat(
                [
                    gains,
                    (gains[-1] * ((dim - component_count) / random_axis_count) ** 0.5).expand(
                        random_axis_count
                    ),
                ]
            )

        quantised, scales = _quantise_rows(suppression.apply_(axes) if suppression else axes)
        self.axes.copy_(quantised)
        self.gains.copy_(gains * scales)
        self.examples.fill_(window_count)

    def _fit_nuisance(self, clean: Tensor, augmented: Tensor) -> Suppression:
        changes = (self.standardise(augmented) / TANH_SCALE).tanh_()
        changes.sub_((self.standardise(clean) / TANH_SCALE).tanh_()).mul_(TANH_SCALE)
        rank = min(NUISANCE_RANK, len(changes) // 2, self.dim // 4)
        variances, axes = _compute_principal_components(changes, rank)
        self.nuisance, scales = _quantise_rows(axes)
        self.nuisance_scales = scales * variances.sqrt()
        return Suppression(self.get_nuisance_directions() / self.deviation)


class JointEmbedding(Embedding):
    """The leading components of two embeddings, which have equal weight in a similarity.

    The inherited embedding is that of the first `dim` features. The next `network_dim` features,
    from pretrained networks, have their own. `fit` leaves a part unchanged if it is fitted.
    """

    def __init__(self, dim: int, network_dim: int) -> None:
        super().__init__(dim)
        self.network = Embedding(network_dim)
        self.size = min(MAX_SIZE, dim + network_dim)
        self._network_size = min(network_dim, max(self.size // 2, self.size - dim))

    @property
    def is_fitted(self) -> bool:
        return bool(self.examples) and self.network.is_fitted

    def forward(self, features: Tensor) -> Tensor:
        parts = (
            embed(self, features)[..., : self.size - self._network_size],
            self.network(self._select_network_features(features))[..., : self._network_size],
        )
        joined = torch.cat([functional.normalize(part, dim=-1) for part in parts], -1)
        return functional.normalize(joined, dim=-1)

    def _select_network_features(self, features: Tensor) -> Tensor:
        return features[..., self.dim : self.dim + self.network.dim]

    def fit(self, windows: Tensor, pairs: tuple[Tensor, Tensor] | None = None) -> None:
        if not self.examples:
            super().fit(windows[:, : self.dim], pairs)
        if not self.network.is_fitted:
            select = self._select_network_features
            self.network.fit(select(windows), pairs and (select(pairs[0]), select(pairs[1])))


def build_embedding(dim: int, network_dim: int) -> Embedding:
    """Return an unfitted embedding of `dim` features, the last `network_dim` from networks."""
    if network_dim in (0, dim):
        return Embedding(dim)
    return JointEmbedding(dim - network_dim, network_dim)


@dispatch_to_kernels(cpu="embedding_numba")
def embed(embedding: Embedding, features: Tensor) -> Tensor:
    """Compute `Embedding.forward`. This is the reference implementation of the kernel."""
    bounded = (embedding.standardise(features) / TANH_SCALE).tanh()
    with use_full_precision(features.device):
        projected = functional.linear(bounded, embedding.axes.to(bounded))
    has_sound = features.abs().amax(-1, keepdim=True) > 0
    return functional.normalize(projected * embedding.gains, dim=-1) * has_sound


def _compute_gains(variances: Tensor) -> Tensor:
    return (variances + MIN_VARIANCE) ** (-WHITENING_STRENGTH / 2)


def _quantise_rows(rows: Tensor) -> tuple[Tensor, Tensor]:
    """Quantise `rows` (n, dim) to int8, and return the values and each row's scale (n,)."""
    scales = rows.abs().amax(1) / INT8_MAX
    return (rows / scales[:, None]).round().to(torch.int8), scales


def _compute_principal_components(rows: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Return the variances (count,) and axes (count, dim) of centred `rows`, by randomised SVD."""
    with seed_torch():
        _, singular_values, axes = torch.svd_lowrank(rows, min(count + 64, *rows.shape), niter=2)
    return singular_values[:count].square() / len(rows), axes.T[:count]


def _build_fixed_axes(size: int, dim: int) -> Tensor:
    """Return random signs (size, dim), derived from a hash to be stable across library versions."""
    if size == dim:
        return torch.eye(dim, dtype=torch.int8)
    digest = np.frombuffer(hashlib.shake_128(b"psd_torch").digest(size * dim // 8 + 1), np.uint8)
    bits = np.unpackbits(digest, count=size * dim).view(np.int8)
    return torch.from_numpy(2 * bits - 1).reshape(size, dim)


def _resize_nuisance_buffers(
    embedding: Embedding, state: dict[str, Tensor], prefix: str, *_: Any
) -> None:
    rank = len(state.get(f"{prefix}nuisance_scales", ()))
    embedding.nuisance = embedding.nuisance.new_zeros(rank, embedding.dim)
    embedding.nuisance_scales = embedding.nuisance_scales.new_zeros(rank)
