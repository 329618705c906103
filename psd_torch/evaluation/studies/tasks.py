"""Split each study's audio into unlabelled, development and test sets."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from psd_torch.audio.decoding import Samples, read_audio
from psd_torch.audio.noise import NOISE_KINDS, add_noise, make_noise
from psd_torch.datasets.clips import Clip
from psd_torch.runtime.checks import require
from psd_torch.settings.evaluation import GenresSettings, SpeakersSettings
from psd_torch.training.corpus import Corpus, Indices
from psd_torch.training.splits import assign_folds


@dataclass
class Recordings:
    """Clips in several `versions`: the first is clean, and each other has one kind of noise."""

    versions: list[list[Samples]]
    labels: Indices
    groups: Indices


class StudyTask:
    conditions: tuple[str, ...] = ("clean",)

    def split_corpus(
        self, corpus: Corpus, rate: int, seed: int
    ) -> tuple[Indices, Recordings, Recordings]:
        """Return the clip indices for learning bases, the development set and the test set."""
        raise NotImplementedError


def choose_versions(
    condition: str, clip_count: int, draw_index: int, rng: np.random.Generator
) -> tuple[Indices, Indices]:
    """Return the version index of each clip for training, and for testing."""
    if condition == "random noise":
        versions = 1 + rng.integers(len(NOISE_KINDS), size=clip_count)
        return versions, versions
    noise_indices = np.full(clip_count, draw_index % len(NOISE_KINDS))
    if condition == "different noise":
        return 1 + noise_indices, 1 + (noise_indices + rng.integers(1, len(NOISE_KINDS))) % len(
            NOISE_KINDS
        )
    return (
        (1 + noise_indices, 1 + noise_indices)
        if condition == "same noise"
        else (0 * noise_indices, 0 * noise_indices)
    )


def _encode_labels(names: list[str]) -> Indices:
    return np.unique(names, return_inverse=True)[1]


class Speakers(StudyTask):
    """Speaker identification. Unlabelled speakers supply the bases, babble and development set.

    Their files are named as in LibriSpeech, with the speaker before the first hyphen.
    """

    conditions = ("clean", "same noise", "random noise", "different noise")

    def __init__(self, settings: SpeakersSettings) -> None:
        self.snr_db = settings.snr_db

    def split_corpus(
        self, corpus: Corpus, rate: int, seed: int
    ) -> tuple[Indices, Recordings, Recordings]:
        labelled = np.array([clip.label is not None for clip in corpus.clips])
        require(
            labelled.any() and not labelled.all(), "this study needs data.root and data.unlabeled"
        )
        audio = [read_audio(clip.path, rate) for clip in corpus.clips]
        groups, rng = corpus.groups, np.random.default_rng(seed)
        unlabelled_indices = np.flatnonzero(~np.isin(groups, groups[labelled]))
        voices = [audio[k] for k in unlabelled_indices]

        def build_recordings(clips: Indices) -> Recordings:
            clean = [audio[k] for k in clips]
            noisy = [
                [
                    add_noise(
                        samples, make_noise(kind, len(samples), rate, voices, rng), self.snr_db
                    )
                    for samples in clean
                ]
                for kind in NOISE_KINDS
            ]
            names = [self._get_speaker(corpus.clips[k]) for k in clips]
            return Recordings([clean, *noisy], _encode_labels(names), groups[clips])

        return (
            unlabelled_indices,
            build_recordings(unlabelled_indices),
            build_recordings(np.flatnonzero(labelled)),
        )

    @staticmethod
    def _get_speaker(clip: Clip) -> str:
        return clip.label or clip.path.stem.split("-")[0]


class Genres(StudyTask):
    """Genre classification, with bases learned from the `unlabeled_classes`.

    The other clips are split evenly into development and test sets. Each contributes one excerpt
    of `seconds` from its centre.
    """

    def __init__(self, settings: GenresSettings) -> None:
        self.unlabelled_classes = [None, *settings.unlabeled_classes]
        self.seconds = settings.seconds

    def split_corpus(
        self, corpus: Corpus, rate: int, seed: int
    ) -> tuple[Indices, Recordings, Recordings]:
        labelled_indices = np.flatnonzero(
            [clip.label not in self.unlabelled_classes for clip in corpus.clips]
        )
        groups, sample_count = corpus.groups, round(self.seconds * rate)
        unlabelled_indices = np.flatnonzero(~np.isin(groups, groups[labelled_indices]))
        require(
            len(unlabelled_indices) and len(labelled_indices),
            "study.task.unlabeled_classes must name some of the classes, not all",
        )
        labels = _encode_labels([corpus.clips[k].label or "" for k in labelled_indices])
        fold_indices = assign_folds(labels, groups[labelled_indices], 2, seed)

        def read_excerpt(clip: int) -> Samples:
            audio = read_audio(corpus.clips[clip].path, rate)
            return audio[max(len(audio) - sample_count, 0) // 2 :][:sample_count].copy()

        development, test = (
            Recordings(
                [[read_excerpt(k) for k in labelled_indices[mask]]],
                labels[mask],
                groups[labelled_indices[mask]],
            )
            for mask in (fold_indices == 0, fold_indices == 1)
        )
        return unlabelled_indices, development, test


TASKS: dict[str, Callable[..., StudyTask]] = {"speakers": Speakers, "genres": Genres}
