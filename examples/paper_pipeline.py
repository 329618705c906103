"""Henaff et al. (2011), from the public modules and your own Trainer.

python examples/paper_pipeline.py my_audio  # a directory of audio files for each class
"""

import sys
from pathlib import Path

import soundfile
import torch
from lightning import Trainer
from sklearn.model_selection import train_test_split
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import LinearSVC
from torch.utils.data import DataLoader
from torchaudio.functional import resample

from psd_torch import (
    FISTA,
    ConstantQ,
    Dictionary,
    DictionaryModule,
    EncoderModule,
    LocalContrastNorm,
    ShrinkageEncoder,
)

transform, normalization = ConstantQ(), LocalContrastNorm()


def compute_frames(path: Path) -> torch.Tensor:
    """Return (frames, 4 octaves, 24 bins)."""
    samples, sample_rate = soundfile.read(path, dtype="float32", always_2d=True)
    waveform = resample(torch.from_numpy(samples).mean(1), sample_rate, transform.sample_rate)
    return normalization(transform(waveform).sqrt()).T.unflatten(1, (4, 24))


def main(directory: str, steps: int = 300) -> float:
    paths = sorted(Path(directory).glob("*/*.*"))
    labels = [path.parent.name for path in paths]
    train_clips, test_clips, train_labels, test_labels = train_test_split(
        list(map(compute_frames, paths)), labels, stratify=labels, random_state=0
    )
    loader = DataLoader(torch.cat(train_clips), batch_size=256, shuffle=True)

    dictionary, encoder = Dictionary(24, 128, bands=4), ShrinkageEncoder(24, 128, bands=4)
    solver = FISTA(sparsity=1.0, max_iterations=30)
    Trainer(max_steps=steps).fit(DictionaryModule(dictionary, solver), loader)
    Trainer(max_steps=steps).fit(EncoderModule(encoder, dictionary, solver), loader)

    @torch.no_grad()
    def pool_codes(clips: list[torch.Tensor]) -> torch.Tensor:
        return torch.stack(
            [encoder(clip.transpose(0, 1)).abs().mean(1).flatten() for clip in clips]
        )

    svm = make_pipeline(StandardScaler(), LinearSVC()).fit(pool_codes(train_clips), train_labels)
    return svm.score(pool_codes(test_clips), test_labels)


if __name__ == "__main__":
    print(f"Test accuracy: {main(sys.argv[1]):.1%}")
