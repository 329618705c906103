"""Frames of codes about 10 ms apart, and the head that scores them."""

import math
from collections.abc import Sequence
from dataclasses import astuple, replace

import torch
from torch import Tensor, nn
from torch.nn import functional

from psd_torch.frontend.prominence import BANDS, Prominence
from psd_torch.frontend.whitening import Whitening
from psd_torch.heads.frame_network import FrameNetwork
from psd_torch.model.extractor import Activations, Extractor
from psd_torch.runtime.integer_math import ceil_div
from psd_torch.runtime.seeding import seed_torch
from psd_torch.runtime.tracing import split_axis
from psd_torch.settings.branch import WhiteningSettings
from psd_torch.settings.detection import Decoding, FrameSettings

FRAME_SECONDS = 0.011
TINY = 1e-12  # a lower bound for divisors, and for torch's sqrt, which is slow for zeros
PRESENCE_FACTOR = 16  # the smoothing radius of the class divided by that of the presence
DEFAULT_COMPONENTS = 32  # per source, unless their total is given
EVEN_ODDS_PROMINENCE = 2.0  # about 7 dB over the background, in any band
PROMINENCE_SECONDS = 0.06  # the radius of the moving average of the prominence
MAX_SMOOTHING_SECONDS = 2.0  # the radius of the moving average of the class distribution
MAX_FLOOR_SECONDS = 3.0  # the radius within which the background level is estimated
DEFAULT_DECODING = Decoding(0.5, 0.6, 0.1)  # in seconds before any time expansion


def select_frame_hop(extractor: Extractor, seconds: float = FRAME_SECONDS) -> int:
    """Return the divisor of the grid's step, in samples, that is nearest to `seconds`."""
    step, target = extractor.grid.step, seconds * extractor.grid.analysis_rate
    divisors = (size for size in range(1, step + 1) if step % size == 0)
    return min(divisors, key=lambda size: abs(math.log(size / target)))


