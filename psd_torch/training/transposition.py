"""Augment chord examples by transposing them to all twelve keys.

With `pooling.pitch_classes`, transposing audio by a semitone rotates its features by one zone, so
every example is also an example of eleven other chords. A head fitted to all of them has the same
weights for every root, up to rotation.
"""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from psd_torch.datasets.chord_names import ROOTLESS_LABELS, parse_chord, spell_in_all_keys
from psd_torch.datasets.clips import Clip
from psd_torch.datasets.listing import list_classes
from psd_torch.heads.base import TrainingSet
from psd_torch.model.extractor import Extractor
from psd_torch.runtime.checks import require
from psd_torch.runtime.precision import sum_by_group
from psd_torch.settings.branch import SEMITONES_PER_OCTAVE
from psd_torch.settings.commands import RunSettings
from psd_torch.tasks.registry import select_task

DISABLE_HINT = "set training.classifier.transpose=false"


def uses_transposition(settings: RunSettings) -> bool:
    branches = settings.model_settings.branches.values()
    by_pitch_class = any(branch.pooling.pitch_classes for branch in branches)
    has_classes = select_task(settings).has_classes
    return by_pitch_class and has_classes and settings.training.classifier.transpose


def check_chords(name: str, clips: Sequence[Clip], settings: RunSettings) -> None:
    """Raise `InputError` if the features or the labels cannot be transposed."""
    for branch_name, branch_settings in settings.model_settings.branches.items():
        require(
            branch_settings.pooling.pitch_classes,
            f"the branch {branch_name} cannot be transposed without pooling.pitch_classes; "
            f"{DISABLE_HINT}",
        )
    require(
        not any(clip.tags for clip in clips),
        f"{name} has multi-label clips, which cannot be transposed; {DISABLE_HINT}",
    )
    keyless = {label.casefold() for label in (*ROOTLESS_LABELS, settings.data.background)}
    chords = [label for label in list_classes(clips) if label.casefold() not in keyless]
    for label in chords:
        require(
            parse_chord(label),
            f"the label {label} of {name} is not a chord name, such as C:maj, F#m7 or N. "
            f"Rename it, or {DISABLE_HINT}",
        )
    by_case = {label[0].islower(): label for label in chords}
    require(
        len(by_case) < 2,
        f"{name} has the chords {' and '.join(by_case.values())}, and a lowercase root may or may "
        "not mean minor. Use an uppercase root for every chord, as in A and Am",
    )


def normalize_chord_names(clips: Sequence[Clip], preferred: Sequence[str] = ()) -> list[Clip]:
    """Map equivalent chord names, such as A#m and Bb:min, to one, from `preferred` if possible."""
    labels = list_classes(clips)
    names = spell_in_all_keys([*preferred, *labels])
    spelling = {label: names[chord] for label in labels if (chord := parse_chord(label))}

    def normalize_clip(clip: Clip) -> Clip:
        if clip.segments is None:
            return replace(clip, label=spelling.get(clip.label or "", clip.label))
        segments = (
            replace(segment, label=spelling.get(segment.label, segment.label))
            for segment in clip.segments
        )
        return replace(clip, segments=tuple(segments))

    return [normalize_clip(clip) for clip in clips]


class Transposer:
    """Transpose examples of `labels` to its `classes`, which are those labels in all keys.

    Args:
        spellings: the names to use for chords that are not in `labels`.
    """

    def __init__(self, labels: Sequence[str], spellings: Sequence[str] = ()) -> None:
        names = spell_in_all_keys([*labels, *spellings])
        transposed_names = [
            [names[chord.transpose(semitones)] for semitones in range(SEMITONES_PER_OCTAVE)]
            if (chord := parse_chord(label))
            else [label] * SEMITONES_PER_OCTAVE
            for label in labels
        ]
        self.classes = sorted({name for row in transposed_names for name in row})
        class_index = {name: index for index, name in enumerate(self.classes)}
        self._transposed_labels = torch.tensor(
            [[class_index[name] for name in row] for row in transposed_names]
        )

    def transpose(self, examples: TrainingSet, extractor: Extractor, balanced: bool) -> TrainingSet:
        """Return `examples` in all twelve keys, sorted by class. New rows are marked augmented.

        Args:
            balanced: whether every class gets the same total weight.
        """
        labels = self._transposed_labels.to(examples.labels.device)[examples.labels]
        labels, order = labels.flatten().sort(stable=True)
        rows, semitones = order // SEMITONES_PER_OCTAVE, order % SEMITONES_PER_OCTAVE
        features = examples.features.new_empty(len(rows), extractor.dim)
        for shift in range(SEMITONES_PER_OCTAVE):
            mask = semitones == shift
            features[mask] = transpose_features(examples.features[rows[mask]], extractor, shift)

        weights = examples.weights[rows]
        if balanced:
            totals = sum_by_group(labels, weights, len(self.classes))
            weights = weights * totals.mean() / totals[labels]

        def repeat_rows(column: Tensor | None) -> Tensor | None:
            return None if column is None else column[rows]

        augmented = semitones > 0
        if examples.augmented is not None:
            augmented |= examples.augmented[rows]
        return replace(
            examples,
            features=features,
            labels=labels,
            weights=weights,
            folds=examples.folds[rows],
            clips=repeat_rows(examples.clips),
            groups=repeat_rows(examples.groups),
            augmented=augmented,
            speed_perturbed=repeat_rows(examples.speed_perturbed),
            times=repeat_rows(examples.times),
            tuned=repeat_rows(examples.tuned),
        )


def transpose_features(features: Tensor, extractor: Extractor, semitones: int) -> Tensor:
    """Return the features (n, dim) of the same audio transposed up by `semitones`."""
    branches = extractor.branch_list
    branch_features = features.split([branch.pooling.dim for branch in branches], 1)
    rotated = [
        block.unflatten(1, (-1, SEMITONES_PER_OCTAVE, branch.coder.width))
        .roll(semitones, 2)
        .flatten(1)
        for block, branch in zip(branch_features, branches, strict=True)
    ]
    return torch.cat(rotated, 1)
