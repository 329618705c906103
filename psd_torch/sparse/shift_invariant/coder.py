"""Shift-invariant coding as a pipeline stage."""

from torch import Tensor
from torch.nn import functional

from psd_torch.runtime.checks import check_integer, check_positive, require_setting
from psd_torch.settings.branch import SISCSettings
from psd_torch.sparse.coder import SparseCoder
from psd_torch.sparse.encoder import ShrinkageEncoder
from psd_torch.sparse.lasso import LassoSolver
from psd_torch.sparse.shift_invariant.convolution import correlate
from psd_torch.sparse.shift_invariant.descent import ConvolutionalDescent
from psd_torch.sparse.shift_invariant.dictionary import ConvolutionalDictionary
from psd_torch.sparse.shift_invariant.feature_sign import FeatureSign
from psd_torch.sparse.shift_invariant.fista import ConvolutionalFISTA

SOLVERS: dict[str, type[LassoSolver]] = {
    "fista": ConvolutionalFISTA,
    "descent": ConvolutionalDescent,
    "feature_sign": FeatureSign,
}
MAX_UNKNOWNS = 8192  # atoms × length: the order of the matrix that the basis update factorises
EXACT_CONTEXT = 8  # in basis lengths; an exact code hardly depends on more distant frames


class ConvolutionalEncoder(ShrinkageEncoder):
    """s = h_θ(W ⋆ x + b): (1, n, T, channels) -> (1, n, T − length + 1, atoms)."""

    def __init__(self, channels: int, atoms: int, length: int) -> None:
        super().__init__(length * channels, atoms)
        self.length = length

    def drive(self, signals: Tensor) -> Tensor:
        filters = self.weight[0].unflatten(1, (self.length, -1))
        return correlate(signals[0], filters, self.bias[0]).flatten(0, 1)[None]

    def forward(self, signals: Tensor) -> Tensor:
        return self.activate(signals).unflatten(
            1, (signals.shape[1], signals.shape[2] - self.length + 1)
        )


class ShiftInvariantCoder(SparseCoder):
    """Bases of `length` frames and all channels, with ‖a‖² ≤ `bound`, that shift in time."""

    settings: SISCSettings
    dictionary: ConvolutionalDictionary

    def __init__(self, bands: int, dim: int, settings: SISCSettings) -> None:
        require_setting(
            bands == 1, "kind", "sisc has bases that span all bins; set bands.width=null"
        )
        length = settings.length
        check_integer(length=length)
        check_integer(2 * length, 2**16, excerpt=settings.excerpt)
        require_setting(
            settings.atoms * length <= MAX_UNKNOWNS,
            "atoms",
            f"× length must be at most {MAX_UNKNOWNS}, not {settings.atoms} × {length}",
        )
        check_positive(bound=settings.bound)
        super().__init__(ConvolutionalDictionary(dim, settings.atoms, length), settings)
        self.dictionary.atoms.data *= settings.bound**0.5
        if settings.codes == "encoder":
            self.encoder = ConvolutionalEncoder(dim, settings.atoms, length)
        self.excerpt = settings.excerpt
        self.context = length * (EXACT_CONTEXT if self.encoder is None else 1)

    @property
    def bases(self) -> Tensor:
        """(atoms, length, channels), a view of the dictionary."""
        return self.dictionary.bases

    def build_solver(self, max_iterations: int, tolerance: float) -> LassoSolver:
        default_name = "descent" if self.dictionary.atoms.is_cpu else "fista"
        return self._get_solver_class(default_name)(
            self.settings.sparsity, max_iterations, tolerance
        )

    def _get_solver_class(self, default_name: str) -> type[LassoSolver]:
        return SOLVERS[default_name if self.settings.solver == "auto" else self.settings.solver]

    def forward(self, signals: Tensor) -> Tensor:
        signals = functional.pad(signals, (0, 0, 0, self.settings.length - 1))
        if self.encoder is not None:
            return self.encoder(signals)
        settings = self.settings.sparsity, self.settings.max_iterations, self.settings.tolerance
        return self._get_solver_class("fista")(*settings)(signals, self.dictionary)
