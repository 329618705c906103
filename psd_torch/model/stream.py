"""Compute codes, features and labels incrementally from streaming audio."""

import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any

import torch
from numpy.typing import ArrayLike
from torch import Tensor

from psd_torch.audio.mono import INITIAL_BUFFER_SECONDS
from psd_torch.model.extractor import Activations, Extractor
from psd_torch.model.features import Features
from psd_torch.model.live import LiveExtractor, get_activations
from psd_torch.model.stage_cache import Segment
from psd_torch.runtime.integer_math import round_up
from psd_torch.tasks.base import Prediction


@dataclass
class Update:
    """The outputs that a block completed. Each of them, concatenated, equals the offline result."""

    _compute_codes: Callable[[], dict[str, Tensor]] = field(repr=False, compare=False)
    features: Tensor  # (windows, dim)
    starts: list[float]  # of the windows, in seconds
    labels: list[str | float]  # per window, "" if it is silent; empty without a head
    scores: list[float]

    @cached_property
    def codes(self) -> dict[str, Tensor]:
        """For each branch, (steps, bands·atoms). They are computed at the first access."""
        return self._compute_codes()

    def __getstate__(self) -> dict[str, Any]:
        """Pickle the codes, not the stream that computes them."""
        return vars(self) | {"codes": self.codes, "_compute_codes": None}


@dataclass
class _SpectrogramRequest:
    """The spectrograms of consecutive updates, which are computed together when first needed."""

    read: Callable[[int, int], Segment]
    start: int
    stop: int
    segment: Segment | None = None

    def resolve(self) -> Segment:
        self.segment = self.segment or self.read(self.start, self.stop)
        return self.segment


class Stream:
    """`push` blocks of any size, then `finish`.

    A step's codes, and a window's label, come at most `latency` seconds of audio after it ends.
    """

    def __init__(
        self,
        extractor: Extractor,
        sample_rate: int,
        predict: Callable[[Features], list[Prediction]] | None,
    ) -> None:
        self._extractor, self._predict, grid = extractor, predict, extractor.grid
        live = self._live = LiveExtractor(extractor, sample_rate)
        self._read_spectrograms = live.spectrograms.create_reader(live.branch_context)
        self._read_cells = live.add_readout(extractor.read_cells).create_reader()
        self._request: _SpectrogramRequest | None = None
        self._lock = threading.Lock()  # another thread may read an update's codes
        self._windower = extractor.create_windower()
        self._codes_stop = self._cells_stop = 0  # the samples that earlier updates covered
        self.latency = max(
            live.get_latency(extractor.context + max(grid.step, live.min_length)),
            grid.max_remainder / grid.sample_rate + INITIAL_BUFFER_SECONDS,
        )

    def push(self, block: Tensor | ArrayLike) -> Update:
        """Consume the next `block` of audio, (samples,) or (channels, samples)."""
        with self._lock:
            return self._advance(block)

    def finish(self) -> Update:
        """End the audio, and return the remaining outputs."""
        with self._lock:
            return self._advance(None)

    @torch.no_grad()
    def _advance(self, block: Tensor | ArrayLike | None) -> Update:
        extractor, grid, audio = self._extractor, self._extractor.grid, self._live.audio
        self._live.push(block)
        code_ranges = []
        cells = [torch.zeros(0, extractor.window_pooling.width, device=extractor.device)]
        ranges = self._live.iter_ready_ranges(self._codes_stop, grid.step, extractor.context)
        for start, stop in ranges:
            if self._request is None or self._request.segment:
                self._request = _SpectrogramRequest(self._read_spectrograms, start, stop)
            self._request.stop = self._codes_stop = stop
            code_ranges.append((self._request, start, min(stop, audio.sample_count)))
            is_last = stop >= audio.sample_count
            cells_stop = round_up(stop, grid.cell) if is_last else stop - stop % grid.cell
            if cells_stop > self._cells_stop:
                with extractor.use_full_precision():
                    self._request.resolve()  # so that the stages can discard this audio
                    cells.append(self._read_cells(self._cells_stop, cells_stop).tensors[0][0])
                self._cells_stop = cells_stop
        compute_codes = partial(self._compute_codes, code_ranges)
        is_final = audio.finished and audio.sample_count
        pool = self._windower.finish if is_final else self._windower.push
        features = pool(torch.cat(cells), audio.sample_count)
        if features is None:
            return Update(compute_codes, cells[0].new_zeros(0, extractor.dim), [], [], [])
        predictions = self._predict(features) if self._predict else []
        labels, scores = [row.label for row in predictions], [row.score for row in predictions]
        return Update(compute_codes, features.values, features.start.tolist(), labels, scores)

    @torch.no_grad()
    def _compute_codes(
        self, ranges: list[tuple[_SpectrogramRequest, int, int]]
    ) -> dict[str, Tensor]:
        """Return each branch's codes for consecutive `ranges` of (request, start, stop)."""
        extractor, grid = self._extractor, self._extractor.grid
        branches = extractor.branch_list
        parts = [[torch.zeros(0, branch.channels, device=extractor.device)] for branch in branches]
        for request, start, stop in ranges:
            by_context: dict[int, Activations] = {}
            for branch, part in zip(branches, parts, strict=True):
                context = round_up(branch.context, grid.step)
                bounds = max(start - context, 0), round_up(stop, grid.step) + context
                with self._lock, extractor.use_full_precision():
                    if context not in by_context:
                        by_context[context] = get_activations(request.resolve().select(*bounds))
                    codes = extractor.encode(branch, by_context[context])
                codes = extractor.mask_branch_codes(branch, codes, by_context[context].mask)
                first = (start - bounds[0]) // branch.step
                part.append(codes[0, first : first + grid.count_steps(stop - start, branch.step)])
        return dict(zip(extractor.branches, map(torch.cat, parts), strict=True))
