"""The front end: a transform, compression and contrast normalisation."""

from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from torch import Tensor, nn

from psd_torch.frontend.constant_q import ConstantQ
from psd_torch.frontend.contrast import LocalContrastNorm, compute_running_mean
from psd_torch.frontend.custom import CustomTransform
from psd_torch.frontend.pretrained import PretrainedTransform
from psd_torch.frontend.short_time import MFCC, MelSpectrogram, Timbral
from psd_torch.frontend.waveform import Waveform
from psd_torch.runtime.checks import (
    check_integer,
    check_positive,
    prefix_setting_errors,
    require_setting,
)
from psd_torch.runtime.dispatch import dispatch_to_kernels
from psd_torch.runtime.tracing import is_unmodified
from psd_torch.settings.frontend import (
    ConstantQSettings,
    CustomFrontendSettings,
    FrontendSettings,
    MelSettings,
    MFCCSettings,
    PretrainedSettings,
    TimbralSettings,
)

LOG_FLOOR = 1e-3
TINY = 1e-30  # keeps the gradient of a root finite in silence
POST_TRANSFORM_FIELDS = ("compression", "relative_floor", "level_frames", "contrast")

Transform = ConstantQ | MelSpectrogram | Waveform | CustomTransform | PretrainedTransform
SUBMODULE_TYPES = (MelSpectrogram, ConstantQ, LocalContrastNorm, MFCC, Timbral, Waveform)


def _build_transform(settings: FrontendSettings, design: bool) -> Transform:
    rate = settings.sample_rate
    if isinstance(settings, ConstantQSettings):
        bins = settings.n_bins, settings.bins_per_octave, settings.fmin
        return ConstantQ(rate, settings.hop_length, *bins, settings.frame_length, design=design)
    if isinstance(settings, MelSettings):
        return MelSpectrogram(rate, settings.hop_length, settings.n_fft, settings.n_bins)
    if isinstance(settings, MFCCSettings):
        return MFCC(rate, settings.hop_length, settings.n_fft, settings.n_mels, settings.n_bins)
    if isinstance(settings, TimbralSettings):
        return Timbral(rate, settings.hop_length, settings.n_fft)
    if isinstance(settings, CustomFrontendSettings):
        return CustomTransform(settings)
    if isinstance(settings, PretrainedSettings):
        return PretrainedTransform(settings)
    return Waveform(rate)


class Frontend(nn.Module):
    """Compute the normalised spectrogram that the bands are extracted from.

    `relative` compression is log(1 + x / (relative_floor · level)), with a running level: it keeps
    the spectral envelope, as `log` does, but not the gain.

    Args:
        design: if false, skip the slow filter design and leave the filters to `load_state_dict`.
    """

    def __init__(self, settings: FrontendSettings, design: bool = True) -> None:
        super().__init__()
        check_positive(relative_floor=settings.relative_floor)
        check_integer(1, 4095, level_frames=settings.level_frames)
        require_setting(
            settings.level_frames % 2,
            "level_frames",
            f"must be odd, to give the window a centre, not {settings.level_frames}",
        )
        self.settings = settings
        self.transform = _build_transform(settings, design)
        # The key is equal for front ends that differ only in `POST_TRANSFORM_FIELDS`.
        self.transform_key = tuple(
            value for name, value in asdict(settings).items() if name not in POST_TRANSFORM_FIELDS
        )
        self.contrast: LocalContrastNorm | None = None
        if settings.contrast is not None:
            with prefix_setting_errors("contrast"):
                self.contrast = LocalContrastNorm(**asdict(settings.contrast))
        self.sample_rate, self.hop_length = settings.sample_rate, self.transform.hop_length
        self.bins = self.transform.n_bins
        self.band = 0.0, settings.sample_rate / 2  # in Hz
        if isinstance(settings, ConstantQSettings):
            octaves = settings.n_bins / settings.bins_per_octave
            self.band = settings.fmin, settings.fmin * 2**octaves
        self.block_length = 0  # positive for a pretrained network: the samples it sees at once
        if isinstance(self.transform, PretrainedTransform):
            self.block_length = self.transform.block_length
            self.band = 0.0, min(self.sample_rate, self.transform.network_sample_rate) / 2
        # The context of the normalisation, in frames to each side.
        self.normalisation_context = self.contrast.context if self.contrast else 0
        if settings.compression == "relative":
            self.normalisation_context += settings.level_frames // 2

    def forward(self, waveforms: Tensor, mask: Tensor, **extent: Any) -> Tensor:
        """Map `waveforms` (batch, frames·hop_length) to spectrograms (batch, bins, frames).

        Frames where `mask` (batch, frames) is false are zero, and are excluded from normalisation.
        `extent` is the `lengths` and `starts` of a `PretrainedTransform`.
        """
        if not _has_unmodified_submodules(self):
            return normalise(self, self.transform(waveforms, **extent), mask)
        return run_shared_transforms([self], waveforms, [mask])[0]


