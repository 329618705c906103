"""CPU kernel for the active-set lasso. Reference implementation: `encode.solve_and_check_gap`.

This is Goldfarb and Idnani's (1983) method on the lasso's dual. The code is always optimal on its
support S. An atom j whose correlation with the residual exceeds λ is added: per unit increase of
its coefficient, those of S change by −u = −G_SS⁻¹G_Sj, which keeps their correlations at ±λ. An
atom whose coefficient reaches zero is removed. G is BᵀB, and G_SS⁻¹ gets rank-one updates.

Correlating with all atoms dominates the cost, so each round selects one candidate per SIMD lane.
"""

import numpy as np
import torch
from torch import Tensor

from psd_torch.kernels.compiled import inlined, kernel
from psd_torch.kernels.packing import pack_panels
from psd_torch.kernels.threads import run_parallel
from psd_torch.kernels.vectors import (
    LANES,
    ROWS,
    allocate_panel,
    broadcast,
    load,
    multiply_indexed,
    reduce_max,
    reduce_sum,
    store,
)

MAX_GRAM_ENTRIES = 2**26
CHUNK_SIZE = 24  # vectors per product with the atoms; a multiple of `ROWS`
TYPICAL_COST = 50  # per signal, in products with the dictionary
MAX_ROUNDS_PER_DIMENSION = 8  # typically fewer than one is needed
# Fractions of a round's maximum violation that an atom needs to be tried, and then to be added.
CANDIDATE_FRACTION, ADD_FRACTION = np.float32(0.4), np.float32(0.2)
MAX_DRIFT = 0.25  # of that violation: the allowed rounding error of the support's correlations
MAX_CORRECTIONS = 12  # of that drift; a signal that needs more exceeds float32 precision
# An atom with a smaller fraction of its energy outside the support's span is linearly dependent.
DEPENDENCE_TOLERANCE = np.float32(1e-6)
ZERO, ONE = np.float32(0), np.float32(1)

State = tuple[np.ndarray, ...]  # z, u, G_Sj, the last update of the inverse, the inverse, and S


def run(
    signals: Tensor, atoms: Tensor, sparsity: float, tolerance: float, positive: bool = False
) -> tuple[Tensor, Tensor]:
    """Return codes (bands, n, atoms) of `signals` (bands, n, dim), and a convergence mask."""
    band_count, n, dim = signals.shape
    atom_count = atoms.shape[1]
    if band_count * atom_count**2 > MAX_GRAM_ENTRIES:
        return NotImplemented
    x, b = signals.contiguous().numpy(), atoms.contiguous().numpy()
    atom_panels = pack_panels(b.mT)
    # torch's memory is aligned to cache lines.
    grams = signals.new_empty(band_count, atom_count, atom_panels.shape[1] * LANES).numpy()
    codes, converged = (
        np.zeros((band_count, n, atom_count), np.float32),
        np.empty((band_count, n), np.bool_),
    )
    settings = np.float32(sparsity), np.float32(tolerance), ZERO if positive else -ONE

    def fill_gram(band: int, rows: slice) -> None:
        _multiply_atoms(b[band, rows], atom_panels[band], grams[band, rows])

    def solve_rows(band: int, rows: slice) -> None:
        problem = x[band, rows], atom_panels[band], grams[band]
        _solve(*problem, codes[band, rows], converged[band, rows], *settings)

    run_parallel(fill_gram, band_count, atom_count, dim * atom_count, CHUNK_SIZE)
    run_parallel(solve_rows, band_count, n, TYPICAL_COST * dim * atom_count)
    return torch.from_numpy(codes), torch.from_numpy(converged)


@kernel
def _multiply_atoms(vectors: np.ndarray, atoms: np.ndarray, out: np.ndarray) -> None:
    """Write the products (n, panels · LANES) of `vectors` (n, dim) and packed `atoms` to `out`."""
    dim, products, rows = vectors.shape[1], allocate_panel(CHUNK_SIZE), out.reshape(-1, LANES)
    offsets, starts = np.arange(dim), np.empty(CHUNK_SIZE, np.intp)
    for first in range(0, len(vectors), CHUNK_SIZE):
        size = min(CHUNK_SIZE, len(vectors) - first)
        for k in range(CHUNK_SIZE):
            starts[k] = (first + min(k, size - 1)) * dim
        tiles = starts[: size + -size % ROWS]
        for panel in range(len(atoms)):
            multiply_indexed(vectors, tiles, offsets, atoms[panel], products)
            for k in range(size):
                store(rows, (first + k) * len(atoms) + panel, load(products, k))


