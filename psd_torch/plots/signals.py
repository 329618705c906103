"""Figures of one file over time."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from matplotlib.figure import Figure

from psd_torch.plots import canvas
from psd_torch.plots.mosaic import RED, apply_colormap
from psd_torch.plots.overlays import RANGE_DB
from psd_torch.runtime.integer_math import ceil_div

MAX_COLUMNS = 1500
MAX_ROWS = 256
MAX_CLASSES = 10


@dataclass
class Panel:
    title: str
    values: np.ndarray  # (rows, steps)
    frequencies_hz: np.ndarray | None  # frequency of each row
    use_note_names: bool
    decibels: bool = False  # whether the values are in dB above −RANGE_DB


def _downsample_columns(values: np.ndarray, max_columns: int = MAX_COLUMNS) -> np.ndarray:
    """Downsample columns by maximum magnitude, so that sparse codes stay visible."""
    factor = ceil_div(values.shape[1], max_columns)
    groups = np.pad(values, ((0, 0), (0, -values.shape[1] % factor))).reshape(
        len(values), -1, factor
    )
    return np.take_along_axis(groups, np.abs(groups).argmax(2)[..., None], 2)[..., 0]


@canvas.use_style()
def plot_signal_panels(panels: Sequence[Panel], seconds: float) -> Figure:
    figure = canvas.create_figure(canvas.FIGURE_WIDTH, 0.4 + 1.9 * len(panels))
    axes = figure.subplots(len(panels), sharex=True, squeeze=False)[:, 0]
    for axis, panel in zip(axes, panels, strict=True):
        values = _downsample_columns(panel.values)
        if panel.frequencies_hz is None:
            values = _downsample_columns(values.T, MAX_ROWS).T
        if len(values) == 1:
            axis.plot(np.linspace(0, seconds, values.shape[1]), values[0], color=RED, linewidth=0.5)
        else:
            scale = np.quantile(np.abs(values), 0.995) or np.abs(values).max() or 1.0
            ticks: dict[float, str] = {0: "0", 1: f"{scale:.2g}"}
            if panel.decibels:
                scale, ticks = RANGE_DB, {0: f"−{RANGE_DB} dB", 1: "0 dB"}
            elif values.min() < 0:
                ticks = {-1: f"−{scale:.2g}", **ticks}
            extent = (0, seconds, -0.5, len(values) - 0.5)
            image = (255 * apply_colormap(values / scale)).astype(np.uint8)
            axis.imshow(image, origin="lower", aspect="auto", extent=extent, interpolation="none")
            canvas.add_colorbar([axis], ticks, "")
        canvas.set_frequency_ticks(
            axis.yaxis, panel.frequencies_hz, panel.use_note_names, 8 if panel.use_note_names else 4
        )
        axis.set_title(panel.title, loc="left")
    axes[-1].set_xlabel("seconds")
    return figure


@canvas.use_style()
def plot_attribution(
    images: Mapping[str, np.ndarray], frequencies_hz: np.ndarray, start: float, end: float
) -> Figure:
    """Plot `images` from `render_overlay`, by their titles, from `start` to `end` seconds."""
    figure = canvas.create_figure(canvas.FIGURE_WIDTH, 0.4 + 1.7 * len(images))
    axes = list(figure.subplots(len(images), sharex=True, squeeze=False)[:, 0])
    for axis, (title, image) in zip(axes, images.items(), strict=True):
        extent = start, end, -0.5, len(image) - 0.5
        axis.imshow(image, aspect="auto", extent=extent, interpolation="none")
        canvas.set_frequency_ticks(axis.yaxis, frequencies_hz, use_note_names=False)
        axis.set_title(canvas.truncate_label(title), loc="left")
    axes[-1].set_xlabel("seconds")
    canvas.add_colorbar(axes, {-1: "against", 0: "0", 1: "for"}, "evidence")
    return figure


@canvas.use_style()
def plot_regression_timeline(predictions: np.ndarray, times: np.ndarray) -> Figure:
    """Plot `predictions` (windows,) at the centres of the windows' `times` (windows, 2)."""
    figure = canvas.create_figure(canvas.FIGURE_WIDTH, 2.0)
    axis = figure.add_subplot(xlabel="seconds", ylabel="predicted", xlim=(0, times[-1, 1]))
    axis.plot(times.mean(1), predictions, color=RED, linewidth=0.5, marker=".")
    return figure


@canvas.use_style()
def plot_score_timeline(scores: np.ndarray, classes: Sequence[str], times: np.ndarray) -> Figure:
    """Plot `scores` (windows, classes), for at most the `MAX_CLASSES` top-scoring classes.

    Args:
        times: (windows, 2), each window's start and end. A time shows the nearest window's scores.
    """
    class_indices = np.sort(np.argsort(-scores.max(0))[:MAX_CLASSES])
    figure = canvas.create_figure(canvas.FIGURE_WIDTH, max(0.8 + 0.22 * len(class_indices), 1.5))
    axis = figure.add_subplot(xlabel="seconds")
    centres, duration = times.mean(1), times[-1, 1]
    column_count = max(MAX_COLUMNS, 2 * len(scores))  # so that no window is skipped
    column_times = (np.arange(column_count) + 0.5) * duration / column_count
    windows = np.searchsorted((centres[1:] + centres[:-1]) / 2, column_times)
    image = apply_colormap(-_downsample_columns(scores.T[class_indices][:, windows]))
    extent = (0, duration, len(class_indices) - 0.5, -0.5)
    axis.imshow(image, aspect="auto", extent=extent, interpolation="none")
    canvas.set_name_ticks(axis.yaxis, [classes[k] for k in class_indices])
    canvas.add_colorbar([axis], {0: "0", -0.5: "0.5", -1: "1"}, "score")
    return figure
