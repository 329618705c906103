"""Define the cache layout of a clip's spectrograms: one row per hop of the time grid."""

import itertools
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from psd_torch.frontend.custom import CustomTransform
from psd_torch.frontend.pretrained import PretrainedTransform
from psd_torch.model.chunking import ChunkSpec, Computation
from psd_torch.model.extractor import Activations, Extractor
from psd_torch.runtime.integer_math import ceil_div
from psd_torch.settings.parse import to_plain


class RowLayout:
    """The row format: the gate's loudness, then each front end's frames if `with_spectrograms`."""

    def __init__(self, extractor: Extractor, with_spectrograms: bool) -> None:
        grid = self.grid = extractor.grid
        self.skip_silence = extractor.skip_silence
        frontends = extractor.frontend_list if with_spectrograms else []
        self.bins = [frontend.bins for frontend in frontends]
        widths = [frontend.bins * grid.hop // frontend.hop_length for frontend in frontends]
        self.edges = list(itertools.accumulate(widths, initial=1))
        self.columns = self.edges[-1]
        self.key: dict[str, Any] = {
            "frontends": [to_plain(frontend.settings) for frontend in frontends],
            "grid": [grid.sample_rate, grid.hop, grid.block],
            "band": extractor.band,
            "skip_silence": self.skip_silence,
            "margin": extractor.margin,
        }
        for index, frontend in enumerate(frontends):
            if isinstance(frontend.transform, CustomTransform):
                self.key["frontends"][index]["output"] = frontend.transform.compute_fingerprint()
            elif isinstance(frontend.transform, PretrainedTransform):
                self.key["frontends"][index] = to_plain(frontend.transform.pinned_settings)

    def build_row_computation(self, extractor: Extractor) -> Computation:
        """Return the computation from waveforms to rows (batch, steps, hops per step, columns)."""
        grid = self.grid
        # Training amplifies any rounding difference, so a clip's rows must not depend on which
        # other clips were uncached.
        computation = replace(
            extractor.build_computation(self._read_rows, unit=grid.step),
            get_padded_length=grid.get_padded_length,
            batched=False,
        )
        if self.bins:
            return computation
        compute = partial(self._compute_gate_rows, extractor)
        return replace(computation, compute=compute, block_length=0)

    def _compute_gate_rows(
        self, extractor: Extractor, waveforms: Tensor, _: Tensor
    ) -> list[Tensor]:
        return self._join_columns(extractor.compute_loudness(waveforms), [])

    def _read_rows(self, activations: Activations) -> list[Tensor]:
        return self._join_columns(activations.loudness, activations.spectrograms)

    def _join_columns(self, loudness: Tensor, spectrograms: Sequence[Tensor]) -> list[Tensor]:
        frames = [spectrogram.mT.reshape(*loudness.shape, -1) for spectrogram in spectrograms]
        rows = torch.cat([loudness[..., None], *frames], 2).half()
        return [rows.unflatten(1, (-1, self.grid.step // self.grid.hop))]

    def build_cell_computation(self, extractor: Extractor) -> Computation:
        """Return the computation from rows to the output of `Extractor.sum_cells`."""
        grid = extractor.grid
        context = max(extractor.margin, *(branch.context for branch in extractor.branch_list))
        spec = ChunkSpec(grid.cell // grid.hop, ceil_div(context, grid.hop), grid.chunk_cells)

        def compute_cells(rows: Tensor, hops: Tensor) -> list[Tensor]:
            frames = [
                rows[..., first:stop].reshape(len(rows), -1, bins).mT
                for (first, stop), bins in zip(
                    itertools.pairwise(self.edges), self.bins, strict=True
                )
            ]
            loudness, mask = extractor.mask_hops(rows[..., 0], hops * grid.hop)
            with extractor.use_full_precision():
                return extractor.read_cells(Activations(loudness, mask, frames))

        def get_padded_length(hops: int) -> int:
            return grid.get_padded_length(hops * grid.hop) // grid.hop

        return Computation(compute_cells, spec, get_padded_length, prepare=extractor.load_kernels)

    def draw_excerpts(
        self,
        rows: NDArray[np.float16],
        frontend_index: int,
        count: int,
        length: int,
        rng: np.random.Generator,
    ) -> tuple[NDArray[np.float16], NDArray[np.bool_]]:
        """Draw `count` excerpts of `length` frames of one front end, centred on active frames.

        Returns:
            The frames (count, length, bins), and their active mask (count, length).
        """
        frames = rows[:, self.edges[frontend_index] : self.edges[frontend_index + 1]]
        frames = frames.reshape(len(rows), -1, self.bins[frontend_index])
        frames_per_row = frames.shape[1]
        active_mask = (rows[:, 0] > 0) | (not self.skip_silence)
        active_mask = active_mask.repeat(frames_per_row)
        starts = np.flatnonzero(active_mask[length // 2 :][: max(len(active_mask) - length + 1, 0)])
        if not len(starts):  # the clip is shorter than an excerpt, or is active only at an end
            starts = np.array([min(active_mask.argmax(), max(len(active_mask) - length, 0))])
        indices = starts[rng.integers(len(starts), size=count), None] + np.arange(length)
        in_bounds = indices < len(active_mask)
        indices = indices.clip(max=len(active_mask) - 1)
        excerpts = frames[np.divmod(indices, frames_per_row)]
        excerpts[~in_bounds] = 0
        return excerpts, active_mask[indices] & in_bounds
