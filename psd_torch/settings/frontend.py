"""Settings of the front ends, which convert a waveform to a spectrogram."""

from dataclasses import dataclass, field
from typing import Any, Literal

Compression = Literal["sqrt", "log", "relative", "none"]


@dataclass(frozen=True)
class ContrastSettings:
    """Local contrast normalisation. `LocalContrastNorm` has the equation."""

    bins: int = 5
    frames: int = 9
    floor: float = 0.5
    floor_frames: int = 33
    epsilon: float = 0.002


@dataclass(frozen=True)
class _BaseFrontendSettings:
    kind: str
    sample_rate: int = 22050
    compression: Compression = "none"
    relative_floor: float = 0.01  # for relative compression; a fraction of the running level
    level_frames: int = 97  # window length of the running level; must be odd
    contrast: ContrastSettings | None = None


@dataclass(frozen=True)
class ConstantQSettings(_BaseFrontendSettings):
    kind: str = "constant_q"
    compression: Compression = "sqrt"
    contrast: ContrastSettings | None = ContrastSettings()
    hop_length: int = 512
    n_bins: int = 96
    bins_per_octave: int = 24
    fmin: float = 65.406  # C2
    frame_length: int | None = None  # 1024 truncates the filters to the paper's frame length


@dataclass(frozen=True)
class _STFTSettings(_BaseFrontendSettings):
    hop_length: int = 512
    n_fft: int = 1024


@dataclass(frozen=True)
class MelSettings(_STFTSettings):
    kind: str = "mel"
    compression: Compression = "log"
    n_bins: int = 128


@dataclass(frozen=True)
class MFCCSettings(_STFTSettings):
    kind: str = "mfcc"
    n_mels: int = 128
    n_bins: int = 20


@dataclass(frozen=True)
class TimbralSettings(_STFTSettings):
    kind: str = "timbral"


@dataclass(frozen=True)
class WaveformSettings(_BaseFrontendSettings):
    kind: str = "waveform"
    sample_rate: int = 8000


@dataclass(frozen=True)
class CustomFrontendSettings(_BaseFrontendSettings):
    """A module of the user's. `others` has its `_target_` and the arguments of its constructor."""

    kind: str = "custom"
    others: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class PretrainedSettings(_BaseFrontendSettings):
    """The hidden states of a frozen network, which runs on consecutive blocks of the audio."""

    kind: str = "pretrained"
    network: str = ""  # a Hugging Face model's name or directory, or an ONNX file
    layer: int = -1  # the index of the hidden state, or of the ONNX output
    revision: str | None = None  # of a model on the hub; a model file stores the commit hash
    checksum: str | None = None  # of the network's files; a model file stores it
    network_sample_rate: int | None = None  # null reads it from the network's files
    block_seconds: float = 5.0
    hop_length: int = 256  # the network's outputs are repeated to this rate


FrontendSettings = (
    ConstantQSettings
    | MelSettings
    | MFCCSettings
    | TimbralSettings
    | WaveformSettings
    | CustomFrontendSettings
    | PretrainedSettings
)
