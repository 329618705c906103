"""Orthogonal matching pursuit: codes with a bounded number of non-zeros."""

import torch
from torch import Tensor
from torch.nn import functional

RELATIVE_RIDGE = 1e-9  # of unit-norm atoms' Gram matrix
MIN_CORRELATION = 1e-5  # as a fraction of ‖x‖; a smaller one is rounding error


def run_matching_pursuit(
    signals: Tensor, atoms: Tensor, max_count: int, positive: bool = False
) -> Tensor:
    """Add the atom that correlates most with the residual, and refit, `max_count` times.

    Args:
        signals: (n, dim).
        atoms: (atoms, dim), of unit norm.
        positive: whether only positive correlations count. An atom whose coefficient ends up
            negative is dropped, and the others are refitted.

    Returns:
        The least-squares codes (n, atoms) on the selected atoms.
    """
    max_count = min(max_count, *atoms.shape)
    residual, min_correlation = signals.clone(), MIN_CORRELATION * signals.norm(dim=1)
    basis = signals.new_zeros(len(signals), max_count, signals.shape[1])  # of the selected atoms
    indices = torch.zeros(basis.shape[:2], dtype=torch.long, device=signals.device)
    is_kept = torch.zeros_like(indices, dtype=torch.bool)
    for step in range(max_count):
        correlations = residual @ atoms.T
        best, indices[:, step] = (correlations if positive else correlations.abs_()).max(1)
        is_kept[:, step], atom = best > min_correlation, atoms[indices[:, step], None]
        orthogonal = atom - atom @ basis[:, :step].mT @ basis[:, :step]
        basis[:, step] = functional.normalize(orthogonal[:, 0], dim=1) * is_kept[:, step, None]
        residual -= (residual * basis[:, step]).sum(1, keepdim=True) * basis[:, step]

    support = atoms[indices].double()
    gram, correlations = support @ support.mT, support @ signals[..., None].double()
    while True:
        masked = gram * (is_kept[..., None] & is_kept[:, None])
        masked.diagonal(0, 1, 2).add_(RELATIVE_RIDGE)
        values = torch.linalg.solve(masked, correlations * is_kept[..., None])[..., 0]
        if not (positive and (values < 0).any()):
            codes = signals.new_zeros(len(signals), len(atoms))
            rows = torch.arange(len(codes), device=codes.device)[:, None]
            return codes.index_put_((rows, indices), values.to(codes), accumulate=True)
        is_kept &= values > 0
