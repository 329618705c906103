"""Time a model in the checkout that is on `sys.path`: `probe.py MODEL AUDIO.npy OUT.npz RUNS`.

It uses only the API that every release has.
"""

import sys
import timeit
from functools import partial

import numpy as np

import psd_torch

SAMPLE_RATE = 22050


def main(model_file: str, audio_file: str, output: str, runs: str) -> None:
    model, audio = psd_torch.load(model_file), np.load(audio_file)
    stream, blocks = model.stream(SAMPLE_RATE), np.split(audio[:SAMPLE_RATE], 50)
    cases = {
        "`model.features`, 1 s": (lambda: model.features(audio[:SAMPLE_RATE], SAMPLE_RATE), 1),
        "`model.features`, one clip": (lambda: model.features(audio, SAMPLE_RATE), 1),
        "`model.features`, one clip at 48 kHz": (lambda: model.features(audio, 48000), 1),
        **{
            f"`model.embed`, {seconds} s": (
                partial(model.embed, np.resize(audio, seconds * 44100), 44100),
                1,
            )
            for seconds in (1, 5, 30)
        },
        "`Stream.push`, 20 ms of audio": (lambda: list(map(stream.push, blocks)), len(blocks)),
    }
    seconds = [
        np.median(timeit.repeat(function, number=1, repeat=int(runs))) / call_count
        for function, call_count in cases.values()
    ]
    np.savez(
        output, cases=list(cases), seconds=seconds, features=model.features(audio, SAMPLE_RATE)
    )


if __name__ == "__main__":
    main(*sys.argv[1:])
