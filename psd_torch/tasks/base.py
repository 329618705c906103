"""The interface of a task: labels, targets, augmentation, decisions, metrics and their report."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

import numpy as np
from torch import Tensor

from psd_torch.audio.augmentation import Augmentation
from psd_torch.datasets.clips import Clip, find_matching_name
from psd_torch.datasets.listing import Listing, list_classes
from psd_torch.datasets.validation import check_class_names
from psd_torch.heads.base import Head
from psd_torch.runtime.plurals import format_count, format_counts
from psd_torch.settings.classifier import HeadSettings
from psd_torch.settings.data import DataSettings
from psd_torch.settings.window import WindowSettings

if TYPE_CHECKING:
    from matplotlib.figure import Figure

type Label = str | float  # a class, or under regression a number
type Report = Mapping[str, Any]  # as in `report.json`
type CaptionedFigure = tuple[str, str, Figure]  # its file name, its caption, and the figure


class Prediction(NamedTuple):
    """A model's output for one clip. A clip with no sound has an empty label and scores of 0."""

    label: Label  # under tags, the best and every other that scores over ½, as "a;b"
    score: float  # of that label, or under novelty of `unusual`, from 0 to 1. A number has NaN
    scores: list[float]  # of every class, in the order of `Model.classes`


class Example(NamedTuple):
    """A segment of a file that a head learns from, as it is or under an `augmentation`."""

    clip: int  # the file's index in the corpus
    start: int  # in samples
    stop: int
    labels: tuple[str, ...] = ()  # the rarest first
    rank: int = 0  # how many examples of its first label precede it
    augmentation: Augmentation | None = None


@dataclass(frozen=True)
class ClipRecord:
    """One test of one clip. `report.json` lists the fields up to `group`."""

    path: str
    fold: int
    label: Any  # the true class or number
    predicted: Any  # "" with no sound
    score: Any  # None for a number
    group: int = 0
    tags: tuple[str, ...] = ()  # all true labels
    class_scores: Mapping[str, float] = field(default_factory=dict)


class Summary(NamedTuple):
    """The text of a report, for the terminal and the HTML page."""

    headline: str
    extent: str  # the test set and the confidence interval
    explanation: str  # of the metrics
    rows: list[list[str]]  # a table, whose first row is the header