class FrameFeatures(nn.Module):
    """Every `hop` samples, the principal components of each branch's codes and of each spectrogram.

    A branch gives √(mean code) for each of its pooled channels. A slower source is repeated.

    Args:
        size: the maximum total number of components.
        max_span_seconds: sources with a longer receptive field are dropped. If that would drop all
            front ends, they are all kept.
    """

    def __init__(
        self,
        extractor: Extractor,
        hop: int,
        size: int | None = None,
        max_span_seconds: float = math.inf,
    ) -> None:
        super().__init__()
        self.hop, max_span = hop, max_span_seconds * extractor.grid.analysis_rate
        branches, frontends = extractor.branch_list, extractor.frontend_list
        self.branches = [
            index
            for index, branch in enumerate(branches)
            if branch.bands.get_input_length(1) * branch.frame * branch.frontend.hop_length
            <= max_span
            and branch.frontend.block_length <= max_span
        ]
        self.frontends = [
            index
            for index, frontend in enumerate(frontends)
            if max(4 * frontend.hop_length, frontend.block_length) <= max_span
        ]
        self.frontends = self.frontends or list(range(len(frontends)))
        self.steps = [math.lcm(branches[index].step, hop) for index in self.branches]
        widths = [branches[index].pooling.channels for index in self.branches]
        for frontend in (frontends[index] for index in self.frontends):
            self.steps.append(math.lcm(frontend.hop_length, hop))
            widths.append(frontend.bins * self.steps[-1] // frontend.hop_length)
        components = DEFAULT_COMPONENTS if size is None else max(size // len(widths), 1)
        self.whitening_list = [
            Whitening(1, width, WhiteningSettings(min(components, width), strength=0.5))
            for width in widths
        ]
        self.whitenings = nn.ModuleList(self.whitening_list)
        self.dim = sum(whitening.keep for whitening in self.whitening_list)

    def compute_sources(self, extractor: Extractor, activations: Activations) -> list[Tensor]:
        """Return the input of each whitening: one tensor (batch, steps, width) per source."""
        branches, frontends, sources = extractor.branch_list, extractor.frontend_list, []
        for index, step in zip(self.branches, self.steps, strict=False):
            branch, grid = branches[index], replace(extractor.grid, cell=step)
            (cells,) = extractor.sum_branches(activations, [index], activations.mask, grid)
            means = cells[..., 1 : 1 + branch.pooling.channels]
            if step > branch.step:
                means = means / (step // branch.step)
            is_signed = branch.pooling.rectify == "none"
            sources.append(means if is_signed else means.clamp_min(TINY).sqrt_())
        for index, step in zip(self.frontends, self.steps[len(sources) :], strict=True):
            frames = activations.spectrograms[index].mT
            sources.append(split_axis(frames, 1, step // frontends[index].hop_length).flatten(2))
        return sources

    def fit(self, sources: Sequence[Tensor]) -> None:
        """Fit the components, without labels, to `sources` from `compute_sources`."""
        for whitening, values in zip(self.whitening_list, sources, strict=True):
            whitening.fit(values[None])

    def forward(self, sources: Sequence[Tensor]) -> Tensor:
        """Map `sources` from `compute_sources` to frames (batch, samples / hop, dim)."""
        parts = []
        for whitening, values, step in zip(self.whitening_list, sources, self.steps, strict=True):
            part = functional.linear(values, whitening.weight[0], whitening.bias[0, 0])
            parts.append(part if step == self.hop else part.repeat_interleave(step // self.hop, 1))
        return torch.cat(parts, 2)


class FrameHead(nn.Module):
    """Score each frame from 0 to 1 for each class. The background class always scores 0.

    A head that reads no codes has one score, for any prominent sound. Its network learns a
    correction to the log-odds that the prominence gives, so it works untrained too.

    Args:
        settings: includes the decoder's settings, once training has selected them.
        tags: whether classes may overlap. If not, they share one softmax with "no event".

    Attributes:
        dim: the size of a frame.
    """

    is_event: Tensor  # (outputs,)

    def __init__(
        self, extractor: Extractor, settings: FrameSettings, is_event: Sequence[bool], tags: bool
    ) -> None:
        super().__init__()
        self.settings, self.tags, grid = settings, tags, extractor.grid
        self.features = FrameFeatures(extractor, settings.hop) if settings.reads_codes else None
        block = math.gcd(grid.cell, extractor.with_short_cells().grid.cell)
        self.prominence = Prominence(
            grid.analysis_rate, settings.hop, block, settings.floor // block
        )
        self._prominence_radius = round(PROMINENCE_SECONDS * grid.analysis_rate / settings.hop)
        self.dim = (self.features.dim if self.features else 0) + BANDS
        is_event = is_event if settings.reads_codes else [True]
        self.network = FrameNetwork(self.dim, len(is_event), settings.layers)
        if not settings.reads_codes:
            for parameter in self.network.last.parameters():
                nn.init.zeros_(parameter)
        self.register_buffer("is_event", torch.tensor(is_event), persistent=False)
        self._input_context = max(self.prominence.context - extractor.context, grid.step)

    @property
    def context(self) -> int:
        """The samples to each side that a score needs beyond those of the extractor."""
        radius = max(self.network.context, self._prominence_radius) + self.settings.smoothing
        return radius * self.settings.hop + self._input_context

    def read_frames(self, extractor: Extractor, activations: Activations) -> list[Tensor]:
        """Return the network's input (batch, frames, dim), for waveforms of whole cells."""
        frames = self.prominence(activations.waveforms, activations.lengths)
        if self.features:
            sources = self.features.compute_sources(extractor, activations)
            frames = torch.cat([self.features(sources), frames], 2)
        return [frames]

    def read_scores(self, extractor: Extractor, activations: Activations) -> list[Tensor]:
        """Return (batch, cells, frames in a cell, outputs). Padding and silence score 0."""
        (frames,), hop = self.read_frames(extractor, activations), self.settings.hop
        indices = torch.arange(frames.shape[1], device=frames.device)
        scores = self(frames, indices < ceil_div(activations.lengths, hop)[:, None])
        scores = scores * mask_active_frames(extractor, activations, hop)[..., None]
        return [extractor.grid.split_into_cells(scores, 1, hop)]

    def compute_log_odds(self, frames: Tensor, valid: Tensor | None = None) -> Tensor:
        """Return each output's log-odds against no event: (batch, frames, outputs)."""
        logits = self.network(frames, valid).masked_fill(~self.is_event, -1e4)
        if self.features:
            return logits
        frames = frames if valid is None else frames * valid[..., None]
        prominence = compute_moving_mean(frames, self._prominence_radius).amax(2, keepdim=True)
        return logits + prominence - EVEN_ODDS_PROMINENCE

    def forward(self, frames: Tensor, valid: Tensor) -> Tensor:
        """Score `frames` (batch, frames, dim). `valid` (batch, frames) is false for padding."""
        logits = self.compute_log_odds(frames, valid)
        if self.tags:
            return logits.sigmoid() * valid[..., None]
        scores = functional.pad(logits, (0, 1)).softmax(2)[..., :-1] * valid[..., None]
        radius = self.settings.smoothing
        if not self.features:
            return compute_moving_mean(scores, radius) * valid[..., None]
        if not self.settings.proposes:
            return smooth_class_distribution(scores, radius)
        # The clip head labels the events, so the top class scores the whole presence.
        votes = compute_moving_mean(scores, radius)
        presence = compute_moving_mean(scores.sum(2, keepdim=True), radius // PRESENCE_FACTOR)
        return presence * valid[..., None] * votes / votes.amax(2, keepdim=True).clamp_min(TINY)


def build_default_frame_head(extractor: Extractor) -> FrameHead:
    """Return an untrained head that reads no codes, for a model that has none of its own."""
    grid, (threshold, *durations) = extractor.grid, astuple(DEFAULT_DECODING)
    decoding = Decoding(threshold, *(seconds / grid.time_expansion for seconds in durations))
    floor = round(MAX_FLOOR_SECONDS * grid.analysis_rate)
    settings = FrameSettings(select_frame_hop(extractor), 0, 0, floor, decoding, True, False)
    with seed_torch():
        head = FrameHead(extractor, settings, [True], tags=False)
    return head.requires_grad_(False).to(extractor.window_pooling.powers)


def mask_active_frames(extractor: Extractor, activations: Activations, hop: int) -> Tensor:
    """Return a mask (batch, frames) of the frames of `hop` samples in which the gate is open."""
    unit = math.gcd(hop, extractor.grid.hop)
    loudness = extractor.grid.repeat(activations.loudness, extractor.grid.hop, unit)
    return split_axis(loudness, 1, hop // unit).amax(2) > 0


def compute_moving_mean(values: Tensor, radius: int) -> Tensor:
    """Average `values` (batch, frames, n) over `radius` frames to each side, with zero padding."""
    return functional.avg_pool1d(values.mT, 2 * radius + 1, 1, radius).mT if radius else values


def smooth_class_distribution(scores: Tensor, radius: int) -> Tensor:
    """Average the distribution over classes, but keep each frame's total, and so the event edges.

    pₜ ← Σₖpₜₖ · vₜ / Σₖvₜₖ, where v is the moving mean of `scores` (batch, frames, classes).
    """
    votes = compute_moving_mean(scores, radius)
    return scores.sum(2, keepdim=True) * votes / votes.sum(2, keepdim=True).clamp_min(TINY)
