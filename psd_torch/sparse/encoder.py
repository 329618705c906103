"""Encoders that predict sparse codes without iterating."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from psd_torch.runtime.checks import check_integer
from psd_torch.sparse.dictionary import group_by_band
from psd_torch.sparse.lasso import bound_largest_eigenvalue

MAX_ENCODER_STEPS = 32
INITIAL_STEP_SIZE = 0.5  # the curvature on a sparse support is far below ‖B‖²


def shrink(values: Tensor, threshold: Tensor) -> Tensor:
    """Compute the soft threshold h_θ(u) = sign(u)·(|u| − θ)₊.

    `values` is overwritten unless a gradient is required.
    """
    if torch.is_grad_enabled() and (values.requires_grad or threshold.requires_grad):
        return values.sign() * functional.relu(values.abs() - threshold)
    return values.sub_(values.clamp_max(threshold).clamp_min_(-threshold))


class ShrinkageEncoder(nn.Module):
    """z = h_θ(Wx + b), for each band (Henaff et al., 2011, equation 4).

    `weight` is (bands, atoms, dim); `bias` and `threshold` are (bands, atoms).

    Args:
        dim: the size of a signal x.
        atoms: the size of its code z.
        bands: the number of independent encoders.

    Example:
        >>> ShrinkageEncoder(dim=24, atoms=128)(torch.randn(10, 24)).shape
        torch.Size([10, 128])
    """

    def __init__(self, dim: int, atoms: int, bands: int = 1) -> None:
        super().__init__()
        check_integer(dim=dim, atoms=atoms, bands=bands)
        self.weight = nn.Parameter(torch.randn(bands, atoms, dim) / dim**0.5)
        self.bias = nn.Parameter(torch.zeros(bands, atoms))
        self.log_threshold = nn.Parameter(torch.full((bands, atoms), -2.0))

    @property
    def threshold(self) -> Tensor:
        return self.log_threshold.exp()

    @torch.no_grad()
    def start_from(self, atoms: Tensor, signals: Tensor, codes: Tensor) -> None:
        """Initialise as a shrinkage of Bᵀx that matches the density and the scale of `codes`.

        Args:
            atoms: (bands, atoms, dim).
            signals: (bands, ..., dim).
            codes: (bands, ..., atoms).
        """
        self.weight.copy_(atoms)
        self.bias.zero_()
        correlation, codes = self.drive(signals), codes.flatten(1, -2)
        density = (codes != 0).float().mean((1, 2), keepdim=True)
        deviation = correlation.square().mean((1, 2), keepdim=True).sqrt().clamp_min(1e-6)
        threshold = deviation * torch.special.ndtri(1 - density.clamp(0.01, 0.45))
        estimate = shrink(correlation, threshold)
        inner_product = (estimate * codes).sum((1, 2), keepdim=True)
        gain = (
            inner_product / estimate.square().sum((1, 2), keepdim=True).clamp_min(1e-12)
        ).clamp_min(1e-3)
        self.weight.mul_(gain)
        self.log_threshold.copy_((gain * threshold).log()[:, 0])

    @torch.no_grad()
    def scale_threshold(self, factor: Tensor) -> None:
        """Multiply the thresholds of the last shrinkage by `factor`. Above 1, codes get sparser."""
        self.log_threshold.add_(factor.log())

    def extra_repr(self) -> str:
        bands, atom_count, dim = self.weight.shape
        return f"dim={dim}, atoms={atom_count}, bands={bands}"

    def drive(self, signals: Tensor) -> Tensor:
        """Return the pre-activation Wx + b: (bands, ..., dim) -> (bands, n, atoms)."""
        bands, _, dim = self.weight.shape
        signals = group_by_band("signals", signals, bands, dim)
        return torch.baddbmm(self.bias[:, None], signals, self.weight.mT)

    def activate(self, signals: Tensor) -> Tensor:
        return shrink(self.drive(signals), self.threshold[:, None])

    def forward(self, signals: Tensor) -> Tensor:
        """Return the codes (bands, ..., atoms) of `signals` (bands, ..., dim).

        With one band, the band axis is optional.
        """
        return self.activate(signals).view(*signals.shape[:-1], self.weight.shape[1])


class LISTAEncoder(ShrinkageEncoder):
    """The shrinkage encoder, then z ← h_θₖ(z + Wₖ(x − Bₖz)) for `steps` steps in total.

    LISTA (Gregor and LeCun, 2010), with its square matrix factorised into two thin matrices.

    Args:
        dim, atoms, bands: as in `ShrinkageEncoder`.
        steps: the number of shrinkage steps, at least 2.

    Example:
        >>> LISTAEncoder(dim=24, atoms=128, steps=3)(torch.randn(10, 24)).shape
        torch.Size([10, 128])
    """

    def __init__(self, dim: int, atoms: int, bands: int = 1, steps: int = 3) -> None:
        super().__init__(dim, atoms, bands)
        check_integer(2, MAX_ENCODER_STEPS, steps=steps)
        self.synthesis = nn.Parameter(torch.randn(steps - 1, bands, atoms, dim) / dim**0.5)
        self.analysis = nn.Parameter(self.synthesis.detach() * INITIAL_STEP_SIZE)
        self.log_thresholds = nn.Parameter(torch.full((steps - 1, bands, 1, atoms), -2.0))

    @torch.no_grad()
    def start_from(self, atoms: Tensor, signals: Tensor, codes: Tensor) -> None:
        """Initialise the later steps as ISTA iterations, with λ estimated from `codes`."""
        super().start_from(atoms, signals, codes)
        # Equal to λ wherever a code is nonzero.
        correlations = (signals - codes @ atoms) @ atoms.mT * codes.sign()
        sparsity = (correlations.sum() / codes.count_nonzero().clamp_min(1)).clamp_min(1e-6)
        step_size = (4 / bound_largest_eigenvalue(atoms.mT @ atoms)).clamp_max(INITIAL_STEP_SIZE)
        # This step size helps for two iterations, but diverges over more.
        step_size = torch.stack(
            [step_size if k < 2 else step_size / 4 for k in range(len(self.analysis))]
        )
        self.synthesis.copy_(atoms)
        self.analysis.copy_(step_size * atoms)
        self.log_thresholds.copy_((step_size * sparsity).log())

    @torch.no_grad()
    def scale_threshold(self, factor: Tensor) -> None:
        self.log_thresholds[-1] += factor.log()

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, steps={len(self.analysis) + 1}"

    def activate(self, signals: Tensor) -> Tensor:
        codes = super().activate(signals)
        signals = signals.reshape(*codes.shape[:2], -1)
        for step in zip(self.synthesis, self.analysis, self.log_thresholds.exp(), strict=True):
            synthesis, analysis, threshold = step
            residual = torch.baddbmm(signals, codes, synthesis, alpha=-1)
            codes = shrink(torch.baddbmm(codes, residual, analysis.mT), threshold)
        return codes
