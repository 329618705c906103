"""Branch settings: patch extraction, whitening, sparse coding and pooling of a spectrogram."""

from dataclasses import dataclass
from typing import Any, Literal

from psd_torch.runtime.checks import require_setting
from psd_torch.settings.frontend import ConstantQSettings, FrontendSettings, PretrainedSettings

SEMITONES_PER_OCTAVE = 12


@dataclass(frozen=True)
class BandsSettings:
    width: int | None = None  # in bins; null uses the whole frame
    step: int | None = None  # band stride in bins; null uses the width
    frames: int = 1  # patch length; above 1, patches are time-frequency patches
    stride: int = 1  # patch stride in frames
    merge: int = 1  # average-pooling factor over time, applied before patch extraction
    # The mean subtracted from each patch: overall, per bin (over time) or per frame.
    centre: Literal["patch", "time", "frequency"] | None = None
    shared: bool = False  # whether all bands share one whitening transform and one dictionary


@dataclass(frozen=True)
class WhiteningSettings:
    keep: int  # number of principal components
    strength: float = 1.0  # 1 equalises the component variances; 0 only projects
    normalise: float | None = None  # ε; if set, divide each whitened patch by √(mean square + ε)


@dataclass(frozen=True)
class NoCoderSettings:
    kind: str = "none"


@dataclass(frozen=True)
class SparseCoderSettings:
    kind: str
    atoms: int = 128  # per dictionary
    sparsity: float = 0.3  # λ
    target_l0: float | None = None  # if set, training chooses λ for this mean count of non-zeros
    codes: Literal["encoder", "exact"] = "encoder"  # exact runs the solver
    max_iterations: int = 200  # solver iteration limit for exact codes
    tolerance: float = 0.1  # solver tolerance, as a fraction of sparsity


@dataclass(frozen=True)
class PSDSettings(SparseCoderSettings):
    kind: str = "psd"
    sparsity: float = 1.0  # the sparsest within a point of the best accuracy for octaves
    encoder_steps: int = 1  # above 1, the encoder is LISTA
    encoder: dict[str, Any] | None = None  # the `_target_` and the arguments of another encoder


@dataclass(frozen=True)
class SISCSettings(SparseCoderSettings):
    kind: str = "sisc"
    sparsity: float = 3.0  # half the paper's β
    length: int = 8  # basis length in frames, the paper's q
    bound: float = 1.0  # upper bound on a basis's squared norm, the paper's c
    excerpt: int = 64  # frames per training example
    # auto uses descent for training on a CPU, and otherwise fista, which is more reproducible.
    solver: Literal["auto", "fista", "descent", "feature_sign"] = "auto"
    update: Literal["gradient", "dual"] = "gradient"  # basis update; the paper uses dual


CoderSettings = PSDSettings | SISCSettings | NoCoderSettings


@dataclass(frozen=True)
class PoolingSettings:
    rectify: Literal["abs", "split", "none"] = "abs"  # split pools each sign separately
    statistics: tuple[Literal["mean", "std", "max", "trend"], ...] = ("mean",)
    power: float = 1.0  # exponent applied to the statistics
    zones: int | None = None  # frequency zones to pool shared bands in; null pools per band
    pitch_classes: bool = False  # whether to pool together bands that are whole octaves apart


@dataclass(frozen=True)
class PooledCodesSettings:
    """Settings that turn first-layer codes into the input of a second layer."""

    merge: int = 2  # first-layer steps averaged per frame
    n_bins: int = 32  # number of principal components


@dataclass(frozen=True)
class BranchSettings:
    """Settings of one branch.

    A first-layer branch has a `frontend`. A second-layer branch encodes the `pooled` codes of the
    branch named by `source`.
    """

    coder: CoderSettings
    frontend: FrontendSettings | None = None
    source: str | None = None
    pooled: PooledCodesSettings | None = None
    bands: BandsSettings = BandsSettings()
    whitening: WhiteningSettings | None = None
    pooling: PoolingSettings = PoolingSettings()

    def __post_init__(self) -> None:
        is_second_layer = self.source is not None
        require_setting(
            is_second_layer != bool(self.frontend),
            "frontend",
            "or source must be set, but not both",
        )
        require_setting(
            is_second_layer == bool(self.pooled),
            "pooled",
            "must be set if and only if source is set",
        )
        require_setting(
            self.bands.shared or self.pooling.zones is None,
            "pooling.zones",
            "needs bands.shared=true: separate dictionaries have no atoms in common",
        )
        if "trend" in self.pooling.statistics:
            pooling = self.pooling
            require_setting(
                "std" not in pooling.statistics
                and pooling.rectify != "none"
                and not pooling.pitch_classes,
                "pooling.statistics",
                "cannot combine trend with std, rectify=none or pitch_classes",
            )
        if self.pooling.pitch_classes:
            self._check_pitch_classes()

    @property
    def is_pretrained(self) -> bool:
        return isinstance(self.frontend, PretrainedSettings)

    def _check_pitch_classes(self) -> None:
        name, frontend = "pooling.pitch_classes", self.frontend
        require_setting(self.bands.shared, name, "needs bands.shared=true")
        require_setting(self.pooling.zones is None, name, "needs pooling.zones=null")
        require_setting(
            isinstance(frontend, ConstantQSettings)
            and frontend.bins_per_octave
            == SEMITONES_PER_OCTAVE * (self.bands.step or self.bands.width or 0),
            name,
            "needs frontend=constant_q, and a bands.step of one semitone (bins_per_octave / 12)",
        )
