"""FISTA (Beck and Teboulle, 2009), with gradient restart (O'Donoghue and Candès, 2015)."""

from collections.abc import Callable

import torch
from torch import Tensor

from psd_torch.runtime.dispatch import dispatch_to_kernels
from psd_torch.runtime.tracing import has_concrete_values
from psd_torch.sparse.lasso import (
    LassoSolver,
    bound_largest_eigenvalue,
    get_chunk_row_count,
    shrink_by_one,
)

CHECK_INTERVAL = 10  # iterations; reading the stop condition synchronises with the device
RESTART_DELAY = 16  # iterations without a restart test, since early restarts are rare


def run_accelerated_steps(
    step: Callable[[Tensor], Tensor],
    start: Tensor,
    max_iterations: int,
    tolerance: float,
    threshold: Tensor | float = 1.0,
    get_solution: Callable[[Tensor], Tensor] = lambda state: state,
) -> Tensor:
    """Iterate z ← step(y), y ← z + k/(k + 3)·(z − z_previous), on rows (..., codes).

    `step` is a gradient step followed by a shrinkage by `threshold`, which it may update in place.
    Each row has its own counter k, which restarts when the momentum is an ascent direction.
    (z − y) / threshold is the violation of the optimality conditions relative to λ. A row's result
    is `get_solution(z)` at the first check at which its violation is within `tolerance`,
    independently of the other rows.
    """
    codes = extrapolated = start
    momentum_count = start.new_full((*start.shape[:-1], 1), RESTART_DELAY)
    result, unsolved = get_solution(start), torch.ones_like(momentum_count, dtype=torch.bool)
    for iteration in range(1, max_iterations + 1):
        previous, codes = codes, step(extrapolated)
        if tolerance > 0 and iteration % CHECK_INTERVAL == 0:
            result = torch.where(unsolved, get_solution(codes), result)
            unsolved = unsolved & (
                (codes - extrapolated).abs_().amax(-1, True) / threshold > tolerance
            )
            if has_concrete_values(unsolved) and not unsolved.any():
                return result
        if iteration <= RESTART_DELAY:
            extrapolated = torch.lerp(codes, previous, -iteration / (iteration + 3))
            continue
        delta = codes - previous
        momentum_count = (momentum_count + 1) * (
            (codes - extrapolated).mul_(delta).sum(-1, keepdim=True) >= 0
        )
        extrapolated = torch.addcmul(codes, delta, momentum_count / (momentum_count + 3))
    return torch.where(unsolved, get_solution(codes), result)


@dispatch_to_kernels(cpu="fista_numba", cuda="fista_triton")
def run_fista(
    signals: Tensor,
    atoms: Tensor,
    start: Tensor | None,
    max_iterations: int,
    tolerance: float,
    positive: bool = False,
) -> Tensor:
    """Solve min_z ½‖x − Bz‖² + ‖z‖₁ for ‖B‖ ≤ 1. Shapes are those of `LassoSolver.solve`."""
    codes = signals.new_zeros(*signals.shape[:2], atoms.shape[1]) if start is None else start

    def solve(chunk: Tensor, chunk_start: Tensor) -> Tensor:
        def step(extrapolated: Tensor) -> Tensor:
            residual = torch.baddbmm(chunk, extrapolated, atoms, alpha=-1)
            return shrink_by_one(torch.baddbmm(extrapolated, residual, atoms.mT), positive)

        return run_accelerated_steps(step, chunk_start, max_iterations, tolerance)

    if not has_concrete_values(signals):  # chunking would make an exported program's length static
        return solve(signals, codes)
    chunk_size = get_chunk_row_count(atoms)
    for chunk, chunk_codes in zip(
        signals.split(chunk_size, 1), codes.split(chunk_size, 1), strict=True
    ):
        chunk_codes.copy_(solve(chunk, chunk_codes))
    return codes


class FISTA(LassoSolver):
    """Solve min_z ½‖x − Bz‖² + λ‖z‖₁, as in Henaff et al. (2011).

    The step size comes from an upper bound on ‖B‖², which is recomputed on every call.

    Args:
        sparsity: λ.
        max_iterations: the maximum number of iterations per signal.
        tolerance: a signal stops when no optimality condition is violated by more than this
            fraction of λ, independently of the rest of the batch. 0 runs all `max_iterations`
            without synchronising with the device, so that a CUDA graph can capture the call.
        positive: whether the codes must be non-negative.
        differentiable: whether the lasso's implicit gradient reaches the signals and the atoms.

    Example:
        >>> atoms = torch.eye(2)  # so the code is the signal, shrunk by λ
        >>> FISTA(sparsity=0.5)(torch.tensor([[2.0, 0.25]]), atoms)
        tensor([[1.5000, 0.0000]])
    """

    def __init__(
        self,
        sparsity: float = 0.3,
        max_iterations: int = 2000,
        tolerance: float = 1e-3,
        *,
        positive: bool = False,
        differentiable: bool = False,
    ) -> None:
        super().__init__(sparsity, max_iterations, tolerance, positive, differentiable)

    def solve(self, signals: Tensor, atoms: Tensor, start: Tensor | None) -> Tensor:
        lipschitz = bound_largest_eigenvalue(atoms.mT @ atoms)
        threshold, spectral_norm = self.sparsity / lipschitz, lipschitz.sqrt()
        # After this scaling, the step size and the threshold are both 1.
        signals, atoms = signals * (spectral_norm / self.sparsity), atoms / spectral_norm
        start = None if start is None else start / threshold
        settings = self.max_iterations, self.tolerance, self.positive
        return run_fista(signals, atoms, start, *settings).mul_(threshold)