class Task:
    """The behaviour that depends on the kind of task. A head only fits and scores.

    A task holds no data. `task=NAME` selects the one that the module `psd_torch.tasks.NAME`
    defines, and a model file stores that name.

    Attributes:
        head_kinds: the values of `classifier=` that it works with.
        has_classes: whether labels name classes of sound. If so, a model learns to ignore rooms
            and noise, to reject unknown sounds, and to score frames.
        has_events: whether its scores over time can be decoded into events.
        multi_label: whether a clip may have several labels at once.
        timed: whether the labels have times, so that evaluation compares events.
        reads_embeddings: whether the head's input is the embedding, in place of the features.
        silence_label: what `predict` returns for a clip with no sound.
    """

    head_kinds: ClassVar[tuple[str, ...]]
    has_classes = False
    has_events = True
    multi_label = False
    timed = False
    reads_embeddings = False
    silence_label: Label = ""

    @property
    def name(self) -> str:
        return type(self).__module__.rpartition(".")[2]

    @property
    def clip_task(self) -> "Task":
        """The task that the model's clip head solves."""
        return self

    # Labels

    def configure_reading(self, data: DataSettings) -> DataSettings:
        """Return the settings with which the label files are to be read."""
        return data

    def parse_labels(self, listing: Listing, data: DataSettings) -> list[Clip]:
        """Return the clips of `listing`, with their labels in this task's form."""
        check_class_names(listing.table, data)
        return listing.clips

    def parse_corrections(self, clips: list[Clip], data: DataSettings) -> list[Clip]:
        """Return `clips`, with the labels that `data.reviewed` added in this task's form."""
        return clips

    def describe_targets(self, labels: Sequence[str]) -> str:
        """Return a line about the `labels` of the whole clips, for the start of a run."""
        return f"Clips in each class: {format_counts(Counter(labels))}."

    def check_labels(self, name: str, clips: Sequence[Clip], data: DataSettings) -> list[str]:
        """Return the names of the head's outputs, or raise if the corpus `name` cannot train it."""
        raise NotImplementedError

    def check_test_labels(
        self, name: str, clips: Sequence[Clip], model_classes: Sequence[str]
    ) -> list[str]:
        """Return the classes of a report on a finished model, or raise if it cannot be tested."""
        return list(model_classes)

    def is_trainable(self, clip: Clip) -> bool:
        """Return whether a run may learn from `clip`."""
        return True

    def get_background(self, clips: Sequence[Clip], data: DataSettings) -> str:
        """Return the name of the background class."""
        return find_matching_name(list_classes(clips), data.background) or data.background

    # Training

    def encode_targets(self, examples: Sequence[Example]) -> tuple[list[str], np.ndarray]:
        """Return the names of the head's outputs, and the `TrainingSet.labels` of `examples`."""
        raise NotImplementedError

    def adapt_head(
        self, head: HeadSettings, window: WindowSettings, durations: np.ndarray
    ) -> HeadSettings:
        """Return the head's settings for training clips of these `durations`, in seconds."""
        return head

    def plan_augmentation(
        self, head: HeadSettings, examples: Sequence[Example], window_length: int, seed: int
    ) -> list[tuple[int, Example]]:
        """Return further examples to learn from, each with the index of its original.

        Args:
            window_length: in samples.
        """
        return []

    def describe_validation(self, metrics: Mapping[str, float], labels: Sequence[str]) -> str:
        """Describe the validation result, from the head's `metrics` on examples' `labels`."""
        raise NotImplementedError

    # Decisions

    def weigh_windows(self, weights: Tensor) -> Tensor:
        """Return the voting weights (..., windows), given the windows' activity `weights`."""
        return weights

    def prepare_inputs(self, features: Tensor, embed: Callable[[Tensor], Tensor]) -> Tensor:
        """Map the features (..., dim) of windows to the head's input."""
        return features

    def check_threshold(self, threshold: float | None) -> None:
        """Raise if `threshold` has no meaning for this task."""

    def decide(
        self, classes: Sequence[str], best: int, scores: list[float], threshold: float | None
    ) -> tuple[Label, float]:
        """Return a clip's label and score, from the head's `best` class and its `scores`."""
        raise NotImplementedError

    def get_sliding_seconds(self, head: Head) -> float | None:
        """Return the window that detection must score with, or None if any length is valid."""
        return None

    def draw_timeline(
        self, classes: Sequence[str], scores: np.ndarray, times: np.ndarray
    ) -> "Figure":
        """Plot the `scores` (windows, classes) of one file at their `times` (windows, 2)."""
        from psd_torch.plots.signals import plot_score_timeline  # Matplotlib imports slowly

        return plot_score_timeline(scores, list(classes), times)

    # Evaluation

    def compare(
        self, clip: Clip, prediction: Prediction, classes: Sequence[str]
    ) -> tuple[Any, Any, Any]:
        """Return the `label`, `predicted` and `score` of a test clip's `ClipRecord`."""
        return clip.label or "", prediction.label, prediction.score

    def compute_error(self, label: Any, predicted: Any) -> float:
        """Return the size of one prediction's error, which is 0 if it is correct."""
        return float(label != predicted)

    def rank_error(self, record: ClipRecord) -> float:
        """Return the sort key of an error in the report, or 0 for a correct prediction."""
        return self.compute_error(record.label, record.predicted)

    def describe_fold(self, records: Sequence[Any]) -> str:
        raise NotImplementedError

    def compute_metrics(self, records: Sequence[Any], classes: Sequence[str]) -> dict[str, Any]:
        """Return this task's keys of `report.json`, from the records of all folds."""
        raise NotImplementedError

    def summarize(self, report: Report) -> Summary:
        raise NotImplementedError

    def draw_figures(self, report: Report) -> list[CaptionedFigure]:
        return []

    def list_paired_results(self, report: Report) -> dict[Any, float]:
        """Return a result for each independent unit, to compare two reports by. Higher is better.

        A unit is a group of clips, since their errors are correlated.
        """
        errors: dict[tuple[int, str], list[float]] = {}
        for row in report["predictions"]:
            error = self.compute_error(row["label"], row["predicted"])
            errors.setdefault((row["group"], row["path"]), []).append(error)
        results: dict[Any, float] = {}
        for (group, _), clip_errors in errors.items():
            results[group] = results.get(group, 0) - float(np.mean(clip_errors))
        return results


def describe_test_set(report: Report) -> str:
    return f"Tested on {format_count(report['tested'], 'clip')} of {report['data']}"


def describe_leakage(report: Report) -> str:
    """Return the end of a headline, if test clips share a group with training clips."""
    count = report["crossing_groups"]
    return f", but groups cross the split in {format_count(count, 'test clip')}" if count else ""
