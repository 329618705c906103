"""Whitening by principal components."""

import torch
from torch import Tensor, nn

from psd_torch.runtime.checks import check_integer, check_positive, require_setting
from psd_torch.settings.branch import WhiteningSettings

RIDGE = 0.01  # as a fraction of the mean variance; the weakest directions are mostly noise


class Whitening(nn.Module):
    """y = g·(Λ + ε)^(−strength/2)·Vᵀ(x − μ) for each band, on the `keep` strongest components.

    g makes the mean variance 1. With `normalise`, y is then divided by √(mean(y²) + normalise).
    """

    def __init__(self, bands: int, dim: int, settings: WhiteningSettings) -> None:
        super().__init__()
        keep, strength = settings.keep, settings.strength
        check_integer(1, dim, keep=keep)
        require_setting(0 <= strength <= 1, "strength", f"must be from 0 to 1, not {strength}")
        if settings.normalise is not None:
            check_positive(normalise=settings.normalise)
        self.keep, self.strength, self.normalise = keep, strength, settings.normalise
        self.weight = nn.Parameter(torch.eye(keep, dim).repeat(bands, 1, 1), requires_grad=False)
        self.bias = nn.Parameter(torch.zeros(bands, 1, keep), requires_grad=False)

    @torch.no_grad()
    def fit(self, signals: Tensor) -> None:
        """Fit the whitening transform to `signals` (bands, ..., dim)."""
        x = signals.flatten(1, -2).float()
        mean = x.mean(1, keepdim=True)
        variances, axes = torch.linalg.eigh(((x - mean).mT @ (x - mean)).double() / x.shape[1])
        variances = variances[:, -self.keep :].clamp_min(1e-8)
        gains = (variances + RIDGE * variances.mean(1, keepdim=True)) ** (-self.strength / 2)
        gains /= (variances * gains**2).mean(1, keepdim=True).sqrt()
        weight = (axes[..., -self.keep :] * gains[:, None]).float()
        self.weight.copy_(weight.mT)
        self.bias.copy_(-mean @ weight)

    def project(self, signals: Tensor) -> Tensor:
        """Return y before normalisation: (bands, ..., dim) -> (bands, ..., keep)."""
        whitened = torch.baddbmm(self.bias, signals.flatten(1, -2), self.weight.mT)
        return whitened.view(*signals.shape[:-1], self.keep)

    def compute_scale(self, projected: Tensor) -> Tensor | float:
        """Return the divisor of the normalisation: (bands, ..., keep) -> (bands, ..., 1)."""
        if self.normalise is None:
            return 1.0
        return (projected.square().mean(-1, keepdim=True) + self.normalise).sqrt()

    def forward(self, signals: Tensor) -> Tensor:
        """Whiten `signals`: (bands, ..., dim) -> (bands, ..., keep)."""
        projected = self.project(signals)
        return projected if self.normalise is None else projected / self.compute_scale(projected)

    def inverse_transform(self, whitened: Tensor) -> Tensor:
        """Invert the linear part: (bands, ..., keep) -> (bands, ..., dim)."""
        inverse = self.weight / self.weight.square().sum(-1, keepdim=True)  # rows are orthogonal
        return (whitened.flatten(1, -2) @ inverse).view(*whitened.shape[:-1], -1)

    def extra_repr(self) -> str:
        return f"dim={self.weight.shape[2]}, keep={self.keep}, bands={len(self.weight)}"
