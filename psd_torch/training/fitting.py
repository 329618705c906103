"""Fit a clip head on a bounded sample of the examples' windows."""

import copy
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import torch

from psd_torch.datasets.clips import find_matching_name
from psd_torch.datasets.listing import list_classes
from psd_torch.heads.base import TrainingSet
from psd_torch.heads.kinds import build_head
from psd_torch.heads.open_set import fit_open_set_head
from psd_torch.model.embedding import Embedding
from psd_torch.model.model import Model
from psd_torch.model.silence import compute_min_stationary_loudness
from psd_torch.runtime.checks import require
from psd_torch.runtime.devices import get_cpu_module
from psd_torch.runtime.precision import use_full_precision
from psd_torch.settings.branch import SEMITONES_PER_OCTAVE
from psd_torch.settings.commands import RunSettings
from psd_torch.tasks.base import Example
from psd_torch.training.corpus import Indices
from psd_torch.training.examples import ExampleTable
from psd_torch.training.reader import FeatureReader
from psd_torch.training.regularization import add_regularization
from psd_torch.training.splits import assign_validation_folds, can_hold_out_groups
from psd_torch.training.transposition import Transposer, uses_transposition

MIN_WINDOW_QUOTA = 24  # windows allowed per example, regardless of the median length
MAX_DETECTOR_EXAMPLES = 1000  # for a clip head that detection does not use, and as many augmented
CROSSES_GROUPS = "validation_crosses_groups"  # a metric: 1 if validation had to split groups


def fit_head(
    settings: RunSettings,
    reader: FeatureReader,
    table: ExampleTable,
    clips: Indices,
    embedding: Embedding,
    open_set: bool = False,
) -> tuple[Model, dict[str, float]]:
    """Fit a new head on the frozen features of the examples in `clips`.

    Args:
        embedding: an embedding of the reader's features, which the model stores.
        open_set: whether the model must reject unknown sounds, as the ridge does by itself.

    Returns:
        The model, and the head's chosen setting with its held-out result. With no examples, the
        model has no head.
    """
    task, examples = reader.corpus.task.clip_task, table.select_rows(clips)
    extractor, options = copy.copy(reader.extractor), settings.training.classifier
    extractor.min_stationary_loudness = None
    model = Model(settings.model_settings, extractor, embedding=embedding, task=task)
    if not examples:
        return model, {}
    labels = sorted({label for example in examples for label in example.labels})
    require(
        len(labels) > 1 or not task.has_classes,
        f"the training audio of {reader.corpus.name} has only the label {labels[0]}, and a "
        "classifier needs two classes; add recordings with other labels, or with time between the "
        "labels",
    )
    max_windows, transposes = (
        options.get_max_window_count(extractor.dim),
        uses_transposition(settings),
    )
    with use_full_precision(extractor.device):
        max_windows //= SEMITONES_PER_OCTAVE if transposes else 1
        data, min_loudness = _build_training_set(settings, reader, model, examples, max_windows)
        if transposes:
            transposer = Transposer(model.classes, list_classes(reader.corpus.clips))
            model.classes = transposer.classes
            data = transposer.transpose(data, extractor, options.balanced)
        head = build_head(settings.classifier, extractor.dim, len(model.classes), task.multi_label)
        crosses_groups = not task.reads_embeddings and _split_groups_if_needed(data)
        add_regularization(data, settings, model)
        if open_set and task.has_classes and not head.is_open_set:
            model.guard = fit_open_set_head(data, len(model.classes))
        metrics = head.to(extractor.device).fit(data)
    model.head, model.background = head, find_matching_name(model.classes, table.background)
    if not extractor.appends_level:
        extractor.min_stationary_loudness = compute_min_stationary_loudness(min_loudness)
    return model, metrics | ({CROSSES_GROUPS: 1.0} if crosses_groups and head.is_open_set else {})


def _split_groups_if_needed(data: TrainingSet) -> bool:
    """Make each clip a group if most classes lie within one group, as speakers may.

    Returns:
        Whether any group was split.
    """
    assert data.groups is not None and data.clips is not None and data.augmented is not None
    labels = data.labels if data.labels.ndim == 1 else torch.zeros_like(data.groups)
    labels_and_groups = (column[~data.augmented].cpu().numpy() for column in (labels, data.groups))
    if can_hold_out_groups(*labels_and_groups):
        return False
    group_count, data.groups = len(data.groups.unique()), data.clips
    return len(data.groups.unique()) > group_count


