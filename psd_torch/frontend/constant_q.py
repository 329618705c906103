"""The constant-Q transform, with each octave filtered at its lowest sufficient sample rate."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional

from psd_torch.frontend.polyphase import BLOCK, PASSBAND, Decimator, StridedFilters
from psd_torch.runtime.allocator import reuse_freed_memory
from psd_torch.runtime.checks import InputError, check_integer, check_positive, require_setting
from psd_torch.runtime.dispatch import dispatch_to_kernels
from psd_torch.runtime.integer_math import round_up
from psd_torch.runtime.precision import use_full_precision
from psd_torch.settings.frontend import ConstantQSettings

MAX_FILTER_LENGTH = 2**19  # samples; 24 s at 22050 Hz
SKIRT_WIDTHS = 4  # a Hann filter of n samples has a half-bandwidth of 4/n cycles per sample


class _Octave(nn.Module):
    """The filters of `bins`, at 1/`decimation` of the sample rate."""

    def __init__(
        self, bins: range, decimation: int, factor: int, hop: int, max_length: int
    ) -> None:
        super().__init__()
        self.bins, self.decimation = bins, decimation
        self.decimator = Decimator(factor) if factor > 1 else nn.Identity()
        rows = math.ceil((max_length // 2 + 1) / hop)
        self.filters = StridedFilters(2 * len(bins), hop // decimation, rows, rows)


class ConstantQ(nn.Module):
    """|X[k, t]| = √Nₖ · |Σₙ hₖ[n] x[t·hop + n]|, with nnAudio's Hann filters hₖ of Nₖ samples.

    It equals nnAudio's `CQT1992v2(pad_mode="constant")` within 1%.

    Args:
        sample_rate: the sample rate of the waveform, in Hz.
        hop_length: samples from one frame to the next.
        n_bins: the number of filters.
        bins_per_octave: the number of filters per octave.
        fmin: the centre frequency of the lowest filter, in Hz.
        frame_length: shortens longer filters to this many samples, as separate frames would.
        design: if false, leave the filters empty for `load_state_dict`, and do not import nnAudio.

    Example:
        >>> ConstantQ()(torch.randn(22050)).shape
        torch.Size([96, 44])
    """

    def __init__(
        self,
        sample_rate: int = ConstantQSettings.sample_rate,
        hop_length: int = ConstantQSettings.hop_length,
        n_bins: int = ConstantQSettings.n_bins,
        bins_per_octave: int = ConstantQSettings.bins_per_octave,
        fmin: float = ConstantQSettings.fmin,
        frame_length: int | None = None,
        *,
        design: bool = True,
    ) -> None:
        super().__init__()
        reuse_freed_memory()
        check_integer(1, 768_000, sample_rate=sample_rate)
        check_integer(1, 2**16, hop_length=hop_length)
        check_integer(1, 2048, n_bins=n_bins, bins_per_octave=bins_per_octave)
        check_positive(fmin=fmin)
        if frame_length is not None:
            check_integer(16, frame_length=frame_length)
        require_setting(
            math.log2(fmin) + (n_bins - 1) / bins_per_octave < math.log2(sample_rate / 2),
            "n_bins",
            f"of {n_bins} from {fmin} Hz exceeds the Nyquist frequency, {sample_rate / 2:g} Hz",
        )
        self.sample_rate, self.hop_length, self.n_bins = sample_rate, hop_length, n_bins
        self.frequencies = [fmin * 2 ** (k / bins_per_octave) for k in range(n_bins)]
        quality = 1 / (2 ** (1 / bins_per_octave) - 1)
        self.lengths = [
            min(
                math.ceil(quality * sample_rate / frequency_hz),
                frame_length or MAX_FILTER_LENGTH + 1,
            )
            for frequency_hz in self.frequencies
        ]
        require_setting(
            self.lengths[0] <= MAX_FILTER_LENGTH,
            "fmin",
            f"of {fmin} Hz is too low for bins_per_octave={bins_per_octave}: "
            f"the filter length would exceed {MAX_FILTER_LENGTH} samples",
        )

        self.octave_list = self._plan_octaves(bins_per_octave)
        self.octaves = nn.ModuleList(self.octave_list)
        lowest_octave = self.octave_list[-1]
        self._unit = math.lcm(hop_length, BLOCK * lowest_octave.decimation)
        # The low-pass filters ring beyond the ends of the signal, so the margin keeps that output.
        self.margin = math.ceil(2 * BLOCK * lowest_octave.decimation / hop_length) * hop_length
        self.context = self.lengths[0] // 2 + 1 + self.margin
        if design:
            self._design_filters()

    def get_padded_length(self, samples: int) -> int:
        """Return the length with `margin` samples before and at least as many after.

        The result is a whole number of rows for every filter.
        """
        return round_up(samples + 2 * self.margin, self._unit) + self._unit

    def _plan_octaves(self, bins_per_octave: int) -> list[_Octave]:
        octaves, decimation = [], 1
        for stop in range(self.n_bins, 0, -bins_per_octave):
            bins = range(max(stop - bins_per_octave, 0), stop)
            top_bin = bins[-1]
            edge = (
                self.frequencies[top_bin] / self.sample_rate + SKIRT_WIDTHS / self.lengths[top_bin]
            )
            factors = range(2, int(PASSBAND / edge / decimation) + 1)
            factor = max((f for f in factors if self.hop_length % (f * decimation) == 0), default=1)
            decimation *= factor
            octaves.append(
                _Octave(bins, decimation, factor, self.hop_length, self.lengths[bins[0]])
            )
        return octaves

    def _design_filters(self) -> None:
        from nnAudio.utils import create_cqt_kernels

        for octave in self.octave_list:
            weight = octave.filters.weight
            radius = weight.shape[1] // 2 * octave.decimation
            for row, k in enumerate(octave.bins):
                frequency_hz, length = self.frequencies[k], self.lengths[k]
                cycles = (
                    (length - 0.5) * frequency_hz / self.sample_rate
                )  # nnAudio rounds the length up
                kernels, width, _, _ = create_cqt_kernels(
                    cycles, self.sample_rate, frequency_hz, n_bins=1
                )
                kernel = functional.pad(torch.from_numpy(kernels[0]), [radius - width // 2] * 2)
                kernel = kernel[:: octave.decimation] * octave.decimation * math.sqrt(length)
                weight[row], weight[row + len(octave.bins)] = kernel.real, kernel.imag

    def extra_repr(self) -> str:
        return f"sample_rate={self.sample_rate}, hop_length={self.hop_length}, n_bins={self.n_bins}"

    def forward(self, waveform: Tensor) -> Tensor:
        """Map a `waveform` (..., samples) to |X| (..., n_bins, samples // hop_length + 1).

        The computation has the dtype of the filters, and the result that of the waveform.
        """
        if not waveform.is_floating_point():
            raise InputError(f"waveform must hold floats from -1 to 1, not {waveform.dtype}")
        batch = torch.atleast_2d(waveform).flatten(0, -2).to(self.octave_list[0].filters.weight)
        frames = compute_constant_q(self, batch).to(waveform.dtype)
        return frames.mT.reshape(*waveform.shape[:-1], self.n_bins, frames.shape[1])


@dispatch_to_kernels(cpu="constant_q_numba")
def compute_constant_q(transform: ConstantQ, waveforms: Tensor) -> Tensor:
    """Filter the octaves one by one: (batch, samples) -> (batch, frames, bins)."""
    sample_count, margin, hop = waveforms.shape[1], transform.margin, transform.hop_length
    signal = functional.pad(
        waveforms, (margin, transform.get_padded_length(sample_count) - sample_count - margin)
    )
    powers = []
    with use_full_precision(waveforms.device):
        for octave in transform.octave_list:
            signal = octave.decimator(signal)
            filtered = octave.filters(signal).narrow(1, margin // hop, sample_count // hop + 1)
            real, imaginary = filtered.chunk(2, dim=-1)
            powers.append(torch.addcmul(real * real, imaginary, imaginary))
    # The floor keeps the gradient finite in silence; the subtraction keeps silence at zero.
    return torch.cat(powers[::-1], dim=-1).clamp_min(2.0**-100).sqrt() - 2.0**-50
