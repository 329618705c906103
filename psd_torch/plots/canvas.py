"""Shared figure utilities: style, axis ticks and rendering."""

import contextlib
import io
import math
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.cm import ScalarMappable
from matplotlib.colors import ListedColormap, Normalize
from matplotlib.figure import Figure

from psd_torch.plots.mosaic import apply_colormap
from psd_torch.runtime.integer_math import ceil_div

NOTES = ("C", "C♯", "D", "E♭", "E", "F", "F♯", "G", "A♭", "A", "B♭", "B")
MAX_LABEL_LENGTH = 28
MAX_TICK_LABELS = 100
FIGURE_WIDTH = 10.0  # inches
COLORBAR_INCHES = 0.12  # colour bar width
SVG_DPI = 80  # for bitmaps inside an SVG file, which would otherwise dominate the page size


@contextlib.contextmanager
def use_style() -> Iterator[None]:
    """Apply the shared style. Labels are not parsed as math, and stay text in SVG and PDF."""
    text_style = {"text.parse_math": False, "text.usetex": False, "font.size": 9}
    file_style = {"svg.fonttype": "none", "pdf.fonttype": 42, "svg.hashsalt": ""}
    axes_style = {"axes.spines.top": False, "axes.spines.right": False, "axes.titlesize": 9}
    layout_style = {"figure.autolayout": False, "figure.constrained_layout.use": False}
    style: Any = {**text_style, **file_style, **axes_style, **layout_style}
    with matplotlib.rc_context(style), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph|Matplotlib currently does not support")
        yield


def create_figure(width: float, height: float) -> Figure:
    return Figure(figsize=(width, height), dpi=150, layout="constrained")


@use_style()
def render_figure(figure: Figure, image_format: str) -> bytes:
    """Return the figure encoded in `image_format`: png, pdf, svg or webp."""
    # savefig would draw a figure twice if it had a layout engine, even that of "none".
    if layout_engine := figure.get_layout_engine():
        layout_engine.execute(figure)
        figure.set_layout_engine(None)
    figure.savefig(
        file := io.BytesIO(),
        format=image_format,
        dpi=SVG_DPI if image_format == "svg" else "figure",
    )
    return file.getvalue()


def add_colorbar(axes: Sequence[Axes], ticks: Mapping[float, str], title: str) -> None:
    """Add a colour bar beside `axes`, whose images come from `apply_colormap`.

    Args:
        ticks: maps colormap input values to labels. The first and last keys set the range.
    """
    figure, (bottom, *_, top) = axes[0].figure, ticks
    colours = ListedColormap(apply_colormap(np.linspace(bottom, top, 65)))
    axes_inches = figure.bbox.height / figure.dpi * sum(axis.get_position().height for axis in axes)
    bar_inches = min(axes_inches, 2.0)
    bar = figure.colorbar(
        ScalarMappable(Normalize(0, 1), colours),
        ax=axes,
        label=title,
        pad=0.015,
        shrink=bar_inches / axes_inches,
        aspect=bar_inches / COLORBAR_INCHES,
    )
    bar.set_ticks(
        [(value - bottom) / (top - bottom) for value in ticks], labels=list(ticks.values())
    )
    bar.outline.set_linewidth(0.4)


def truncate_label(name: str) -> str:
    name = "".join(character if character.isprintable() else "?" for character in name)
    return name if len(name) <= MAX_LABEL_LENGTH else f"{name[:17]}…{name[-10:]}"


def set_name_ticks(axis: Axis, names: Sequence[str]) -> None:
    step = ceil_div(len(names), MAX_TICK_LABELS)
    axis.set_ticks(range(0, len(names), step), [truncate_label(name) for name in names[::step]])


def format_note_name(frequency_hz: float) -> str:
    """Return the name of the nearest note, with the suffix + for a quarter tone above it."""
    midi_note, quarter = divmod(round(24 * math.log2(frequency_hz / 440)) + 2 * 69, 2)
    return f"{NOTES[midi_note % 12]}{midi_note // 12 - 1}{'+' * quarter}"


def set_frequency_ticks(
    axis: Axis, frequencies_hz: np.ndarray | None, use_note_names: bool, max_ticks: int = 4
) -> None:
    """Label an axis of frequency bins with note names or with frequencies in Hz."""
    if frequencies_hz is None:
        axis.set_ticks([])
        return
    if use_note_names:
        pitches = np.round(24 * np.log2(frequencies_hz / 440)).astype(int) + 2 * 69
        for semitones in (1, 2, 3, 4, 6, 12, 24):
            bins = np.flatnonzero((pitches - pitches[0] // 2 * 2) % (2 * semitones) == 0)
            if len(bins) <= max_ticks:
                break
        axis.set_ticks(bins, [format_note_name(frequencies_hz[k]) for k in bins])
        return
    bins = np.unique(((np.arange(max_ticks) + 0.5) * len(frequencies_hz) / max_ticks).astype(int))
    axis.set_ticks(bins, [f"{frequencies_hz[k]:.0f} Hz" for k in bins])
