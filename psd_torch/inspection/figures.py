"""Figures of a model, for HTML pages, image files and TensorBoard."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from matplotlib.figure import Figure
from torch import Tensor
from torch.nn import functional

from psd_torch.audio.sources import read_source
from psd_torch.frontend.constant_q import ConstantQ
from psd_torch.inference.files import build_events_job, build_features_job
from psd_torch.inference.runner import map_sources
from psd_torch.inspection.atoms import (
    BranchAtoms,
    collect_atoms,
    compute_atom_influence,
    get_bin_frequencies,
)
from psd_torch.inspection.players import (
    Excerpt,
    Player,
    build_attribution_player,
    find_decisive_start,
)
from psd_torch.inspection.recordings import plot_recording
from psd_torch.model.branch import Branch, SecondLayer
from psd_torch.model.extractor import Activations
from psd_torch.model.features import Features
from psd_torch.model.model import Model
from psd_torch.plots.atoms import plot_atom_curves, plot_atoms, plot_chords
from psd_torch.plots.matrices import plot_chord_weights
from psd_torch.plots.overlays import RANGE_DB
from psd_torch.plots.signals import Panel, plot_attribution, plot_signal_panels
from psd_torch.settings.detection import EventSettings
from psd_torch.sparse.coder import SparseCoder
from psd_torch.tasks.base import Prediction

MAX_PLOTTED_SECONDS = 12


@dataclass
class CaptionedFigure:
    name: str  # file stem
    caption: str
    figure: Figure
    raster: bool = False  # mostly images, so pages embed it as a bitmap
    on_page: bool = True  # if false, it is only written to files
    player: Player | None = None  # replaces the figure on a page


def build_atom_figures(atom_sets: list[BranchAtoms]) -> list[CaptionedFigure]:
    figures = []
    for atoms in atom_sets:
        bands, count, frames, _ = atoms.patterns.shape
        size = f"{count} atoms in each of {bands} bands" if bands > 1 else f"{count} atoms"
        layout = "one in each column"
        if frames > 1:
            layout = (
                f"the most used come first, and each lasts {atoms.seconds:.2g} s from left to right"
            )
        figure = plot_atoms(atoms.patterns, atoms.frequencies_hz, atoms.usage, atoms.pitched)
        caption = f"Branch {atoms.branch}: {size}; {layout}."
        figures.append(CaptionedFigure(f"{atoms.branch}_atoms", caption, figure))
        if atoms.pitched:
            figures += _build_pitched_figures(atoms)
    return figures


def _build_pitched_figures(atoms: BranchAtoms) -> list[CaptionedFigure]:
    """Return Figure 3 of Henaff et al. (2011) and, for atoms of whole frames, Figure 2."""
    assert atoms.frequencies_hz is not None
    branch, on_page = atoms.branch, atoms.musical
    examples = {
        f"{name}\n{atoms.describe_count(name)}": (*atoms.get_spectrum(k), atoms.chords[k].pitches)
        for name, k in atoms.select_examples().items()
    }
    caption = (
        f"Branch {branch}: the clearest atom of each name, with the number of such atoms here and "
        "in a random dictionary. Compare Figure 3 of Henaff et al. (2011)."
    )
    figures = [CaptionedFigure(f"{branch}_chords", caption, plot_chords(examples), on_page=on_page)]
    if len(atoms.patterns) == 1:
        caption = (
            f"Branch {branch}: a random subset of the atoms, by their indices, over log-frequency. "
            "Compare Figure 2 of Henaff et al. (2011)."
        )
        figure = plot_atom_curves(atoms.patterns[0, :, 0], atoms.frequencies_hz[0])
        figures.insert(0, CaptionedFigure(f"{branch}_curves", caption, figure, on_page=on_page))
    return figures


def _build_chord_weight_figures(
    model: Model, atom_sets: list[BranchAtoms]
) -> list[CaptionedFigure]:
    pitched_sets = [atoms for atoms in atom_sets if atoms.pitched]
    has_only_atoms = len(atom_sets) == len(model.extractor.branches)
    if not (pitched_sets and has_only_atoms and model.has_attribution):
        return []
    weights, figures = compute_atom_influence(model), []
    for atoms in pitched_sets:
        names = np.array([chord.name for chord in atoms.chords])
        means = {
            f"{kind} ({np.sum(names == kind)})": weights[atoms.branch][:, names == kind].mean(1)
            for kind in atoms.select_examples()
        }
        caption = (
            f"Branch {atoms.branch}: the mean weight of each kind of atom, where all weights have "
            "a standard deviation of 1. The mean of n atoms is about 1/√n by chance."
        )
        figure = plot_chord_weights(np.array(list(means.values())), list(means), model.classes)
        figures.append(
            CaptionedFigure(f"{atoms.branch}_kinds", caption, figure, on_page=atoms.musical)
        )
    return figures


def build_model_figures(
    model: Model, chords: bool = False
) -> tuple[list[BranchAtoms], list[CaptionedFigure]]:
    """Return a model's atoms, and their figures."""
    atom_sets = collect_atoms(model, chords)
    return atom_sets, build_atom_figures(atom_sets) + _build_chord_weight_figures(model, atom_sets)


