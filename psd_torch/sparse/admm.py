"""Over-relaxed ADMM for the lasso: two products per iteration like FISTA, but fewer iterations.

Each signal is divided by λ/ρ, which makes its threshold 1 and its objective ½‖x − Bz‖² + ρ‖z‖₁.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from psd_torch.sparse.lasso import (
    LassoSolver,
    compute_dual_norm,
    compute_lower_bound,
    get_chunk_row_count,
    shrink_by_one,
)

RELAXATION = 1.8  # α
# ρ = scale·(λ / ‖Bᵀx‖∞)^power, tuned to minimise the iteration count on audio and random problems.
PENALTY_POWER = 0.77


class Eigenbasis(NamedTuple):
    """Dictionaries in the coordinates that make BBᵀ diagonal."""

    eigenvectors: Tensor  # (bands, dim, dim); signals @ eigenvectors changes the basis
    atoms: Tensor  # (bands, atoms, dim)
    eigenvalues: Tensor  # (bands, dim)
    penalty_scale: Tensor  # (bands,)

    @classmethod
    def from_atoms(cls, atoms: Tensor) -> "Eigenbasis":
        atom_count, dim = atoms.shape[1:]
        eigenvalues, eigenvectors = torch.linalg.eigh(atoms.mT @ atoms)
        energy = eigenvalues.clamp_min_(0).sum(-1).clamp_min_(1e-30)
        return cls(
            eigenvectors,
            atoms @ eigenvectors,
            eigenvalues,
            energy.mul_(2.3 * (atom_count / dim) ** 0.4 / atom_count),
        )


def run_admm(
    signals: Tensor,
    basis: Eigenbasis,
    start: Tensor | None,
    sparsity: float,
    max_iterations: int,
    tolerance: float,
    positive: bool = False,
) -> tuple[Tensor, Tensor]:
    """Return the codes (bands, n, atoms) of signals (bands, n, dim), and a convergence mask.

    The mask (bands, n) is true where the duality gap is within `tolerance`.
    """
    codes = signals.new_empty(*signals.shape[:2], basis.atoms.shape[1])
    converged = signals.new_empty(signals.shape[:2], dtype=torch.bool)
    chunk_size = get_chunk_row_count(basis.atoms[:1])
    for band, fields in enumerate(zip(*basis, strict=True)):
        for offset in range(0, signals.shape[1], chunk_size):
            chunk = band, slice(offset, offset + chunk_size)
            chunk_start = None if start is None else start[chunk]
            codes[chunk], converged[chunk] = _run_admm_on_band(
                signals[chunk],
                Eigenbasis(*fields),
                chunk_start,
                sparsity,
                max_iterations,
                tolerance,
                positive,
            )
    return codes, converged


def _run_admm_on_band(
    signals: Tensor,
    basis: Eigenbasis,
    start: Tensor | None,
    sparsity: float,
    max_iterations: int,
    tolerance: float,
    positive: bool = False,
) -> tuple[Tensor, Tensor]:
    """Compute `run_admm` for one band, without the band axis."""
    eigenvectors, atoms, eigenvalues, penalty_scale = basis
    x = signals @ eigenvectors
    v = x @ atoms.T
    max_correlation = compute_dual_norm(v, positive).clamp_min(sparsity)
    rho = penalty_scale * (sparsity / max_correlation) ** PENALTY_POWER
    x = x * (rho / sparsity)
    # v starts at the dual point of z = 0, which is the solution when ‖Bᵀx‖∞ ≤ λ.
    v /= max_correlation
    bound = compute_lower_bound(x, x, max_correlation / sparsity)
    if start is not None:
        z = start * (rho / sparsity)
        v = (x - z @ atoms) @ atoms.T / rho
        v += z - shrink_by_one(v, positive)
    synthesised = v @ atoms  # Bv, updated incrementally below without a matrix product

    codes = torch.empty_like(v)
    converged = v.new_ones(len(v), dtype=torch.bool)
    indices = torch.arange(len(v), device=v.device)  # indices of the unconverged signals
    for iteration in range(max_iterations + 1):
        z = shrink_by_one(v, positive)
        reconstruction = z @ atoms
        objective = 0.5 * (x - reconstruction).square().sum(-1, True) + rho * z.abs().sum(-1, True)
        unsolved = ~(objective - bound <= tolerance * bound)[:, 0]
        if iteration == max_iterations:
            converged[indices] = ~unsolved
            unsolved[:] = False
        if not unsolved.all():
            codes[indices[~unsolved]] = z[~unsolved] * (sparsity / rho[~unsolved])
            kept = unsolved.nonzero()[:, 0]
            if not len(kept):
                break
            indices, x, v, z, reconstruction, synthesised, rho, bound = (
                tensor.index_select(0, kept)
                for tensor in (indices, x, v, z, reconstruction, synthesised, rho, bound)
            )
        clamped_reconstruction = synthesised - reconstruction
        e = (x - reconstruction + clamped_reconstruction) / (eigenvalues + rho)
        synthesised += RELAXATION * (eigenvalues * e - clamped_reconstruction)
        correlation = e @ atoms.T
        bound = torch.maximum(
            bound, compute_lower_bound(x, rho * e, compute_dual_norm(correlation, positive))
        )
        v.lerp_(correlation.add_(z), RELAXATION)
    return codes, converged


class ADMM(LassoSolver):
    """Solve min_z ½‖x − Bz‖² + λ‖z‖₁ in Douglas–Rachford form:

        c = clamp(v, ±λ/ρ),  z = v − c,  e = (BBᵀ + ρ)⁻¹(x − B(z − c)),  v ← v + α(Bᵀe − c).

    In the eigenbasis of BBᵀ the inverse is diagonal, so each signal can have a different ρ.

    Args:
        sparsity: λ.
        max_iterations: the maximum number of iterations per signal.
        tolerance: a signal stops when the duality gap bounds its objective's relative distance
            from the optimum by this value.
        positive: whether the codes must be non-negative.
        differentiable: whether the lasso's implicit gradient reaches the signals and the atoms.

    Example:
        >>> ADMM(sparsity=0.3)(torch.randn(10, 24), torch.randn(128, 24)).shape
        torch.Size([10, 128])
    """

    def __init__(
        self,
        sparsity: float = 0.3,
        max_iterations: int = 5000,
        tolerance: float = 1e-3,
        *,
        positive: bool = False,
        differentiable: bool = False,
    ) -> None:
        super().__init__(sparsity, max_iterations, tolerance, positive, differentiable)

    def solve(self, signals: Tensor, atoms: Tensor, start: Tensor | None) -> Tensor:
        settings = self.sparsity, self.max_iterations, self.tolerance, self.positive
        codes, _ = run_admm(signals, Eigenbasis.from_atoms(atoms), start, *settings)
        return codes
