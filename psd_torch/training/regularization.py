"""Add nuisance directions and synthetic negatives to a training set."""

from collections.abc import Iterator

import numpy as np
import torch
from safetensors import safe_open
from torch import Tensor

from psd_torch.audio.noise import add_noise, generate_random_noise, synthesize_assorted_sounds
from psd_torch.heads.base import TrainingSet
from psd_torch.model.extractor import Extractor
from psd_torch.model.model import Model
from psd_torch.runtime.devices import get_cpu_module
from psd_torch.runtime.integer_math import select_evenly_spaced
from psd_torch.settings.commands import RunSettings
from psd_torch.settings.header import BUNDLED_MODEL_PATHS

NEGATIVE_COUNT = 256
SYNTHETIC_CLIP_COUNT = 32
MAX_CLASSES = 30  # with more, the other classes already serve as generic negatives
MAX_WINDOWS = 10_000  # with more, NEGATIVE_COUNT negatives would have no effect


@torch.no_grad()
def add_regularization(data: TrainingSet, settings: RunSettings, model: Model) -> None:
    """Fill in the optional regularisation inputs of `data`."""
    extractor, embedding, device = model.extractor, model.embedding, data.features.device
    if model.task.reads_embeddings:
        grid = extractor.grid
        clips = synthesize_clips(grid.analysis_rate, grid.span * grid.cell)
        features = extractor(torch.from_numpy(np.stack(list(clips))).to(device)).mean()
        data.synthetic_negatives = model.task.prepare_inputs(features, embedding)
        return
    data.trend_count, bundled_name = extractor.trend_dim, _find_bundled_name(model)
    if 0 < extractor.network_dim < extractor.pooled_dim:
        data.network_columns = slice(
            extractor.pooled_dim - extractor.network_dim, extractor.pooled_dim
        )
    if bundled_name == "general-1":
        data.ignored = _mask_gain_features(extractor).to(device)
    # A nuisance direction for classification may be the signal for regression.
    if settings.model is None or not model.task.has_classes:
        return
    if len(embedding.nuisance):
        data.nuisance = embedding.get_nuisance_directions().to(device)
    # Only a bundled model is known to have been trained on audio outside these classes.
    if bundled_name and len(model.classes) <= MAX_CLASSES and len(data.features) <= MAX_WINDOWS:
        rng = torch.Generator().manual_seed(settings.seed)
        features = get_cpu_module(embedding).sample_features(NEGATIVE_COUNT, rng).to(device)
        rows = torch.randint(len(data.features), (NEGATIVE_COUNT,), generator=rng).to(device)
        data.synthetic_negatives = torch.cat([features, data.features[rows, embedding.dim :]], 1)
        if columns := data.network_columns:
            # Each feature is from another window, so that a negative resembles no class.
            shape = NEGATIVE_COUNT, extractor.network_dim
            rows = torch.randint(len(data.features), shape, generator=rng).to(device)
            data.synthetic_negatives[:, columns] = data.features[:, columns].gather(0, rows)


def synthesize_clips(rate: int, length: int) -> Iterator[np.ndarray]:
    """Yield deterministic synthetic clips of glides and bursts mixed with noise."""
    sounds, rng = synthesize_assorted_sounds(rate), np.random.default_rng(0)
    for start in select_evenly_spaced(len(sounds), SYNTHETIC_CLIP_COUNT):
        sound = np.resize(np.roll(sounds, -start), length)
        yield add_noise(sound, generate_random_noise(length, rate, rng), rng.uniform(-25, 10))


def _mask_gain_features(extractor: Extractor) -> Tensor:
    """Return a mask (dim,) of the features that depend on a recording's gain."""
    masks = [
        torch.full((branch.pooling.dim,), branch.frontend.settings.compression == "log")
        for branch in extractor.branch_list
    ]
    return torch.cat([*masks, torch.zeros(extractor.trend_dim, dtype=torch.bool)])


def _find_bundled_name(model: Model) -> str | None:
    """Return the name of the bundled model that has all the features of `model`, if any."""
    mean = model.embedding.mean.cpu()
    for name, file in BUNDLED_MODEL_PATHS.items():
        bundled_mean = safe_open(file, "pt").get_tensor("embedding.mean")
        if mean.any() and torch.isin(mean, bundled_mean).all():
            return name
    return None
