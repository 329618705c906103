"""Fused CPU kernel for encoding and pooling. Reference implementation: `branch.encode_and_sum`.

Each SIMD lane holds one atom, so pooling needs no cross-lane operation, and lane utilisation does
not depend on clip length. A patch is an offset into the spectrogram, and silent patches are
skipped. Only the codes of `CHUNK_SIZE` patches and `LANES` atoms exist at a time, in the CPU cache.
Short cells are grouped to fill a chunk. `operands` selects which products use int16.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from psd_torch.kernels import shrinkage_numba
from psd_torch.kernels.compiled import kernel
from psd_torch.kernels.folding import build_zone_table, fold_branch, get_foldable_parameters
from psd_torch.kernels.operands import pack_operands
from psd_torch.kernels.packing import pack_cached
from psd_torch.kernels.threads import run_parallel
from psd_torch.kernels.vectors import (
    LANES,
    ROWS,
    allocate_panel,
    broadcast,
    load,
    multiply_indexed,
    reduce_sum,
    store,
)
from psd_torch.model.branch import Branch
from psd_torch.model.time import TimeGrid
from psd_torch.runtime.integer_math import ceil_div

CHUNK_SIZE = 96  # patches; a multiple of `ROWS` on every processor
GROUP_SAMPLES = 2**13
SUM, MOMENT, PEAK = 0, 2, 4  # rows of `totals` for positive codes; add 1 for negative codes
TOTALS_ROWS = 6  # per cell and panel of atoms


def run(
    branches: Sequence[Branch], inputs: Sequence[Tensor], hop_mask: Tensor, grid: TimeGrid
) -> list[Tensor]:
    """Encode and pool in parallel over branches and cells. Unfoldable branches are not fused."""
    hops = np.ascontiguousarray(hop_mask.numpy())
    samples = hops.shape[1] * grid.hop
    cell = min(grid.cell, samples)
    shape = len(hops), samples // cell
    group_size = max(GROUP_SAMPLES // cell, 1)
    arrays: dict[int, np.ndarray] = {}  # branches share spectrograms
    results, jobs, cell_cost = [], [], 0
    for branch, frames in zip(branches, inputs, strict=True):
        parameters = get_foldable_parameters(branch)
        if not parameters:
            results.append(shrinkage_numba.sum_cells(branch, frames, hop_mask, grid))
            continue
        if id(frames) not in arrays:
            arrays[id(frames)] = np.ascontiguousarray(frames.numpy(force=True).swapaxes(1, 2))
        step_cost, arguments = pack_cached(branch, parameters, _pack_branch)
        cells = np.empty((*shape, branch.pooling.columns), np.float32)
        timing = grid.hop, branch.step, cell // branch.step, group_size
        jobs.append((cells, arrays[id(frames)], hops, timing, *arguments))
        results.append(torch.from_numpy(cells))
        cell_cost += step_cost * (cell // branch.step)

    def run_job(job: int, rows: slice) -> None:
        _sum_cells(rows.start, rows.stop, *jobs[job])

    if jobs:
        group_count = shape[0] * ceil_div(shape[1], group_size)
        run_parallel(run_job, len(jobs), group_count, group_size * cell_cost / len(jobs))
    return results


def _pack_branch(branch: Branch) -> tuple[int, tuple[object, ...]]:
    """Return the multiplication count per step, and the trailing arguments of `_sum_cells`."""
    folded, bands, pooling = fold_branch(branch), branch.bands, branch.pooling
    patches = bands.frames, bands.stride, bands.merge, bands.left_padding
    layout = np.array(build_zone_table(branch), np.intp), branch.coder.width
    statistics = (
        pooling.rectify == "split",
        pooling.has_moments,
        pooling.has_maxima,
        pooling.has_trend,
    )
    arguments = patches, *pack_operands(branch, folded, CHUNK_SIZE), layout, statistics
    return bands.count * folded.multiplication_count, arguments


@kernel
def _sum_cells(
    first_row: int,
    stop_row: int,
    cells: np.ndarray,
    spectrograms: np.ndarray,
    mask: np.ndarray,
    timing: tuple[int, int, int, int],
    patches: tuple[int, int, int, int],
    whitening: tuple[np.ndarray, np.ndarray, int, float],
    encoder: tuple[np.ndarray, np.ndarray],
    inputs: tuple[np.ndarray, np.ndarray, float, float],
    layout: tuple[np.ndarray, int],
    statistics: tuple[bool, bool, bool, bool],
) -> None:
    """Fill cell groups `first_row` to `stop_row` of `cells` (batch, cells, columns).

    Groups are indexed across the batch. `spectrograms` is (batch, frames, bins), and `mask` is
    (batch, hops).
    """
    # Samples per hop, samples per step, steps per cell, and cells per group.
    hop, step, steps, group_size = timing
    frames, stride, merge, lead = patches
    projections, shifts, component_count, normalise = whitening
    weights, shrinkage = encoder
    patch_offsets, whitened_offsets, patch_scale, whitened_scale = inputs
    zones, atom_count = layout
    bins, has_projection = spectrograms.shape[2], projections.shape[1] > 0

    panel_count, group_count = weights.shape[1], (cells.shape[1] + group_size - 1) // group_size
    merged = np.empty(
        (((group_size * steps - 1) * stride + frames) * bins + LANES, 1), weights.dtype
    )
    whitened = allocate_panel(projections.shape[1] * CHUNK_SIZE).reshape(
        projections.shape[1], CHUNK_SIZE, LANES
    )
    normalised = np.empty((projections.shape[1] * CHUNK_SIZE, LANES), weights.dtype)
    activations = allocate_panel(CHUNK_SIZE)
    gains, times = np.empty(CHUNK_SIZE, np.float32), np.empty(CHUNK_SIZE, np.float32)
    totals = allocate_panel(group_size * panel_count * TOTALS_ROWS)
    active_steps, starts = np.empty(group_size * steps, np.intp), np.empty(CHUNK_SIZE, np.intp)
    cell_rows = np.empty(CHUNK_SIZE, np.intp)  # the first `totals` row of each patch's cell
    whitened_starts = np.arange(CHUNK_SIZE) * LANES
    gains[:] = whitened_scale

    for row in range(first_row, stop_row):
        clip, cell = row // group_count, row % group_count * group_size
        out = cells[clip, cell : cell + group_size]
        count = _find_active_steps(
            mask[clip], hop, step, cell * steps, active_steps[: len(out) * steps]
        )
        for k in range(len(out)):
            out[k, 0] = 0
        for k in range(count):
            out[active_steps[k] // steps, 0] += 1
        if count:
            frame_count = (active_steps[count - 1] - active_steps[0]) * stride + frames
            first_frame = (cell * steps + active_steps[0]) * stride * merge - lead
            target = merged[active_steps[0] * stride * bins :]
            _merge_frames(spectrograms[clip], first_frame, frame_count, merge, patch_scale, target)
        for zone in range(len(zones)):
            first_bin, band_stride, zone_bands = zones[zone, 0], zones[zone, 1], zones[zone, 2]
            dictionary = zone if len(weights) > 1 else 0
            for k in range(len(out) * panel_count * TOTALS_ROWS):
                store(totals, k, broadcast(0))
            index, zone_band = 0, 0  # of the next patch
            for chunk_start in range(0, count * zone_bands, CHUNK_SIZE):
                size = min(CHUNK_SIZE, count * zone_bands - chunk_start)
                padded_size = size + -size % ROWS
                for k in range(size):
                    starts[k] = (
                        active_steps[index] * stride * bins + first_bin + zone_band * band_stride
                    )
                    cell_rows[k] = (
                        active_steps[index] // steps * panel_count * TOTALS_ROWS
                        if group_size > 1
                        else 0
                    )
                    times[k] = (
                        active_steps[index] % steps if group_size > 1 else active_steps[index]
                    ) + 0.5
                    zone_band += 1
                    if zone_band == zone_bands:
                        index, zone_band = index + 1, 0
                for k in range(size, padded_size):
                    starts[k] = starts[0]
                signals, row_starts, offsets = merged, starts[:padded_size], patch_offsets
                if has_projection:
                    for panel in range(len(whitened)):
                        matrix = projections[dictionary, panel]
                        multiply_indexed(merged, row_starts, patch_offsets, matrix, whitened[panel])
                    _shift_and_sum_squares(whitened, shifts[dictionary], size, activations)
                    if normalise:
                        _compute_gains(
                            activations, size, component_count, normalise, whitened_scale, gains
                        )
                    _apply_gains(whitened, gains, size, normalised)
                    signals, row_starts, offsets = (
                        normalised,
                        whitened_starts[:padded_size],
                        whitened_offsets,
                    )
                for panel in range(panel_count):
                    multiply_indexed(
                        signals, row_starts, offsets, weights[dictionary, panel], activations
                    )
                    panel_shrinkage = shrinkage[dictionary, panel]
                    _shrink_and_pool(
                        activations,
                        times,
                        cell_rows[:size],
                        panel_shrinkage,
                        statistics,
                        totals[panel * TOTALS_ROWS :],
                    )
            _write_zone(totals, zone, len(zones), zone_bands, atom_count, statistics, out)


@kernel
def _find_active_steps(
    mask: np.ndarray, hop: int, step: int, first: int, active_steps: np.ndarray
) -> int:
    """Write the steps that overlap an active hop of `mask` to `active_steps`; return the count."""
    count = 0
    for index in range(len(active_steps)):
        start = (first + index) * step
        for hop_index in range(start // hop, (start + step - 1) // hop + 1):
            if mask[hop_index]:
                active_steps[count] = index
                count += 1
                break
    return count


@kernel
def _merge_frames(
    spectrogram: np.ndarray,
    first: int,
    row_count: int,
    merge: int,
    scale: float,
    merged: np.ndarray,
) -> None:
    """Write `row_count` scaled means of `merge` frames each to `merged`, from frame `first`.

    Frames out of range count as zeros.
    """
    bins, weight = spectrogram.shape[1], np.float32(scale / merge)
    source = spectrogram.reshape(-1, 1)
    for row in range(row_count):
        start = first + row * merge
        frames = range(max(start, 0), min(start + merge, len(spectrogram)))
        # A vector store may overrun into the next row, which is written afterwards.
        vectorised_bins = bins if (frames.stop + 1) * bins + LANES <= source.size else 0
        for k in range(0, vectorised_bins, LANES):
            mean = broadcast(0)
            for frame in frames:
                mean += weight * load(source, frame * bins + k)
            store(merged, row * bins + k, mean)
        for k in range(vectorised_bins, bins):  # also in SIMD, for identical rounding
            mean = broadcast(0)
            for frame in frames:
                mean += weight * broadcast(spectrogram[frame, k])
            store(merged, row * bins + k, mean)


@kernel
def _shift_and_sum_squares(
    whitened: np.ndarray, shifts: np.ndarray, size: int, squares: np.ndarray
) -> None:
    """Dequantise `whitened`, add its bias, and write each patch's lane-wise sum of squares."""
    for k in range(size):
        store(squares, k, broadcast(0))
    for panel in range(len(whitened)):
        values, scale, shift = whitened[panel], load(shifts[panel], 0), load(shifts[panel], 1)
        for k in range(size):
            shifted = load(values, k) * scale + shift
            store(values, k, shifted)
            store(squares, k, load(squares, k) + shifted * shifted)


