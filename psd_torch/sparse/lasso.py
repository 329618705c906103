"""Shared code of the solvers for the lasso, min_z ½‖x − Bz‖² + λ‖z‖₁."""

import contextlib
from collections.abc import Iterator

import torch
from torch import Tensor, nn
from torch.nn import functional

from psd_torch.runtime.allocator import reuse_freed_memory
from psd_torch.runtime.checks import check_integer, check_positive, require
from psd_torch.runtime.precision import use_full_precision
from psd_torch.runtime.tracing import has_concrete_values
from psd_torch.sparse.dictionary import Dictionary
from psd_torch.sparse.implicit import attach_implicit_gradient

SQUARING_COUNT = 6
CPU_CHUNK_SIZE = 2**19  # code elements per chunk, so that the iterates stay in the cache
GPU_CHUNK_SIZE = 2**26
MIN_CHUNK_ROWS = 256


def compute_lasso_objective(
    signals: Tensor, atoms: Tensor, codes: Tensor, sparsity: float
) -> Tensor:
    """Return the objective (..., n) of signals (..., n, dim), atoms and codes (..., n, atoms)."""
    return 0.5 * (signals - codes @ atoms).square().sum(-1) + sparsity * codes.abs().sum(-1)


def shrink_by_one(values: Tensor, positive: bool) -> Tensor:
    """Return the proximal operator of ‖z‖₁, with the constraint z ≥ 0 if `positive`."""
    return (values - 1).relu_() if positive else functional.softshrink(values, 1.0)


def compute_dual_norm(correlations: Tensor, positive: bool) -> Tensor:
    """Return ‖Bᵀθ‖∞ (..., 1) from Bᵀθ (..., atoms). For z ≥ 0, negative entries do not count."""
    if positive:
        return correlations.amax(-1, True).relu()
    return torch.linalg.vector_norm(correlations, torch.inf, -1, True)


def compute_lower_bound(signals: Tensor, direction: Tensor, dual_norm: Tensor) -> Tensor:
    """Return a lower bound on the optimal objective: (..., dim), (..., dim), (..., 1) -> (..., 1).

    By duality, any θ with ‖Bᵀθ‖∞ ≤ λ gives the bound θ·x − ½‖θ‖². This uses the best such θ along
    `direction`. `dual_norm` is ‖Bᵀ direction‖∞ / λ.
    """
    inner_product, squared_norm = (
        (direction * signals).sum(-1, True),
        direction.square().sum(-1, True),
    )
    weight = torch.minimum((inner_product / squared_norm).nan_to_num(0), 1 / dual_norm).clamp_min(0)
    return weight * (inner_product - 0.5 * weight * squared_norm)


def is_near_optimum(
    signals: Tensor,
    atoms: Tensor,
    codes: Tensor,
    sparsity: float,
    tolerance: float,
    positive: bool = False,
) -> Tensor:
    """Return a mask (..., n) that is true where the relative duality gap is within `tolerance`."""
    residual = signals - codes @ atoms
    dual_norm = compute_dual_norm(residual @ atoms.mT, positive) / sparsity
    bound = compute_lower_bound(signals, residual, dual_norm)[..., 0]
    return compute_lasso_objective(signals, atoms, codes, sparsity) - bound <= tolerance * bound


def bound_largest_eigenvalue(gram: Tensor) -> Tensor:
    """Bound the largest eigenvalue from above by ‖Gᵏ‖_F^(1/k), k = 64: (..., d, d) -> (..., 1, 1).

    The bound is too large by at most a factor of d^(1/128). Power iteration underestimates, which
    makes FISTA diverge, and an eigenvalue routine would synchronise with the device.
    """
    bound = norm = torch.linalg.matrix_norm(gram, keepdim=True).clamp_min(1e-30)
    for squaring in range(1, SQUARING_COUNT + 1):
        gram = gram / norm
        gram = gram @ gram
        norm = torch.linalg.matrix_norm(gram, keepdim=True).clamp_min(1e-30)
        bound = bound * norm ** (0.5**squaring)
    return bound


