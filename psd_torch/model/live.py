"""The extractor's forward pass on live audio, as a chain of cached stages."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch
from numpy.typing import ArrayLike
from torch import Tensor

from psd_torch.audio.mono import INITIAL_BUFFER_SECONDS
from psd_torch.audio.waveforms import WaveformConverter
from psd_torch.frontend.frontend import Frontend, is_unmodified_frontend, run_shared_transforms
from psd_torch.model.branch import SecondLayer
from psd_torch.model.extractor import Activations, Extractor, Readout
from psd_torch.model.stage_cache import AudioStage, CachedStage, Segment, Stage
from psd_torch.runtime.checks import require
from psd_torch.runtime.dispatch import set_kernels_enabled
from psd_torch.runtime.integer_math import round_up

RESAMPLER_CONTEXT = 20  # samples at the lower of the two rates


class _FrontendPart(NamedTuple):
    """The attributes of a `Frontend` that `run_shared_transforms` reads, for a part of its work."""

    transform: Callable[[Tensor], Tensor]
    transform_key: object
    settings: Any
    contrast: Any


class LiveExtractor:
    """audio -> the gate and the transforms -> `spectrograms` -> any readouts.

    Args:
        sample_rate: the sample rate of the blocks, in Hz.

    Attributes:
        spectrograms: its outputs are the loudness, the mask, and each spectrogram's frames.
        min_length: the block of a pretrained network, which is wasteful to compute in parts; or 0.
        branch_context: the samples of `spectrograms` to each side that a code depends on.
    """

    def __init__(self, extractor: Extractor, sample_rate: int) -> None:
        extractor.load_kernels()  # up front, so that loading does not delay a block
        self.extractor, grid, frontends = extractor, extractor.grid, extractor.frontend_list
        self._converter = WaveformConverter(sample_rate, grid.sample_rate)
        self._resampler_seconds = RESAMPLER_CONTEXT / min(sample_rate, grid.sample_rate)
        self.audio = AudioStage(grid.step, extractor.device)
        self.branch_context = max(branch.context for branch in extractor.branch_list)
        self.min_length = max(frontend.block_length for frontend in frontends)

        input_context = max(extractor.gate.context, *(f.transform.context for f in frontends))
        context = max(f.normalisation_context * f.hop_length for f in frontends)
        context = max(context, extractor.margin)
        if all(map(is_unmodified_frontend, frontends)):
            self._by_transform: dict[object, list[Frontend]] = {}
            for frontend in frontends:
                self._by_transform.setdefault(frontend.transform_key, []).append(frontend)
            transforms = self.add_stage(self._run_transforms, self.audio, input_context)
            self.spectrograms = self.add_stage(self._normalise, transforms, context)
        else:  # a front end of the user's cannot be split
            self.spectrograms = self.add_stage(
                self._run_frontends, self.audio, input_context + context
            )

    def add_stage(
        self,
        compute: Callable[[Segment], list[Tensor]],
        source: Stage,
        context: int,
        unit: int | None = None,
    ) -> CachedStage:
        """Add a stage that maps a segment of `source`, with `context`, to outputs of its length."""
        read, unit = source.create_reader(), unit or source.unit
        padding = round_up(context, unit)

        def compute_segment(start: int, stop: int) -> Segment:
            segment = read(start - padding, stop + padding)
            return segment._replace(tensors=compute(segment))

        return CachedStage(compute_segment, self.audio, unit, source.lookahead + context)

    def add_readout(self, readout: Readout) -> CachedStage:
        """Add a stage for a `readout` whose cells depend only on their own frames and codes."""
        extractor, cell = self.extractor, self.extractor.grid.cell
        read = self.spectrograms.create_reader(self.branch_context)
        padding = round_up(self.branch_context, cell)
        has_second_layer = any(isinstance(branch, SecondLayer) for branch in extractor.branch_list)

        def compute_segment(start: int, stop: int) -> Segment:
            segment = read(start, stop).select(max(start - padding, 0), stop + padding)
            # The encoder kernels skip masked steps, but a second layer needs those of the context.
            if not has_second_layer:
                gate = segment._replace(tensors=segment.tensors[:2]).select(start, stop)
                gate = gate.select(segment.start, segment.stop)
                segment = segment._replace(tensors=gate.tensors + segment.tensors[2:])
            return segment._replace(tensors=readout(get_activations(segment)))

        return CachedStage(compute_segment, self.audio, cell, extractor.context)

    def get_latency(self, sample_count: int) -> float:
        """Return the delay, in seconds of audio, of an output that waits for `sample_count`."""
        seconds = sample_count / self.extractor.grid.sample_rate
        return max(seconds, INITIAL_BUFFER_SECONDS) + self._resampler_seconds

    def push(self, block: Tensor | ArrayLike | None) -> None:
        """Consume (samples,) or (channels, samples), or None to end the audio."""
        require(not self.audio.finished, "this stream has finished; create a new stream")
        with set_kernels_enabled(self.extractor.use_kernels):
            for mono in self._converter.flush() if block is None else self._converter.push(block):
                self.audio.append(mono)
        self.audio.finished = block is None

    def iter_ready_ranges(
        self, start: int, unit: int, lookahead: int, min_length: int = 0
    ) -> Iterator[tuple[int, int]]:
        """Yield chunks (start, stop) of the whole units from `start` whose `lookahead` has arrived.

        Args:
            min_length: yield nothing for fewer samples, unless the audio has ended.
        """
        grid, audio = self.extractor.grid, self.audio
        stop = (audio.sample_count - max(lookahead, 1)) // unit * unit
        if audio.finished:
            stop = round_up(audio.sample_count, unit)
        elif stop - start < max(min_length, self.min_length):
            return
        chunk_length = grid.chunk_cells * grid.cell
        for first in range(start, stop, chunk_length):
            yield first, min(first + chunk_length, stop)

    def _run_transforms(self, segment: Segment) -> list[Tensor]:
        """Return the gate's loudness, and the frames of each distinct transform, unnormalised."""
        waveforms = segment.tensors[0].to(self.extractor.window_pooling.powers.dtype)
        parts: list[Any] = []
        masks = []
        for key, (frontend, *_) in self._by_transform.items():
            settings = replace(frontend.settings, compression="none", contrast=None)
            parts.append(_FrontendPart(frontend.transform, key, settings, None))
            masks.append(torch.ones_like(waveforms[:, :: frontend.hop_length], dtype=torch.bool))
        transformed = run_shared_transforms(parts, waveforms, masks)
        return [self.extractor.compute_loudness(waveforms), *(frames.mT for frames in transformed)]

    def _normalise(self, segment: Segment) -> list[Tensor]:
        extractor, (loudness, *transformed) = self.extractor, segment.tensors
        loudness, mask = extractor.mask_hops(loudness, self.audio.get_lengths(segment))
        outputs: dict[Frontend, Tensor] = {}
        transpose = partial(torch.transpose, dim0=1, dim1=2)
        for group, frames in zip(self._by_transform.values(), transformed, strict=True):
            parts: list[Any] = [
                _FrontendPart(transpose, None, f.settings, f.contrast) for f in group
            ]
            frame_mask = extractor.grid.repeat(mask, extractor.grid.hop, group[0].hop_length)
            spectrograms = run_shared_transforms(parts, frames, [frame_mask] * len(group))
            outputs.update(zip(group, spectrograms, strict=True))
        return [loudness, mask, *(outputs[frontend].mT for frontend in extractor.frontend_list)]

    def _run_frontends(self, segment: Segment) -> list[Tensor]:
        lengths = self.audio.get_lengths(segment).clamp_max(segment.stop - segment.start)
        loudness, mask, spectrograms, *_ = self.extractor.compute_spectrograms(
            segment.tensors[0], lengths, [segment.start]
        )
        return [loudness, mask, *(spectrogram.mT for spectrogram in spectrograms)]


def get_activations(segment: Segment) -> Activations:
    """Convert a segment of `LiveExtractor.spectrograms`."""
    loudness, mask, *frames = segment.tensors
    return Activations(loudness, mask, [spectrogram.mT for spectrogram in frames])
