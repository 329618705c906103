"""Figures of atoms."""

from collections.abc import Mapping, Sequence

import numpy as np
from matplotlib.figure import Figure

from psd_torch.plots.canvas import (
    FIGURE_WIDTH,
    add_colorbar,
    create_figure,
    format_note_name,
    set_frequency_ticks,
    use_style,
)
from psd_torch.plots.mosaic import BLUE, RED, apply_colormap, arrange_strips
from psd_torch.runtime.integer_math import ceil_div

MAX_STRIPS = 16
MAX_CURVES, CURVE_COLUMNS = 24, 4
COLORBAR_TICKS = {-1.0: "−1", 0.0: "0", 1.0: "1"}
COLORBAR_LABEL = "value / the atom's peak"


@use_style()
def plot_atoms(
    patterns: np.ndarray, frequencies_hz: np.ndarray | None, usage: np.ndarray, use_note_names: bool
) -> Figure:
    """Plot atoms (bands, atoms, frames, width).

    Single-frame atoms are sorted by peak bin, and multi-frame atoms by `usage`.
    """
    _, _, frames, width = patterns.shape
    order = np.argsort(patterns[:, :, 0].argmax(-1) if frames == 1 else -usage, 1, kind="stable")
    rows = arrange_strips(np.take_along_axis(patterns, order[..., None, None], 1))
    rows = rows[:: ceil_div(len(rows), MAX_STRIPS)]
    figure = create_figure(FIGURE_WIDTH, 0.3 + len(rows) * min(0.6 + width / 45, 3))
    axes = list(figure.subplots(len(rows), squeeze=False)[:, 0])
    for axis, (band, values) in zip(axes, rows, strict=True):
        if width == 1:
            axis.plot(values[0], color=RED, linewidth=1)
        else:
            axis.imshow(apply_colormap(values), origin="lower", aspect="auto", interpolation="none")
        band_frequencies_hz = None if frequencies_hz is None or width == 1 else frequencies_hz[band]
        set_frequency_ticks(
            axis.yaxis,
            band_frequencies_hz,
            use_note_names,
            max(4, width // 12) if use_note_names else 3,
        )
        axis.set_xticks([])
        axis.spines[:].set_visible(False)
    if width > 1:
        add_colorbar(axes, COLORBAR_TICKS, COLORBAR_LABEL)
    return figure


@use_style()
def plot_chords(examples: Mapping[str, tuple[np.ndarray, np.ndarray, Sequence[float]]]) -> Figure:
    """Plot one panel per chord name, from an atom's (values, frequencies in Hz, pitches)."""
    column_count = min(len(examples), 4)
    row_count = ceil_div(len(examples), column_count)
    figure = create_figure(FIGURE_WIDTH * column_count / 4, 1.5 * row_count)
    for position, (name, (values, frequencies_hz, pitches)) in enumerate(examples.items(), 1):
        axis = figure.add_subplot(row_count, column_count, position, title=name, yticks=[])
        peaks = np.log(np.array(pitches) / frequencies_hz[0]) / np.log(
            frequencies_hz[1] / frequencies_hz[0]
        )
        edges = np.arange(len(values) + 1) - 0.5
        for signed_values, colour in ((values.clip(min=0), RED), (values.clip(max=0), BLUE)):
            axis.stairs(signed_values, edges, fill=True, color=colour)
        if len(peaks) > 1 and np.diff(peaks).min() < len(values) / 7:
            axis.tick_params(labelrotation=90)
        if pitches:
            axis.set_xticks(peaks, [format_note_name(pitch) for pitch in pitches])
        else:
            set_frequency_ticks(axis.xaxis, frequencies_hz, use_note_names=True)
        axis.spines["left"].set_visible(False)
    return figure


@use_style()
def plot_atom_curves(spectra: np.ndarray, frequencies_hz: np.ndarray) -> Figure:
    """Plot a random subset of single-frame atoms (atoms, bins) as curves over log-frequency."""
    indices = np.sort(np.random.default_rng(0).permutation(len(spectra))[:MAX_CURVES])
    row_count = ceil_div(len(indices), CURVE_COLUMNS)
    figure = create_figure(FIGURE_WIDTH, 0.4 + 0.75 * row_count)
    axes = figure.subplots(row_count, CURVE_COLUMNS, sharex=True, squeeze=False).ravel()
    for axis, index in zip(axes, indices, strict=False):
        axis.plot(spectra[index], color=RED, linewidth=1)
        axis.set(ylim=(-1.05, 1.05), yticks=[], ylabel=str(index))
        axis.spines["left"].set_visible(False)
    for axis in axes[len(indices) :]:
        axis.set_visible(False)
    set_frequency_ticks(axes[0].xaxis, frequencies_hz, use_note_names=False)
    return figure
