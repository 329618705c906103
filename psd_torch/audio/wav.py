"""Writing mono 16-bit WAV."""

import wave
from collections.abc import Iterable
from typing import BinaryIO

import numpy as np


def write_wav(file: BinaryIO, blocks: Iterable[np.ndarray], rate: int) -> None:
    with wave.open(file, "wb") as wav:
        wav.setparams((1, 2, rate, 0, "NONE", ""))
        for block in blocks:
            wav.writeframes((block.clip(-1, 1) * 32767).astype("<i2").tobytes())