@kernel
def _solve(
    signals: np.ndarray,
    atoms: np.ndarray,
    gram: np.ndarray,
    codes: np.ndarray,
    converged: np.ndarray,
    sparsity: np.float32,
    tolerance: np.float32,
    mirror: np.float32,
) -> None:
    """Write `converged` (n,) and the non-zeros of `codes` (n, atoms).

    The magnitude of a correlation c is max(c, mirror · c): −1 gives |c|, and 0 gives codes ≥ 0.
    """
    max_support, panel_count = min(signals.shape[1], codes.shape[1]), len(atoms)
    chunk, correlations = (
        _allocate_zeros(CHUNK_SIZE * panel_count).reshape(CHUNK_SIZE, panel_count, LANES),
        _allocate_zeros(panel_count),
    )
    candidates, gram_rows = _allocate_zeros(3), gram.reshape(-1, LANES)
    candidates[2] = np.arange(LANES)  # rows: correlation, atom index, lane index
    # These arrays are in the order of `support`, and are zero beyond its size.
    pitch = max_support // LANES + 1
    z, overlaps, u, update = (
        _allocate_zeros(pitch),
        _allocate_zeros(pitch),
        _allocate_zeros(pitch),
        _allocate_zeros(pitch),
    )
    inverse, support = _allocate_zeros(pitch * pitch * LANES), np.zeros(pitch * LANES, np.intp)
    state = z, u, overlaps, update, inverse, support
    max_violation = 0.9 * tolerance * sparsity  # relative gap < violation / λ

    for signal_index in range(len(codes)):
        if signal_index % CHUNK_SIZE == 0:
            _multiply_atoms(
                signals[signal_index : signal_index + CHUNK_SIZE],
                atoms,
                chunk.reshape(CHUNK_SIZE, -1),
            )
        initial = chunk[signal_index % CHUNK_SIZE]  # Bᵀx
        size, weight = 0, ZERO  # G_SS⁻¹ = inverse + weight · update updateᵀ
        corrections_left = MAX_CORRECTIONS
        for rounds_left in range(MAX_ROUNDS_PER_DIMENSION * max_support, -1, -1):
            _correlate(initial, gram_rows, support, z, size, correlations)
            max_correlation = _select_candidates(correlations, candidates, mirror)
            drift = _measure_drift(correlations, support, z, sparsity, size, overlaps)
            if not (
                rounds_left
                and corrections_left
                and max_correlation - sparsity + drift > max_violation
            ):
                break
            if drift > MAX_DRIFT * max(
                max_correlation - sparsity, max_violation
            ):  # correct it by a Newton step
                _update_and_multiply(inverse, weight, update, overlaps, size, u)
                weight, rate = ZERO, _get_max_decrease_rate(z, u, -ONE, size)
                if rate < 1:
                    _apply_step(z, u, -ONE, size)
                else:
                    weight = _step_and_remove_atom(-ONE, rate, size, state)
                    size -= 1
                corrections_left -= 1
                continue
            while reduce_max(load(candidates, 0)) >= sparsity + CANDIDATE_FRACTION * (
                max_correlation - sparsity
            ):
                atom = _pop_best_candidate(candidates)
                for k in range(np.uintp(size)):
                    _set_flat(overlaps, k, gram[np.uintp(atom), np.uintp(support[k])])
                correlation = _get_flat(initial, atom) - _dot(overlaps, z, size)
                magnitude = max(correlation, mirror * correlation)
                if not magnitude - sparsity > ADD_FRACTION * (max_correlation - sparsity):
                    continue
                energy = gram[atom, atom]
                size, weight = _add_atom(
                    atom, energy, correlation, sparsity, max_support, size, weight, state
                )

        converged[signal_index] = _has_converged(
            signals[signal_index],
            initial,
            correlations,
            max_correlation,
            support[:size],
            z,
            sparsity,
            tolerance,
        )
        for k in range(size):
            codes[signal_index, support[k]] = _get_flat(z, k)
        for row in range(size * pitch):
            store(inverse, row, broadcast(0))
        for row in range(pitch):
            store(z, row, broadcast(0))
            store(overlaps, row, broadcast(0))
            store(update, row, broadcast(0))


