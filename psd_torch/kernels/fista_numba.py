"""CPU kernel for FISTA. Reference implementation: `fista.iterate`.

Each SIMD lane holds one signal, whose iterates stay in the CPU cache. When a signal converges,
the next one is loaded into its lane.
"""

import numpy as np
import torch
from torch import Tensor

from psd_torch.kernels.compiled import kernel
from psd_torch.kernels.threads import run_parallel
from psd_torch.kernels.vectors import (
    LANES,
    allocate_zero_panels,
    broadcast,
    load,
    multiply_packed,
    pack_matrix,
    store,
)
from psd_torch.sparse.fista import CHECK_INTERVAL, RESTART_DELAY

TYPICAL_ITERATIONS = 40  # with a non-zero tolerance
ITERATION, SINCE_RESTART, VIOLATION = range(3)  # rows of the per-lane `status` panel


def run(
    signals: Tensor,
    atoms: Tensor,
    start: Tensor | None,
    max_iterations: int,
    tolerance: float,
    positive: bool = False,
) -> Tensor:
    """Solve min_z ½‖x − Bz‖² + ‖z‖₁ for ‖B‖ ≤ 1. Shapes are those of `LassoSolver.solve`."""
    band_count, n, dim = signals.shape
    atom_count = atoms.shape[1]
    codes = signals.new_empty(band_count, n, atom_count) if start is None else start.contiguous()
    x, z = signals.contiguous().numpy(), codes.numpy()
    analysis, synthesis = pack_matrix(atoms.numpy()), pack_matrix(atoms.mT.numpy())
    max_iterations = min(max_iterations, torch.iinfo(torch.int64).max)
    check_every = CHECK_INTERVAL if tolerance else max_iterations
    settings = start is not None, max_iterations, check_every, float(tolerance), RESTART_DELAY

    def solve_rows(band: int, rows: slice) -> None:
        problem = x[band, rows], analysis[band], synthesis[band], z[band, rows]
        scratch = (
            allocate_zero_panels(2, dim),
            allocate_zero_panels(3, atom_count),
            allocate_zero_panels(1, 3)[0],
            np.zeros((2, LANES), np.int64),
        )
        _solve(*problem, *scratch, *settings, np.float32(-np.inf if positive else -1))

    row_cost = (
        2
        * dim
        * atom_count
        * (min(max_iterations, TYPICAL_ITERATIONS) if tolerance else max_iterations)
    )
    run_parallel(solve_rows, band_count, n, row_cost, LANES)
    return codes


@kernel
def _solve(
    signals: np.ndarray,
    analysis: np.ndarray,
    synthesis: np.ndarray,
    codes: np.ndarray,
    signal_panels: np.ndarray,
    code_panels: np.ndarray,
    status: np.ndarray,
    counters: np.ndarray,
    warm_start: bool,
    max_iterations: int,
    check_every: int,
    tolerance: float,
    restart_delay: int,
    lower_threshold: np.float32,
) -> None:
    """Write the `codes` (n, atoms) of `signals` (n, dim). If `warm_start`, start from `codes`."""
    dim, atom_count = signals.shape[1], codes.shape[1]
    x, residual = signal_panels[0], signal_panels[1]
    z, extrapolated, delta = code_panels[0], code_panels[1], code_panels[2]
    # Each lane's signal index and iteration count. A count of 0 marks a free lane.
    signal_indices, iteration_counts = counters[0], counters[1]
    next_signal = 0
    while True:
        steps = 0  # iterations until the next convergence check
        for lane in range(LANES):
            if iteration_counts[lane] == 0:
                signal_indices[lane] = next_signal if next_signal < len(signals) else -1
                if signal_indices[lane] < 0:
                    continue
                for row in range(dim):
                    x[row, lane] = signals[next_signal, row]
                for row in range(atom_count):
                    z[row, lane] = extrapolated[row, lane] = (
                        codes[next_signal, row] if warm_start else 0
                    )
                status[ITERATION, lane] = status[SINCE_RESTART, lane] = 0
                next_signal += 1
            steps_to_check = min(
                check_every - iteration_counts[lane] % check_every,
                max_iterations - iteration_counts[lane],
            )
            steps = min(steps, steps_to_check) if steps else steps_to_check
        if steps == 0:
            return

        iteration, since_restart = load(status, ITERATION), load(status, SINCE_RESTART)
        for _ in range(steps):
            multiply_packed(synthesis, extrapolated, residual)
            for row in range(dim):
                store(residual, row, load(x, row) - load(residual, row))
            multiply_packed(analysis, residual, delta)
            alignment = violation = broadcast(0)
            for row in range(atom_count):
                stepped = load(extrapolated, row) + load(delta, row)
                shrunk = stepped - min(max(stepped, lower_threshold), 1)
                step, change = shrunk - load(extrapolated, row), shrunk - load(z, row)
                alignment += step * change
                violation = max(violation, abs(step))
                store(z, row, shrunk)
                store(delta, row, change)
            iteration += 1
            since_restart = (since_restart + 1) * max(alignment >= 0, restart_delay >= iteration)
            momentum = since_restart / (since_restart + 3)
            for row in range(atom_count):
                store(extrapolated, row, load(z, row) + momentum * load(delta, row))
            store(status, VIOLATION, violation)
        store(status, ITERATION, iteration)
        store(status, SINCE_RESTART, since_restart)

        for lane in range(LANES):
            if signal_indices[lane] < 0:
                continue
            iteration_counts[lane] += steps
            converged = (
                iteration_counts[lane] % check_every == 0
                and not status[VIOLATION, lane] > tolerance
            )
            if converged or iteration_counts[lane] == max_iterations:
                for row in range(atom_count):
                    codes[signal_indices[lane], row] = z[row, lane]
                iteration_counts[lane] = 0
