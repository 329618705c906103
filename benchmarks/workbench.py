"""The audio, frames and models that the benchmarks share."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from psd_torch.audio import wav
from psd_torch.audio.decoding import read_audio
from psd_torch.datasets.demo import STYLES, write_corpus
from psd_torch.datasets.layout import read_class_directories
from psd_torch.model.embedding import Embedding
from psd_torch.model.extractor import Extractor
from psd_torch.model.file import save
from psd_torch.runtime.atomic import open_atomically
from psd_torch.settings.commands import RunSettings
from psd_torch.settings.compose import compose_settings
from psd_torch.training.corpus import Corpus, list_clips
from psd_torch.training.examples import ExampleTable
from psd_torch.training.fitting import fit_head
from psd_torch.training.learning import build_dictionary_stage, learn_features
from psd_torch.training.reader import FeatureReader
from psd_torch.training.run_setup import StageRun, build_initial_model
from psd_torch.training.sampling import Sampler
from psd_torch.training.stage_runner import StageRunner

SAMPLE_RATE = 22050


def write_wav(path: Path, blocks: Sequence[np.ndarray], rate: int = SAMPLE_RATE) -> Path:
    with open_atomically(path, durable=False) as file:
        wav.write_wav(file, blocks, rate)
    return path


def sample_evenly[Item](items: Sequence[Item], count: int | None) -> list[Item]:
    """Return at most `count` evenly spaced items, or all if `count` is None."""
    count = min(count or len(items), len(items))
    return [items[index * len(items) // count] for index in range(count)]


@dataclass
class InMemorySampler:
    """A sampler that serves a training stage the same `signals` (1, n, ...) as the peers."""

    signals: Tensor
    held_out_count = 1

    def draw(self, count: int, *seed: int) -> Tensor:
        """Return the next `count` signals, cyclically. `seed[-1]` is the index of the draw."""
        rows = torch.arange(seed[-1] * count, (seed[-1] + 1) * count) % self.signals.shape[1]
        return self.signals[:, rows]

    def hold_out(self, seed: int) -> tuple["InMemorySampler", "InMemorySampler"]:
        return self, self


@dataclass
class Run:
    """A `psd-train` run whose stages are called separately. Every tenth clip is `held_out`."""

    settings: RunSettings
    corpus: Corpus
    extractor: Extractor

    def __post_init__(self) -> None:
        self.clips = np.arange(len(self.corpus.clips))
        self.held_out, self.training_clips = self.clips[::10], np.delete(self.clips, np.s_[::10])

    @property
    def coder(self):
        return self.extractor.branch_list[0].coder

    def learn(self, clips: np.ndarray, *directories: Path) -> None:
        device = self.extractor.device
        self.extractor = learn_features(
            self.settings, self.corpus, clips, device, StageRun(*directories)
        )

    def learn_dictionary(self, signals: Tensor) -> None:
        """Run only the dictionary stage, under Lightning, on `signals` (n, ...)."""
        settings = self.settings
        runner = StageRunner(settings.trainer, settings.seed, self.extractor.device, StageRun())
        runner.run(build_dictionary_stage(self.coder, settings, InMemorySampler(signals[None])))

    def draw(self, clips: np.ndarray, count: int) -> Tensor:
        """Sample examples for the first branch, with shape (bands, count, ...)."""
        sampler = Sampler(self.corpus, clips, self.extractor.branch_list[0])
        return sampler.draw(count, 99).float().contiguous()


class Workbench:
    """The audio, settings and trained models shared by the stages of one benchmark run.

    Args:
        audio: a directory of class directories, or None for synthetic music.
        quick: whether to shrink every case, as a smoke test of the benchmarks.
        clips: the maximum number of clips to use.
        sounds: a manifest of short clips, such as ESC-50's, to read from disk.
        released: another checkout of this project, to compare with.
        weights: the directory of the mn04 and YAMNet weights.
    """

    def __init__(
        self,
        audio: Path | None,
        scratch: Path,
        device: torch.device,
        quick: bool,
        clips: int | None = None,
        sounds: Path | None = None,
        released: Path | None = None,
        weights: Path | None = None,
    ) -> None:
        self.scratch, self.device, self.quick = scratch, device, quick
        self.clips, self.sounds, self.released, self.weights = clips, sounds, released, weights
        self.root = scratch / "wav"
        if audio is None:
            clips_per_class = max((clips or 200) // len(STYLES), 2)
            write_corpus(self.root, *((5, 6) if quick else (clips_per_class, 30)))
        else:
            for index, clip in enumerate(sample_evenly(read_class_directories(audio, []), clips)):
                write_wav(
                    self.root / str(clip.label) / f"{index}.wav",
                    [read_audio(clip.path, SAMPLE_RATE)],
                )
        self.paths = sorted(self.root.glob("*/*.wav"))
        self.overrides = [f"data.root={self.root}", f"cache.dir={scratch / 'cache'}"]
        self.overrides += [f"trainer.accelerator={device.type}"] + ["trainer.max_steps=5"] * quick
        self.get_trained_run = functools.cache(self._train)

    def scale_size(self, full_size: int) -> int:
        return max(full_size // 200, 2) if self.quick else full_size

    def create_run(self, *overrides: str) -> Run:
        """Return a run with a loaded corpus and an untrained extractor."""
        settings = compose_settings("train", [*self.overrides, *overrides])
        extractor = build_initial_model(settings, self.device).extractor
        return Run(settings, Corpus(list_clips(settings), extractor, settings), extractor)

    def _train(self, *overrides: str) -> Run:
        run = self.create_run(*overrides)
        run.learn(run.clips)
        return run

    def build_lasso_problem(self, dim: int, atoms: int, count: int) -> tuple[Tensor, Tensor]:
        """Return real frames (count, dim) of the lowest band, and trained atoms (atoms, dim)."""
        run = self.get_trained_run(
            f"bands.width={dim}", f"coder.atoms={atoms}", "coder.codes=exact"
        )
        return run.draw(run.clips, count)[0], run.coder.dictionary.atoms[0].detach().clone()

    @functools.cached_property
    def model_file(self) -> Path:
        run = self.get_trained_run()
        table = ExampleTable(run.corpus, run.clips, run.settings, run.extractor.grid.cell)
        reader, embedding = FeatureReader(run.corpus, run.extractor), Embedding(run.extractor.dim)
        model, _ = fit_head(run.settings, reader, table, run.clips, embedding)
        save(model, self.scratch / "model.safetensors")
        return self.scratch / "model.safetensors"
