"""Migration of format version 1 settings, from model files and interrupted runs.

Version 1 omitted values that equalled their defaults. These tables contain those defaults and, for
each setting added since, the value that reproduces version 1. They must not track new defaults.
"""

from collections.abc import Mapping
from typing import Any

_FRONTEND_DEFAULTS = {"sample_rate": 22050, "relative_floor": 0.01, "level_frames": 97}
_STFT_DEFAULTS = _FRONTEND_DEFAULTS | {"hop_length": 512, "n_fft": 1024}
_CODER_DEFAULTS = {"sparsity": 0.3, "codes": "encoder", "max_iterations": 200, "tolerance": 0.1}
_CODER_DEFAULTS |= {"target_l0": None}

DEFAULTS_BY_KIND: dict[str, dict[str, Any]] = {
    "constant_q": _FRONTEND_DEFAULTS
    | {
        "hop_length": 512,
        "n_bins": 96,
        "bins_per_octave": 24,
        "fmin": 65.406,
        "frame_length": None,
    },
    "mel": _STFT_DEFAULTS | {"n_bins": 128},
    "mfcc": _STFT_DEFAULTS | {"n_mels": 128, "n_bins": 20},
    "timbral": _STFT_DEFAULTS,
    "waveform": _FRONTEND_DEFAULTS | {"sample_rate": 8000},
    "psd": _CODER_DEFAULTS | {"atoms": 128, "encoder_steps": 1, "encoder": None},
    "sisc": _CODER_DEFAULTS
    | {"atoms": 64, "length": 8, "bound": 1.0, "excerpt": 64, "solver": "fista", "update": "dual"},
    "none": {},
    "svm": {"C": None, "vote": "majority"},
    "libsvm": {"C": None, "vote": "majority"},
    "gda": {"shrinkage": None, "vote": "product"},
    "multiexp": {"smoothing": None, "vote": "product"},
}
DEFAULTS_BY_SECTION: dict[str, dict[str, Any]] = {
    "contrast": {"bins": 5, "frames": 9, "floor": 0.5, "floor_frames": 33, "epsilon": 0.002},
    "bands": {"width": None, "step": None, "frames": 1, "stride": 1, "merge": 1}
    | {"centre": None, "shared": False},
    "whitening": {"strength": 1.0, "normalise": None},
    "pooling": {"rectify": "abs", "statistics": ["mean"], "power": 1.0, "zones": None}
    | {"pitch_classes": False},
    "pooled": {"merge": 2, "n_bins": 32},
    "window": {"skip_silence": False, "dwell": None},
}
BRANCH_DEFAULTS = {"frontend": None, "source": None, "pooled": None}
# Version 1 iterated until every signal in the batch met the tolerance. The solver now stops per
# signal, and dividing the tolerance by this factor best reproduces the version 1 codes.
TOLERANCE_DIVISOR = 30


def upgrade_settings(stored: Mapping[str, Any]) -> dict[str, Any]:
    """Return version 1 model or run settings with the omitted and later values filled in."""
    upgraded: dict[str, Any] = {"experiment": None} | _fill_defaults(stored)
    upgraded["branches"] = {
        name: branch and BRANCH_DEFAULTS | _fill_defaults(branch)
        for name, branch in stored["branches"].items()
    }
    for branch in filter(None, upgraded["branches"].values()):
        if branch["coder"]["kind"] == "psd" and branch["coder"]["codes"] == "exact":
            branch["coder"]["tolerance"] /= TOLERANCE_DIVISOR
    if stored["classifier"]["kind"] == "tagger":
        upgraded["classifier"] = {"kind": "svm", "C": stored["classifier"]["C"], "vote": "mean"}
    return upgraded


def _fill_defaults(sections: Mapping[str, Any]) -> dict[str, Any]:
    filled = dict(sections)
    for name, section in sections.items():
        if isinstance(section, Mapping) and name != "branches":
            defaults = DEFAULTS_BY_KIND.get(section.get("kind", "")) or DEFAULTS_BY_SECTION.get(
                name, {}
            )
            filled[name] = defaults | _fill_defaults(section)
    return filled
