"""Conversion of in-memory waveforms to mono blocks at the model's sample rate."""

import os
from collections.abc import Iterable, Iterator, Sized
from numbers import Number
from pathlib import Path
from typing import Any, cast

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from psd_torch.audio.band import BandMeter
from psd_torch.audio.decoding import BLOCK_SAMPLES, MonoConverter
from psd_torch.audio.mono import Downmixer, average_channels, may_need_repair
from psd_torch.runtime.checks import InputError, require
from psd_torch.runtime.paths import make_absolute
from psd_torch.runtime.tracing import has_concrete_values

MAX_CHANNELS = 64
MAX_TYPICAL_CHANNELS = 8  # a last axis up to this long, and shorter than the first, is channels
MIN_CHANNEL_CORRELATION = 0.2  # between at least one pair of a recording's channels
SHAPE_MESSAGE = "waveform shape must be (samples,) or (channels, samples)"


def _as_array(waveform: Tensor | ArrayLike) -> np.ndarray:
    if isinstance(waveform, bytes | bytearray | memoryview) and memoryview(waveform).itemsize == 1:
        raise InputError(
            f"a waveform of type {type(waveform).__name__} has no sample format; for 16-bit "
            "samples, pass np.frombuffer(data, np.int16)"
        )
    if isinstance(waveform, Tensor):
        waveform = (waveform.float() if waveform.is_floating_point() else waveform).detach().cpu()
    try:
        samples = np.asarray(waveform)
    except ValueError:
        raise InputError("the rows of a waveform must have equal lengths") from None
    kind, size = samples.dtype.kind, samples.dtype.itemsize
    require(
        kind in "fi" or (kind == "u" and size <= 2),
        f"waveform dtype must be a float or a signed integer, not {samples.dtype.name}",
    )
    return samples


def to_channels_first(waveform: Tensor | ArrayLike, channel_count: int = 0) -> np.ndarray:
    """Map (samples,), (samples, 1) or (channels, samples) to (channels, samples).

    Args:
        channel_count: of earlier blocks. A column of that height, or of 2, is a single sample.
    """
    samples = _as_array(waveform)
    if samples.ndim == 2 and samples.shape[1] == 1 and len(samples) != (channel_count or 2):
        samples = samples[:, 0]
    require(
        samples.ndim == 1 or (samples.ndim == 2 and 0 < len(samples) <= MAX_CHANNELS),
        f"{SHAPE_MESSAGE}, not {samples.shape}",
    )
    return samples[None] if samples.ndim == 1 else samples


def _is_wide_integer(samples: np.ndarray) -> bool:
    return samples.dtype.kind == "i" and samples.dtype.itemsize > 2


def _infer_integer_dtype(samples: np.ndarray) -> type[np.signedinteger]:
    """Infer the original dtype from the values. As int32 audio, 16-bit values are inaudible."""
    low, high = int(samples.min(initial=0)), int(samples.max(initial=0))
    require(
        low >= -(2**31) and high <= 2**31,
        f"waveform values from {low} to {high} exceed 32 bits; scale them to floats in [-1, 1]",
    )
    return np.int16 if low >= -(2**15) and high <= 2**15 else np.int32


def _cast_integers(samples: np.ndarray, dtype: type[np.signedinteger]) -> np.ndarray:
    if samples.dtype == dtype:
        return samples
    return np.minimum(samples, np.iinfo(dtype).max).astype(dtype)


