"""Detection of recordings whose energy lies outside a model's frequency band."""

import functools
import math
from typing import NamedTuple

import numpy as np
import torch

from psd_torch.audio.mono import Samples

MIN_IN_BAND_FRACTION = 0.008  # of the power; with less, the band contains mostly background
FRAME_SECONDS = 0.023
FRAMES_PER_BLOCK = 12  # the loudest of each block, which lasts several seconds
OUTSIDE_BAND = "outside the model's band"
BUNDLED_MODEL_MAX_HZ = 11025  # the upper limit of the bundled model's band


class Band(NamedTuple):
    low: float  # in Hz
    high: float

    def __str__(self) -> str:
        return f"{_format_frequency(self.low)} to {_format_frequency(self.high)}"


def _format_frequency(value: float) -> str:
    return f"{value / 1000:.3g} kHz" if value >= 1000 else f"{value:.0f} Hz"


@functools.lru_cache
def _build_tables(band: Band, rate: int, frame_length: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the window, and weights (3, 2·bins) of the squared real and imaginary parts.

    The weighted sums are the power inside `band`, that outside it, and the latter's first moment.
    """
    frequencies_hz = np.fft.rfftfreq(frame_length, 1 / rate).repeat(2)
    is_outside = (frequencies_hz > band.high) | (frequencies_hz < band.low - rate / frame_length)
    weights = np.stack([~is_outside, is_outside, is_outside * frequencies_hz])
    return np.hanning(frame_length).astype(np.float32), weights


class BandMeter:
    """Accumulates the power of a recording's loudest frames, inside and outside `band`."""

    def __init__(self, band: Band) -> None:
        self.band = band
        self._totals = np.zeros(3)  # one for each row of the weights from `_build_tables`

    def push(self, samples: Samples, rate: int) -> None:
        """Accumulate a block of mono `samples` at the source `rate`, before resampling."""
        frame_length = 2 ** round(math.log2(FRAME_SECONDS * rate))
        if len(samples) < frame_length or (self.band.low == 0 and rate / 2 <= self.band.high):
            return
        frames = samples[: len(samples) // frame_length * frame_length].reshape(-1, frame_length)
        loudest_frames = frames[np.vecdot(frames, frames).argsort()[-FRAMES_PER_BLOCK:]]
        window, weights = _build_tables(self.band, rate, frame_length)
        loudest_frames -= np.einsum("ij->i", loudest_frames)[:, None] / frame_length
        loudest_frames *= window
        # torch's FFT is several times faster than NumPy's. Its real and imaginary parts alternate.
        parts = torch.fft.rfft(torch.from_numpy(loudest_frames)).numpy().view(np.float32)
        self._totals += np.vecdot(weights, np.einsum("ij,ij->j", parts, parts))

    def describe_band_error(self) -> str | None:
        """Return an error message if almost all of the power lies outside the band."""
        in_band_power, out_of_band_power, out_of_band_moment = self._totals.tolist()
        if in_band_power >= MIN_IN_BAND_FRACTION * (in_band_power + out_of_band_power):
            return None
        centroid_hz = out_of_band_moment / out_of_band_power
        suggestion = "model=general"
        if centroid_hz > BUNDLED_MODEL_MAX_HZ:
            suggestion += (
                f" time_expansion={max(math.ceil(2 * centroid_hz / BUNDLED_MODEL_MAX_HZ), 2)}"
            )
        return (
            f"signal energy at {_format_frequency(centroid_hz)} is {OUTSIDE_BAND} of {self.band}; "
            f"set {suggestion}"
        )
