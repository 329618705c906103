"""Triton kernel for FISTA. Reference implementation: `fista.iterate`.

Each program iterates on `ROWS` signals until they converge. Their codes stay in registers as a
tuple of tiles. Only the dictionary is reloaded, one tile at a time, from the cache. Each loaded
tile is used in both products: By is computed from Bz, because y is linear in z.
"""

from collections.abc import Hashable

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.nn import functional

from psd_torch.sparse import fista

ROWS = 16  # signals in a program
TILE = 64  # atoms multiplied at a time
OPTIONS = {"num_warps": 8, "num_stages": 1, "enable_fp_fusion": True}
# The (atoms, dim) for which the kernel is compiled, cheapest first. Smaller dictionaries are padded
# with zeros. Larger ones would spill registers on sm_80, sm_86 and sm_90, so they run in torch.
SHAPES = ((128, 32), (128, 64), (64, 128))
RUN_TIME_SIZES = ("n", "dim", "count", "max_iterations", "check_every")


@triton.jit(do_not_specialize=RUN_TIME_SIZES)
def fista_kernel(  # type: ignore[no-untyped-def]
    signals,
    atoms,
    codes,
    n,
    dim,
    count,
    max_iterations,
    check_every,
    tolerance,
    ROWS: tl.constexpr,
    WIDTH: tl.constexpr,
    TILE: tl.constexpr,
    TILES: tl.constexpr,
    RESTART_DELAY: tl.constexpr,
):
    band = tl.program_id(1).to(tl.int64)
    first = tl.program_id(0).to(tl.int64) * ROWS
    row, axis, lane = tl.arange(0, ROWS)[:, None], tl.arange(0, WIDTH)[None, :], tl.arange(0, TILE)
    unconverged = first + row < n
    signals += (band * n + first) * dim
    x = tl.load(signals + row * dim + axis, unconverged & (axis < dim), other=0.0)
    atoms += band * TILES * TILE * WIDTH + lane[:, None] * WIDTH + axis
    codes += (band * n + first) * count + row * count + lane[None, :]

    z = ()
    reconstruction = tl.zeros((ROWS, WIDTH), tl.float32)
    for t in tl.static_range(TILES):
        in_bounds = unconverged & (lane + t * TILE < count)[None, :]
        z += (tl.load(codes + t * TILE, in_bounds, other=0.0),)  # type: ignore[assignment]
        reconstruction = tl.dot(
            z[t], tl.load(atoms + t * TILE * WIDTH), reconstruction, input_precision="tf32x3"
        )
    previous_z, residual = z, x - reconstruction
    since_restart = tl.zeros((ROWS, 1), tl.float32)
    iteration = 0
    remaining = 1

    while remaining > 0:
        momentum = since_restart / (since_restart + 3)
        next_z = ()
        new_reconstruction = tl.zeros((ROWS, WIDTH), tl.float32)
        alignment = tl.zeros((ROWS, TILE), tl.float32)
        violation = tl.zeros((ROWS, TILE), tl.float32)
        for t in tl.static_range(TILES):
            tile = tl.load(atoms + t * TILE * WIDTH)
            extrapolated = z[t] + momentum * (z[t] - previous_z[t])
            stepped = tl.dot(residual, tl.trans(tile), extrapolated, input_precision="tf32x3")
            shrunk = stepped - tl.minimum(tl.maximum(stepped, -1.0), 1.0)
            new_reconstruction = tl.dot(shrunk, tile, new_reconstruction, input_precision="tf32x3")
            alignment += (shrunk - extrapolated) * (shrunk - z[t])
            violation = tl.maximum(violation, tl.abs(shrunk - extrapolated))
            next_z += (shrunk,)  # type: ignore[assignment]
        keeps_momentum = (tl.sum(alignment, 1, keep_dims=True) >= 0) | (iteration < RESTART_DELAY)
        since_restart = tl.where(keeps_momentum, since_restart + 1, 0.0)
        residual = (
            x
            - new_reconstruction
            - since_restart / (since_restart + 3) * (new_reconstruction - reconstruction)
        )
        previous_z, z, reconstruction = z, next_z, new_reconstruction
        iteration += 1

        if (iteration % check_every == 0) | (iteration == max_iterations):
            for t in tl.static_range(TILES):
                tl.store(codes + t * TILE, z[t], unconverged & (lane + t * TILE < count)[None, :])
            unconverged &= tl.max(violation, 1, keep_dims=True) > tolerance
            remaining = tl.where(iteration < max_iterations, tl.sum(unconverged.to(tl.int32)), 0)


def get_padded_shape(count: int, dim: int) -> tuple[int, int] | None:
    """Return the first of `SHAPES` that fits `count` atoms of `dim` dimensions, or None."""
    return next((shape for shape in SHAPES if count <= shape[0] and dim <= shape[1]), None)


def get_constants(count: int, dim: int) -> dict[str, int]:
    """Return the kernel's compile-time arguments for one of `SHAPES`."""
    sizes = {"ROWS": ROWS, "WIDTH": dim, "TILE": TILE, "TILES": count // TILE}
    return sizes | {"RESTART_DELAY": fista.RESTART_DELAY}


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
    count = atoms.shape[1]
    shape = get_padded_shape(count, dim)
    if shape is None or positive:
        return NotImplemented
    codes = signals.new_zeros(band_count, n, count) if start is None else start.contiguous()
    padded = functional.pad(atoms, (0, shape[1] - dim, 0, shape[0] - count))
    max_iterations = min(max_iterations, torch.iinfo(torch.int32).max)
    check_every = fista.CHECK_INTERVAL if tolerance else max_iterations
    arrays = signals.contiguous(), padded.contiguous(), codes
    settings = n, dim, count, max_iterations, check_every, float(tolerance)
    with torch.cuda.device_of(signals):
        launch = fista_kernel[triton.cdiv(n, ROWS), band_count]
        launch(*arrays, *settings, **get_constants(*shape), **OPTIONS)
    return codes


def get_variant_key(signals: Tensor, atoms: Tensor, *_: object) -> Hashable:
    """Return a key that identifies the kernel variant for these arguments."""
    return get_padded_shape(*atoms.shape[1:])


def create_validation_arguments(signals: Tensor, atoms: Tensor, *_: object) -> tuple[object, ...]:
    """Return `run` arguments with high-amplitude noise, and too few iterations for a restart."""
    generator = torch.Generator().manual_seed(0)
    noise = 20 * torch.randn(len(atoms), ROWS + 3, atoms.shape[2], generator=generator)
    return noise.to(atoms.device), atoms, None, fista.RESTART_DELAY // 2, 0.0