def _build_training_set(
    settings: RunSettings,
    reader: FeatureReader,
    model: Model,
    examples: Sequence[Example],
    max_windows: int,
) -> tuple[TrainingSet, float]:
    """Sample windows, and cap each example's total weight at that of a median-length example.

    This sets `model.classes`.

    Returns:
        The training set, and the loudness of its quietest stationary window.
    """
    task, options, grid = model.task, settings.training.classifier, model.extractor.grid
    model.classes, targets = task.encode_targets(examples)
    # The same strata are used for subsampling, weighting and fold assignment.
    strata = np.unique([example.labels[0] for example in examples], return_inverse=True)[1]
    strata *= task.has_classes
    has_frame_head = settings.window.dwell is None and settings.training.frames.steps != 0
    is_auxiliary = reader.corpus.task.timed and has_frame_head and not options.max_windows
    max_examples = MAX_DETECTOR_EXAMPLES if is_auxiliary else None
    chosen = _subsample_examples(strata, max_examples or max_windows, settings.seed)
    examples, strata, targets = [examples[k] for k in chosen], strata[chosen], targets[chosen]
    quotas = _allocate_window_quotas(
        np.array(list(map(reader.count_windows, examples))), max_windows
    )
    plan = task.plan_augmentation(
        settings.classifier, examples, grid.span * grid.cell, settings.seed
    )[:max_examples]
    augmented = [example for _, example in plan]
    windows = reader.sample_windows(
        [*examples, *augmented],
        [*quotas.tolist(), *map(reader.count_windows, augmented)],
        task.weigh_windows,
        partial(task.prepare_inputs, embed=get_cpu_module(model.embedding)),
    )

    window_weights = [weights / weights.max(initial=1e-9) for weights in windows.weights]
    totals = np.array([weights.sum() for weights in window_weights[: len(examples)]])
    example_weights = np.minimum(1, np.median(totals) / totals)
    if options.balanced and not task.multi_label:
        class_totals = np.bincount(strata, example_weights * totals)
        example_weights *= class_totals.mean() / class_totals[strata]

    # For each window: the index of its example among all, and that of the original example.
    entries = np.arange(len(window_weights)).repeat([len(weights) for weights in window_weights])
    origins = np.array([*range(len(examples)), *(index for index, _ in plan)])[entries]
    changes_speed = [
        bool(row.augmentation and row.augmentation.speed) for row in [*examples, *augmented]
    ]
    offsets = [0] * len(examples) + [row.start - examples[index].start for index, row in plan]
    groups = reader.corpus.groups[[example.clip for example in examples]]
    folds = assign_validation_folds(strata, groups, options.folds, settings.seed)
    is_tuned = reader.corpus.mask_tuned_clips(model.extractor)[[row.clip for row in examples]]
    if can_hold_out_groups(strata, groups):
        is_tuned = np.isin(groups, groups[is_tuned])
    columns = {
        "labels": targets[origins],
        "weights": (np.concatenate(window_weights) * example_weights[origins]).astype(np.float32),
        "folds": np.where(is_tuned, -1, folds)[origins],
        "tuned": is_tuned[origins],
        "clips": origins,
        "groups": groups[origins],
        "augmented": entries >= len(examples),
        "speed_perturbed": np.array(changes_speed)[entries],
        "times": (windows.times + np.array(offsets)[entries, None] / grid.sample_rate).astype(
            np.float32
        ),
    }
    tensors: dict[str, Any] = {
        name: torch.from_numpy(column).to(model.device) for name, column in columns.items()
    }
    return TrainingSet(windows.values.to(model.device), **tensors), windows.min_stationary_loudness


def _subsample_examples(labels: Indices, max_count: int, seed: int) -> Indices:
    """Return at most `max_count` indices sorted by label, subsampling the largest classes first."""
    order = np.random.default_rng(seed).permutation(len(labels))
    order = order[np.argsort(labels[order], kind="stable")]
    rank_in_class = np.arange(len(order)) - np.searchsorted(labels[order], labels[order])
    return order[np.sort(np.argsort(rank_in_class, kind="stable")[:max_count])]


def _allocate_window_quotas(window_counts: Indices, max_windows: int) -> Indices:
    """Return the window quota of each example, with at most `max_windows` in total."""
    quota = min(max(int(np.median(window_counts)), MIN_WINDOW_QUOTA), max_windows)
    while np.minimum(window_counts, quota).sum() > max_windows:
        quota -= 1
    return np.minimum(window_counts, quota)