@inlined
def _add_atom(
    atom: int,
    energy: np.float32,
    correlation: np.float32,
    sparsity: np.float32,
    max_support: int,
    size: int,
    weight: np.float32,
    state: State,
) -> tuple[int, np.float32]:
    """Add `atom` to the support, and return the new support size and rank-one update weight.

    The `overlaps` in `state` must hold G_Sj for this atom.
    """
    z, u, overlaps, update, inverse, support = state
    sign, violation, code = ONE if correlation > 0 else -ONE, abs(correlation) - sparsity, ZERO
    while True:
        _update_and_multiply(inverse, weight, update, overlaps, size, u)
        orthogonal_energy, rate = (
            energy - _dot(overlaps, u, size),
            _get_max_decrease_rate(z, u, sign, size),
        )
        if size == max_support or orthogonal_energy < DEPENDENCE_TOLERANCE * energy:
            orthogonal_energy = ZERO
        if (
            violation * rate < orthogonal_energy
        ):  # the violation reaches zero before any coefficient does
            step_size = sign * violation / orthogonal_energy
            _apply_step(z, u, step_size, size)
            _set_flat(z, size, code + step_size)
            _copy_panel(u, update)
            _set_flat(update, size, -ONE)
            support[size] = atom
            return size + 1, ONE / orthogonal_energy
        if not rate > 0:  # possible only through rounding error
            return size, ZERO
        weight = _step_and_remove_atom(sign, rate, size, state)
        code, violation, size = code + sign / rate, violation - orthogonal_energy / rate, size - 1


@inlined
def _has_converged(
    signal: np.ndarray,
    initial: np.ndarray,
    correlations: np.ndarray,
    max_correlation: np.float32,
    support: np.ndarray,
    z: np.ndarray,
    sparsity: np.float32,
    tolerance: np.float32,
) -> np.bool_:
    """Return whether the relative duality gap is within `tolerance`.

    With the residual r and the dual point w·r, the gap is λ‖z‖₁ − w·zᵀBᵀr + ½(1 − w)²‖r‖².
    """
    squared_error = penalty = alignment = 0.0
    for value in signal:
        squared_error += value * value
    for k, atom in enumerate(support):
        penalty += sparsity * abs(_get_flat(z, k))
        alignment += _get_flat(z, k) * _get_flat(correlations, atom)
        squared_error -= _get_flat(z, k) * (
            _get_flat(initial, atom) + _get_flat(correlations, atom)
        )
    w = min(1.0, float(sparsity / max_correlation))
    gap = penalty - w * alignment + 0.5 * (1 - w) ** 2 * squared_error
    return gap <= tolerance * (0.5 * squared_error + penalty - gap)


@kernel
def _allocate_zeros(row_count: int) -> np.ndarray:
    panel = allocate_panel(row_count)
    panel[:] = 0
    return panel


@inlined
def _get_flat(panel: np.ndarray, index: int) -> np.float32:
    """Read `panel` at a flat `index`. Without bounds checks, row 0 extends over all rows."""
    return panel[0, np.uintp(index)]


@inlined
def _set_flat(panel: np.ndarray, index: int, value: np.float32) -> None:
    panel[0, np.uintp(index)] = value


@inlined
def _copy_panel(source: np.ndarray, target: np.ndarray) -> None:
    for row in range(len(target)):
        store(target, row, load(source, row))


