"""Excerpts of a file as spectrograms with audio, which a page shows with a cursor."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

from psd_torch.frontend.constant_q import ConstantQ
from psd_torch.frontend.short_time import MelSpectrogram
from psd_torch.inspection.recordings import compute_mel_decibels, encode_audio, read_excerpt
from psd_torch.model.attribution import select_reference_frontend
from psd_torch.model.features import Features
from psd_torch.model.model import Model
from psd_torch.plots.overlays import render_overlay
from psd_torch.runtime.checks import InputError
from psd_torch.tasks.base import Prediction

SATURATION_QUANTILE = 0.995  # of the magnitudes of an attribution, which gets the full colour
MIN_MAGNITUDE = 1e-9


@dataclass
class Player:
    """Images of one excerpt, and its audio."""

    images: dict[str, np.ndarray]  # by title, each as from `render_overlay`
    frequencies_hz: np.ndarray  # (bins,), ascending
    start: float  # in seconds of the file
    end: float
    sound: str  # Base64 WAV
    playback_seconds: float  # longer than the excerpt under time expansion

    @property
    def frequency_ticks(self) -> list[tuple[float, str]]:
        """Four (fraction of the height from the bottom, text)."""
        fractions = (np.arange(4) + 0.5) / 4
        frequencies_hz = self.frequencies_hz[(fractions * len(self.frequencies_hz)).astype(int)]
        return [
            (fraction, f"{value:.0f} Hz" if value < 1000 else f"{value / 1000:.1f} kHz")
            for fraction, value in zip(fractions, frequencies_hz, strict=True)
        ]


class Excerpt:
    """Up to `seconds` of a file from `start`, with the spectrogram that is drawn of it.

    Attributes:
        frequencies_hz, times: (bins, 1) and (frames,), with times from the start of the excerpt.
    """

    def __init__(self, model: Model, path: Path, start: float, seconds: float) -> None:
        self.grid, self.start = model.extractor.grid, start
        self.samples = read_excerpt(path, model.sample_rate, start, seconds)
        self.seconds = len(self.samples) / model.sample_rate
        frontend = select_reference_frontend(model.extractor)
        if frontend and isinstance(frontend.transform, ConstantQ | MelSpectrogram):
            magnitudes = frontend.transform(torch.from_numpy(self.samples)[None].to(model.device))
            self.decibels = 20 * np.log10(magnitudes[0].numpy(force=True) + MIN_MAGNITUDE)
            frequencies_hz = np.nan_to_num(np.array(frontend.transform.frequencies))
            frequencies_hz *= self.grid.time_expansion
        else:
            self.decibels, frequencies_hz = compute_mel_decibels(self.samples, model.sample_rate)
        self.frequencies_hz = frequencies_hz[:, None]
        self.times = np.linspace(0, self.seconds, self.decibels.shape[1])

    def build_player(self, overlays: Mapping[str, np.ndarray]) -> Player:
        """Draw each of `overlays` (bins, frames), from −1 to 1, over the spectrogram."""
        return Player(
            {title: render_overlay(self.decibels, values) for title, values in overlays.items()},
            self.frequencies_hz[:, 0],
            self.start,
            self.start + self.seconds,
            encode_audio(self.samples, self.grid),
            self.seconds * self.grid.time_expansion,
        )


def find_decisive_start(model: Model, features: Features, prediction: Prediction) -> float:
    """Return the start, in seconds, of the window that adds most to the clip's best score."""
    weights = model.task.weigh_windows(features.compute_weights())
    if len(weights) > 1 and len(model.classes) > 1:
        scores = model.score_clips(features.values[:, None], features.sound[:, None])[1]
        weights = weights * scores[:, int(np.argmax(prediction.scores))].to(weights)
    return float(features.start[weights.argmax()])


def build_attribution_player(
    model: Model, excerpt: Excerpt, labels: Sequence[str]
) -> Player | None:
    """Draw the evidence for each of `labels` on one scale, or return None if there is none."""
    overlays = {}
    for label in labels:
        try:
            attribution = model.compute_attribution(excerpt.samples, model.sample_rate, label)
        except InputError:  # such as an excerpt with no sound
            return None
        values, frequencies_hz, times = (field.numpy(force=True) for field in attribution)
        rows = np.abs(excerpt.frequencies_hz - frequencies_hz).argmin(1)
        columns = np.interp(excerpt.times, times, np.arange(len(times))).round().astype(int)
        overlays[label] = values[rows][:, columns]
    magnitudes = np.abs(list(overlays.values()))
    scale = np.quantile(magnitudes, SATURATION_QUANTILE) or magnitudes.max() or 1
    return excerpt.build_player({label: values / scale for label, values in overlays.items()})
