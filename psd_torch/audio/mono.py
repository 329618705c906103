"""Downmixing of channels of any sample type to mono float32, with repair of signal defects.

Three barely audible defects would corrupt the features: phase cancellation between channels, a DC
offset, and outlier samples. Audio without them passes unchanged. Every decision depends only on a
sample's position in the signal, so the result is independent of the block sizes.
"""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

Samples = NDArray[np.float32]

INITIAL_BUFFER_SECONDS = 0.1  # so that a defect is repaired from the first sample

PROBE_RATE = 700  # approximate channel comparisons per second
CANCELLATION_THRESHOLD = 0.03  # the fraction of the channels' power that remains in their mean
MIN_CANCELLATION_EVIDENCE = 120  # probes × log(1 / fraction); deeper cancellation needs fewer

MAX_NORMAL_AMPLITUDE = 2.0  # floats may exceed full scale, or hold integer values
MAX_AMPLITUDE = 2.0**32
OUTLIER_RATIO = 20  # relative to the neighbouring samples
OUTLIER_RADIUS = 4

MIN_DC_OFFSET = 0.004
DC_OFFSET_CELLS = 5  # each lasts `INITIAL_BUFFER_SECONDS`

EMPTY_SAMPLES = np.zeros(0, np.float32)


class Downmixer:
    """Blocks (channels, samples) of integers or floats -> blocks (samples,) with full scale at 1.

    It buffers the first `INITIAL_BUFFER_SECONDS`, and after that at most `OUTLIER_RADIUS` samples.
    """

    def __init__(self, sample_rate: int) -> None:
        self._initial_samples = max(round(INITIAL_BUFFER_SECONDS * sample_rate), 1)
        self._initial_blocks: list[np.ndarray] | None = []
        self._mixer = _ChannelMixer(max(sample_rate // PROBE_RATE, 1), self._initial_samples)
        self._outlier_filter = _OutlierFilter()
        self._offset_filter = _DCOffsetFilter(self._initial_samples)

    def push(self, block: np.ndarray, last: bool = False) -> Samples:
        """Return the samples that are ready. With `last`, flush all buffered samples."""
        if self._initial_blocks is not None:
            buffered_samples = sum(part.shape[1] for part in self._initial_blocks)
            if (
                buffered_samples + block.shape[1] < self._initial_samples + OUTLIER_RADIUS
                and not last
            ):
                self._initial_blocks.append(block.copy())
                return EMPTY_SAMPLES
            parts = [part for part in (*self._initial_blocks, block) if part.size]
            self._initial_blocks = None
            block = _concatenate_blocks(parts) if parts else block
        with np.errstate(over="ignore", invalid="ignore"):
            mono = self._mixer.push(block)
            if block.dtype.kind == "f":
                mono = self._outlier_filter.push(mono, last)
        return self._offset_filter.push(mono)


def may_need_repair(clips: Tensor, sample_rate: int) -> Tensor:
    """Return a (batch,) mask that is true for every clip that `Downmixer` might change.

    It is computed on the device of the mono `clips` (batch, samples).
    """
    cell_length = min(max(round(INITIAL_BUFFER_SECONDS * sample_rate), 1), clips.shape[1])
    cells = clips.unfold(1, cell_length, cell_length)
    means, norms = cells.mean(2).abs(), torch.linalg.vector_norm(cells, dim=2)
    has_offset = (means > MIN_DC_OFFSET / 2) & (norms < 1.5 * cell_length**0.5 * means)
    is_in_range = (clips.amin(1) >= -MAX_NORMAL_AMPLITUDE) & (clips.amax(1) <= MAX_NORMAL_AMPLITUDE)
    return has_offset.any(1) | ~is_in_range


def _concatenate_blocks(blocks: list[np.ndarray]) -> np.ndarray:
    if len({(block.dtype, len(block)) for block in blocks}) > 1:
        blocks = [average_channels(block)[None] for block in blocks]
    return blocks[0] if len(blocks) == 1 else np.concatenate(blocks, 1)


def average_channels(samples: np.ndarray) -> Samples:
    """Average integer or float (channels, samples) to a new (samples,), with full scale at 1."""
    if len(samples) == 2 and samples.dtype.itemsize <= 2:  # converting them interleaved is faster
        total = np.add(*samples.astype(np.float32))
    else:
        total = samples[0].astype(np.float32)
        for channel in samples[1:]:
            np.add(total, channel, out=total, casting="unsafe")
    scale = 1 / len(samples)
    if samples.dtype.kind != "f":
        full_scale = 2.0 ** (8 * samples.dtype.itemsize - 1)
        if samples.dtype.kind == "u":
            total -= full_scale * len(samples)
        scale /= full_scale
    if scale != 1:
        total *= scale
    return total


class _ChannelMixer:
    """Averages the channels, inverting the second while cumulative power shows cancellation."""

    def __init__(self, stride: int, initial_samples: int) -> None:
        self._stride = stride
        self._initial_probes = len(range(0, initial_samples, self._stride))
        self._position = 0
        self._totals = np.zeros(3)  # sums of mix power, channel power and its square
        self._inverting = False

    def push(self, block: np.ndarray) -> Samples:
        mean = average_channels(block)
        at_start, first_probe = self._position == 0, -self._position % self._stride
        self._position += len(mean)
        if len(block) == 1:
            return mean
        probes = average_channels(block[:, first_probe :: self._stride].reshape(1, -1)).astype(
            float
        )
        probes = probes.reshape(len(block), -1)
        power = np.square(probes).mean(0)
        terms = np.array([np.square(probes.mean(0)), power, np.square(power)])
        terms[:, ~(power < MAX_AMPLITUDE**2)] = 0
        totals = np.concatenate([self._totals[:, None], terms], 1).cumsum(1)
        self._totals = totals[:, -1]

        mix_power, channel_power, squares = totals
        inverting = mix_power < CANCELLATION_THRESHOLD * channel_power
        if inverting.any():
            # The effective sample size: a few loud probes are weak evidence after many quiet ones.
            effective_probes = channel_power**2 / squares
            inverting &= (
                -effective_probes * np.log(mix_power / channel_power + 1e-12)
                > MIN_CANCELLATION_EVIDENCE
            )
        if at_start:
            initial = inverting[: self._initial_probes + 1]
            initial[:] = initial[-1]
        inverting[0] = self._inverting  # for the samples before this block's first probe
        self._inverting = bool(inverting[-1])
        if inverting.any():
            mask = inverting.repeat(self._stride)[self._stride - first_probe :][: len(mean)]
            mean[mask] -= average_channels(block[1:2])[mask] * (2 / len(block))
        return mean


class _OutlierFilter:
    """Interpolates isolated samples far beyond full scale, and zeroes non-finite ones."""

    def __init__(self) -> None:
        self._history = np.zeros(OUTLIER_RADIUS, np.float32)
        self._pending = EMPTY_SAMPLES

    def push(self, samples: Samples, last: bool) -> Samples:
        if len(self._pending):
            samples, self._pending = np.concatenate([self._pending, samples]), EMPTY_SAMPLES
        history = self._history
        if (
            samples.min(initial=0) >= -MAX_NORMAL_AMPLITUDE
            and samples.max(initial=0) <= MAX_NORMAL_AMPLITUDE
        ):
            self._history = np.concatenate([history, samples[-OUTLIER_RADIUS:]])[-OUTLIER_RADIUS:]
            return samples

        np.nan_to_num(samples, copy=False, posinf=0, neginf=0)
        padded = np.concatenate([history, samples, np.zeros(OUTLIER_RADIUS, np.float32)])
        magnitudes = np.abs(padded)
        candidates = np.flatnonzero(np.abs(samples) > MAX_NORMAL_AMPLITUDE)
        undecided = candidates[candidates >= len(samples) - OUTLIER_RADIUS]
        ready_count = undecided[0] if len(undecided) and not last else len(samples)
        self._pending, self._history = (
            samples[ready_count:].copy(),
            padded[ready_count : ready_count + OUTLIER_RADIUS],
        )

        # The nearest neighbours are skipped, since they may be outliers too.
        indices = candidates[candidates < ready_count] + OUTLIER_RADIUS
        for distance in (-OUTLIER_RADIUS, 1 - OUTLIER_RADIUS, OUTLIER_RADIUS - 1, OUTLIER_RADIUS):
            magnitude = magnitudes[indices]
            indices = indices[
                (magnitude > OUTLIER_RATIO * magnitudes[indices + distance])
                | (magnitude > MAX_AMPLITUDE)
            ]
        neighbours = padded[[indices - 1, indices + 1]]
        neighbours[
            np.abs(neighbours) > np.minimum(magnitudes[indices] / OUTLIER_RATIO, MAX_AMPLITUDE)
        ] = 0
        samples[indices - OUTLIER_RADIUS] = neighbours.mean(0)
        return samples[:ready_count]


class _DCOffsetFilter:
    """Subtracts the running mean, once it has exceeded the deviation in consecutive cells.

    Digital silence passes unchanged, and stops the subtraction.
    """

    def __init__(self, cell_length: int) -> None:
        self._cell_length = cell_length
        self._started = self._subtracting = False
        self._partial_cell = EMPTY_SAMPLES  # the current cell's unmodified samples
        self._after_zero = False
        self._means: list[float] = []  # of the last cells
        self._signs: list[float] = []  # each mean's sign if it dominates its cell, or else 0
        self._ramp = 0.0, 0.0  # the offset at the start and at the end of the current cell

    def push(self, samples: Samples) -> Samples:
        if not self._started and len(samples):
            self._started = True
            (mean,), (sign,) = _measure_offsets(samples[None, : self._cell_length])
            if sign and len(samples) > self._cell_length // 2:
                self._subtracting, self._ramp = True, (mean, mean)

        rest = samples
        if filled_count := len(self._partial_cell):
            missing_count = self._cell_length - filled_count
            head, rest = samples[:missing_count], samples[missing_count:]
            self._partial_cell = np.concatenate([self._partial_cell, head])
            self._subtract_offset(head, filled_count)
            if len(self._partial_cell) < self._cell_length:
                return samples
            (mean,), (sign,) = _measure_offsets(self._partial_cell[None])
            self._update_estimate(mean, sign)

        aligned_length = len(rest) - len(rest) % self._cell_length
        cells, tail = rest[:aligned_length].reshape(-1, self._cell_length), rest[aligned_length:]
        means, signs = _measure_offsets(cells)
        if self._subtracting or any(signs):
            for cell, mean, sign in zip(cells, means, signs, strict=True):
                self._subtract_offset(cell, 0)
                self._update_estimate(mean, sign)
        else:
            self._means = (self._means + means)[-DC_OFFSET_CELLS:]
            self._signs = (self._signs + signs)[-DC_OFFSET_CELLS:]
        self._partial_cell = tail.copy()
        self._subtract_offset(tail, 0)
        return samples

    def _update_estimate(self, mean: float, sign: float) -> None:
        self._means = [*self._means, mean][-DC_OFFSET_CELLS:]
        self._signs = [*self._signs, sign][-DC_OFFSET_CELLS:]
        self._subtracting |= abs(sum(self._signs)) == DC_OFFSET_CELLS
        if self._subtracting and mean == 0 and self._after_zero:
            self._subtracting, self._after_zero, self._ramp = False, False, (0.0, 0.0)
        if self._subtracting:
            self._ramp = self._ramp[1], sum(self._means) / len(self._means)

    def _subtract_offset(self, samples: Samples, position: int) -> None:
        """Subtract the offset in place from `samples`, which start at `position` in the cell."""
        if self._subtracting and len(samples):
            is_zero = np.append(self._after_zero, samples == 0)
            self._after_zero = bool(is_zero[-1])
            start, end = self._ramp
            offsets = start + (end - start) / self._cell_length * np.arange(
                position, position + len(samples)
            )
            samples -= np.where(is_zero[1:] & is_zero[:-1], 0, offsets)


def _measure_offsets(cells: Samples) -> tuple[list[float], list[float]]:
    """Return each row's mean, and its sign if it exceeds the standard deviation, or else 0."""
    # Not a matmul with ones: BLAS would start threads, which then spin and stall torch's.
    means = np.einsum("ij->i", cells) / cells.shape[1]
    if max(map(abs, mean_list := means.tolist()), default=0) < MIN_DC_OFFSET:
        return mean_list, [0.0] * len(mean_list)
    max_energy = 2 * cells.shape[1] * np.square(means)
    prefixes = cells[:, : cells.shape[1] // 8]  # in typical audio, these alone exceed it
    is_dominant = (np.abs(means) >= MIN_DC_OFFSET) & (np.vecdot(prefixes, prefixes) <= max_energy)
    if is_dominant.any():
        is_dominant &= np.vecdot(cells, cells) <= max_energy
    return mean_list, (np.sign(means) * is_dominant).tolist()