@kernel
def _compute_gains(
    squares: np.ndarray,
    size: int,
    component_count: int,
    normalise: float,
    scale: float,
    gains: np.ndarray,
) -> None:
    """Write scale / √(mean(y²) + normalise) for each patch to `gains`."""
    for k in range(size):
        gains[k] = reduce_sum(load(squares, k))
    for k in range(size):
        gains[k] = np.float32(scale) / np.sqrt(
            gains[k] / np.float32(component_count) + np.float32(normalise)
        )


@kernel
def _apply_gains(whitened: np.ndarray, gains: np.ndarray, size: int, out: np.ndarray) -> None:
    for panel in range(len(whitened)):
        values = whitened[panel]
        for k in range(size):
            store(out, panel * CHUNK_SIZE + k, gains[k] * load(values, k))
        for k in range(size, size + -size % ROWS):
            store(out, panel * CHUNK_SIZE + k, broadcast(0))


@kernel
def _shrink_and_pool(
    activations: np.ndarray,
    times: np.ndarray,
    cell_rows: np.ndarray,
    shrinkage: np.ndarray,
    statistics: tuple[bool, bool, bool, bool],
    totals: np.ndarray,
) -> None:
    """Soft-threshold one panel of `activations`, and accumulate the codes in `totals`.

    `cell_rows` holds the first `totals` row of each patch's cell.
    """
    scale, positive_bias, negative_bias = load(shrinkage, 0), load(shrinkage, 1), load(shrinkage, 2)
    has_trend = statistics[3]
    first = 0
    while first < len(cell_rows):
        cell_row, stop = cell_rows[first], first + 1
        if cell_rows[len(cell_rows) - 1] == cell_row:
            stop = len(cell_rows)
        while stop < len(cell_rows) and cell_rows[stop] == cell_row:
            stop += 1
        positive_sum = negative_sum = positive_moment = negative_moment = broadcast(0)
        positive_peak, negative_peak = (
            load(totals, cell_row + PEAK),
            load(totals, cell_row + PEAK + 1),
        )
        for k in range(first, stop):
            activation, time = load(activations, k), broadcast(times[np.uintp(k)])
            positive, negative = (
                max(0, positive_bias + scale * activation),
                max(0, negative_bias - scale * activation),
            )
            positive_sum += positive
            negative_sum += negative
            positive_peak = max(positive_peak, positive)
            negative_peak = max(negative_peak, negative)
            positive_moment += positive * (time if has_trend else positive)
            negative_moment += negative * (time if has_trend else negative)
        store(totals, cell_row + SUM, load(totals, cell_row + SUM) + positive_sum)
        store(totals, cell_row + SUM + 1, load(totals, cell_row + SUM + 1) + negative_sum)
        store(totals, cell_row + PEAK, positive_peak)
        store(totals, cell_row + PEAK + 1, negative_peak)
        store(totals, cell_row + MOMENT, load(totals, cell_row + MOMENT) + positive_moment)
        store(totals, cell_row + MOMENT + 1, load(totals, cell_row + MOMENT + 1) + negative_moment)
        first = stop


