"""Coders: the pipeline stage that maps signals to codes."""

import torch
from torch import Tensor, nn

from psd_torch.runtime.checks import (
    SettingError,
    check_integer,
    check_positive,
    prefix_setting_errors,
    require_setting,
)
from psd_torch.runtime.targets import build_target
from psd_torch.settings.branch import PSDSettings, SparseCoderSettings
from psd_torch.sparse.dictionary import Dictionary
from psd_torch.sparse.encoder import MAX_ENCODER_STEPS, LISTAEncoder, ShrinkageEncoder
from psd_torch.sparse.fista import FISTA
from psd_torch.sparse.lasso import LassoSolver

PROBE_COUNT = 7  # signals for checking a user's encoder


class Coder(nn.Module):
    """The identity and base coder: (bands, batch, steps, dim) -> (bands, batch, steps, width)."""

    context = 0  # steps on each side that a code depends on
    excerpt = 1  # steps in one training example

    def __init__(self, width: int) -> None:
        super().__init__()
        self.width = width

    def forward(self, signals: Tensor) -> Tensor:
        return signals

    def reconstruct(self, codes: Tensor) -> Tensor:
        return codes


class SparseCoder(Coder):
    """A dictionary with its lasso. Codes are approximated by `encoder`, or exact if it is None."""

    def __init__(self, dictionary: Dictionary, settings: SparseCoderSettings) -> None:
        super().__init__(settings.atoms)
        check_positive(sparsity=settings.sparsity)
        check_integer(max_iterations=settings.max_iterations)
        check_positive(tolerance=settings.tolerance, or_zero=True)
        max_l0 = min(dictionary.atoms.shape[1:])
        require_setting(
            settings.target_l0 is None or 0 < settings.target_l0 < max_l0,
            "target_l0",
            f"must be above 0 and below {max_l0}, the most that a code can have, "
            f"not {settings.target_l0}",
        )
        self.settings, self.dictionary = settings, dictionary
        self.encoder: nn.Module | None = None

    def build_solver(self, max_iterations: int, tolerance: float) -> LassoSolver:
        """Return the solver for training. A `tolerance` of 0 runs all `max_iterations`."""
        raise NotImplementedError

    def reconstruct(self, codes: Tensor) -> Tensor:
        return self.dictionary(codes)


class PredictiveCoder(SparseCoder):
    """Predictive Sparse Decomposition: each signal is encoded independently."""

    def __init__(self, bands: int, dim: int, settings: PSDSettings) -> None:
        super().__init__(Dictionary(dim, settings.atoms, bands), settings)
        check_integer(1, MAX_ENCODER_STEPS, encoder_steps=settings.encoder_steps)
        if settings.encoder is not None:
            self.encoder = _build_custom_encoder(bands, dim, settings)
        elif settings.codes == "encoder" and settings.encoder_steps > 1:
            self.encoder = LISTAEncoder(dim, settings.atoms, bands, settings.encoder_steps)
        elif settings.codes == "encoder":
            self.encoder = ShrinkageEncoder(dim, settings.atoms, bands)

    def build_solver(self, max_iterations: int, tolerance: float) -> LassoSolver:
        return FISTA(self.settings.sparsity, max_iterations, tolerance)

    def forward(self, signals: Tensor) -> Tensor:
        if self.encoder is None:
            solver = self.build_solver(self.settings.max_iterations, self.settings.tolerance)
            return solver(signals, self.dictionary.atoms)
        return self.encoder(signals.flatten(1, -2)).reshape(*signals.shape[:-1], self.width)


def _build_custom_encoder(bands: int, dim: int, settings: PSDSettings) -> nn.Module:
    """Build the user's encoder, and check that it maps (bands, n, dim) to (bands, n, atoms)."""
    require_setting(
        settings.codes == "encoder" and settings.encoder_steps == 1,
        "encoder",
        "cannot be combined with codes=exact or encoder_steps",
    )
    with prefix_setting_errors("encoder"):
        sizes = {"dim": dim, "atoms": settings.atoms, "bands": bands}
        encoder = build_target(settings.encoder or {}, nn.Module, **sizes).eval()
    shapes = f"must map ({bands}, n, {dim}) to ({bands}, n, {settings.atoms})"
    try:
        with torch.no_grad():
            shape = encoder(torch.ones(bands, PROBE_COUNT, dim)).shape
    except (RuntimeError, AttributeError) as error:
        raise SettingError("encoder", f"{shapes}, but it fails: {error}") from None
    require_setting(
        shape == (bands, PROBE_COUNT, settings.atoms),
        "encoder",
        f"{shapes}, but for n={PROBE_COUNT} it gives {tuple(shape)}",
    )
    return encoder
