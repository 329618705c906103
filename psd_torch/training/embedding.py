"""Fit a model's embedding to a bounded sample of windows, without labels."""

import copy
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from psd_torch.audio.augmentation import draw_augmentation
from psd_torch.datasets.clips import Clip
from psd_torch.model.embedding import Embedding, build_embedding
from psd_torch.runtime.integer_math import select_evenly_spaced
from psd_torch.settings.classifier import RidgeSettings
from psd_torch.tasks.base import Example
from psd_torch.training.corpus import Indices
from psd_torch.training.examples import list_clip_examples
from psd_torch.training.reader import FeatureReader

MAX_WINDOWS = 4096
MAX_VALUES = 2**26  # over all sampled windows: 256 MB
MAX_HOURS = 4  # of audio to compute features for, unless that is fewer than MIN_CLIPS clips
MIN_CLIPS = 8
MAX_PAIRS = 3000
PAIRS_PER_CLIP = 2


class LearnedEmbedding(NamedTuple):
    embedding: Embedding
    clips: dict[Clip, Tensor]  # the embedding (size,) of each sampled clip


def learn_embedding(
    reader: FeatureReader,
    clips: Indices,
    max_windows: int = MAX_WINDOWS,
    augmentation: RidgeSettings | None = None,
    initial: Embedding | None = None,
) -> LearnedEmbedding:
    """Fit an embedding on the CPU to active windows sampled evenly from `clips`.

    Args:
        augmentation: the augmentations that the embedding learns to be invariant to.
        initial: an unfitted embedding to start from, of which one part may be fitted.
    """
    corpus, extractor, dim = reader.corpus, reader.extractor, reader.extractor.pooled_dim
    max_windows = min(max_windows, MAX_VALUES // dim)
    mean_hours = corpus.samples[clips].mean() / corpus.sample_rate / 3600
    max_clips = min(max_windows, max(int(MAX_HOURS / mean_hours), MIN_CLIPS))
    examples = list_clip_examples(corpus, clips[select_evenly_spaced(len(clips), max_clips)])
    quotas = [
        min(reader.count_windows(example), max_windows // len(examples)) for example in examples
    ]
    windows, weights, *_ = reader.sample_windows(examples, quotas)
    means = torch.stack([rows.mean(0) for rows in windows.split(list(map(len, weights)))])

    embedding = (
        copy.deepcopy(initial).cpu() if initial else build_embedding(dim, extractor.network_dim)
    )
    pairs = _read_augmented_pairs(reader, examples, augmentation) if augmentation else None
    embedding.fit(windows[:, :dim], pairs)
    sampled_clips = [corpus.clips[example.clip] for example in examples]
    return LearnedEmbedding(embedding, dict(zip(sampled_clips, embedding(means), strict=True)))


def _read_augmented_pairs(
    reader: FeatureReader, examples: Sequence[Example], settings: RidgeSettings
) -> tuple[Tensor, Tensor]:
    """Return the clean and the augmented features (pairs, dim) of one-window excerpts."""
    grid, rng = reader.extractor.grid, np.random.default_rng(0)
    clean, augmented, length = [], [], grid.span * grid.cell
    order = rng.permutation(len(examples))
    for pair_index in range(min(MAX_PAIRS, PAIRS_PER_CLIP * len(examples))):
        example = examples[order[pair_index % len(order)]]
        start = int(rng.integers(max(example.stop - length, 0) + 1))
        clean.append(example._replace(start=start, stop=min(start + length, example.stop)))
        augmented.append(
            clean[-1]._replace(augmentation=draw_augmentation(settings, pair_index, (pair_index,)))
        )
    clean_features, augmented_features = (
        torch.stack(reader.read(subset, lambda _, features: features.mean()))
        for subset in (clean, augmented)
    )
    active_mask = clean_features.any(1) & augmented_features.any(1)
    return clean_features[active_mask], augmented_features[active_mask]
