"""One number for each clip. There is no augmentation, which may change what the number measures."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from psd_torch.datasets.clips import Clip
from psd_torch.datasets.listing import Listing, list_classes
from psd_torch.datasets.targets import assign_regression_labels
from psd_torch.metrics.chance_level import warn_if_chance
from psd_torch.runtime.checks import require
from psd_torch.settings.data import DataSettings
from psd_torch.tasks.base import (
    CaptionedFigure,
    ClipRecord,
    Example,
    Label,
    Prediction,
    Report,
    Summary,
    Task,
    describe_leakage,
    describe_test_set,
)

if TYPE_CHECKING:
    from matplotlib.figure import Figure

OUTPUT_NAME = "number"
MIN_R2 = 0.05  # less is no better than chance


class RegressionTask(Task):
    head_kinds = ("regression",)
    has_events = False
    silence_label = math.nan

    def configure_reading(self, data: DataSettings) -> DataSettings:
        return replace(data, tags=False)  # a comma is then a decimal mark

    def parse_labels(self, listing: Listing, data: DataSettings) -> list[Clip]:
        return assign_regression_labels(listing)

    def describe_targets(self, labels: Sequence[str]) -> str:
        return f"Targets: from {min(map(float, labels)):g} to {max(map(float, labels)):g}."

    def check_labels(self, name: str, clips: Sequence[Clip], data: DataSettings) -> list[str]:
        require(
            len(list_classes(clips)) > 1,
            f"classifier=regression needs at least 2 different numbers as labels in {name}",
        )
        return [OUTPUT_NAME]

    def encode_targets(self, examples: Sequence[Example]) -> tuple[list[str], np.ndarray]:
        return [OUTPUT_NAME], np.array([example.labels for example in examples], np.float64)

    def describe_validation(self, metrics: Mapping[str, float], labels: Sequence[str]) -> str:
        if (r2 := metrics.get("validation_r2")) is None:
            return "Too few clips could be held out to measure the regression."
        return warn_if_chance(f"R² on held-out clips is {r2:.3f}.", r2 < MIN_R2)

    def check_threshold(self, threshold: float | None) -> None:
        require(
            threshold is None, "this model predicts a number, which has no score for a threshold"
        )

    def decide(
        self, classes: Sequence[str], best: int, scores: list[float], threshold: float | None
    ) -> tuple[Label, float]:
        return scores[0], math.nan

    def draw_timeline(
        self, classes: Sequence[str], scores: np.ndarray, times: np.ndarray
    ) -> "Figure":
        from psd_torch.plots.signals import plot_regression_timeline  # Matplotlib imports slowly

        return plot_regression_timeline(scores[:, 0], times)

    def compare(
        self, clip: Clip, prediction: Prediction, classes: Sequence[str]
    ) -> tuple[Any, Any, Any]:
        return float(clip.label or ""), prediction.label, None

    def compute_error(self, label: Any, predicted: Any) -> float:
        return 0.0 if predicted == "" else abs(predicted - label)

    def describe_fold(self, records: Sequence[ClipRecord]) -> str:
        errors = np.diff(_stack_pairs(list(map(vars, records))))
        return f"a mean error of {np.abs(errors).mean():.3g}"

    def compute_metrics(
        self, records: Sequence[ClipRecord], classes: Sequence[str]
    ) -> dict[str, Any]:
        pairs = _stack_pairs(list(map(vars, records)))
        errors, variance = np.diff(pairs), pairs[:, 0].var()
        return {
            "mean_absolute_error": float(np.abs(errors).mean()),
            "root_mean_square_error": float(np.sqrt(np.square(errors).mean())),
            "r2": float(1 - np.square(errors).mean() / variance) if variance else 0.0,
        }

    def summarize(self, report: Report) -> Summary:
        predictions, rows = report["predictions"], [["fold", "tested", "mean error"]]
        for fold in sorted({row["fold"] for row in predictions}):
            errors = np.diff(_stack_pairs([row for row in predictions if row["fold"] == fold]))
            rows.append([str(fold), str(len(errors)), f"{np.abs(errors).mean():.3g}"])
        extent = f"{describe_test_set(report)}."
        if count := sum(row["predicted"] == "" for row in predictions):
            extent += f" The errors leave out those that got no number: {count}."
        headline = f"Mean error {report['mean_absolute_error']:.3g}, R² {report['r2']:.3f}"
        return Summary(
            headline + describe_leakage(report),
            warn_if_chance(extent, report["r2"] < MIN_R2),
            "The mean error is the mean distance of a prediction from its label, in the labels' "
            "unit. R² is the fraction of the labels' variance that the predictions explain; "
            "guessing their mean gives 0. Both are taken over the clips of all folds.",
            rows,
        )

    def draw_figures(self, report: Report) -> list[CaptionedFigure]:
        from psd_torch.plots.curve import plot_predicted_vs_true

        caption = "Each point is a test clip. A perfect prediction would lie on the line."
        figure = plot_predicted_vs_true(_stack_pairs(report["predictions"]))
        return [("predicted_against_true", caption, figure)]


def _stack_pairs(rows: Sequence[Mapping[str, Any]]) -> np.ndarray:
    """Return the true and the predicted number (clips, 2) of each clip that got one."""
    pairs = [(row["label"], row["predicted"]) for row in rows if row["predicted"] != ""]
    return np.reshape(pairs, (-1, 2))