def get_chunk_row_count(atoms: Tensor) -> int:
    """Return the number of signals per band in one chunk, for `atoms` (bands, atoms, dim)."""
    element_count = CPU_CHUNK_SIZE if atoms.is_cpu else GPU_CHUNK_SIZE
    return max(element_count // atoms.shape[:2].numel(), MIN_CHUNK_ROWS)


@contextlib.contextmanager
def use_solver_context(device: torch.device) -> Iterator[None]:
    """Disable gradients, autocast and TF32 matrix products."""
    device_type = "cuda" if device.type == "cuda" else "cpu"
    with torch.no_grad(), torch.autocast(device_type, enabled=False), use_full_precision(device):
        yield


class LassoSolver(nn.Module):
    """Base class that validates arguments, and calls `solve` with a band axis and ≥ float32.

    Args:
        positive: whether the codes must be non-negative.
        differentiable: whether gradients reach the signals and the atoms, by the implicit function
            theorem. The backward pass then stores no iterations.
    """

    def __init__(
        self,
        sparsity: float,
        max_iterations: int,
        tolerance: float,
        positive: bool = False,
        differentiable: bool = False,
    ) -> None:
        super().__init__()
        reuse_freed_memory()
        check_positive(sparsity=sparsity)
        check_integer(max_iterations=max_iterations)
        check_positive(tolerance=tolerance, or_zero=True)
        self.sparsity, self.tolerance = float(sparsity), float(tolerance)
        self.max_iterations = max_iterations
        self.positive, self.differentiable = bool(positive), bool(differentiable)

    def forward(
        self, signals: Tensor, atoms: Tensor | Dictionary, start: Tensor | None = None
    ) -> Tensor:
        """Map (bands, ..., dim), (bands, atoms, dim) to (bands, ..., atoms).

        Without bands: (..., dim), (atoms, dim) -> (..., atoms). For a `Dictionary` of one band, the
        band axis is optional. `start` holds the initial codes.
        """
        atoms = get_atoms(atoms)
        require(
            atoms.ndim in (2, 3)
            and atoms.numel()
            and signals.shape[-1:] == atoms.shape[-1:]
            and signals.shape[: atoms.ndim - 2] == atoms.shape[:-2],
            f"signals {tuple(signals.shape)} do not match atoms {tuple(atoms.shape)}: expected "
            "(n, dim) and (atoms, dim), or (bands, n, dim) and (bands, atoms, dim)",
        )
        shape = (*signals.shape[:-1], atoms.shape[-2])
        dtype = torch.promote_types(torch.promote_types(signals.dtype, atoms.dtype), torch.float32)
        if not signals.numel():
            return signals.new_zeros(shape, dtype=dtype)
        atoms = atoms.to(dtype).reshape(-1, *atoms.shape[-2:])
        signals = signals.to(dtype).reshape(len(atoms), -1, atoms.shape[-1])
        if start is not None:
            start = start.detach().to(dtype).reshape(*signals.shape[:2], atoms.shape[1])
        if has_concrete_values(signals):
            reuse_freed_memory()
        with use_solver_context(signals.device):
            codes = self.solve(signals.detach(), atoms.detach(), start)
        if self.differentiable:
            codes = attach_implicit_gradient(signals, atoms, codes, self.sparsity)
        return codes.reshape(shape)

    def solve(self, signals: Tensor, atoms: Tensor, start: Tensor | None) -> Tensor:
        """Map (bands, n, dim), (bands, atoms, dim), (bands, n, atoms) to (bands, n, atoms)."""
        raise NotImplementedError

    def extra_repr(self) -> str:
        names = ["sparsity", "max_iterations", "tolerance"]
        names += [name for name in ("positive", "differentiable") if getattr(self, name)]
        return ", ".join(f"{name}={getattr(self, name)}" for name in names)


def get_atoms[Atoms](atoms: Atoms | Dictionary) -> Atoms | Tensor:
    """Return the atoms of a `Dictionary`, without the band axis if there is one band."""
    return atoms.atoms.squeeze(0) if isinstance(atoms, Dictionary) else atoms