@inlined
def _dot(left: np.ndarray, right: np.ndarray, size: int) -> np.float32:
    sums = broadcast(0)
    for row in range((size + LANES - 1) // LANES):
        sums += load(left, row) * load(right, row)
    return reduce_sum(sums)


@inlined
def _apply_step(z: np.ndarray, u: np.ndarray, step_size: np.float32, size: int) -> None:
    for row in range((size + LANES - 1) // LANES):
        store(z, row, load(z, row) - step_size * load(u, row))


@inlined
def _correlate(
    initial: np.ndarray,
    gram_rows: np.ndarray,
    support: np.ndarray,
    z: np.ndarray,
    size: int,
    correlations: np.ndarray,
) -> None:
    """Write Bᵀx − Gz to `correlations`, four support atoms at a time."""
    panel_count = len(initial)
    _copy_panel(initial, correlations)
    for k in range(0, size, 4):
        starts = support[k], support[k + 1], support[k + 2], support[k + 3]
        weights = _get_flat(z, k), _get_flat(z, k + 1), _get_flat(z, k + 2), _get_flat(z, k + 3)
        for row in range(panel_count):
            remainder = load(correlations, row)
            for term in range(4):
                remainder -= weights[term] * load(gram_rows, starts[term] * panel_count + row)
            store(correlations, row, remainder)


@inlined
def _select_candidates(
    correlations: np.ndarray, candidates: np.ndarray, mirror: np.float32
) -> np.float32:
    """Store each lane's maximum |correlation| and its atom, and return the overall maximum."""
    maxima = index = broadcast(0)
    for row in range(len(correlations)):
        value = max(load(correlations, row), mirror * load(correlations, row))
        index = max(index, (value >= maxima) * np.float32(row))
        maxima = max(value, maxima)
    store(candidates, 0, maxima)
    store(candidates, 1, index * LANES + load(candidates, 2))
    return reduce_max(maxima)


@inlined
def _measure_drift(
    correlations: np.ndarray,
    support: np.ndarray,
    z: np.ndarray,
    sparsity: np.float32,
    size: int,
    drifts: np.ndarray,
) -> np.float32:
    """Write each support correlation's deviation from ±λ, and return the maximum magnitude."""
    for k in range(np.uintp(size)):
        _set_flat(drifts, k, _get_flat(correlations, support[k]))
    maxima = broadcast(0)
    for row in range((size + LANES - 1) // LANES):
        signs = (load(z, row) >= 0) - (broadcast(0) >= load(z, row))
        store(drifts, row, load(drifts, row) - sparsity * signs)
        maxima = max(maxima, abs(load(drifts, row)))
    return reduce_max(maxima)


@inlined
def _pop_best_candidate(candidates: np.ndarray) -> int:
    """Remove the candidate with the maximum |correlation|, and return its atom index."""
    magnitudes = load(candidates, 0)
    is_best = magnitudes >= reduce_max(magnitudes)
    store(candidates, 0, magnitudes - is_best * magnitudes)
    return int(reduce_max(is_best * load(candidates, 1)))


@inlined
def _update_and_multiply(
    inverse: np.ndarray,
    weight: np.float32,
    update: np.ndarray,
    overlaps: np.ndarray,
    size: int,
    u: np.ndarray,
) -> None:
    """Add weight · update updateᵀ to `inverse`, and set u = inverse · overlaps in the same pass."""
    pitch = len(u)
    for row in range(pitch):
        even = odd = broadcast(0)
        if row * LANES < size:
            scaled = weight * load(update, row)
            for k in range(0, size, 2):
                index = k * pitch + row
                first = load(inverse, index) + _get_flat(update, k) * scaled
                second = load(inverse, index + pitch) + _get_flat(update, k + 1) * scaled
                store(inverse, index, first)
                store(inverse, index + pitch, second)
                even += _get_flat(overlaps, k) * first
                odd += _get_flat(overlaps, k + 1) * second
        store(u, row, even + odd)


@inlined
def _get_max_decrease_rate(z: np.ndarray, u: np.ndarray, sign: np.float32, size: int) -> np.float32:
    """Return the maximum relative decrease of a coefficient's magnitude per unit step, or 0."""
    rates = broadcast(0)
    for row in range((size + LANES - 1) // LANES):
        rates = max(sign * load(u, row) / load(z, row), rates)  # ignores NaN from 0 / 0
    return reduce_max(rates)


@inlined
def _swap_remove(panel: np.ndarray, index: int, last: int) -> None:
    _set_flat(panel, index, _get_flat(panel, last))
    _set_flat(panel, last, ZERO)


@inlined
def _step_and_remove_atom(
    sign: np.float32, rate: np.float32, size: int, state: State
) -> np.float32:
    """Step until a coefficient reaches zero, and replace its atom with the last of the support.

    Set the rank-one `update` of the inverse, and return its weight.
    """
    z, u, overlaps, update, inverse, support = state
    pitch, removed, last = len(update), 0, size - 1
    while removed < last and sign * _get_flat(u, removed) / _get_flat(z, removed) != rate:
        removed += 1
    _apply_step(z, u, sign / rate, size)
    _swap_remove(z, removed, last)
    _swap_remove(overlaps, removed, last)
    support[removed] = support[last]
    for row in range(pitch):
        store(update, row, load(inverse, removed * pitch + row))
        store(inverse, removed * pitch + row, load(inverse, last * pitch + row))
        store(inverse, last * pitch + row, broadcast(0))
    for start in range(0, last * pitch * LANES, pitch * LANES):
        _swap_remove(inverse, start + removed, start + last)
    weight = -ONE / _get_flat(update, removed)
    _swap_remove(update, removed, last)
    return weight
