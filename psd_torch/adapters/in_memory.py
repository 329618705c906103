"""Training from Python, on paths or waveforms and their labels."""

import os
import tempfile
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from psd_torch.adapters.isolation import isolate_training
from psd_torch.audio.waveforms import list_audio
from psd_torch.datasets.python_labels import is_data_frame, is_manifest_frame, list_python_labels
from psd_torch.inference.loaded import LoadedModel
from psd_torch.runtime.checks import InputError
from psd_torch.settings.compose import compose_settings, get_override_names
from psd_torch.settings.ignored import reject_unused_overrides
from psd_torch.tasks.registry import select_task
from psd_torch.training.corpus import list_clips
from psd_torch.training.run_setup import StageRun, build_initial_model, select_training_device
from psd_torch.training.store import Waveform
from psd_torch.training.train import learn_model, select_clips

COMMAND_ONLY_SETTINGS = (
    "data",
    "data.root",
    "data.url",
    "model",
    "objective",
    "output_dir",
    "resume",
)


@isolate_training()
def fit(
    audio: Iterable[Any],
    labels: Iterable[Any] | None = None,
    sample_rate: int | None = None,
    model: str | os.PathLike[str] | None = "general",
    overrides: Sequence[str] = (),
    groups: Iterable[Any] | None = None,
) -> LoadedModel:
    """Train the same model as `psd-train`, without writing a run directory.

    Args:
        audio: the clips, each a path or a waveform (samples,) or (channels, samples); or a
            data frame with a manifest's columns, and then no `labels`.
        labels: for each clip a name, a list of tags, or a list of (start, end, name) in seconds.
            Under `classifier=regression` it is a number. None leaves a clip, or all, unlabelled.
            It may also be a (clips, classes) matrix of 0 and 1, or a data frame.
        sample_rate: of the waveforms, in Hz.
        model: the model whose features are reused. With None, `experiment=` learns new ones.
        overrides: any settings of `psd-train`, as "name=value".
        groups: for each clip, such as its recording. Validation never splits a group.

    Returns:
        The model, on the device that it was trained on. `psd_torch.save` writes it to a file.

    Example:
        >>> time = np.arange(8000) / 8000
        >>> clips = [np.sin(2 * np.pi * pitch * time) for pitch in (200, 220, 2000, 2200)]
        >>> model = fit(clips, ["low", "low", "high", "high"], sample_rate=8000)
        >>> model.predict(clips[:1], 8000)
        ['low']
    """
    overrides = [overrides] if isinstance(overrides, str) else list(overrides)
    overridden = get_override_names(overrides)
    for name in set(overridden).intersection(COMMAND_ONLY_SETTINGS):
        raise InputError(
            f"{name}= applies only to psd-train; pass audio and model to fit as arguments"
        )
    settings = compose_settings("train", [*overrides, *([f"model={model}"] if model else [])])
    if labels is None and is_manifest_frame(audio, settings.data):
        audio, labels = [], audio
    if is_data_frame(labels):  # it is read as a manifest
        overridden = [
            name for name in overridden if not name.startswith(("data.columns", "data.audio_dir"))
        ]
    reject_unused_overrides(settings, overridden)
    start = build_initial_model(settings, select_training_device(settings.trainer))
    sources = list_audio(audio, sample_rate)

    with tempfile.TemporaryDirectory() as temporary_directory:
        paths = [
            source if isinstance(source, Path) else Path(temporary_directory, f"audio[{index}]")
            for index, source in enumerate(sources)
        ]
        data = select_task(settings).configure_reading(settings.data)
        listing = list_python_labels(paths, labels, groups, data)
        waveforms = {
            path: Waveform(source, sample_rate)
            for path, source in zip(paths, sources, strict=True)
            if path is not source
        }
        if waveforms:  # no later run could use their entries, so they avoid the shared cache
            settings = replace(settings, cache=replace(settings.cache, dir=temporary_directory))
        listing = list_clips(settings, existing_listing=listing)
        corpus, selected_clips = select_clips(settings, start, listing, waveforms)
        trained = learn_model(settings, start, corpus, selected_clips, StageRun()).model
    return LoadedModel.from_model(trained)
