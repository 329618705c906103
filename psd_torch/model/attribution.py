"""Map the evidence for a class onto time and frequency.

Evidence is conserved on its way back through the model. Each feature's is divided among the codes
that it pools, and each code's among the bins and frames of its patch.
"""

from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from psd_torch.frontend.bands import Bands
from psd_torch.frontend.frontend import Frontend
from psd_torch.heads.base import Head
from psd_torch.heads.evidence import compute_feature_evidence
from psd_torch.model.branch import Branch, SecondLayer
from psd_torch.model.chunking import Chunk, compute_chunks, split_into_chunks
from psd_torch.model.extractor import Activations, Extractor
from psd_torch.model.windows import pool_windows
from psd_torch.runtime.integer_math import ceil_div
from psd_torch.sparse.coder import SparseCoder

WINDOW_BLOCK_SIZE = 32  # windows per backward pass
MIN_ENERGY = 1e-6  # of a bin, so that the evidence of an empty patch follows its atoms alone


class Attribution(NamedTuple):
    """The evidence for one class in one clip. Negative values are evidence against it."""

    values: Tensor  # (frequencies, times), in units of the head's margin
    frequencies: Tensor  # (frequencies,), ascending, in Hz
    times: Tensor  # (times,), in seconds


def select_reference_frontend(extractor: Extractor) -> Frontend | None:
    """Return the front end whose bins and frames an attribution has: the first of widest band."""
    candidates = [frontend for frontend in extractor.frontend_list if _has_frequencies(frontend)]
    return max(candidates, key=lambda frontend: frontend.band[1] - frontend.band[0], default=None)


def _has_frequencies(frontend: Frontend) -> bool:
    return frontend.transform.frequencies is not None and frontend.bins > 1


def _sort_frequencies(frontend: Frontend) -> tuple[np.ndarray, np.ndarray]:
    """Return the ascending frequencies (bins,) of `frontend`, and the bin of each."""
    frequencies = np.nan_to_num(np.array(frontend.transform.frequencies))  # an empty mel band: NaN
    order = frequencies.argsort(kind="stable")
    return frequencies[order], order


def unwhiten_atoms(branch: Branch) -> Tensor:
    """Return the patches that each code stands for: (dictionaries, atoms, steps, bands.dim).

    Only a shift-invariant atom has several steps. Without a dictionary, the atoms are unit vectors.
    """
    coder, whitening = branch.coder, branch.whitening
    if isinstance(coder, SparseCoder):
        atoms = coder.dictionary.atoms.detach()
    else:
        identity = torch.eye(coder.width, device=branch.usage.device, dtype=branch.usage.dtype)
        atoms = identity.expand(len(whitening.weight) if whitening else 1, -1, -1)
    if whitening is None:
        return atoms.unflatten(-1, (-1, branch.bands.dim))
    return whitening.inverse_transform(atoms.unflatten(-1, (-1, whitening.keep)))


def compute_cell_gradients(
    extractor: Extractor,
    head: Head,
    class_index: int,
    cells: Tensor,
    sample_count: int,
    weights: Tensor,
) -> Tensor:
    """Return g (cells, columns), such that a code's evidence is code · ∂(g · cells)/∂code.

    A pooled feature f is homogeneous in the codes, so Σ code · ∂f/∂code = power · f. The gradient
    evidence / (power · f) therefore gives each code its fraction. Trends are not homogeneous in the
    codes of one atom, and get none.

    Args:
        weights: (windows,), which sum to 1.
    """
    grid, pooling = extractor.grid, extractor.window_pooling
    gradients, length = torch.zeros_like(cells), torch.full((), sample_count, device=cells.device)
    for first in range(0, len(weights), WINDOW_BLOCK_SIZE):
        block_weights = weights[first : first + WINDOW_BLOCK_SIZE, None]
        count = len(block_weights)
        block = cells[first : first + count + grid.span].clone().requires_grad_()
        with torch.enable_grad():
            windows = pool_windows(
                block, length, first, count, grid, pooling, extractor.skip_silence
            )
        features = windows.values.detach()
        evidence = block_weights * compute_feature_evidence(head, features, class_index)
        evidence[:, extractor.pooled_dim :] = 0
        slopes = (evidence / (pooling.powers * features)).where(features != 0, 0)
        (block_gradients,) = torch.autograd.grad(windows.values, block, slopes)
        gradients[first : first + len(block)] += block_gradients
    return gradients


