"""The atoms of a branch as spectrogram patches, with chord names and usage statistics."""

import functools
from collections import Counter
from dataclasses import dataclass
from typing import TypedDict

import numpy as np
import torch

from psd_torch.frontend.constant_q import ConstantQ
from psd_torch.inspection.chords import Chord, identify_chord
from psd_torch.inspection.synthesis import synthesize_atom
from psd_torch.model.attribution import unwhiten_atoms
from psd_torch.model.branch import Branch, SecondLayer
from psd_torch.model.model import Model
from psd_torch.sparse.coder import SparseCoder

RANDOM_ATOM_COUNT = 4096
MAX_P_VALUE = 0.001  # low, since each of about 25 names is tested


class ChordCount(TypedDict):
    name: str
    learned: int  # atoms with this name
    random: float  # their expected number in a random dictionary of the same size
    above_chance: bool


@torch.no_grad()
def compute_atom_patterns(branch: Branch) -> np.ndarray:
    """Return unwhitened atoms (bands, atoms, frames, width) in [-1, 1], with positive peaks."""
    atoms = _normalise_atoms(unwhiten_atoms(branch).flatten(2))
    return atoms.unflatten(-1, (-1, branch.bands.width)).float().cpu().numpy()


def _normalise_atoms(atoms: torch.Tensor) -> torch.Tensor:
    """Scale `atoms` (..., dim) to [-1, 1], and make the stronger side of each positive."""
    atoms = atoms * torch.where(atoms.pow(3).sum(-1, keepdim=True) < 0, -1, 1)
    return atoms / atoms.abs().amax(-1, keepdim=True).clamp_min(1e-12)


@functools.cache
def _count_random_chords(frequencies_hz: tuple[float, ...]) -> Counter[str]:
    """Count the names of `RANDOM_ATOM_COUNT` Gaussian atoms over these bins."""
    rng = torch.Generator().manual_seed(0)
    atoms = _normalise_atoms(torch.randn(RANDOM_ATOM_COUNT, len(frequencies_hz), generator=rng))
    return Counter(identify_chord(atom, np.array(frequencies_hz)).name for atom in atoms.numpy())


def get_bin_frequencies(branch: Branch) -> np.ndarray | None:
    """Return the frequency in Hz (bins,) of each input bin, or None if the bins have none."""
    bin_frequencies = (
        None if isinstance(branch, SecondLayer) else branch.frontend.transform.frequencies
    )
    return None if bin_frequencies is None else np.array(bin_frequencies)


