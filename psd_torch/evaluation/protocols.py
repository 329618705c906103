"""Evaluation protocols: the training and test clips of each fold."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from psd_torch.datasets.clips import Clip
from psd_torch.datasets.duplicates import merge_groups
from psd_torch.runtime.checks import require
from psd_torch.settings.classifier import NORMAL
from psd_torch.settings.evaluation import (
    FewShotSettings,
    KFoldSettings,
    PaperSettings,
    ProtocolSettings,
    SplitSettings,
    TrainedModelSettings,
    parse_example_counts,
)
from psd_torch.training.corpus import Indices
from psd_torch.training.splits import assign_folds

Mask = NDArray[np.bool_]


@dataclass(frozen=True)
class Fold:
    train: Indices  # with any unlabelled clips
    test: Indices
    examples_per_class: int | None = None  # None unless the protocol fixes it


class Protocol:
    description: str
    origin = "Features were learned from each fold's training clips only."
    fits_head = True

    def get_shared_training_clips(
        self, clips: Sequence[Clip], folds: Sequence[Fold]
    ) -> Indices | None:
        """Return the clips to learn features from once for all folds, or None for per-fold."""
        return None

    def make_folds(
        self, clips: Sequence[Clip], duplicate_ids: Indices | None, seed: int
    ) -> list[Fold]:
        """Split `clips` into folds.

        Args:
            duplicate_ids: an ID for each clip, equal for clips with the same audio. It is None
                before decoding, when the call only validates the corpus.
        """
        labelled = np.array([clip.label is not None for clip in clips])
        require(
            labelled.any(), "evaluation needs labels: a directory for each class, or a manifest"
        )
        duplicate_ids = np.arange(len(clips)) if duplicate_ids is None else duplicate_ids
        folds = self._make_folds(clips, labelled, duplicate_ids, seed)
        for fold_number, fold in enumerate(folds if self.fits_head else (), 1):
            classes = {clips[k].label for k in fold.train} - {None}
            with_background = any(clips[k].segments for k in fold.train)
            require(
                len(classes) > 1 or with_background or classes == {NORMAL},
                f"fold {fold_number} has fewer than two classes to train on",
            )
        return folds

    def _make_folds(
        self, clips: Sequence[Clip], labelled: Mask, duplicate_ids: Indices, seed: int
    ) -> list[Fold]:
        raise NotImplementedError


def _compute_group_ids(clips: Sequence[Clip], duplicate_ids: Indices) -> Indices:
    return merge_groups(duplicate_ids, [clip.group for clip in clips])


def _mask_related_to_test(ids: Indices, test: Mask) -> Mask:
    """Return a mask of the clips that have the same ID as a test clip."""
    return np.isin(ids, ids[test])


def _check_item_count(count: int, item_name: str, fold_count: int) -> None:
    require(
        count >= fold_count,
        f"the {fold_count} folds need as many labelled {item_name}, and the corpus has {count}; "
        "add clips, or lower protocol.folds",
    )


class KFold(Protocol):
    def __init__(self, settings: KFoldSettings) -> None:
        self.fold_count = settings.folds
        self.description = (
            f"{self.fold_count}-fold cross-validation, stratified by clip. Clips with the same "
            "audio or the same group stay in one fold."
        )

    def _make_folds(
        self, clips: Sequence[Clip], labelled: Mask, duplicate_ids: Indices, seed: int
    ) -> list[Fold]:
        groups = _compute_group_ids(clips, duplicate_ids)
        group_count = len(np.unique(groups[labelled]))
        item_name = (
            "clips" if group_count == labelled.sum() else "groups of clips (by audio or group)"
        )
        _check_item_count(group_count, item_name, self.fold_count)
        _, labels = np.unique(
            [clip.label for clip in clips if clip.label is not None], return_inverse=True
        )
        fold_indices = np.full(len(clips), -1)
        fold_indices[labelled] = assign_folds(labels, groups[labelled], self.fold_count, seed)
        return [
            Fold(
                np.flatnonzero(~_mask_related_to_test(groups, fold_indices == k)),
                np.flatnonzero(fold_indices == k),
            )
            for k in range(self.fold_count)
        ]


class Split(Protocol):
    description = (
        "The corpus's own folds, or its own split: fitted on train and valid, scored on test. "
        "Clips with the same audio as a test clip are not trained on."
    )

    def __init__(self, settings: SplitSettings) -> None:
        pass

    def _make_folds(
        self, clips: Sequence[Clip], labelled: Mask, duplicate_ids: Indices, seed: int
    ) -> list[Fold]:
        names = {clip.fold for clip in clips if clip.fold and clip.label is not None}
        if names:
            clip_splits = np.array([clip.fold or "" for clip in clips])
            test_splits = sorted(names, key=lambda name: (len(name), name))
        else:
            clip_splits, test_splits = np.array([clip.resolve_split() for clip in clips]), ["test"]
            require(
                (labelled & (clip_splits == "test")).any(),
                "protocol=split needs a manifest with a fold column, or test rows in its split",
            )
        groups, folds = _compute_group_ids(clips, duplicate_ids), []
        for name in test_splits:
            test = labelled & (clip_splits == name)
            # Labelled clips keep their given split, even if a group then spans both sides.
            allowed = np.where(labelled, clip_splits != "", ~_mask_related_to_test(groups, test))
            train = allowed & (clip_splits != name) & ~_mask_related_to_test(duplicate_ids, test)
            folds.append(Fold(np.flatnonzero(train), np.flatnonzero(test)))
        return folds


class TrainedModel(Protocol):
    description = (
        "The unchanged model, with its own classifier, on the test split or, if there is none, on "
        "every labelled clip."
    )
    fits_head = False

    def __init__(self, settings: TrainedModelSettings) -> None:
        pass

    def _make_folds(
        self, clips: Sequence[Clip], labelled: Mask, duplicate_ids: Indices, seed: int
    ) -> list[Fold]:
        test = labelled & np.array([clip.resolve_split() == "test" for clip in clips])
        return [Fold(np.empty(0, np.intp), np.flatnonzero(test if test.any() else labelled))]


class Paper(Protocol):
    origin = "Features were learned once from all clips, the test clips included, without labels."

    def __init__(self, settings: PaperSettings) -> None:
        self.fold_count, self.test_fraction = settings.folds, settings.test_share
        self.description = (
            f"{self.fold_count} random draws of {self.test_fraction:.0%} of the clips, as in "
            "Henaff et al. (2011). Duplicates and groups may span training and test, so the "
            "accuracy is optimistic."
        )

    def get_shared_training_clips(self, clips: Sequence[Clip], folds: Sequence[Fold]) -> Indices:
        return np.arange(len(clips))

    def _make_folds(
        self, clips: Sequence[Clip], labelled: Mask, duplicate_ids: Indices, seed: int
    ) -> list[Fold]:
        candidates, rng = np.flatnonzero(labelled), np.random.default_rng(seed)
        _check_item_count(len(candidates), "clips", self.fold_count)
        test_count = max(round(self.test_fraction * len(candidates)), 1)
        tests = [
            np.sort(rng.choice(candidates, test_count, replace=False))
            for _ in range(self.fold_count)
        ]
        return [Fold(np.setdiff1d(np.arange(len(clips)), test), test) for test in tests]


def draw_examples(
    labels: Indices, groups: Indices, examples_per_class: int, rng: np.random.Generator
) -> Fold:
    """Return a fold with `examples_per_class` training clips per class, sorted by class.

    Its test clips are those of all other groups.
    """
    order = rng.permutation(len(labels))
    require(
        labels.max() > 0 and np.bincount(labels).min() > examples_per_class,
        f"drawing {examples_per_class} examples per class needs at least two classes, each with "
        f"more than {examples_per_class} clips",
    )
    train = np.concatenate(
        [order[labels[order] == k][:examples_per_class] for k in range(labels.max() + 1)]
    )
    test = np.flatnonzero(~np.isin(groups, groups[train]))
    require(
        len(test), f"the {examples_per_class} examples of each class leave no other group to test"
    )
    return Fold(train, test, examples_per_class)


class Few(Protocol):
    """Self-taught learning: features from unlabelled audio, then a few labelled examples."""

    origin = "Features were learned once, from the unlabelled audio alone."

    def __init__(self, settings: FewShotSettings) -> None:
        self.example_counts, self.draw_count = (
            parse_example_counts(settings.examples),
            settings.folds,
        )
        self.description = (
            f"{self.draw_count} random draws of {self.example_counts[-1]} labelled clips for each "
            "class, tested on all clips of other groups."
        )

    def get_shared_training_clips(self, clips: Sequence[Clip], folds: Sequence[Fold]) -> Indices:
        unlabelled = np.array([k for k in folds[0].train if clips[k].label is None], np.intp)
        require(
            len(unlabelled),
            "protocol=few learns features from unlabelled audio; set data.unlabeled=",
        )
        return unlabelled

    def _make_folds(
        self, clips: Sequence[Clip], labelled: Mask, duplicate_ids: Indices, seed: int
    ) -> list[Fold]:
        groups = _compute_group_ids(clips, duplicate_ids)
        labelled_indices = np.flatnonzero(labelled)
        unrelated_indices = np.flatnonzero(~_mask_related_to_test(groups, labelled))
        _, labels = np.unique([clip.label for clip in clips if clip.label], return_inverse=True)
        draws = (
            draw_examples(
                labels, groups[labelled_indices], count, np.random.default_rng([seed, draw])
            )
            for count in self.example_counts
            for draw in range(self.draw_count)
        )
        return [
            Fold(
                np.append(labelled_indices[drawn.train], unrelated_indices),
                labelled_indices[drawn.test],
                drawn.examples_per_class,
            )
            for drawn in draws
        ]


PROTOCOLS: dict[str, Callable[..., Protocol]] = {
    "kfold": KFold,
    "split": Split,
    "test": TrainedModel,
    "paper": Paper,
    "few": Few,
}


def build_protocol(settings: ProtocolSettings) -> Protocol:
    return PROTOCOLS[settings.kind](settings)


def count_group_crossing_clips(clips: Sequence[Clip], folds: Sequence[Fold]) -> int:
    """Count the test clips whose `group` also has a labelled training clip in the same fold."""
    crossing = set()
    for fold in folds:
        groups = {clips[k].group for k in fold.train if clips[k].label is not None} - {None}
        crossing |= {int(k) for k in fold.test if clips[k].group in groups}
    return len(crossing)