def attribute_signal(
    extractor: Extractor, blocks: Iterable[Tensor], cell_gradients: Tensor, sample_count: int
) -> Attribution:
    """Run the mono `blocks` through the extractor in chunks, and add up their codes' evidence."""
    grid, reference = extractor.grid, select_reference_frontend(extractor)
    hop, frequencies = grid.block, np.array([sum(extractor.band) / 2])
    if reference:
        hop, frequencies = reference.hop_length, _sort_frequencies(reference)[0]
    values = cell_gradients.new_zeros(len(frequencies), ceil_div(sample_count, hop))

    def add_evidence(chunk: Chunk, activations: Activations) -> list[Tensor]:
        first_cell = (chunk.end - len(chunk)) // grid.cell
        codes = [tensor.clone().requires_grad_() for tensor in activations.codes or ()]
        with torch.enable_grad():
            cells = extractor.sum_cells(activations._replace(codes=codes))[0, chunk.keep]
        gradients = torch.autograd.grad(cells, codes, cell_gradients[first_cell:][chunk.keep])
        output = values[:, first_cell * grid.cell // hop : ceil_div(chunk.end, hop)]
        boundaries = (np.arange(1, output.shape[1]) - 0.5) * hop  # frames are centred
        for branch, code, gradient in zip(extractor.branch_list, codes, gradients, strict=True):
            frontend = branch.frontend
            if isinstance(branch, SecondLayer) or not _has_frequencies(frontend):
                evidence = (code * gradient).sum((0, 3)) / len(frequencies)
                output += _rebin(evidence, boundaries / branch.step, 1)
                continue
            spectrogram = activations.spectrograms[branch.frontend_index]
            evidence = _spread_over_patches(branch, code * gradient, spectrogram)
            evidence = _rebin(evidence, boundaries / frontend.hop_length + 0.5, 1)
            output += _rebin_frequencies(evidence, frontend, frequencies)
        return []

    for chunk in split_into_chunks(blocks, extractor.build_computation().chunk_spec):
        computation = extractor.build_computation(partial(add_evidence, chunk), with_codes=True)
        compute_chunks(computation, [chunk], extractor.device)
    times = torch.arange(values.shape[1], device=values.device, dtype=torch.float64)
    frequencies_hz = frequencies * (grid.time_expansion if reference else 1)
    return Attribution(values, values.new_tensor(frequencies_hz), times * hop / grid.sample_rate)


def _spread_over_patches(branch: Branch, evidence: Tensor, spectrogram: Tensor) -> Tensor:
    """Divide each code's `evidence` within its patch, in proportion to atom² · max(input, 0)².

    (bands, 1, steps, atoms), (1, bins, frames) -> (bins, frames).
    """
    bands = Bands(branch.bands.bins, replace(branch.settings.bands, centre=None))
    spectrogram = spectrogram.relu().requires_grad_()
    with torch.enable_grad():
        patches = bands(spectrogram)
    energies = patches.square() + MIN_ENERGY
    profiles = unwhiten_atoms(branch).square().sum(2)[:, None]
    totals = (energies @ profiles.mT).clamp_min(1e-30)
    patch_evidence = energies * (evidence / totals @ profiles)
    # The adjoint of patch extraction adds overlapping patches.
    return torch.autograd.grad(patches, spectrogram, patch_evidence)[0][0]


def _rebin_frequencies(values: Tensor, frontend: Frontend, frequencies: np.ndarray) -> Tensor:
    """Move `values` (bins, times) from the bins of `frontend` to bins at `frequencies`."""
    centres, order = _sort_frequencies(frontend)
    ends = 2 * centres[[0, -1]] - centres[[1, -2]]
    padded = np.concatenate([ends[:1], centres, ends[1:]])
    edges, boundaries = ((row[1:] + row[:-1]) / 2 for row in (padded, frequencies))
    positions = np.interp(boundaries, edges, np.arange(len(edges)))
    return _rebin(values[torch.as_tensor(order, device=values.device)], positions, 0)


def _rebin(values: Tensor, boundaries: np.ndarray, axis: int) -> Tensor:
    """Sum `values` along `axis` between fractional indices, where element k spans [k, k + 1).

    n `boundaries` give n + 1 sums. The first and the last are open, so the total is conserved.
    """
    values = values.movedim(axis, -1).double()
    size = values.shape[-1]
    positions = values.new_tensor(np.concatenate([[0], boundaries.clip(0, size), [size]]))
    indices = positions.long().clamp_max(size - 1)
    totals = values.cumsum(-1)[..., indices] - (indices + 1 - positions) * values[..., indices]
    return totals.diff().movedim(-1, axis).float()
