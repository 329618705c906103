"""A sparse dictionary on a network's activations.

python examples/activations.py my_audio [NETWORK]  # needs the extra `pretrained`
"""

import sys
from pathlib import Path

import numpy as np
import soundfile
import torch
from torchaudio.functional import resample
from transformers import AutoModel

from psd_torch import DictionaryLearning

SAMPLE_RATE, LAYER = 16000, 2


def main(
    directory: str, network_name: str = "facebook/wav2vec2-base-960h", steps: int = 200
) -> float:
    network, clips = AutoModel.from_pretrained(network_name).eval(), []
    for path in sorted(Path(directory).rglob("*.wav")):
        samples, sample_rate = soundfile.read(path, dtype="float32", always_2d=True)
        waveform = resample(torch.from_numpy(samples).mean(1), sample_rate, SAMPLE_RATE)
        with torch.no_grad():
            clips.append(network(waveform[None], output_hidden_states=True).hidden_states[LAYER][0])
    test = torch.cat(clips[::5]).numpy()
    del clips[::5]
    train = torch.cat(clips).numpy()  # or np.load(path, mmap_mode="r"), if it exceeds the memory
    train, test = train - train.mean(0), test - train.mean(0)

    dim = train.shape[1]
    learner = DictionaryLearning(4 * dim, n_nonzero_coefs=dim // 16, max_steps=steps).fit(train)
    residual = test - learner.inverse_transform(learner.transform(test))
    return float(np.square(residual).sum() / np.square(test).sum())


if __name__ == "__main__":
    print(f"Unexplained variance of held-out frames: {main(*sys.argv[1:3]):.1%}")