def as_batch(waveforms: Tensor | ArrayLike) -> Tensor:
    """Validate mono clips of equal length, and return them as float32 (batch, samples).

    A floating-point tensor keeps its device and its gradients, and its values are not read.
    Integers are scaled so that full scale is 1.
    """
    if isinstance(waveforms, Tensor) and waveforms.is_floating_point():
        batch = waveforms.float()
    else:
        samples = _as_array(waveforms)
        if _is_wide_integer(samples):
            samples = _cast_integers(samples, _infer_integer_dtype(samples))
        batch = torch.from_numpy(average_channels(samples.reshape(1, -1)).reshape(samples.shape))
        if isinstance(waveforms, Tensor):
            batch = batch.to(waveforms.device)
    # Under torch.export the length is a symbol, which a comparison would constrain.
    sizes = [size for size in batch.shape if isinstance(size, int)]
    is_exporting = torch.compiler.is_compiling() or len(sizes) < batch.ndim
    if batch.ndim != 2 or (not is_exporting and (0 in sizes or sizes[1] <= 2 < sizes[0])):
        raise InputError(
            f"a batch of mono clips must have shape (batch, samples), not {tuple(batch.shape)}; "
            "for one clip with any channels and rate, use model.features(waveform, sample_rate)"
        )
    return batch


def repair_batch(batch: Tensor, sample_rate: int) -> Tensor:
    """Apply the repairs of `Downmixer` to clips (batch, samples), with straight-through gradients.

    Under tracing or export there are no values to inspect, so `batch` is returned unchanged.
    """
    if not has_concrete_values(batch):
        return batch
    rows = may_need_repair(batch.detach(), sample_rate).nonzero()[:, 0]
    if not len(rows):
        return batch
    finite_clips = batch[rows].nan_to_num(0, 0, 0)
    clips = batch[rows].numpy(force=True)
    repaired = np.stack([Downmixer(sample_rate).push(clip[None], last=True) for clip in clips])
    return batch.index_copy(
        0, rows, finite_clips - finite_clips.detach() + torch.from_numpy(repaired).to(batch)
    )


class WaveformConverter:
    """Blocks (channels, samples) at `source_rate` -> mono blocks at `target_rate`.

    The concatenated output equals that of decoding a file with the same samples.
    """

    def __init__(
        self, source_rate: float, target_rate: int, meter: BandMeter | None = None
    ) -> None:
        require(
            1000 <= source_rate <= 3_072_000 and source_rate == int(source_rate),
            f"sample_rate must be an integer from 1000 to 3072000 Hz, not {source_rate!r}",
        )
        self._converter = MonoConverter(int(source_rate), target_rate, meter)
        self._channel_count = 0
        self._integer_dtype: type[np.signedinteger] | None = None

    def push(self, block: Tensor | ArrayLike, last: bool = False) -> list[Tensor]:
        block = to_channels_first(block, self._channel_count)
        channel_count, sample_count = block.shape
        if not sample_count:
            return []
        is_transposed = (
            channel_count > 2
            and sample_count < channel_count
            and sample_count <= MAX_TYPICAL_CHANNELS
        )
        require(
            not is_transposed or channel_count == self._channel_count,
            f"{SHAPE_MESSAGE}, not {block.shape}",
        )
        self._channel_count = channel_count
        if _is_wide_integer(block):
            block = _cast_integers(block, self._resolve_integer_dtype(block))
        return list(map(torch.from_numpy, self._converter.push(block, last)))

    def flush(self) -> list[Tensor]:
        remainder = self._converter.push(np.zeros((1, 0), np.float32), last=True)
        return list(map(torch.from_numpy, remainder))

    def _resolve_integer_dtype(self, block: np.ndarray) -> type[np.signedinteger]:
        """Return int16 or int32, as determined by the first block that is unambiguous."""
        required_dtype = _infer_integer_dtype(block)
        # Silence is ambiguous, and so is quiet 24-bit audio, whose low byte is zero.
        if self._integer_dtype is None and (required_dtype is np.int32 or (block & 0xFF).any()):
            self._integer_dtype = required_dtype
        require(
            self._integer_dtype is not np.int16 or required_dtype is np.int16,
            "the stream began with 16-bit values and now has larger ones; "
            "push floats between -1 and 1",
        )
        if self._integer_dtype is None:
            return np.int32 if block.dtype.itemsize == 4 else np.int16
        return self._integer_dtype


