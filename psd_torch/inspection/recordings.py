"""A recording's events as a figure, and its segments as audio for an HTML page."""

import base64
import io
import warnings
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from matplotlib.figure import Figure

from psd_torch.audio.excerpts import read_excerpts
from psd_torch.audio.wav import write_wav
from psd_torch.detection.decoder import Event
from psd_torch.frontend.short_time import MelSpectrogram
from psd_torch.model.time import TimeGrid
from psd_torch.plots.detections import plot_events

MAX_PLOTTED_SECONDS = 120
PLAYBACK_SECONDS = 5.0  # audio per misclassified clip in a report
MEL_BANDS = 64
FFT_SIZE = 1024


def read_excerpt(path: Path, sample_rate: int, start: float, seconds: float) -> np.ndarray:
    """Return up to `seconds` of a file from `start`, which must lie within it."""
    ((_, samples),) = read_excerpts(path, sample_rate, [(start, start + seconds)])
    return samples


def compute_mel_decibels(samples: np.ndarray, sample_rate: int) -> tuple[np.ndarray, np.ndarray]:
    """Return a spectrogram for display (bands, frames), and the frequency of each band in Hz."""
    with warnings.catch_warnings(action="ignore"):  # at high rates the lowest bands are empty
        mel = MelSpectrogram(sample_rate, FFT_SIZE // 2, FFT_SIZE, MEL_BANDS)
    decibels = 20 * np.log10(mel(torch.from_numpy(samples)).numpy() + 1e-5)
    return decibels, np.nan_to_num(np.array(mel.frequencies))


def plot_recording(
    path: Path,
    sample_rate: int,
    detections: Sequence[Event],
    truth: Sequence[Event] | None = None,
) -> Figure:
    """Plot `MAX_PLOTTED_SECONDS` of a file with its events.

    The plot starts at 0 s, or shortly before the first detection if that is late.
    """
    first_event_start = min((event.start for event in detections), default=0.0)
    start = 0.0 if first_event_start < MAX_PLOTTED_SECONDS / 2 else first_event_start - 5
    samples = read_excerpt(path, sample_rate, start, MAX_PLOTTED_SECONDS)
    end = start + len(samples) / sample_rate

    def select_visible(events: Sequence[Event]) -> list[Event]:
        return [event for event in events if event.end > start and event.start < end]

    decibels, frequencies_hz = compute_mel_decibels(samples, sample_rate)
    visible_truth = None if truth is None else select_visible(truth)
    return plot_events(
        decibels, frequencies_hz, (start, end), select_visible(detections), visible_truth
    )


def encode_audio(samples: np.ndarray, grid: TimeGrid) -> str:
    """Return `samples` as a Base64 WAV file, with their peak normalised.

    The audio is at the model's analysis rate, so it plays slower under time expansion.
    """
    normalized = samples * (0.5 / max(np.abs(samples).max(initial=0), 0.005))
    write_wav(wav := io.BytesIO(), [normalized], grid.analysis_rate)
    return base64.b64encode(wav.getvalue()).decode()


def encode_audio_segments(
    path: Path, grid: TimeGrid, times: Sequence[tuple[float, float]]
) -> list[str]:
    """Return each (start, end) segment in `times` as from `encode_audio`, or "" past the end."""
    encoded_segments = [""] * len(times)
    for index, samples in read_excerpts(path, grid.sample_rate, times):
        encoded_segments[index] = encode_audio(samples, grid)
    return encoded_segments
