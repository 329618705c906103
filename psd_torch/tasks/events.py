"""Events with a start and an end, in annotated recordings."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from psd_torch.datasets.clips import Clip, escape_path
from psd_torch.datasets.listing import has_segments
from psd_torch.detection.decoder import Event
from psd_torch.detection.matching import (
    Counts,
    compute_chord_accuracy,
    compute_false_alarms_per_hour,
    count_event_matches,
    count_segment_matches,
    match_events,
)
from psd_torch.metrics.chance_level import warn_if_chance
from psd_torch.runtime.checks import require
from psd_torch.runtime.plurals import format_count
from psd_torch.settings.data import DataSettings
from psd_torch.tasks.base import CaptionedFigure, Report, Summary, Task, describe_leakage
from psd_torch.tasks.classification import ClassificationTask

CURVE_THRESHOLDS = tuple(step / 20 for step in range(1, 20))
MIN_F1 = 0.1  # less is no better than chance
RATIOS = ("precision", "recall", "f1")
FALSE_ALARMS_UNKNOWN = "False alarms cannot be counted, since unlabelled time may hold events."


@dataclass(frozen=True)
class RecordingRecord:
    """One test of one recording. Detections in time with unknown contents are left out."""

    path: Path
    fold: int
    seconds: float
    truth: list[Event]
    detections: list[Event]  # at the model's own threshold
    by_threshold: list[list[Event]]  # at each of `CURVE_THRESHOLDS`
    exhaustive: bool = True  # whether `truth` has every event

    def list_errors(self) -> tuple[list[Event], list[Event]]:
        """Return the false alarms, and the true events that were missed."""
        pairs = match_events(self.truth, self.detections)
        matched = set(pairs.values())
        return (
            [event for index, event in enumerate(self.detections) if index not in pairs],
            [event for index, event in enumerate(self.truth) if index not in matched],
        )


class EventTask(Task):
    """A frame head finds the events. The clip head solves `clip_task` on the labelled segments."""

    head_kinds = ClassificationTask.head_kinds
    has_classes = True
    timed = True

    def __init__(self, clip_task: Task | None = None) -> None:
        self._clip_task = clip_task or ClassificationTask()
        self.multi_label = self._clip_task.multi_label

    @property
    def clip_task(self) -> Task:
        return self._clip_task

    def check_labels(self, name: str, clips: Sequence[Clip], data: DataSettings) -> list[str]:
        require(has_segments(clips), f"task=events needs labels with times, and {name} has none")
        return self.clip_task.check_labels(name, clips, data)

    def check_test_labels(
        self, name: str, clips: Sequence[Clip], model_classes: Sequence[str]
    ) -> list[str]:
        return self.clip_task.check_test_labels(name, clips, model_classes)

    def describe_validation(self, metrics: Mapping[str, float], labels: Sequence[str]) -> str:
        if "validation_events" not in metrics:
            return "Too few events could be held out to measure detection."
        events = format_count(int(metrics["validation_events"]), "event")
        recordings = format_count(int(metrics["validation_recordings"]), "recording")
        sample = f"from {events} in {recordings}"
        if (f1 := metrics.get("validation_event_f1")) is not None:
            text = f"The event F1 on held-out recordings is {f1:.2f}, {sample}."
            return warn_if_chance(text, f1 < MIN_F1)
        recall = metrics["validation_event_recall"]
        text = f"The recall of held-out labelled events is {recall:.2f}, {sample}."
        return f"{text} {FALSE_ALARMS_UNKNOWN}"

    def describe_fold(self, records: Sequence[RecordingRecord]) -> str:
        truth = [record.truth for record in records]
        counts = _sum_counts(count_event_matches(truth, [record.detections for record in records]))
        return f"{counts.hits} of {format_count(counts.hits + counts.misses, 'event')} detected"

    def compute_metrics(
        self, records: Sequence[RecordingRecord], classes: Sequence[str]
    ) -> dict[str, Any]:
        """Count events and segments over all folds together.

        Only exhaustively labelled recordings show false alarms, so the others are left out. If
        there are only others, every metric that depends on false alarms is None.
        """
        exhaustive = any(record.exhaustive for record in records)
        records = [record for record in records if record.exhaustive == exhaustive]
        truth, durations = [row.truth for row in records], [row.seconds for row in records]
        detections = [record.detections for record in records]
        events, segments = (
            count_event_matches(truth, detections),
            count_segment_matches(truth, detections),
        )

        def describe_counts(
            event_totals: Counts, segment_totals: Counts
        ) -> dict[str, float | None]:
            metrics = {
                **asdict(event_totals),
                **{f"event_{name}": getattr(event_totals, name) for name in RATIOS},
                **{f"segment_{name}": getattr(segment_totals, name) for name in RATIOS},
                "false_alarms_an_hour": compute_false_alarms_per_hour(event_totals, sum(durations)),
            }
            recall_metrics = ("hits", "misses", "event_recall", "segment_recall")
            return (
                metrics
                if exhaustive
                else dict.fromkeys(metrics) | {k: metrics[k] for k in recall_metrics}
            )

        curve = []
        for index, threshold in enumerate(CURVE_THRESHOLDS if exhaustive else ()):
            counts = _sum_counts(
                count_event_matches(truth, [row.by_threshold[index] for row in records])
            )
            if counts.hits + counts.false_alarms:
                curve.append({"threshold": threshold} | {k: getattr(counts, k) for k in RATIOS})
        time_correct = compute_chord_accuracy(truth, detections, durations) if exhaustive else None
        return {
            **describe_counts(_sum_counts(events), _sum_counts(segments)),
            "share_of_time_right": time_correct,
            "tested": len({record.path for record in records}),
            "seconds": sum(durations),
            "by_class": {name: describe_counts(events[name], segments[name]) for name in events},
            "precision_recall": curve,
            "events": [
                {"path": escape_path(record.path), "fold": record.fold, **event._asdict()}
                for record in records
                for event in record.detections
            ],
        }

    def summarize(self, report: Report) -> Summary:
        extent = (
            f"Tested on {format_count(report['hits'] + report['misses'], 'event')} in "
            f"{format_count(report['tested'], 'recording')} ({report['seconds'] / 60:.1f} minutes) "
            f"of {report['data']}."
        )
        if report["event_f1"] is None:
            headline = f"Event recall {report['event_recall']:.3f}"
            extent += f" {FALSE_ALARMS_UNKNOWN}"
        else:
            headline = f"Event F1 {report['event_f1']:.3f}, segment F1 {report['segment_f1']:.3f}"
            if report["settings"]["window"]["dwell"] is None:
                headline += f", {report['false_alarms_an_hour']:.1f} false alarms an hour"
            else:  # every moment has a label, as in music with chords
                headline = f"{report['share_of_time_right']:.1%} of the time is right. {headline}"
        columns = {f"{unit}_{name}": ".3f" for unit in ("event", "segment") for name in RATIOS}
        columns["false_alarms_an_hour"] = ".1f"
        header = ["precision", "recall", "F1", "segment precision", "recall", "F1"]
        rows = [
            [name, str(row["hits"] + row["misses"])]
            + ["-" if row[key] is None else format(row[key], spec) for key, spec in columns.items()]
            for name, row in report["by_class"].items()
        ]
        return Summary(
            headline + describe_leakage(report),
            extent,
            "An event is right if it has the label of a true one, and their intersection is at "
            "least 0.3 of their union. Segment measures ask of each second which labels occur in "
            "it.",
            [["class", "events", *header, "false alarms/h"], *rows],
        )

    def draw_figures(self, report: Report) -> list[CaptionedFigure]:
        from psd_torch.plots.detections import plot_precision_recall  # Matplotlib imports slowly

        if report["event_precision"] is None:
            return []
        operating_point = {"precision": report["event_precision"], "recall": report["event_recall"]}
        caption = "Events at each threshold. The red point is at the threshold stored in the model."
        return [
            (
                "precision_recall",
                caption,
                plot_precision_recall(report["precision_recall"], operating_point),
            )
        ]


def _sum_counts(counts: Mapping[str, Counts]) -> Counts:
    return sum(counts.values(), Counts())
