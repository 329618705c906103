"""Pool the cells of a window into its features, for all branches at once."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

from psd_torch.model.pooling import LEVEL_SUM_COLUMN, NEGATIVE_SENTINEL, Pooling

TINY = 1e-30  # keeps the gradient of a root finite at zero
MIN_CODE_MEAN = 1e-4  # a mean far below this has no trend: its centroid is rounding error


class WindowPooling(nn.Module):
    """Pool cells into the statistics of all branches, in a few vectorised operations.

    Args:
        steps: the step of each branch, in samples.

    Attributes:
        width: the number of columns of a cell from `Extractor.sum_cells`.
        trend_dim: the number of trend features, which come last.
    """

    columns: Tensor  # (dim,): the column of a cell that each feature comes from,
    counts: Tensor  # the one that counts its steps,
    sums: Tensor  # and for a deviation or a trend, the one that gives its mean
    is_maximum: Tensor
    is_deviation: Tensor
    powers: Tensor
    steps: Tensor

    def __init__(self, poolings: Sequence[Pooling], steps: Sequence[int]) -> None:
        super().__init__()
        blocks, trends, self.width = (
            list[list[Tensor]](),
            list[list[Tensor]](),
            LEVEL_SUM_COLUMN + 1,
        )
        for pooling, step in zip(poolings, steps, strict=True):
            sums = self.width + 1 + torch.arange(pooling.channels)
            maxima_offset = pooling.columns - 1 - pooling.channels
            for statistic in [*pooling.statistics, *["trend"] * pooling.has_trend]:
                columns = sums + {"mean": 0, "max": maxima_offset}.get(statistic, pooling.channels)
                kinds = statistic == "max", statistic == "std"
                constants = self.width, *kinds, float(pooling.power), float(step)
                block = [
                    columns,
                    sums,
                    *(torch.full(sums.shape, constant) for constant in constants),
                ]
                (trends if statistic == "trend" else blocks).append(block)
            self.width += pooling.columns
        names = "columns", "sums", "counts", "is_maximum", "is_deviation", "powers", "steps"
        for name, parts in zip(names, zip(*blocks, *trends, strict=True), strict=True):
            self.register_buffer(name, torch.cat(parts), persistent=False)
        self.trend_dim = sum(len(block[0]) for block in trends)
        self.has_maxima = any(pooling.has_maxima for pooling in poolings)
        self.has_squares = any(pooling.has_squares for pooling in poolings)
        powers = {pooling.power for pooling in poolings}
        self.power = powers.pop() if len(powers) == 1 else None  # a scalar exponent is much faster

    def forward(self, cells: Tensor, mask: Tensor, cell: int) -> Tensor:
        """Pool each window's cells into (..., windows, dim). A window with no steps gives zeros.

        Args:
            cells: (..., cells, columns). Window k starts at cell k, and any past the end are empty.
            mask: (..., windows, cells per window), false for cells to exclude.
            cell: the length of a cell, in samples.
        """
        spans = unfold_windows(cells, *mask.shape[-2:])
        totals = delayed = torch.zeros_like(spans[..., 0])
        maxima = totals + NEGATIVE_SENTINEL
        for offset in range(mask.shape[-1]):  # one cell at a time, as windows may share many
            values, weight = spans[..., offset], mask[..., offset, None].to(spans.dtype)
            totals = torch.addcmul(totals, values, weight)
            if self.trend_dim and offset:
                delayed = torch.addcmul(delayed, values, weight * (offset * cell))
            if self.has_maxima:
                maxima = torch.maximum(maxima, values + (1 - weight) * NEGATIVE_SENTINEL)
        counts = _select_columns(totals, self.counts)
        inverse_counts = counts.sign() / counts.clamp_min(1)
        pooled = _select_columns(totals, self.columns) * inverse_counts
        means = _select_columns(totals, self.sums) * inverse_counts
        if self.has_squares:
            variance = pooled - means.square()
            deviation = variance.clamp_min(TINY).sqrt() * (variance > 0)
            pooled = torch.where(self.is_deviation, deviation, pooled)
        if self.has_maxima:
            maxima = _select_columns(maxima, self.columns)
            pooled = torch.where(
                self.is_maximum, maxima.clamp_min(NEGATIVE_SENTINEL) * counts.sign(), pooled
            )

        trends, time_offsets = slice(len(self.columns) - self.trend_dim, None), None
        if self.trend_dim:
            delays = _select_columns(delayed, self.sums[trends])
            steps, means, inverse_counts = (
                self.steps[trends],
                means[..., trends],
                inverse_counts[..., trends],
            )
            moments = (
                pooled[..., trends] * steps + delays * inverse_counts
            )  # means · centroids, in samples
            centre = moments.sum(-1, keepdim=True) / means.sum(-1, keepdim=True).clamp_min(
                MIN_CODE_MEAN
            )
            time_offsets = (
                (moments - centre * means) / (means + MIN_CODE_MEAN) * inverse_counts / steps
            )
            pooled = torch.cat([pooled[..., : trends.start], means], -1)
        if self.power != 1:
            pooled = pooled.sign() * pooled.abs().clamp_min(TINY).pow(self.power or self.powers)
        if time_offsets is None:
            return pooled
        return torch.cat([pooled[..., : trends.start], pooled[..., trends] * time_offsets], -1)


def _select_columns(values: Tensor, indices: Tensor) -> Tensor:
    # `index_select` is faster, but its backward pass is nondeterministic on a GPU.
    is_trained_on_gpu = values.requires_grad and not values.is_cpu
    return values[..., indices] if is_trained_on_gpu else values.index_select(-1, indices)


def unfold_windows(cells: Tensor, window_count: int, span: int) -> Tensor:
    """Unfold (..., cells, columns) to (..., windows, columns, span), zero-padded at the end."""
    padding = window_count + span - 1 - cells.shape[-2]
    return functional.pad(cells, (0, 0, 0, padding)).unfold(-2, span, 1)
