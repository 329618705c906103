"""The extractor, which maps waveforms to pooled features."""

import contextlib
import copy
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from psd_torch.audio.band import Band
from psd_torch.audio.resampling import resample
from psd_torch.frontend.frontend import Frontend, is_unmodified_frontend, run_frontends
from psd_torch.heads.novelty import LEVEL_COLUMNS
from psd_torch.model.branch import Branch, SecondLayer, build_branches, encode_and_sum
from psd_torch.model.chunking import ChunkSpec, Computation
from psd_torch.model.features import Features
from psd_torch.model.silence import SoundGate, mask_above_background
from psd_torch.model.time import TimeGrid
from psd_torch.model.window_pooling import WindowPooling
from psd_torch.model.windows import Windower
from psd_torch.runtime.allocator import reuse_freed_memory
from psd_torch.runtime.checks import require
from psd_torch.runtime.dispatch import set_kernels_enabled
from psd_torch.runtime.integer_math import round_up
from psd_torch.runtime.precision import use_full_precision
from psd_torch.runtime.seeding import seed_torch
from psd_torch.settings.model import ModelSettings

SHORT_CELL_SECONDS = 0.1


class Activations(NamedTuple):
    """The intermediate results of one forward pass over a batch."""

    loudness: Tensor  # (batch, hops): from the gate; zero in silence and in padding
    mask: Tensor  # (batch, hops): whether a hop counts towards the features
    spectrograms: list[Tensor]  # for each front end, (batch, bins, frames)
    # For each branch, (bands, batch, steps, atoms). Without them, kernels encode and sum at once.
    codes: list[Tensor] | None = None
    # (batch, samples) and (batch,). A pass that starts from cached spectrograms has neither.
    waveforms: Any = None
    lengths: Any = None


# Derives outputs (batch, time, ...) from a forward pass, such as cells, codes or frame scores.
type Readout = Callable[[Activations], list[Tensor]]


