"""A reader for `map_sources` whose sources are segments, and which decodes a file once for all."""

from collections import deque
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from psd_torch.audio.excerpts import extract_excerpts
from psd_torch.audio.sources import Blocks, SourceMetadata
from psd_torch.datasets.clips import UNKNOWN, Clip
from psd_torch.datasets.segments import truncate_segments
from psd_torch.inference.runner import Reader


class Recording(NamedTuple):
    clip: Clip
    bounds: Sequence[tuple[int, int]]  # the samples (start, stop) of each segment, sorted


class SegmentReader:
    """Read the source (recording index, segment index). Each worker's sources must ascend.

    An unreadable file raises for at least one of its segments, and truncation is reported with its
    last one.
    """

    def __init__(
        self, read: Reader[Path], sample_rate: int, recordings: Sequence[Recording]
    ) -> None:
        self._read, self._sample_rate, self._recordings = read, sample_rate, recordings
        self._recording_index = -1

    def __call__(self, source: tuple[int, int]) -> Blocks:
        recording_index, segment_index = source
        clip, bounds = self._recordings[recording_index]
        if recording_index != self._recording_index:
            self._recording_index, self._blocks = recording_index, self._iter_blocks(clip)
            self._excerpts = extract_excerpts(self._blocks, bounds)
            self._completed: dict[int, np.ndarray] = {}
            self._metadata = SourceMetadata()
        while segment_index not in self._completed and (excerpt := next(self._excerpts, None)):
            if excerpt[0] >= segment_index:  # earlier segments belong to other workers
                self._completed[excerpt[0]] = excerpt[1]
        # A segment is missing if it starts at the file's end, or if the file is unreadable.
        yield torch.from_numpy(self._completed.pop(segment_index, np.zeros(1, np.float32)))
        if segment_index < len(bounds) - 1:
            return SourceMetadata()
        deque(self._blocks, maxlen=0)  # the file's errors are known only at its end
        return self._metadata

    def _iter_blocks(self, clip: Clip) -> Iterator[np.ndarray]:
        blocks: Iterator[Tensor] = iter(self._read(clip.path))
        sample_count = 0
        try:
            while True:
                block = next(blocks).numpy()
                sample_count += len(block)
                yield block
        except StopIteration as stop:
            self._metadata = stop.value
        truncate_segments(clip, sample_count / self._sample_rate, UNKNOWN)  # raises past the end
