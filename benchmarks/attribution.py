"""Measure whether an attribution locates the evidence for a class.

    python -m benchmarks.attribution esc50.csv

The manifest has the columns path, label and fold. A head on `general` is trained on the folds
before `--fold`. The tests use random clips of that fold, including those that it labels wrongly.
"""

import argparse
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

import psd_torch
from benchmarks.runs import print_table, read_table, run_job, write_table
from psd_torch.audio.decoding import read_audio
from psd_torch.model.model import Model

SAMPLE_RATE = 22050
FFT_SIZE, HOP_LENGTH = 512, 256  # those of the attribution's frames under `general`
CROSSOVER_HZ = 2000  # about half of the mel bands lie on each side
REMOVED_FRACTION = 0.1


class Sound(NamedTuple):
    waveform: Tensor
    label: str


def read_sound(row: dict[str, str]) -> Sound:
    """Read a clip at an RMS level of −26 dBFS."""
    waveform = torch.from_numpy(read_audio(Path(row["path"]), SAMPLE_RATE))
    return Sound(0.05 * waveform / waveform.square().mean().sqrt(), row["label"])


def pair_sounds(first: Sequence[Sound], second: Sequence[Sound]) -> list[tuple[Sound, Sound]]:
    return [pair for pair in zip(first, second, strict=False) if pair[0].label != pair[1].label]


def crop_loudest(sound: Sound, seconds: float) -> Sound:
    length, energies = round(seconds * SAMPLE_RATE), sound.waveform.square().cumsum(0)
    start = int((energies[length:] - energies[:-length]).argmax())
    return sound._replace(waveform=sound.waveform[start : start + length])


def measure_time(model: Model, pairs: Sequence[tuple[Sound, Sound]]) -> list[bool]:
    """Join each pair, and return whether each class has more evidence in its own sound."""
    results = []
    for first, second in pairs:
        waveform = torch.cat([first.waveform, second.waveform])
        for sound in (first, second):
            values, _, times = model.compute_attribution(waveform, SAMPLE_RATE, sound.label)
            is_own = (times < len(first.waveform) / SAMPLE_RATE) == (sound is first)
            results.append(bool(values[:, is_own].sum() > values[:, ~is_own].sum()))
    return results


def measure_frequency(model: Model, sounds: Sequence[Sound], pair_count: int) -> list[bool]:
    """Mix low and high sounds, and return whether each class has more evidence in its own band.

    Each sound is filtered to the side of `CROSSOVER_HZ` that has most of its energy.
    """
    low_sounds, high_sounds = list[Sound](), list[Sound]()
    for waveform, label in sounds:
        is_low = torch.fft.rfftfreq(len(waveform), 1 / SAMPLE_RATE) < CROSSOVER_HZ
        low_passed = torch.fft.irfft(torch.fft.rfft(waveform) * is_low, len(waveform))
        if low_passed.norm() > (high_passed := waveform - low_passed).norm():
            low_sounds.append(Sound(low_passed, label))
        else:
            high_sounds.append(Sound(high_passed, label))
    results = []
    for low, high in pair_sounds(low_sounds, high_sounds)[:pair_count]:
        waveform = torch.nn.utils.rnn.pad_sequence([low.waveform, high.waveform]).sum(1)
        for sound in (low, high):
            values, frequencies, _ = model.compute_attribution(waveform, SAMPLE_RATE, sound.label)
            is_own = (frequencies < CROSSOVER_HZ) == (sound is low)
            results.append(bool(values[is_own].sum() > values[~is_own].sum()))
    return results


def compute_margin(model: Model, waveform: Tensor, label: str) -> float:
    head, features = model.require_head(), model.extract(waveform, SAMPLE_RATE)
    margins = head.compute_margins((features.values - head.mean) / head.deviation)
    weights = features.compute_weights()
    return float(weights @ margins[:, model.classes.index(label)] / weights.sum().clamp_min(1e-9))


def measure_removal(model: Model, sound: Sound) -> list[float]:
    """Return the fall of the true class's margin without the top evidence, and without the loudest.

    The same number of the attribution's bins is zeroed in the short-time spectrum each time.
    """
    waveform, label = sound
    values, frequencies, _ = model.compute_attribution(waveform, SAMPLE_RATE, label)
    magnitudes = model.extractor.frontend_list[0].transform(waveform)[:, : values.shape[1]]
    window = torch.hann_window(FFT_SIZE)
    spectrum = torch.stft(waveform, FFT_SIZE, HOP_LENGTH, window=window, return_complex=True)
    rows = (torch.fft.rfftfreq(FFT_SIZE, 1 / SAMPLE_RATE)[:, None] - frequencies).abs().argmin(1)
    margin, decreases = compute_margin(model, waveform, label), []
    for ranking in (values, magnitudes):
        masked = spectrum.clone()
        masked[:, : values.shape[1]] *= (ranking <= ranking.quantile(1 - REMOVED_FRACTION))[rows]
        remainder = torch.istft(masked, FFT_SIZE, HOP_LENGTH, window=window, length=len(waveform))
        decreases.append(margin - compute_margin(model, remainder, label))
    return decreases


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("manifest", type=Path)
    parser.add_argument("--fold", type=int, default=5)
    parser.add_argument("--pairs", type=int, default=100, help="the number of pairs in each test")
    parser.add_argument("--model", type=Path, help="a trained head on `general`, to skip training")
    options = parser.parse_args(arguments)
    rows, count = read_table(options.manifest), options.pairs
    with tempfile.TemporaryDirectory() as directory:
        if not options.model:
            training = [row for row in rows if int(row["fold"]) < options.fold]
            table = write_table(Path(directory, "clips.csv"), training, rows[0].keys() - {"fold"})
            overrides = "model=general", f"data.root={table}", "training.frames.steps=0"
            run_job("train", Path(directory, "run"), *overrides)
        model = psd_torch.load(options.model or Path(directory, "run"))
    test = [row for row in rows if int(row["fold"]) == options.fold]
    sounds = [read_sound(test[index]) for index in np.random.default_rng(0).permutation(len(test))]

    pairs = pair_sounds(sounds[::2], sounds[1::2])[:count]
    cropped = [(crop_loudest(first, 2.5), crop_loudest(second, 2.5)) for first, second in pairs]
    decreases = np.array([measure_removal(model, sound) for sound in sounds[:count]])
    results = {
        "end to end: in the right half": measure_time(model, pairs),
        "the same within one window, 2.5 s each": measure_time(model, cropped),
        "at once: in the right band": measure_frequency(model, sounds, count),
        "fall of the margin without the top evidence": decreases[:, 0],
        "fall of the margin without the loudest": decreases[:, 1],
        "the first fall is larger": decreases[:, 0] > decreases[:, 1],
    }
    print_table(
        ["test", "cases", "mean"],
        [(name, len(values), float(np.mean(values))) for name, values in results.items()],
    )


if __name__ == "__main__":
    main()