class Extractor(nn.Module):
    """waveforms -> spectrograms -> codes -> cells -> windows.

    `compute` is the one forward pass. `forward` runs it on a batch, and `build_computation` on the
    chunks of files and streams. A `Windower` then pools the cells.

    Where no gradient is required, kernels do most of the work, and change it only by rounding.
    Setting `use_kernels` to false keeps everything in plain torch.

    Args:
        design: if false, skip the slow filter design and leave the filters to `load_state_dict`.

    Attributes:
        dim: the features of a window: `pooled_dim` statistics, then `trend_dim` trends, and then
            its levels and duration if the head reads those.
        network_dim: how many of the `pooled_dim`, the last ones, are from pretrained networks.
        context: the samples to each side that a cell depends on.
        band: the frequencies that the front ends analyse.
        min_stationary_loudness: a stationary window that is quieter counts as silence.
        tuned_clips: hashes of the clips whose labels have trained the encoders. No held-out
            estimate may rest on those.
    """

    def __init__(self, settings: ModelSettings, design: bool = True) -> None:
        super().__init__()
        reuse_freed_memory()
        head, window = settings.classifier, settings.classifier.adapt_window(settings.window)
        self.use_kernels = True
        self.skip_silence, self.appends_level = window.skip_silence, head.reads_level
        self.min_stationary_loudness: float | None = None
        self.tuned_clips = frozenset[str]()
        frontends, branches = build_branches(settings.branches, design)
        self.frontends, self.branches = nn.ModuleList(frontends), nn.ModuleDict(branches)
        steps = [branch.step for branch in self.branch_list]
        self.window_pooling = WindowPooling([branch.pooling for branch in self.branch_list], steps)
        self.trend_dim = self.window_pooling.trend_dim
        self.pooled_dim = len(self.window_pooling.columns) - self.trend_dim
        self.network_dim = sum(
            branch.pooling.dim for branch in self.branch_list if branch.frontend.block_length
        )
        self.dim = self.pooled_dim + self.trend_dim + LEVEL_COLUMNS * self.appends_level

        rate, *other_rates = {frontend.sample_rate for frontend in frontends}
        require(not other_rates, "all branches must have one sample_rate")
        hops = [frontend.hop_length for frontend in frontends]
        self.grid = TimeGrid.from_steps(rate, hops, steps, window, settings.time_expansion)
        lows, highs = zip(*(frontend.band for frontend in frontends), strict=True)
        self.band = Band(min(lows) * settings.time_expansion, max(highs) * settings.time_expansion)
        self.gate = SoundGate(rate, self.grid.block)
        self.context = max(map(self._get_context, self.branch_list))
        self.margin = 0  # samples that are excluded at each end of a clip
        if head.trims_edges:
            self.margin = max(branch.context for branch in self.branch_list) + self.grid.hop

    def _get_context(self, branch: Branch) -> int:
        frontend = branch.frontend
        input_context = max(frontend.transform.context, self.gate.context)
        return input_context + frontend.normalisation_context * frontend.hop_length + branch.context

    @property
    def branch_list(self) -> list[Branch]:
        return list(self.branches.values())  # type: ignore[arg-type]

    @property
    def frontend_list(self) -> list[Frontend]:
        return list(self.frontends)  # type: ignore[arg-type]

    @property
    def encoders(self) -> list[nn.Module]:
        encoders = (getattr(branch.coder, "encoder", None) for branch in self.branch_list)
        return [encoder for encoder in encoders if encoder is not None]

    @property
    def device(self) -> torch.device:
        return self.window_pooling.columns.device

    @contextlib.contextmanager
    def use_full_precision(self) -> Iterator[None]:
        """Disable autocast and TF32, which are too coarse for weak bins; apply `use_kernels`."""
        device = self.device
        device_type = "cuda" if device.type == "cuda" else "cpu"
        no_autocast: Any = contextlib.nullcontext()
        if torch.is_autocast_enabled(device_type):
            no_autocast = torch.autocast(device_type, enabled=False)
        with no_autocast, use_full_precision(device), set_kernels_enabled(self.use_kernels):
            yield

    def forward(self, waveforms: Tensor, lengths: Tensor | None = None) -> Features:
        """Compute the features of a batch of clips.

        Args:
            waveforms: (batch, samples), mono, at the grid's sample rate.
            lengths: (batch,), the samples of each clip. What follows them is ignored.
        """
        return self.compute_batch(waveforms, lengths)[0]

    def compute_batch(
        self,
        waveforms: Tensor,
        lengths: Tensor | None = None,
        readout: Readout | None = None,
        with_codes: bool = False,
    ) -> tuple[Features, list[Tensor]]:
        """Return the result of `forward`, and the outputs of `readout` from the same pass."""
        sample_count = waveforms.shape[1]
        if lengths is None:
            lengths = waveforms.new_full(waveforms.shape[:1], sample_count, dtype=torch.long)
        else:
            is_valid = torch.arange(sample_count, device=waveforms.device) < lengths[:, None]
            waveforms = waveforms.where(is_valid, 0)
        if readout and not torch.compiler.is_exporting():  # a readout may need whole cells
            waveforms = functional.pad(waveforms, (0, -sample_count % self.grid.cell))
        cells, *outputs = self.compute(
            self.grid.pad(waveforms),
            lengths,
            partial(self.read_cells, extra_readout=readout),
            with_codes,
        )
        return self.create_windower().finish(cells, sample_count, lengths), outputs

    def compute(
        self,
        waveforms: Tensor,
        lengths: Tensor,
        readout: Readout,
        with_codes: bool = False,
        starts: Sequence[int] | None = None,
    ) -> list[Tensor]:
        """Run the forward pass, and return what `readout` derives from it.

        Args:
            waveforms: (batch, samples) of whole steps, zero-padded.
            lengths: (batch,), the samples of each clip.
            with_codes: whether to keep the codes in the activations.
            starts: for chunks, the index of each one's first sample in its signal.
        """
        with self.use_full_precision():
            activations = self.compute_spectrograms(waveforms, lengths, starts)
            return readout(self.add_codes(activations) if with_codes else activations)

    def build_computation(
        self,
        readout: Readout | None = None,
        with_codes: bool = False,
        unit: int | None = None,
        extra_context: int = 0,
    ) -> Computation:
        """Describe `compute` for the chunks of long audio. The default `readout` gives cells.

        Args:
            unit: the samples of one output, if not a cell. Chunks are padded to whole units.
            extra_context: the samples to each side that `readout` needs beyond `context`.
        """
        grid = self.grid
        hop = unit or grid.cell
        return Computation(
            partial(self.compute, readout=readout or self.read_cells, with_codes=with_codes),
            ChunkSpec(hop, self.context + extra_context, grid.chunk_cells * grid.cell // hop),
            partial(round_up, divisor=unit) if unit else grid.get_padded_length,
            self.load_kernels,
            block_length=max(frontend.block_length for frontend in self.frontend_list),
        )

    def create_windower(self, span: int | None = None) -> Windower:
        """Return a windower for one clip, whose windows have `span` cells or else the grid's."""
        return Windower(
            replace(self.grid, span=span) if span else self.grid,
            self.window_pooling,
            self.skip_silence,
            self.use_kernels,
            self.min_stationary_loudness,
            self.appends_level,
        )

    def reject_pretrained_branches(self, action: str) -> None:
        """Raise `InputError` if a branch has a pretrained network, which rules out `action`."""
        for name, branch in zip(self.branches, self.branch_list, strict=True):
            require(
                not branch.frontend.block_length,
                f"{action} is not possible, because the branch {name} runs a pretrained network, "
                "which is not part of the model; train without that branch",
            )

    def with_short_cells(self, seconds: float = SHORT_CELL_SECONDS) -> "Extractor":
        """Return the same weights on a grid whose cells are the whole steps nearest to `seconds`.

        Its windows last as long as before, to within a cell, and start at every cell.
        """
        grid, extractor = self.grid, copy.copy(self)
        cell = max(round(seconds * grid.analysis_rate / grid.step), 1) * grid.step
        extractor.grid = replace(grid, cell=cell, span=max(round(grid.span * grid.cell / cell), 1))
        return extractor

    def with_settings(self, settings: ModelSettings) -> "Extractor":
        """Return a frozen copy for `settings`, which may differ in their windows or their head."""
        with seed_torch():
            extractor = Extractor(settings, design=False)
        extractor.load_state_dict(self.state_dict())
        extractor.tuned_clips = self.tuned_clips
        return extractor.requires_grad_(False).eval().to(self.device)

    @torch.no_grad()
    def load_kernels(self) -> None:
        """Load or compile the kernels now, which the first call would otherwise do."""
        self.forward(torch.zeros(1, self.grid.step, device=self.device))
        with set_kernels_enabled(self.use_kernels):
            resample(np.zeros(1, np.float32), 1, 2)

    def compute_loudness(self, waveforms: Tensor) -> Tensor:
        """Run the gate: (batch, samples) of whole steps -> (batch, hops), zero in silence."""
        return self.grid.repeat(self.gate(waveforms), self.grid.block, self.grid.hop)

    def compute_spectrograms(
        self, waveforms: Tensor, lengths: Tensor, starts: Sequence[int] | None = None
    ) -> Activations:
        """Run the gate and the front ends: the first stage of `compute`."""
        waveforms, frontends = waveforms.to(self.window_pooling.powers.dtype), self.frontend_list
        loudness, mask = self.mask_hops(self.compute_loudness(waveforms), lengths)
        masks = [self._get_frame_mask(mask, frontend) for frontend in frontends]
        spectrograms = run_frontends(frontends, waveforms, masks, lengths=lengths, starts=starts)
        return Activations(loudness, mask, spectrograms, None, waveforms, lengths)

    def mask_hops(self, loudness: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
        """Return the first two fields of `Activations`, from the gate's `loudness`."""
        hop_indices = torch.arange(loudness.shape[1], device=loudness.device)
        hop_count = self.grid.count_hops(lengths)[:, None]
        loudness = loudness * (hop_indices < hop_count)
        mask = loudness > 0 if self.skip_silence else hop_indices < hop_count
        if self.margin:
            margin = (hop_count // 3).clamp_max(self.grid.count_hops(self.margin))
            loudness = loudness * (hop_indices >= margin) * (hop_indices < hop_count - margin)
        return loudness, mask

    def _get_frame_mask(self, mask: Tensor, frontend: Frontend) -> Tensor:
        return self.grid.repeat(mask, self.grid.hop, frontend.hop_length)

    def get_step_mask(self, mask: Tensor, branch: Branch) -> Tensor:
        """Convert a mask of hops (batch, hops) into one of the branch's steps (batch, steps)."""
        return branch.compute_step_mask(self._get_frame_mask(mask, branch.frontend))

    def _get_branch_input(self, branch: Branch, activations: Activations) -> Tensor:
        """Return the input (batch, bins, frames) that `branch` extracts its patches from."""
        spectrogram = activations.spectrograms[branch.frontend_index]
        if not isinstance(branch, SecondLayer):
            return spectrogram
        source_mask = self.get_step_mask(activations.mask, branch.source)
        return branch.pooled(branch.source(spectrogram), source_mask)

    def encode(self, branch: Branch, activations: Activations) -> Tensor:
        """Return the codes (bands, batch, steps, atoms) of one branch, not yet masked."""
        return branch(self._get_branch_input(branch, activations))

    def add_codes(self, activations: Activations) -> Activations:
        codes = [self.encode(branch, activations) for branch in self.branch_list]
        return activations._replace(codes=codes)

    def mask_branch_codes(self, branch: Branch, codes: Tensor, mask: Tensor) -> Tensor:
        """Convert the result of `encode` to the public (batch, steps, channels), 0 if silent."""
        return torch.cat(codes.unbind(), -1) * self.get_step_mask(mask, branch)[..., None]

    def mask_codes(self, activations: Activations) -> list[Tensor]:
        """Return `mask_branch_codes` for each branch."""
        return [
            self.mask_branch_codes(branch, codes, activations.mask)
            for branch, codes in zip(self.branch_list, activations.codes or (), strict=True)
        ]

    def sum_branches(
        self, activations: Activations, indices: Sequence[int], mask: Tensor, grid: TimeGrid
    ) -> list[Tensor]:
        """Sum the codes of the branches at `indices` over the cells of `grid`, within `mask`.

        Returns:
            For each of them (batch, cells, columns), as from `Pooling.sum_cells`.
        """
        branches, codes = self.branch_list, activations.codes
        if codes:
            return [branches[index].sum_cells(codes[index], mask, grid) for index in indices]
        # The CPU kernel's integer products rely on the output range of our own front ends.
        is_fusable = {index: is_unmodified_frontend(branches[index].frontend) for index in indices}
        sums: dict[int, Tensor] = {}
        for use_kernels in set(is_fusable.values()):
            group = [index for index in indices if is_fusable[index] == use_kernels]
            selected = [branches[index] for index in group]
            inputs = [self._get_branch_input(branch, activations) for branch in selected]
            with set_kernels_enabled(use_kernels):
                sums.update(zip(group, encode_and_sum(selected, inputs, mask, grid), strict=True))
        return [sums[index] for index in indices]

    def sum_cells(self, activations: Activations) -> Tensor:
        """Sum every branch's codes over the cells of `TimeGrid.get_padded_length` samples.

        Returns:
            (batch, cells, columns): each cell's active hops, the peak and the sum of their
            loudness, and then each branch's columns.
        """
        grid, mask = self.grid, activations.mask
        loudness = grid.split_into_cells(activations.loudness, 1, grid.hop)
        if self.skip_silence:
            loudness = loudness * mask_above_background(loudness)
            mask = loudness.flatten(1) > 0
        sums = self.sum_branches(activations, range(len(self.branches)), mask, grid)
        gate_columns = [loudness.sign().sum(2), loudness.amax(2), loudness.sum(2)]
        return torch.cat([torch.stack(gate_columns, 2), *sums], 2)

    def read_cells(
        self, activations: Activations, extra_readout: Readout | None = None
    ) -> list[Tensor]:
        """Return the cells, followed by the outputs of `extra_readout`."""
        return [self.sum_cells(activations), *(extra_readout(activations) if extra_readout else ())]


def build_extractor(settings: ModelSettings, seed: int) -> Extractor:
    """Build an untrained, frozen extractor whose initialisation depends only on `seed`."""
    with seed_torch(seed):
        return Extractor(settings).requires_grad_(False).eval()
