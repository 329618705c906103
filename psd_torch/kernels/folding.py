"""Folding of a branch's centring, whitening and encoder into one or two matrices."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from psd_torch.frontend.bands import Bands
from psd_torch.frontend.whitening import Whitening
from psd_torch.model.branch import Branch, SecondLayer
from psd_torch.runtime.tracing import is_unmodified
from psd_torch.sparse.coder import PredictiveCoder
from psd_torch.sparse.encoder import ShrinkageEncoder


class FoldedBranch(NamedTuple):
    """y = x·projection + shift,  z = h_threshold(y·weight / √(mean(y²) + normalise) + bias).

    If `projection` is None, y is the patch x. If `normalise` is None, the division is omitted.
    Every tensor has a leading dictionary axis.
    """

    projection: Tensor | None  # (dim, keep)
    shift: Tensor | None  # (keep,)
    normalise: float | None
    weight: Tensor  # (keep or dim, atoms)
    bias: Tensor  # (atoms,)
    threshold: Tensor  # (atoms,)

    @property
    def multiplication_count(self) -> int:
        """The number of multiplications per patch."""
        projection_count = 0 if self.projection is None else self.projection[0].numel()
        return projection_count + self.weight[0].numel()


def can_fold(branch: Branch) -> bool:
    return bool(get_foldable_parameters(branch))


def get_shrinkage_encoder(branch: Branch) -> ShrinkageEncoder | None:
    """Return the encoder if the modules are unmodified, and the codes come from one shrinkage."""
    # `_modules` bypasses nn.Module.__getattr__, which costs more than encoding a short clip.
    modules: Any = branch._modules
    encoder, whitening = modules["coder"]._modules.get("encoder"), modules.get("whitening")
    is_supported = (
        is_unmodified(encoder, ShrinkageEncoder)
        and is_unmodified(branch, Branch, SecondLayer)
        and is_unmodified(modules["bands"], Bands)
        and is_unmodified(modules["coder"], PredictiveCoder)
        and (whitening is None or is_unmodified(whitening, Whitening))
    )
    return encoder if is_supported else None


def get_foldable_parameters(branch: Branch) -> list[Any]:
    """Return the parameters that `fold_branch` reads, or [] if `branch` cannot be folded.

    The codes must come from `get_shrinkage_encoder`, be rectified, and need no gradient.
    """
    encoder, whitening = get_shrinkage_encoder(branch), branch._modules.get("whitening")
    if encoder is None:
        return []
    parameters: list[Any] = [*encoder._parameters.values()]
    if whitening is not None:
        parameters += whitening._parameters.values()
    needs_gradient = torch.is_grad_enabled() and any(
        parameter.requires_grad for parameter in parameters
    )
    return [] if needs_gradient or branch.settings.pooling.rectify == "none" else parameters


@torch.no_grad()
def fold_branch(branch: Branch) -> FoldedBranch:
    """Fold the centring, whitening and encoder of `branch` into a `FoldedBranch`.

    The whitening matrix is merged into the encoder weight if there is no normalisation between
    them and merging does not increase the multiplication count.
    """
    encoder, whitening, apply_centring = (
        _get_encoder(branch),
        branch.whitening,
        branch.bands.centre_patches,
    )
    weight, bias, threshold = encoder.weight.detach(), encoder.bias.detach(), encoder.threshold
    if whitening is None:
        return FoldedBranch(None, None, None, apply_centring(weight).mT, bias, threshold)
    projection, shift = apply_centring(whitening.weight.detach()).mT, whitening.bias.detach()
    (dim, component_count), atom_count = projection.shape[1:], weight.shape[1]
    if whitening.normalise is not None or component_count * (dim + atom_count) < dim * atom_count:
        return FoldedBranch(
            projection, shift[:, 0], whitening.normalise, weight.mT, bias, threshold
        )
    # In float64, so that neither autocast nor TF32 rounds it.
    merged = (torch.cat([shift, projection], 1).double() @ weight.mT.double()).float()
    return FoldedBranch(None, None, None, merged[:, 1:], bias + merged[:, 0], threshold)


def build_zone_table(branch: Branch) -> list[tuple[int, int, int]]:
    """Return (first bin, band stride in bins, band count) for each pooling zone."""
    step = branch.bands.step
    return [(zone.start * step, zone.step * step, len(zone)) for zone in branch.pooling.zones]


def _get_encoder(branch: Branch) -> ShrinkageEncoder:
    encoder = branch.coder.encoder
    assert isinstance(encoder, ShrinkageEncoder)
    return encoder
