"""The model class that `load` returns, which also accepts audio files."""

import os
from collections.abc import Callable, Collection, Iterable
from typing import Any, Self, cast

from numpy.typing import ArrayLike
from torch import Tensor

from psd_torch.audio.waveforms import is_single_waveform, list_audio
from psd_torch.detection.decoder import Event
from psd_torch.inference.files import (
    build_events_job,
    build_features_job,
    count_list_workers,
    embed_clips,
)
from psd_torch.inference.runner import map_sources
from psd_torch.model.detector import EventStream
from psd_torch.model.features import Features
from psd_torch.model.file import read_model
from psd_torch.model.model import Model, Threshold
from psd_torch.runtime.checks import require
from psd_torch.runtime.devices import get_cpu_module
from psd_torch.settings.detection import EventSettings
from psd_torch.tasks.base import Label

FileName = str | os.PathLike[str]


class LoadedModel(Model):
    """A `Model` with methods that accept files."""

    @classmethod
    def from_model(cls, model: Model) -> Self:
        """Return a frozen model that shares the modules of `model`."""
        loaded = cls.__new__(cls)
        vars(loaded).update(vars(model))
        return loaded.requires_grad_(False).eval()

    def predict(
        self,
        audio: Iterable[Any] | FileName,
        sample_rate: int | None = None,
        *,
        workers: int | None = None,
        threshold: Threshold = None,
    ) -> list[Label]:
        """Predict a label for each clip. An unreadable clip raises `InputError`.

        Args:
            audio: a list of files, or of waveforms (samples,) or (channels, samples); an array
                (clips, samples); or one file or mono waveform.
            sample_rate: sample rate of the waveforms, in Hz.
            workers: number of worker processes. Defaults to one per core for many files.
            threshold: minimum score for a label, as in `judge`.

        Returns:
            The class of each clip, with tags joined as "a;b", and "" for a silent clip. For
            regression, a number, and NaN for a silent clip.
        """
        self.require_head()
        predict_clip = get_cpu_module(self).judge
        labels = self.map_features(
            audio, sample_rate, lambda features: predict_clip(features, threshold).label, workers
        )
        return [self.task.silence_label if label == "" else label for label in labels]

    def embed(
        self,
        waveform: Iterable[Any] | FileName | Tensor | ArrayLike,
        sample_rate: int | None = None,
        *,
        workers: int | None = None,
    ) -> Tensor:
        """Return the embedding of each clip, computed from the mean of its active windows.

        Args:
            waveform: one clip, as a file, (samples,) or (channels, samples); or several, as a list
                of those or an array (clips, samples). Rows are channels if there are two, or up to
                eight that are correlated, so pass `list(array)` to be sure of clips.
            sample_rate: sample rate of the waveforms, in Hz.
            workers: as in `predict`.

        Returns:
            (size,) for one clip, and (clips, size) for several, on the model's device. Each has
            unit length, or is zero if the clip has no sound. Only the result for one waveform has
            a gradient, with respect to the model's parameters.
        """
        if is_single_waveform(waveform):
            require(sample_rate, "sample_rate is required for waveforms")
            return super().embed(cast(ArrayLike, waveform), cast(int, sample_rate))
        clips = list_audio(cast(Iterable[Any], waveform), sample_rate)
        embeddings = embed_clips(self, clips, sample_rate, workers)
        return embeddings[0] if isinstance(waveform, str | os.PathLike) else embeddings

    def map_features(
        self,
        audio: Iterable[Any] | FileName,
        sample_rate: int | None,
        transform: Callable[[Features], Any],
        workers: int | None = None,
    ) -> list[Any]:
        """Return `transform(features)` for each clip. The other arguments are as in `predict`."""
        job = build_features_job("Listening", self.extractor, transform, sample_rate)
        clips = list_audio(audio, sample_rate)
        results = map_sources(clips, job, self.device, count_list_workers(clips, workers))
        return list(results.values())

    def detect(
        self,
        audio: FileName | Tensor | ArrayLike,
        sample_rate: int | None = None,
        *,
        threshold: float | None = None,
        shortest: float | None = None,
        gap: float | None = None,
    ) -> list[Event]:
        """Detect events of the model's classes in a recording of any length.

        Args:
            audio: a file, or a waveform (samples,) or (channels, samples).
            sample_rate: sample rate of a waveform, in Hz.
            threshold: minimum event score. It defaults to the model's, as do `shortest` and `gap`.
            shortest: minimum event duration in seconds; shorter events are dropped.
            gap: events of one class that are at most this many seconds apart are merged.

        Returns:
            The events, each with `start`, `end`, `label` and `score`, sorted by `start`.
        """
        settings = EventSettings(threshold=threshold, shortest=shortest, gap=gap)
        job = build_events_job(self, [settings], sample_rate)
        return map_sources(list_audio([audio], sample_rate), job, self.device)[0].events[0]

    def event_stream(
        self,
        sample_rate: int,
        *,
        threshold: float | None = None,
        shortest: float | None = None,
        gap: float | None = None,
    ) -> EventStream:
        """Create an `EventStream` that accepts blocks of samples at `sample_rate`.

        The other arguments are as in `detect`.
        """
        settings = EventSettings(threshold=threshold, shortest=shortest, gap=gap)
        return EventStream(self, sample_rate, settings)


def load(
    path: FileName, time_expansion: float | None = None, trusted_modules: Collection[str] = ()
) -> LoadedModel:
    """Load a model.

    Args:
        path: a model file, the directory of a training run, or "general" for the bundled model.
        time_expansion: factor by which audio is slowed down. Defaults to the model's value.
        trusted_modules: the only modules, with their submodules, that parts named by `_target_`
            may be imported from. Without any, loading runs no outside code.

    Returns:
        The model, on the CPU. It is frozen until `requires_grad_(True)`.

    Example:
        >>> psd_torch.load("general").sample_rate
        22050
    """
    trusted_modules = [trusted_modules] if isinstance(trusted_modules, str) else trusted_modules
    return read_model(path, LoadedModel, time_expansion, trusted_modules=trusted_modules)
