"""Cache each stage of a live computation on the time grid, so that no context is computed twice.

A stage reads segments of earlier stages, and each read computes only what is not yet cached. All
positions are in samples, and all outputs are tensors (1, time, ...), each at its own rate.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from psd_torch.runtime.integer_math import round_up


class Segment(NamedTuple):
    """The outputs of a stage for the samples from `start` to `stop`."""

    tensors: list[Tensor]
    start: int
    stop: int

    def select(self, start: int, stop: int) -> "Segment":
        """Return the outputs from `start` to `stop`, with zeros outside this segment."""
        if (start, stop) == (self.start, self.stop):
            return self
        tensors = []
        for tensor in self.tensors:
            size, length = tensor.shape[1], self.stop - self.start
            first, last = ((position - self.start) * size // length for position in (start, stop))
            tensor = tensor[:, max(first, 0) : last]
            if tensor.shape[1] < last - first:
                padding = max(-first, 0), last - max(first, 0) - tensor.shape[1]
                tensor = functional.pad(tensor, (0, 0) * (tensor.ndim - 2) + padding)
            tensors.append(tensor)
        return Segment(tensors, start, stop)


class Stage:
    """A signal whose outputs are kept until all of its readers have passed them.

    Attributes:
        unit: the number of samples that segments are aligned to.
        lookahead: the samples of audio after an output that it depends on.
    """

    def __init__(self, unit: int, lookahead: int) -> None:
        self.unit, self.lookahead = unit, lookahead
        self._reader_positions: list[int] = []

    def create_reader(self, context: int = 0) -> Callable[[int, int], Segment]:
        """Return a function of (start, stop), whose `start` must never decrease.

        Its segment also has `context` samples to each side, but begins no earlier than the signal.
        """
        index = len(self._reader_positions)
        self._reader_positions.append(0)

        def read_segment(start: int, stop: int) -> Segment:
            start = self._reader_positions[index] = max(start - context, 0) // self.unit * self.unit
            stop = round_up(stop + context, self.unit)
            return self._update(min(self._reader_positions), stop).select(start, stop)

        return read_segment

    def _update(self, start: int, stop: int) -> Segment:
        """Discard the outputs before `start`, and return those from there to at least `stop`."""
        raise NotImplementedError


class AudioStage(Stage):
    """The waveform received so far, followed by zeros."""

    def __init__(self, unit: int, device: torch.device) -> None:
        super().__init__(unit, 0)
        self.sample_count, self.finished = 0, False
        self._blocks, self._start = [torch.zeros(0, device=device)], 0

    def append(self, block: Tensor) -> None:
        self._blocks.append(block.to(self._blocks[0].device))
        self.sample_count += len(block)

    def get_lengths(self, segment: Segment) -> Tensor:
        """Return the number of samples received from the start of `segment`, with shape (1,)."""
        return torch.full((1,), self.sample_count - segment.start, device=self._blocks[0].device)

    def _update(self, start: int, stop: int) -> Segment:
        samples = self._blocks[0] if len(self._blocks) == 1 else torch.cat(self._blocks)
        start = min(start, self.sample_count - 1)
        self._blocks, self._start = [samples[start - self._start :]], start
        return Segment([self._blocks[0][None]], start, self.sample_count)


class CachedStage(Stage):
    """The outputs of `compute(start, stop)`, which reads earlier stages.

    An output whose `lookahead` has not fully arrived is provisional, and is computed again when it
    is read after more `audio` has arrived.
    """

    def __init__(
        self,
        compute: Callable[[int, int], Segment],
        audio: AudioStage,
        unit: int,
        lookahead: int,
    ) -> None:
        super().__init__(unit, lookahead)
        self._compute, self._audio = compute, audio
        self._cached = Segment([], 0, 0)
        self._sample_count = 0  # of `audio`, when the last outputs were computed

    def _update(self, start: int, stop: int) -> Segment:
        cached, sample_count = self._cached, self._audio.sample_count
        valid_stop = cached.stop
        if sample_count > self._sample_count:
            final_stop = (self._sample_count - self.lookahead) // self.unit * self.unit
            valid_stop = min(valid_stop, final_stop)
        if stop > valid_stop:
            first = max(valid_stop, start)
            parts = [cached.select(start, first)] if first > start else []
            parts.append(self._compute(first, stop).select(first, stop))
            self._cached, self._sample_count = _concatenate(parts), sample_count
        return self._cached


def _concatenate(parts: Sequence[Segment]) -> Segment:
    if len(parts) == 1:
        return parts[0]
    columns = zip(*(part.tensors for part in parts), strict=True)
    return Segment([torch.cat(column, 1) for column in columns], parts[0].start, parts[-1].stop)