@kernel
def _write_zone(
    totals: np.ndarray,
    zone: int,
    zone_count: int,
    zone_bands: int,
    atom_count: int,
    statistics: tuple[bool, bool, bool, bool],
    cells: np.ndarray,
) -> None:
    """Write one zone's `totals` to `cells` (cells, columns), as `Pooling.sum_cells` does."""
    split, with_moments, with_maxima, _ = statistics
    panel_count, first = (atom_count + LANES - 1) // LANES, 1 + zone * atom_count
    sign_panels = np.empty((2 * panel_count, LANES), np.float32)
    by_atom = sign_panels.reshape(2, -1)
    for row in range(SUM, PEAK + 1, 2):
        if (row == MOMENT and not with_moments) or (row == PEAK and not with_maxima):
            continue
        weight = np.float32(1 if row == PEAK else 1 / zone_bands)
        for cell in range(len(cells)):
            for panel in range(panel_count):
                totals_row = (cell * panel_count + panel) * TOTALS_ROWS + row
                positive, negative = load(totals, totals_row), load(totals, totals_row + 1)
                if not split:
                    positive = max(positive, negative) if row == PEAK else positive + negative
                store(sign_panels, panel, weight * positive)
                store(sign_panels, panel_count + panel, weight * negative)
            for sign_index in range(1 + split):
                # An unsigned index avoids Numba's slow wraparound check.
                column = np.uintp(first + sign_index * zone_count * atom_count)
                for atom in range(np.uintp(atom_count)):
                    cells[cell, column + atom] = by_atom[sign_index, atom]
        first += zone_count * atom_count * (2 if split else 1)
