"""Find the excerpts of a set of files that activate an atom most."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from psd_torch.audio.decoding import UnreadableAudio
from psd_torch.audio.sources import read_source
from psd_torch.datasets.clips import escape_path
from psd_torch.inspection.atoms import BranchAtoms, get_bin_frequencies
from psd_torch.inspection.players import Excerpt, Player
from psd_torch.model.chunking import compute_signal
from psd_torch.model.extractor import Activations
from psd_torch.model.model import Model
from psd_torch.plots.mosaic import apply_colormap
from psd_torch.runtime.checks import require_setting

MAX_SEARCHED_SECONDS = 600
DEFAULT_ATOM_COUNT = 8
EXCERPT_COUNT, EXCERPT_SECONDS = 3, 1.0
MARK_OPACITY = 0.4
MIN_MARK_SECONDS = 0.04  # so that a patch of one frame is visible

type AtomId = tuple[str, int]  # a branch, and an index as in `BranchAtoms`


class Peaks(NamedTuple):
    """The largest code of each of a branch's atoms in each cell. All are (cells, atoms)."""

    magnitudes: np.ndarray
    path_indices: np.ndarray
    seconds: np.ndarray
    bands: np.ndarray


class AtomExamples(NamedTuple):
    name: str
    image: np.ndarray  # (width, frames, 3)
    players: list[Player]


def parse_atom_names(names: Sequence[str], atom_sets: Sequence[BranchAtoms]) -> list[AtomId]:
    """Parse names such as main:12."""
    counts = {atoms.branch: atoms.usage.size for atoms in atom_sets}
    ranges = ", ".join(f"{branch}:0 to {branch}:{count - 1}" for branch, count in counts.items())
    pairs = [name.partition(":")[::2] for name in names]
    for name, (branch, index) in zip(names, pairs, strict=True):
        require_setting(
            index.isdecimal() and int(index) < counts.get(branch, 0),
            "atoms",
            f"must name atoms of the model ({ranges or 'it has none'}), not {name}",
        )
    return [(branch, int(index)) for branch, index in pairs]


@torch.no_grad()
def find_peaks(model: Model, paths: Sequence[Path]) -> dict[str, Peaks]:
    """Search the first chunk of each file, in random order, for `MAX_SEARCHED_SECONDS` in all."""
    extractor, grid = model.extractor, model.extractor.grid

    def read_peaks(activations: Activations) -> Iterator[Tensor]:
        for branch, codes in zip(extractor.branch_list, activations.codes or (), strict=True):
            codes = codes.abs() * extractor.get_step_mask(activations.mask, branch)[..., None]
            magnitudes, steps = grid.split_into_cells(codes, 2, branch.step).max(3)
            bands = torch.arange(len(codes), device=codes.device)[:, None, None, None]
            bands = bands.expand_as(steps)
            if branch.settings.bands.shared:
                magnitudes, bands = magnitudes.max(0, keepdim=True)
                steps = steps.gather(0, bands)
            for values in (magnitudes, steps * branch.step, bands):
                yield values.permute(1, 2, 0, 3).flatten(2)

    computation = extractor.build_computation(lambda stages: list(read_peaks(stages)), True)
    parts: dict[str, list[Peaks]] = defaultdict(list)
    searched_samples = 0
    for index in np.random.default_rng(0).permutation(len(paths)):
        try:
            blocks = read_source(paths[index], model.sample_rate)
            chunk = next(compute_signal(computation, blocks, model.device))
        except UnreadableAudio:
            continue
        outputs = [output.numpy(force=True) for output in chunk.outputs]
        for branch, first in zip(extractor.branches, range(0, len(outputs), 3), strict=True):
            magnitudes, offsets, bands = outputs[first : first + 3]
            seconds = (np.arange(len(offsets))[:, None] * grid.cell + offsets) / grid.sample_rate
            parts[branch].append(Peaks(magnitudes, np.full_like(bands, index), seconds, bands))
        searched_samples += max(chunk.end, grid.cell)
        if searched_samples >= MAX_SEARCHED_SECONDS * grid.analysis_rate:
            break
    return {
        branch: Peaks(*map(np.concatenate, zip(*peaks, strict=True)))
        for branch, peaks in parts.items()
    }


def _select_atoms(peaks: Mapping[str, Peaks], atom_sets: Sequence[BranchAtoms]) -> list[AtomId]:
    """Return the atom with the largest code of each branch, then the second largest, and so on."""
    ranked = [
        (rank, atoms.branch, int(index))
        for atoms in atom_sets
        for rank, index in enumerate(np.argsort(-peaks[atoms.branch].magnitudes.max(0)))
    ]
    return [row[1:] for row in sorted(ranked, key=lambda row: row[0])[:DEFAULT_ATOM_COUNT]]


def collect_atom_examples(
    model: Model,
    atom_sets: Sequence[BranchAtoms],
    paths: Sequence[Path],
    atom_ids: Sequence[AtomId] = (),
) -> list[AtomExamples]:
    """Return the strongest excerpts of each of `atom_ids`, or else of the most active atoms."""
    if not atom_sets or not (peaks := find_peaks(model, paths)):
        return []
    atoms_by_branch, examples = {atoms.branch: atoms for atoms in atom_sets}, []
    expansion = model.extractor.grid.time_expansion
    for branch, index in atom_ids or _select_atoms(peaks, atom_sets):
        atoms, players = atoms_by_branch[branch], list[Player]()
        magnitudes, path_indices, times, bands = (field[:, index] for field in peaks[branch])
        while len(players) < EXCERPT_COUNT and magnitudes.any():
            cell = magnitudes.argmax()
            path = paths[path_indices[cell]]
            title = f"{escape_path(path.name)}, code {magnitudes[cell]:.2g}"
            players.append(_build_player(model, atoms, path, times[cell], bands[cell], title))
            # A sound at the edge of a cell is also the peak of the next one.
            overlaps = np.abs(times - times[cell]) * expansion < EXCERPT_SECONDS / 2
            magnitudes = magnitudes * ~(overlaps & (path_indices == path_indices[cell]))
        image = (255 * apply_colormap(atoms.get_pattern(index).T[::-1])).astype(np.uint8)
        examples.append(AtomExamples(f"{branch}:{index}", image, players))
    return examples


def _build_player(
    model: Model, atoms: BranchAtoms, path: Path, time: float, band: int, title: str
) -> Player:
    """Return the excerpt around `time`, in seconds, with a mark on the patch of `band`."""
    branch = model.extractor.branch_list[list(model.extractor.branches).index(atoms.branch)]
    expansion = model.extractor.grid.time_expansion
    start = max(time - EXCERPT_SECONDS / expansion / 2, 0)
    excerpt = Excerpt(model, path, start, EXCERPT_SECONDS / expansion)
    mark_seconds = max(atoms.seconds, MIN_MARK_SECONDS / expansion)
    mask = np.ones(excerpt.decibels.shape, bool)
    mask &= np.abs(start + excerpt.times - time) <= mark_seconds / 2
    if (frequencies_hz := get_bin_frequencies(branch)) is not None:
        band_hz = frequencies_hz[band * branch.bands.step :][: branch.bands.width] * expansion
        rows = np.abs(excerpt.frequencies_hz - np.nan_to_num(band_hz)).argmin(0)
        mask[: rows.min()] = mask[rows.max() + 1 :] = False
    return excerpt.build_player({title: MARK_OPACITY * mask})
