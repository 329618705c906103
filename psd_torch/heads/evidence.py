"""Decompose a class's margin into the evidence of each feature."""

import torch
from torch import Tensor

from psd_torch.heads.base import Head
from psd_torch.heads.ridge import Ridge, compute_row_norms


def compute_feature_evidence(head: Head, features: Tensor, class_index: int) -> Tensor:
    """Return what each of `features` (windows, dim) adds to a margin, relative to its being zero.

    That is the feature times the margin's gradient at half the features, whose sum is exact for a
    linear or a quadratic head. A ridge's own gradient vanishes where tanh saturates, and its
    normalisation cancels the evidence of a clear example. So its evidence is W·(u − u₀), where u₀
    is the u of zero features, divided by the window's norm and not by its own.
    """
    if isinstance(head, Ridge):
        actual, baseline = (features - head.mean) / head.deviation, -head.mean / head.deviation
        if head.bounded:
            actual, baseline = actual.tanh(), baseline.tanh()
        norms = compute_row_norms(actual, head.network_mask)
        return head.weight[class_index] * (actual - baseline) / norms
    with torch.enable_grad():
        midpoint = (features / 2).requires_grad_()
        margins = head.compute_margins((midpoint - head.mean) / head.deviation)
        return features * torch.autograd.grad(margins[:, class_index].sum(), midpoint)[0]
