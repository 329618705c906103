"""`sparse_encode`: solve the lasso with the fastest solver for the device."""

import math

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from psd_torch.runtime.checks import check_positive, require
from psd_torch.runtime.dispatch import dispatch_to_kernels
from psd_torch.sparse.admm import Eigenbasis, run_admm
from psd_torch.sparse.dictionary import Dictionary
from psd_torch.sparse.fista import FISTA
from psd_torch.sparse.lasso import LassoSolver, get_atoms, is_near_optimum

# Iteration limits, after which a signal falls back to the exact solver.
MAX_ITERATIONS = 1000
MAX_GPU_ITERATIONS = 10_000
FLOAT32_TOLERANCE = 1e-5  # a smaller duality gap is below the rounding error


def sparse_encode(
    signals: Tensor | ArrayLike,
    atoms: Tensor | ArrayLike | Dictionary,
    sparsity: float = 0.3,
    tolerance: float = 1e-3,
    *,
    positive: bool = False,
    differentiable: bool = False,
) -> Tensor:
    """Find argmin_z ½‖x − Bz‖² + λ‖z‖₁ for each signal x.

    Args:
        signals: (n, dim), or (bands, n, dim).
        atoms: the dictionary B, (atoms, dim) or (bands, atoms, dim), or a `Dictionary`.
        sparsity: λ.
        tolerance: the maximum relative excess of a signal's objective over its optimum. It is
            verified for every signal by the duality gap.
        positive: whether the codes must be non-negative.
        differentiable: whether the lasso's implicit gradient reaches the signals and the atoms.

    Returns:
        The codes, (n, atoms) or (bands, n, atoms), on the signals' device.

    Example:
        >>> sparse_encode(torch.randn(10, 24), torch.randn(128, 24), sparsity=0.3).shape
        torch.Size([10, 128])
    """
    check_positive(sparsity=sparsity, tolerance=tolerance)
    signals = _convert_to_tensor("signals", signals)
    atoms = _convert_to_tensor("atoms", get_atoms(atoms)).to(signals.device)
    options = positive, differentiable
    if torch.float64 in (signals.dtype, atoms.dtype) and atoms.any():
        # The solvers start in float32, so rescale to λ = 1 and atoms within ±1.
        atom_scale = float(atoms.detach().abs().max())
        signal_scale = sparsity / atom_scale
        scaled = signals.double() / signal_scale, atoms.double() / atom_scale
        return ExactSolver(1.0, tolerance, *options)(*scaled) * (signal_scale / atom_scale)
    return ExactSolver(sparsity, tolerance, *options)(signals, atoms)


def _convert_to_tensor(name: str, values: Tensor | ArrayLike) -> Tensor:
    if not isinstance(values, Tensor):
        array = np.asarray(values)
        require(
            array.dtype.kind in "biuf", f"{name} must have a real numeric dtype, not {array.dtype}"
        )
        dtype = array.dtype.newbyteorder("=") if hasattr(values, "shape") else np.float32
        values = torch.from_numpy(np.require(array, dtype, ["C", "W"]))
    # A sum is finite only if all its terms are, and needs no temporary tensor.
    total = values.detach().sum(dtype=torch.promote_types(values.dtype, torch.float32))
    require(math.isfinite(total), f"{name} must be finite")
    return values


@dispatch_to_kernels(cpu="active_set_numba")
def solve_and_check_gap(
    signals: Tensor, atoms: Tensor, sparsity: float, tolerance: float, positive: bool = False
) -> tuple[Tensor, Tensor]:
    """Return the codes (bands, n, atoms) of signals (bands, n, dim), and a convergence mask.

    The mask (bands, n) is true where the duality gap is within `tolerance`.
    """
    if signals.is_cpu or signals.dtype == torch.float64:
        return run_admm(
            signals,
            Eigenbasis.from_atoms(atoms),
            None,
            sparsity,
            MAX_ITERATIONS,
            tolerance,
            positive,
        )
    # The relative duality gap is at most about twice the optimality violation.
    solver = FISTA(sparsity, MAX_GPU_ITERATIONS, tolerance / 3, positive=positive)
    codes = solver.solve(signals, atoms, None)
    return codes, is_near_optimum(signals, atoms, codes, sparsity, tolerance, positive)


class ExactSolver(LassoSolver):
    """Run the device's fastest solver, then LARS on any signal whose duality gap is too large."""

    def __init__(
        self, sparsity: float, tolerance: float, positive: bool, differentiable: bool = False
    ) -> None:
        super().__init__(sparsity, MAX_ITERATIONS, tolerance, positive, differentiable)

    def solve(self, signals: Tensor, atoms: Tensor, start: Tensor | None) -> Tensor:
        dtype = torch.float32 if self.tolerance >= FLOAT32_TOLERANCE else torch.float64
        settings = self.sparsity, self.tolerance, self.positive
        codes, converged = solve_and_check_gap(signals.to(dtype), atoms.to(dtype), *settings)
        codes = codes.to(signals.dtype)
        if converged.all():
            return codes
        from psd_torch.sparse.exact import refine_with_lars

        for band, unconverged in enumerate(~converged):
            if unconverged.any():
                problem = signals[band, unconverged], atoms[band], codes[band, unconverged]
                codes[band, unconverged] = refine_with_lars(*problem, *settings)
        return codes