def is_unmodified_frontend(frontend: Frontend) -> bool:
    """Return whether `frontend` computes exactly what its settings describe."""
    return is_unmodified(frontend, Frontend) and _has_unmodified_submodules(frontend)


def _has_unmodified_submodules(frontend: Frontend) -> bool:
    return all(
        submodule is None or is_unmodified(submodule, *SUBMODULE_TYPES)
        for submodule in frontend._modules.values()
    )


def run_frontends(
    frontends: Sequence[Frontend], waveforms: Tensor, masks: Sequence[Tensor], **extent: Any
) -> list[Tensor]:
    """Return the output of each front end. Those with one hop must have the same mask.

    The unmodified ones run together, in a kernel where possible.
    """
    shared = [index for index, frontend in enumerate(frontends) if is_unmodified_frontend(frontend)]
    outputs = {}
    if shared:
        spectrograms = run_shared_transforms(
            [frontends[index] for index in shared], waveforms, [masks[index] for index in shared]
        )
        outputs = dict(zip(shared, spectrograms, strict=True))
    for index, (frontend, mask) in enumerate(zip(frontends, masks, strict=True)):
        if index not in outputs:
            outputs[index] = frontend(waveforms, mask, **(extent if frontend.block_length else {}))
    return [outputs[index] for index in range(len(frontends))]


@dispatch_to_kernels(cpu="frontend_numba")
def run_shared_transforms(
    frontends: Sequence[Frontend], waveforms: Tensor, masks: Sequence[Tensor]
) -> list[Tensor]:
    """Run unmodified front ends, and compute each distinct transform once."""
    transformed: dict[object, Tensor] = {}
    spectrograms = []
    for frontend, mask in zip(frontends, masks, strict=True):
        key, transform = frontend.transform_key, frontend.transform
        if key not in transformed:
            transformed[key] = transform(waveforms)
        spectrograms.append(normalise(frontend, transformed[key], mask))
    return spectrograms


def normalise(frontend: Frontend, transformed: Tensor, mask: Tensor) -> Tensor:
    """Compress and normalise: (batch, bins, frames or more) -> (batch, bins, frames)."""
    spectrogram = transformed[..., : mask.shape[1]]
    if frontend.settings.compression == "sqrt":
        spectrogram = spectrogram.clamp_min(TINY).sqrt()
    elif frontend.settings.compression == "log":
        spectrogram = (spectrogram + LOG_FLOOR).log()
    elif frontend.settings.compression == "relative":
        valid = mask[..., None].to(spectrogram)
        level = compute_running_mean(spectrogram.mT, valid, frontend.settings.level_frames).mT
        floor = frontend.settings.relative_floor * level.clamp_min(LOG_FLOOR)
        spectrogram = (spectrogram / floor + 1).log()
    if frontend.contrast is None:
        return spectrogram * mask[:, None]
    return frontend.contrast(spectrogram, mask)