def _is_batch(samples: np.ndarray) -> bool:
    """Return whether the rows are too many, or too weakly correlated, to be channels."""
    if len(samples) <= 2 or samples.shape[1] <= MAX_TYPICAL_CHANNELS:
        return False
    if len(samples) > MAX_TYPICAL_CHANNELS:
        return True
    subsampled = np.nan_to_num(samples[:, :: samples.shape[1] // 20_000 + 1].astype(np.float64))
    active_rows = subsampled[np.ptp(subsampled, axis=1) > 0]
    return len(active_rows) > 2 and not (
        np.abs(np.tril(np.corrcoef(active_rows), -1)).max() > MIN_CHANNEL_CORRELATION
    )


def _is_sample(value: object) -> bool:
    return not isinstance(value, str) and (
        isinstance(value, Number) or getattr(value, "ndim", None) == 0
    )


def is_single_waveform(audio: Any) -> bool:
    """Return whether `audio` is one clip's samples, and not a file or a collection of clips."""
    if isinstance(audio, str | os.PathLike):
        return False
    if not hasattr(audio, "shape"):
        return isinstance(audio, Sized) and _is_sample(next(iter(cast(Any, audio)), None))
    if not isinstance(audio, Tensor) and np.asarray(audio).dtype.kind in "OUT":
        return False
    return audio.ndim < 2 or (audio.ndim == 2 and not _is_batch(_as_array(audio)))


def iter_waveform_blocks(
    waveform: Tensor | ArrayLike, source_rate: int, target_rate: int, meter: BandMeter | None = None
) -> Iterator[Tensor]:
    """Yield (samples,) or (channels, samples) as mono float32 blocks at `target_rate`."""
    samples = to_channels_first(waveform)
    require(samples.shape[1], "the waveform is empty")
    require(
        not _is_batch(samples),
        f"a waveform of shape {samples.shape} could be {len(samples)} clips or {len(samples)} "
        "channels. Pass clips one at a time, or mix channels with waveform.mean(0)",
    )
    integer_dtype = _infer_integer_dtype(samples) if _is_wide_integer(samples) else None
    converter = WaveformConverter(source_rate, target_rate, meter)
    for start in range(0, samples.shape[1], 4 * BLOCK_SAMPLES):
        block = samples[:, start : start + 4 * BLOCK_SAMPLES]
        if integer_dtype:
            block = block * np.float32(-1 / np.iinfo(integer_dtype).min)
        yield from converter.push(block, last=start + 4 * BLOCK_SAMPLES >= samples.shape[1])


def list_audio(audio: Iterable[Any] | os.PathLike[str], sample_rate: int | None) -> list[Any]:
    """Return a list with a `Path` or a waveform for each clip. `audio` may be a single clip.

    Each row of an array is a clip, and so is each cell of a single-column table.
    """
    shape = tuple(getattr(audio, "shape", ()))
    if len(shape) == 2 and shape[1] == 1 and not isinstance(audio, Tensor):
        audio = np.asarray(audio)[:, 0]
    require(
        isinstance(audio, Iterable | os.PathLike),
        f"audio must be a list of paths or waveforms, not {type(audio).__name__}",
    )
    require(
        len(shape) != 2 or shape[1] == 1 or shape[1] > MAX_TYPICAL_CHANNELS,
        f"audio shape must be (clips, samples), not {shape}; for one clip, pass [waveform.T]",
    )
    clips: list[Any] = [audio]
    if not isinstance(audio, str | os.PathLike):
        first = next(iter(audio), None) if isinstance(audio, Sized) else None
        clips = clips if _is_sample(first) else list(audio)
    clips = [make_absolute(clip) if isinstance(clip, str | os.PathLike) else clip for clip in clips]
    require(
        sample_rate or all(isinstance(clip, Path) for clip in clips),
        "sample_rate is required for waveforms",
    )
    return clips


def write_waveform(path: Path, waveform: Tensor | ArrayLike, sample_rate: int) -> None:
    """Write `waveform` losslessly, as a mono float32 WAV file."""
    from scipy.io import wavfile

    blocks = iter_waveform_blocks(waveform, sample_rate, sample_rate)
    wavfile.write(path, int(sample_rate), torch.cat(list(blocks)).numpy())
