"""Spectrograms as RGB images. Without Matplotlib, a page can afford dozens of them."""

import numpy as np

from psd_torch.plots.mosaic import BLUE, RED

RANGE_DB = 60
MAX_DARKNESS = 0.5  # of the loudest bin, which leaves contrast for the colours


def render_overlay(decibels: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Draw `values` in [-1, 1] over a grey spectrogram: red if positive, and blue if negative.

    Both arrays are (bins, frames). The image (bins, frames, 3) has its highest bin at the top.
    """
    levels = ((decibels - decibels.max()) / RANGE_DB + 1).clip(0, 1)
    grey, opacity = 1 - MAX_DARKNESS * levels[..., None], np.abs(values).clip(max=1)[..., None]
    colours = np.where(values[..., None] > 0, RED, BLUE)
    return (255 * (grey + opacity * (colours - grey))).astype(np.uint8)[::-1]