@dataclass
class BranchAtoms:
    """The atoms of one branch, indexed in band-major order like the codes."""

    branch: str
    patterns: np.ndarray  # (bands, atoms, frames, width)
    frequencies_hz: np.ndarray | None  # (bands, width)
    usage: np.ndarray  # (bands, atoms): fraction of signals with a non-zero code
    seconds: float  # duration of one atom
    pitched: bool  # single-frame atoms with a resolution of a semitone or finer
    musical: bool  # pitched, and displayed with note and chord names

    @functools.cached_property
    def chords(self) -> list[Chord]:
        count = self.usage.size if self.pitched else 0
        return [identify_chord(*self.get_spectrum(index)) for index in range(count)]

    @functools.cached_property
    def chord_counts(self) -> list[ChordCount]:
        """The count of each name among pitched atoms and among random ones, most frequent first."""
        from scipy.special import bdtrc

        assert self.frequencies_hz is not None
        size, learned = len(self.chords), Counter(chord.name for chord in self.chords)
        random = _count_random_chords(tuple(self.frequencies_hz[0]))
        rows = []
        for name in sorted(learned | random, key=lambda name: (-learned[name], name)):
            # One pseudo-count keeps a name that no random atom got from being impossible.
            p_value = bdtrc(learned[name] - 1, size, (random[name] + 1) / (RANDOM_ATOM_COUNT + 1))
            rows.append(
                ChordCount(
                    name=name,
                    learned=learned[name],
                    random=size * random[name] / RANDOM_ATOM_COUNT,
                    above_chance=bool(p_value < MAX_P_VALUE),
                )
            )
        return rows

    def describe_count(self, name: str) -> str:
        row = next(row for row in self.chord_counts if row["name"] == name)
        return f"{row['learned']} learned, {row['random']:.0f} random"

    def get_pattern(self, index: int) -> np.ndarray:
        return self.patterns[divmod(index, self.usage.shape[1])]

    def get_spectrum(self, index: int) -> tuple[np.ndarray, np.ndarray]:
        """Return a pitched atom's values (width,) and their frequencies in Hz."""
        assert self.frequencies_hz is not None
        return self.get_pattern(index)[0], self.frequencies_hz[index // self.usage.shape[1]]

    def synthesize_audio(self, index: int) -> tuple[np.ndarray, int]:
        return synthesize_atom(*self.get_spectrum(index), self.chords[index])

    def select_examples(self) -> dict[str, int]:
        """Return the index of the clearest atom for each chord name, simplest chords first."""

        def compute_clarity(index: int) -> float:
            chord = self.chords[index]
            min_peak = min(self.get_spectrum(index)[0][list(chord.peaks)], default=0)
            return chord.purity * min_peak if chord.peaks else -chord.purity

        index_by_name = {
            self.chords[k].name: k for k in sorted(range(len(self.chords)), key=compute_clarity)
        }

        def get_sort_key(item: tuple[str, int]) -> tuple[int, int]:
            peaks = self.chords[item[1]].peaks
            return (len(peaks), peaks[-1] - peaks[0]) if peaks else (99, 0)

        return dict(sorted(index_by_name.items(), key=get_sort_key))


def collect_atoms(model: Model, chords: bool = False) -> list[BranchAtoms]:
    """Return the atoms of each branch that has a dictionary.

    Args:
        chords: whether the model was trained on music. This cannot be inferred from the atoms, as
            any set of peaks gets a chord name, even those of a dog's bark.
    """
    atom_sets = []
    for name, branch in zip(model.extractor.branches, model.extractor.branch_list, strict=True):
        if not isinstance(branch.coder, SparseCoder):
            continue
        atom_patterns, bands, frequencies_hz = (
            compute_atom_patterns(branch),
            branch.bands,
            get_bin_frequencies(branch),
        )
        pitched = False
        if bands.count > len(atom_patterns):  # a shared dictionary has no fixed frequencies
            frequencies_hz = None
        if frequencies_hz is not None:
            frequencies_hz = np.lib.stride_tricks.sliding_window_view(frequencies_hz, bands.width)[
                :: bands.step
            ]
            resolves_semitones = bands.width > 2 and frequencies_hz[0, 1] / frequencies_hz[
                0, 0
            ] < 2 ** (1.01 / 12)
            logarithmic = isinstance(branch.frontend.transform, ConstantQ)
            pitched = bool(resolves_semitones) and logarithmic and atom_patterns.shape[2] == 1
        seconds = atom_patterns.shape[2] * branch.step / bands.stride / model.sample_rate
        usage = branch.usage.cpu().numpy().reshape(atom_patterns.shape[:2])
        atom_sets.append(
            BranchAtoms(
                name, atom_patterns, frequencies_hz, usage, seconds, pitched, pitched and chords
            )
        )
    return atom_sets


def compute_atom_influence(model: Model) -> dict[str, np.ndarray]:
    """Return each branch's atom weights for each class: (classes, bands·atoms).

    An atom's weight is the sum of the classifier's weights over its features, divided by the RMS of
    those sums over all atoms.
    """
    names, branches = model.extractor.branches, model.extractor.branch_list
    weights = model.require_head().get_feature_importance().cpu()
    sizes = [branch.pooling.dim for branch in branches]
    branch_weights = weights[:, : sum(sizes)].split(
        sizes, 1
    )  # trend features encode timing, not presence
    sums = [
        branch_weight.unflatten(1, (-1, len(branch.usage))).sum(1)
        for branch_weight, branch in zip(branch_weights, branches, strict=True)
    ]
    scale = torch.cat(sums, 1).square().mean(1, keepdim=True).sqrt().clamp_min(1e-12)
    return {
        name: (branch_weight / scale).numpy()
        for name, branch_weight in zip(names, sums, strict=True)
    }
