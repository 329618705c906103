"""Novelty detection: score how unusual a sound is, from normal examples only."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from psd_torch.heads.base import Head, TrainingSet
from psd_torch.runtime.checks import require
from psd_torch.settings.classifier import NoveltySettings

NEIGHBOUR_COUNT = 3  # sources; with 1, a single outlier recording would make similar sound normal
MIN_GROUPS = 5  # with fewer, the sources are segments
MIN_SEGMENTS, TARGET_SEGMENTS = 8, 20
SEGMENT_SECONDS = (3.0, 30.0)  # the range of the segments that a recording is divided into
SHARPNESS = 6  # twice the distance of the threshold scores 0.98
LEVEL_TOLERANCE_DB = 9.0  # outside the range of the training windows
LEVEL_COLUMNS = 3  # after the embedding: the lowest and the highest level, and the duration
DURATION_RATIO = 1.5  # between the longest and the shortest window that share a limit
BLOCK_SIZE = 1024  # windows per block


class Novelty(Head):
    """d = 1 − the mean similarity of a window to its nearest ones in three normal sources.

    A window's input is its embedding, followed by the `LEVEL_COLUMNS`. A source is a group of clips
    or, with few of those, a segment of a recording. With e the decibels by which a level lies
    outside its training range, a window has the score 1 / (1 + r⁻⁶), where
    r = max(d / limit, e / `LEVEL_TOLERANCE_DB`). Its limit was measured on normal windows of its
    own duration. A clip has the score of its most unusual window.
    """

    is_open_set = True
    normal: Tensor  # (windows, size)
    centre: Tensor  # (size,): the mean synthetic negative, common to all stationary sounds
    sources: Tensor  # (windows,): source indices from 0
    seconds: Tensor  # (durations,), descending: the longest window that each limit holds for
    limit: Tensor  # (durations,): the distance that the stated fraction of held-out clips exceed
    level_range: Tensor  # (2, 2): the minima of both levels, and their maxima

    def __init__(self, dim: int, classes: int, settings: NoveltySettings) -> None:
        super().__init__(0, classes, None, "mean")  # embeddings need no standardising
        self.false_alarms, self.reads_level = settings.false_alarms, settings.reads_level
        self._source_count = 0
        self.register_buffer("normal", torch.zeros(0, 0))
        self.register_buffer("centre", torch.zeros(0))
        self.register_buffer("sources", torch.zeros(0, dtype=torch.long))
        self.register_buffer("limit", torch.ones(1))
        self.register_buffer("seconds", torch.ones(1))
        self.register_buffer("level_range", torch.zeros(2, 2))
        self.register_load_state_dict_pre_hook(_resize_buffers)

    def get_threshold(self) -> float:
        return 0.5

    def _set_references(self, normal: Tensor, sources: Tensor) -> None:
        self.normal, self.sources, self._source_count = normal, sources, int(sources.max()) + 1

    def _compute_distances(self, similarities: Tensor) -> Tensor:
        """Map the similarities (windows, normal windows) to d (windows,)."""
        nearest = similarities.new_full((similarities.shape[0], self._source_count), -1.0)
        nearest = nearest.scatter_reduce(
            1, self.sources.expand_as(similarities), similarities, "amax"
        )
        return (1 - nearest.topk(NEIGHBOUR_COUNT, 1).values.mean(1)).clamp_min(1e-6)

    def compute_margins(self, standardised: Tensor) -> Tensor:
        """Map inputs (windows, size + 3) to (0, log r): (windows, 2)."""
        windows = functional.normalize(standardised[:, :-LEVEL_COLUMNS] - self.centre)
        blocks = [windows] if torch.compiler.is_compiling() else windows.split(BLOCK_SIZE)
        distances = torch.cat([self._compute_distances(block @ self.normal.T) for block in blocks])
        if self.reads_level:
            levels, (minima, maxima) = standardised[:, -LEVEL_COLUMNS:-1], self.level_range
            bins = (standardised[:, -1:] <= self.seconds[1:]).sum(-1)
            excess = torch.maximum(minima - levels, levels - maxima).amax(-1)
            ratios = torch.maximum(distances / self.limit[bins], excess / LEVEL_TOLERANCE_DB)
        else:
            ratios = distances / self.limit[0]
        return functional.pad(ratios.log()[:, None], (1, 0))

    def compute_logits(self, values: Tensor, weights: Tensor) -> Tensor:
        """Return the logits of each clip's most unusual window of positive weight."""
        margins = self.compute_margins(values.flatten(0, 1))[:, 1].view(weights.shape)
        max_margins = margins.masked_fill(weights <= 0, -torch.inf).amax(1, keepdim=True)
        return functional.pad(SHARPNESS * max_margins, (1, 0))

    def score_clips(self, values: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
        """Score inputs (clips, windows, size + 3). All windows of positive weight count equally."""
        unusual = self.compute_logits(values, weights)[:, 1].sigmoid()
        return (unusual > 0.5).long(), torch.stack([1 - unusual, unusual], 1)

    @torch.no_grad()
    def fit(self, examples: TrainingSet) -> dict[str, float]:
        """Keep `examples` as references, and set the limits by their distances to other sources."""
        clips, groups, times = examples.clips, examples.groups, examples.times
        assert clips is not None and groups is not None and times is not None
        original = clips >= 0 if examples.augmented is None else ~examples.augmented
        segments = _assign_segments(clips, times, original)
        require(
            (segment_count := len(segments[original].unique())) >= MIN_SEGMENTS,
            f"classifier=novelty needs {MIN_SEGMENTS} clips or segments of normal sound (about "
            f"30 s), but got {segment_count}",
        )
        embeddings, levels, durations = examples.features.tensor_split([-LEVEL_COLUMNS, -1], 1)
        self.centre = torch.zeros_like(embeddings[0])
        if examples.synthetic_negatives is not None:
            self.centre = examples.synthetic_negatives[:, :-LEVEL_COLUMNS].mean(0)
        sources = groups if len(groups.unique()) >= MIN_GROUPS else segments
        normal = functional.normalize(embeddings - self.centre)
        self._set_references(normal, sources.unique(return_inverse=True)[1])
        self.level_range.copy_(torch.stack(levels.aminmax(dim=0)))

        blocks = []
        for rows in torch.arange(len(clips), device=clips.device).split(BLOCK_SIZE):
            overlaps = (times[rows, :1] < times[:, 1]) & (times[rows, 1:] > times[:, 0])
            is_same_source = (sources[rows, None] == sources) | (
                (clips[rows, None] == clips) & overlaps
            )
            blocks.append(
                self._compute_distances((normal[rows] @ normal.T).masked_fill(is_same_source, -1))
            )
        distances, durations = torch.cat(blocks), durations[:, 0]

        # A segment of full windows represents a clip. Each shorter window is its own clip.
        bins = ((durations.max() / durations).log() / math.log(DURATION_RATIO)).ceil()
        units = segments.where(bins == 0, torch.arange(len(bins), device=bins.device))
        table = [
            (
                float(durations[mask].max()),
                *self._choose_limit(distances[mask], units[mask], self.sources[mask]),
            )
            for mask in bins.unique()[:, None] == bins
            if mask.sum() >= MIN_SEGMENTS or not bins[mask].any()
        ]
        self.seconds, self.limit, rates = map(normal.new_tensor, zip(*table, strict=True))
        return {"expected_false_alarms": float(rates[0])}

    def _choose_limit(
        self, distances: Tensor, units: Tensor, sources: Tensor
    ) -> tuple[float, float]:
        """Return the distance that a new source exceeds at about `false_alarms`, and that rate.

        This is a hierarchical conformal quantile: every source has the same weight, and so has the
        new one, which may exceed them all.
        """
        unit_ids, indices = units.unique(return_inverse=True)
        maxima = distances.new_zeros(len(unit_ids)).scatter_reduce(0, indices, distances, "amax")
        maxima, order = maxima.sort()
        sources = torch.empty_like(unit_ids).scatter(0, indices, sources)[order]
        unit_counts = sources.bincount()
        rates = 1 - (1 / unit_counts[sources].double()).cumsum(0) / ((unit_counts > 0).sum() + 1)
        index = min(int((rates > self.false_alarms + 1e-9).sum()), len(rates) - 1)
        return float(maxima[index]), float(rates[index])


def _assign_segments(clips: Tensor, times: Tensor, original: Tensor) -> Tensor:
    """Divide each clip into equal segments, and return the index of each window's.

    Args:
        clips, times: (n,) and (n, 2).
        original: (n,), false for the windows of augmentations, which may outlast their clip.
    """
    durations = times.new_zeros(int(clips.max()) + 1)
    durations = durations.scatter_reduce(0, clips[original], times[original, 1], "amax")
    min_seconds = (durations.sum() / TARGET_SEGMENTS).clamp(*SEGMENT_SECONDS)
    counts = (durations / min_seconds).floor().clamp_min(1)
    in_clip = (times.mean(1) * (counts / durations)[clips]).floor().minimum(counts[clips] - 1)
    return ((counts.cumsum(0) - counts)[clips] + in_clip).long()


def _resize_buffers(head: Novelty, state: dict[str, Tensor], prefix: str, *_: Any) -> None:
    for name in ("centre", "seconds", "limit"):
        state[prefix + name] = state[prefix + name].reshape(-1)  # format 3 has a single duration
        setattr(head, name, state[prefix + name])
    head._set_references(state[f"{prefix}normal"], state[f"{prefix}sources"])