@torch.no_grad()
def build_clip_figures(model: Model, path: Path, prefix: str) -> list[CaptionedFigure]:
    """Return figures of the whole file's prediction, and of each branch's stages at its start."""
    extractor = model.extractor
    max_samples, blocks = MAX_PLOTTED_SECONDS * model.sample_rate, list[Tensor]()
    for block in read_source(path, model.sample_rate):
        blocks.append(block)
        if sum(map(len, blocks)) >= max_samples:
            break
    waveform = torch.cat(blocks)[None, :max_samples].to(model.device)
    lengths = torch.tensor([waveform.shape[1]], device=model.device)
    waveform = functional.pad(waveform, (0, -waveform.shape[1] % extractor.grid.step))
    seconds = waveform.shape[1] / model.sample_rate

    def read_stages(activations: Activations) -> list[Tensor]:
        return [activations.mask, *(activations.codes or ()), *activations.spectrograms]

    mask, *stages = extractor.compute(waveform, lengths, read_stages, with_codes=True)
    encoded, spectrograms = stages[: len(extractor.branches)], stages[len(extractor.branches) :]

    branch_figures = list[CaptionedFigure]()
    for name, branch, codes in zip(extractor.branches, extractor.branch_list, encoded, strict=True):
        codes = codes * extractor.get_step_mask(mask, branch)[..., None]
        panels = _build_panels(branch, waveform, spectrograms[branch.frontend_index], codes)
        caption = f"Branch {name}, on the first {seconds:.3g} s."
        figure, is_first = plot_signal_panels(panels, seconds), not branch_figures
        branch_figures.append(
            CaptionedFigure(f"{prefix}_{name}", caption, figure, raster=True, on_page=is_first)
        )
    return (_build_prediction_figures(model, path, prefix) if model.head else []) + branch_figures


def _build_prediction_figures(model: Model, path: Path, prefix: str) -> list[CaptionedFigure]:
    features = map_sources([path], build_features_job("Scores", model.extractor), model.device)[0]
    label, score, _ = clip_prediction = model.judge(features)
    scores = np.array([window.scores for window in model.judge_windows(features)])
    times = torch.stack([features.start, features.end], 1).numpy(force=True)
    timeline = model.task.draw_timeline(model.classes, scores, times)
    if label == "":
        outcome = "has no sound"
    else:
        outcome = f"is {label}, at {score:.2f}" if isinstance(label, str) else f"gives {label:.4g}"
    caption = f"The file as a whole {outcome}. The figure shows each window of it."
    figures = [CaptionedFigure(f"{prefix}_prediction", caption, timeline)]
    if model.has_attribution and label != "":
        figures += _build_attribution_figures(model, path, prefix, features, clip_prediction)
    if not model.task.has_events:
        return figures
    (events,), _ = map_sources([path], build_events_job(model, [EventSettings()]), model.device)[0]
    return [
        *figures,
        CaptionedFigure(
            f"{prefix}_events",
            f"The events that psd-detect finds, of which the whole file has {len(events)}.",
            plot_recording(path, model.sample_rate, events),
        ),
    ]


def _build_attribution_figures(
    model: Model, path: Path, prefix: str, features: Features, prediction: Prediction
) -> list[CaptionedFigure]:
    """Draw the evidence for the two best classes, from the window that decides most."""
    seconds = MAX_PLOTTED_SECONDS / model.extractor.grid.time_expansion
    last_start = max(float(features.end[-1]) - seconds, 0)
    start = min(find_decisive_start(model, features, prediction), last_start)
    # A majority vote can choose another class than the best score.
    scores = dict(zip(model.classes, prediction.scores, strict=True))
    labels = sorted(scores, key=lambda name: (name != prediction.label, -scores[name]))[:2]
    player = build_attribution_player(model, Excerpt(model, path, start, seconds), labels)
    if player is None:
        return []
    figure = plot_attribution(player.images, player.frequencies_hz, player.start, player.end)
    caption = " and for ".join(f"{label} ({round(scores[label], 2):g})" for label in labels)
    return [
        CaptionedFigure(
            f"{prefix}_attribution", f"The evidence for {caption}.", figure, player=player
        )
    ]


def _build_panels(
    branch: Branch, waveform: Tensor, normalised: Tensor, codes: Tensor
) -> list[Panel]:
    frequencies_hz, use_note_names = (
        get_bin_frequencies(branch),
        isinstance(branch.frontend.transform, ConstantQ),
    )
    is_first_layer, panels = not isinstance(branch, SecondLayer), []
    code_image = codes[:, 0].mT.flatten(0, 1).cpu().numpy()
    if is_first_layer:
        raw = branch.frontend.transform(waveform)[0]
        if frequencies_hz is not None:
            raw = (20 * (raw / raw.max().clamp_min(1e-9)).log10() + RANGE_DB).relu()
        panels.append(
            Panel(
                "spectrogram",
                raw.cpu().numpy(),
                frequencies_hz,
                use_note_names,
                frequencies_hz is not None,
            )
        )
        panels.append(
            Panel(
                "after compression and normalisation",
                normalised[0].cpu().numpy(),
                frequencies_hz,
                use_note_names,
            )
        )
    if isinstance(branch.coder, SparseCoder):
        title = f"codes of each atom in each band, {(codes != 0).float().mean():.0%} not zero"
        panels.append(Panel(title, code_image, None, False))
        if is_first_layer:
            reconstruction = branch.reconstruct(codes, normalised)[0].cpu().numpy()
            reconstructed_hz = (
                None if frequencies_hz is None else frequencies_hz[: len(reconstruction)]
            )
            panels.append(
                Panel("rebuilt from the codes", reconstruction, reconstructed_hz, use_note_names)
            )
    return panels or [Panel("input", code_image, None, False)]
