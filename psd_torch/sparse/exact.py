"""The lasso by least-angle regression, for signals on which iterative solvers do not converge."""

import logging
import warnings

import torch
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LassoLars
from torch import Tensor

from psd_torch.runtime.plurals import format_count
from psd_torch.sparse.lasso import compute_lasso_objective, is_near_optimum

log = logging.getLogger(__name__)

MAX_STEPS_PER_DIM = 50  # LARS iterations


def refine_with_lars(
    signals: Tensor, atoms: Tensor, codes: Tensor, sparsity: float, tolerance: float, positive: bool
) -> Tensor:
    """Refine `codes` (n, atoms) for `signals` (n, dim), in float64 on the CPU.

    Log a warning if rounding error keeps the duality gap of a result above `tolerance`.
    """
    x, b, initial = (tensor.cpu().double() for tensor in (signals, atoms, codes))
    dim, max_norm = b.shape[1], b.norm(dim=1).max()
    # scikit-learn's thresholds are absolute, so rescale the atoms and the penalty to 1.
    signal_scale = sparsity / (dim * max_norm)
    lars = LassoLars(
        1.0,
        fit_intercept=False,
        precompute=False,
        max_iter=MAX_STEPS_PER_DIM * dim,
        fit_path=False,
        positive=positive,
    )
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        lars.fit((b / max_norm).T.numpy(), (x / signal_scale).T.numpy())
    refined = torch.as_tensor(lars.coef_).reshape(initial.shape) * (signal_scale / max_norm)
    worse = compute_lasso_objective(x, b, refined, sparsity) > compute_lasso_objective(
        x, b, initial, sparsity
    )
    refined[worse] = initial[worse]
    if unconverged_count := int(
        (~is_near_optimum(x, b, refined, sparsity, tolerance, positive)).sum()
    ):
        log.warning(
            "The duality gap of %s is still above tolerance=%g.",
            format_count(unconverged_count, "signal"),
            tolerance,
        )
    return refined.to(codes)
