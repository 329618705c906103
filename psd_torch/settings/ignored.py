"""Rejection of overrides that would have no effect on the run."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from psd_torch.runtime.checks import InputError
from psd_torch.settings.branch import SparseCoderSettings
from psd_torch.settings.commands import (
    CommandSettings,
    EvaluateSettings,
    RunSettings,
    SearchSettings,
    StudyRunSettings,
)

FEATURE_KEYS = (
    "experiment",
    "frontend",
    "bands",
    "whitening",
    "coder",
    "pooling",
    "branches",
    "branch",
    "window",
)
FEATURE_LEARNING_KEYS = ("training.dictionary", "training.encoder")
MANIFEST_COLUMN_KEYS = tuple(f"data.columns.{role}" for role in ("path", "group", "split", "fold"))
HEAD_KEYS = ("task", "fine_tune", "classifier", "training.classifier")


def reject_unused_overrides(settings: CommandSettings, override_keys: Sequence[str]) -> None:
    """Raise `InputError` if any of `override_keys` (without `+` or `~`) would have no effect."""
    if isinstance(settings, RunSettings) and not _is_test_run(settings):
        override_keys = [key for key in override_keys if not _changes_branches(settings, key)]
    for names, reason in _find_unused_settings(settings):
        for override in override_keys:
            if any(
                override == name or override.startswith((f"{name}.", f"{name}@")) for name in names
            ):
                raise InputError(f"{override}= would have no effect, because {reason}")


def _changes_branches(settings: RunSettings, key: str) -> bool:
    """Return whether `key` drops a branch or configures a pretrained one, as `model=` allows."""
    pretrained = [
        name for name, branch in settings.branches.items() if branch and branch.is_pretrained
    ]
    dropped = [f"branches.{name}" for name, branch in settings.branches.items() if not branch]
    prefixes = tuple(f"branches.{name}." for name in pretrained)
    return key in dropped or key.startswith(prefixes) or (key == "branch" and bool(pretrained))


def _is_test_run(settings: CommandSettings) -> bool:
    return isinstance(settings, EvaluateSettings) and settings.protocol.kind == "test"


def _find_unused_settings(settings: CommandSettings) -> Iterator[tuple[Sequence[str], str]]:
    """Yield (keys, reason) for each group of settings that this run does not use."""
    data = settings.data
    sources = (
        data.root,
        data.unlabeled,
        getattr(settings, "input", None),
        getattr(settings, "query", None),
    )
    patterns = ("metadata.csv", "*/metadata.csv")
    has_metadata = data.root and any(any(Path(data.root).glob(pattern)) for pattern in patterns)
    if not (has_metadata or any(source and os.path.isfile(source) for source in sources)):
        yield ("data.audio_dir", *MANIFEST_COLUMN_KEYS), "the run reads no manifest"
        if data.root is None and not data.reviewed:  # annotation files use these too
            yield ("data.columns", "data.encoding"), "the run reads no manifest"
    if not isinstance(settings, RunSettings):
        yield (
            ("data.root", "data.unlabeled", "data.url", "data.reviewed", "data.exhaustive"),
            "this command reads input=",
        )
        if not isinstance(settings, SearchSettings):  # search uses it to skip query annotations
            yield ("data.background",), "the model's background class was chosen in training"
        return

    if settings.model is not None:
        reason = "model= freezes that model's feature extractor"
        yield (*FEATURE_KEYS, *FEATURE_LEARNING_KEYS), reason
        if not isinstance(settings, StudyRunSettings):
            yield ("data.unlabeled",), reason
    coders = [branch.coder for branch in settings.model_settings.branches.values()]
    sparse_coders = [coder for coder in coders if isinstance(coder, SparseCoderSettings)]
    if not sparse_coders:
        yield FEATURE_LEARNING_KEYS, "these features have no dictionary"
    elif all(coder.codes == "exact" for coder in sparse_coders):
        yield ("training.encoder",), "exact codes need no encoder"
    if settings.branches.get("main") is None:
        yield ("bands", "whitening"), "the branch main is dropped"

    if not settings.fine_tune:
        yield ("training.fine_tune",), "fine_tune is false"
    for name, reason in settings.classifier.unused_settings.items():
        yield (name,), f"{settings.classifier.kind} {reason}"
    if isinstance(settings, StudyRunSettings):
        yield HEAD_KEYS, "a study selects its own classifiers"
    elif _is_test_run(settings):
        yield (
            (*HEAD_KEYS, "training.frames", "time_expansion"),
            "protocol=test does not modify the model",
        )
