"""CPU kernel that shrinks and pools a branch's codes, with a backward pass.

Reference implementation: `branch.sum_cells(branch(frames), hop_mask, grid)`, for which autograd
passes over the codes about fifty times.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from psd_torch.kernels.compiled import kernel
from psd_torch.kernels.folding import get_shrinkage_encoder
from psd_torch.kernels.threads import run_parallel
from psd_torch.model.branch import Branch
from psd_torch.model.time import TimeGrid

SUM, MOMENT, MAXIMUM = range(3)
COST_PER_CODE = 30  # in multiplications of a matrix product
ZERO, HALF = np.float32(0), np.float32(0.5)


def sum_cells(branch: Branch, frames: Tensor, hop_mask: Tensor, grid: TimeGrid) -> Tensor:
    """Return the cells (batch, cells, columns) of one branch's input (batch, bins, frames)."""
    encoder, pooling = get_shrinkage_encoder(branch), branch.pooling
    if encoder is None or pooling.rectify == "none" or pooling.has_squares:
        return branch.sum_cells(branch(frames), hop_mask, grid)
    mask = branch.compute_cell_mask(hop_mask, grid)
    signals = branch.group_by_dictionary(branch.bands(frames))
    drive = encoder.drive(branch.whitening(signals) if branch.whitening else signals)
    zones = np.array([(zone.start, zone.step, len(zone)) for zone in pooling.zones])
    drive = drive.view(branch.bands.count, *mask.shape, -1)
    pooled = _ShrinkAndPool.apply(drive, encoder.threshold, mask, zones)
    if pooling.rectify == "abs":
        pooled = torch.cat([pooled[:, :, :MAXIMUM].sum(3), pooled[:, :, MAXIMUM:].amax(3)], 2)
    statistics = [SUM] + [MOMENT] * pooling.has_trend + [MAXIMUM] * pooling.has_maxima
    return torch.cat([mask.sum(2, keepdim=True), pooled[:, :, statistics].flatten(2)], 2)


class _ShrinkAndPool(torch.autograd.Function):
    """Map the drive (bands, batch, cells, steps, atoms) to (batch, cells, 3, 2, zones, atoms).

    The two small axes are the statistic, and the sign of the codes.
    """

    @staticmethod
    def forward(ctx: Any, drive: Tensor, threshold: Tensor, mask: Tensor, zones: Any) -> Tensor:
        _, batch_size, cell_count, _, atom_count = drive.shape
        pooled = np.zeros((batch_size, cell_count, 3, 2, len(zones), atom_count), np.float32)
        winners = np.full(pooled[:, :, 0].shape, -1, np.int32)
        ctx.save_for_backward(drive, threshold)
        ctx.indices = mask.contiguous().numpy(), zones, winners
        arguments = drive.numpy(force=True), threshold.numpy(force=True), *ctx.indices, pooled
        _run_on_batch(_pool, drive, arguments)
        return torch.from_numpy(pooled)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        drive, threshold = ctx.saved_tensors
        drive_gradient = torch.empty_like(drive)
        threshold_gradients = threshold.new_zeros(drive.shape[1], *threshold.shape)
        outputs = gradient.contiguous(), drive_gradient, threshold_gradients
        arguments = drive.numpy(force=True), threshold.numpy(force=True), *ctx.indices
        _run_on_batch(_backpropagate, drive, (*arguments, *(tensor.numpy() for tensor in outputs)))
        return drive_gradient, threshold_gradients.sum(0), None, None


def _run_on_batch(function: Any, drive: Tensor, arguments: tuple[np.ndarray, ...]) -> None:
    def run_rows(_: int, rows: slice) -> None:
        function(rows.start, rows.stop, *arguments)

    run_parallel(run_rows, 1, drive.shape[1], COST_PER_CODE * drive[:, 0].numel())


@kernel
def _pool(
    start: int,
    stop: int,
    drive: np.ndarray,
    thresholds: np.ndarray,
    mask: np.ndarray,
    zones: np.ndarray,
    winners: np.ndarray,
    pooled: np.ndarray,
) -> None:
    """Accumulate `pooled`, and write to `winners` each maximum's index, band · steps + step."""
    step_count = drive.shape[3]
    for row, cell, zone, sign in np.ndindex(stop - start, mask.shape[1], len(zones), 2):
        row += start
        first, stride, count = zones[zone]
        sums, moments = pooled[row, cell, SUM, sign, zone], pooled[row, cell, MOMENT, sign, zone]
        maxima, indices = pooled[row, cell, MAXIMUM, sign, zone], winners[row, cell, sign, zone]
        direction, weight = np.float32(1 - 2 * sign), np.float32(1 / count)
        for band in range(first, first + stride * count, stride):
            threshold = thresholds[band % len(thresholds)]
            for step in range(step_count):
                if not mask[row, cell, step]:
                    continue
                values, index = drive[band, row, cell, step], np.int32(band * step_count + step)
                time = weight * (np.float32(step) + HALF)
                for atom in range(len(values)):
                    code = max(direction * values[atom] - threshold[atom], ZERO)
                    sums[atom] += weight * code
                    moments[atom] += time * code
                    indices[atom] = index if code > maxima[atom] else indices[atom]
                    maxima[atom] = max(code, maxima[atom])


@kernel
def _backpropagate(
    start: int,
    stop: int,
    drive: np.ndarray,
    thresholds: np.ndarray,
    mask: np.ndarray,
    zones: np.ndarray,
    winners: np.ndarray,
    gradient: np.ndarray,
    drive_gradient: np.ndarray,
    threshold_gradients: np.ndarray,
) -> None:
    """Write `drive_gradient`, and accumulate `threshold_gradients` (batch, dictionaries, atoms)."""
    step_count = drive.shape[3]
    for row, cell, zone, sign in np.ndindex(stop - start, mask.shape[1], len(zones), 2):
        row += start
        first, stride, count = zones[zone]
        sums, moments = (
            gradient[row, cell, SUM, sign, zone],
            gradient[row, cell, MOMENT, sign, zone],
        )
        maxima, indices = gradient[row, cell, MAXIMUM, sign, zone], winners[row, cell, sign, zone]
        direction, weight = np.float32(1 - 2 * sign), np.float32(1 / count)
        for band in range(first, first + stride * count, stride):
            threshold = thresholds[band % len(thresholds)]
            totals = threshold_gradients[row, band % len(thresholds)]
            for step in range(step_count):
                out = drive_gradient[band, row, cell, step]
                if sign == 0:
                    out[:] = ZERO
                if not mask[row, cell, step]:
                    continue
                values, index = drive[band, row, cell, step], np.int32(band * step_count + step)
                time = weight * (np.float32(step) + HALF)
                for atom in range(len(values)):
                    slope = weight * sums[atom] + time * moments[atom]
                    slope += maxima[atom] * np.float32(indices[atom] == index)
                    slope *= np.float32(direction * values[atom] > threshold[atom])
                    out[atom] += direction * slope
                    totals[atom] -= slope
