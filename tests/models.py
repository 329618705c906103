"""Models and corpora for the tests, built without a command."""

import functools

import numpy as np
import torch

from psd_torch.datasets.clips import Clip
from psd_torch.datasets.listing import Listing
from psd_torch.heads.kinds import build_head
from psd_torch.inference.loaded import LoadedModel
from psd_torch.model.extractor import build_extractor
from psd_torch.settings.compose import compose_settings
from psd_torch.training.corpus import Corpus
from psd_torch.training.examples import list_clip_examples
from psd_torch.training.reader import FeatureReader


@functools.cache
def compose_train_settings(overrides=""):
    return compose_settings("train", overrides.split())


def make_untrained_model(overrides="", classes=()):
    settings = compose_train_settings(overrides).model_settings
    extractor = build_extractor(settings, 0)
    head = build_head(settings.classifier, extractor.dim, len(classes)) if classes else None
    return LoadedModel(settings, extractor, head, classes)


def read_corpus(paths, model, overrides="", labels=None):
    clips = [Clip(path, labels and labels[k]) for k, path in enumerate(paths)]
    corpus = Corpus(Listing("test", clips), model.extractor, compose_train_settings(overrides))
    return corpus, np.arange(len(corpus.clips))


def compute_clip_codes(model, waveform):
    """Return the first branch's codes for `waveform`, of shape (steps, bands·atoms)."""
    extractor, waveform = model.extractor, torch.as_tensor(waveform)[None]
    lengths = torch.tensor([waveform.shape[1]])
    spectrograms = extractor.compute_spectrograms(extractor.grid.pad(waveform), lengths)
    steps = -(-waveform.shape[1] // extractor.branch_list[0].step)
    return torch.cat(list(extractor.add_codes(spectrograms).codes[0][:, 0, :steps]), 1)


def read_cached_features(corpus, extractor):
    examples = list_clip_examples(corpus, range(len(corpus.clips)))
    return FeatureReader(corpus, extractor).read(examples, lambda _, features: features)
