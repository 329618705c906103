"""Evaluate a model on whole clips, and write the HTML report."""

import os
from collections import defaultdict
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from psd_torch.datasets.clips import escape_path
from psd_torch.evaluation.evaluator import Evaluator
from psd_torch.evaluation.protocols import count_group_crossing_clips
from psd_torch.inspection.atoms import BranchAtoms, collect_atoms
from psd_torch.inspection.figures import CaptionedFigure, build_atom_figures
from psd_torch.inspection.pages.render import write_page
from psd_torch.inspection.players import (
    Excerpt,
    Player,
    build_attribution_player,
    find_decisive_start,
)
from psd_torch.inspection.recordings import PLAYBACK_SECONDS, encode_audio_segments
from psd_torch.model.features import Features
from psd_torch.model.model import Model
from psd_torch.model.time import TimeGrid
from psd_torch.plots.canvas import render_figure
from psd_torch.plots.curve import plot_learning_curves
from psd_torch.runtime.atomic import write_atomically
from psd_torch.runtime.devices import get_cpu_module
from psd_torch.tasks.base import ClipRecord, Prediction, Report
from psd_torch.tasks.classification import summarize_draws
from psd_torch.training.embedding import learn_embedding
from psd_torch.training.examples import list_clip_examples
from psd_torch.training.reader import FeatureReader
from psd_torch.training.sampling import compute_code_metrics
from psd_torch.training.summary import MAX_PROJECTED_CLIPS, log_summary

MAX_LISTED_ERRORS = 20
MAX_ATTRIBUTED_ERRORS = 6
REPORTED_FIELDS = ("path", "fold", "label", "predicted", "score", "group")


class Mistake(NamedTuple):
    record: ClipRecord
    sound: str  # Base64 WAV, if there is no player
    player: Player | None


class ClipEvaluator(Evaluator):
    """Under `protocol=few`, the records are those of the folds with the most examples."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        # For each record: its clip, and the start of its decisive window, in seconds.
        self._excerpts: list[tuple[int, float]] = []
        self._accuracies: dict[int, list[float]] = defaultdict(list)  # by the number of examples
        self._models: dict[int, Model] = {}  # by fold: the last, and those of the worst errors

    def test_fold(self, model: Model, reader: FeatureReader, fold_number: int) -> list[ClipRecord]:
        corpus, fold, cpu_model = self.corpus, self.folds[fold_number - 1], get_cpu_module(model)

        def predict(_: int, features: Features) -> tuple[Prediction, float]:
            prediction = cpu_model.judge(features)
            return prediction, find_decisive_start(cpu_model, features, prediction)

        predictions, starts = zip(
            *reader.read(list_clip_examples(corpus, fold.test), predict), strict=True
        )
        records = []
        for index, prediction in zip(fold.test.tolist(), predictions, strict=True):
            clip, scores = corpus.clips[index], zip(model.classes, prediction.scores, strict=True)
            comparison = corpus.task.compare(clip, prediction, self.classes)
            details = int(corpus.groups[index]), clip.tags, dict(scores if clip.tags else ())
            records.append(ClipRecord(escape_path(clip.path), fold_number, *comparison, *details))
        if fold.examples_per_class:
            correct = [record.label == record.predicted for record in records]
            self._accuracies[fold.examples_per_class].append(float(np.mean(correct)))
        if fold.examples_per_class == self.folds[-1].examples_per_class:
            self.records += records
            self._excerpts += zip(fold.test.tolist(), starts, strict=True)
        worst_folds = {record.fold for record, *_ in self._rank_errors()[:MAX_ATTRIBUTED_ERRORS]}
        self._models = {key: self._models[key] for key in worst_folds - {fold_number}}
        self._models[fold_number] = model
        return records

    def _collect_atoms(self) -> list[BranchAtoms]:
        """Return the last fold's atoms, if the report shows them."""
        is_paper = self.settings.protocol.kind == "paper"
        if not (is_paper or self.settings.learns_features):
            return []
        return collect_atoms(self._models[len(self.folds)], chords=is_paper)

    def build_report(self) -> dict[str, Any]:
        report = self.corpus.task.compute_metrics(self.records, self.classes)
        if self._accuracies:
            report["curve"] = [summarize_draws(*pair) for pair in self._accuracies.items()]
        return report | {
            "tested": len({clip for clip, _ in self._excerpts}),
            "clips": len(self.table.rows),
            "crossing_groups": count_group_crossing_clips(self.corpus.clips, self.folds),
            "duplicates": self._list_duplicates(),
            "chord_counts": {
                atoms.branch: atoms.chord_counts for atoms in self._collect_atoms() if atoms.pitched
            },
            "predictions": [
                {name: getattr(record, name) for name in REPORTED_FIELDS} for record in self.records
            ],
        }

    def _list_duplicates(self) -> list[dict[str, Any]]:
        """List the sets of labelled clips with the same audio, those that disagree first."""
        label_sets: dict[int, dict[str, str]] = defaultdict(dict)
        for audio_id, clip in zip(self.corpus.duplicate_ids, self.corpus.clips, strict=True):
            if clip.label is not None:
                label_sets[audio_id][escape_path(clip.path)] = (
                    ";".join(sorted(clip.tags)) or clip.label
                )
        duplicates = [
            {"labels_differ": len(set(labels.values())) > 1, "clips": labels}
            for labels in label_sets.values()
            if len(labels) > 1
        ]
        return sorted(duplicates, key=lambda entry: not entry["labels_differ"])

    def _rank_errors(self) -> list[tuple[ClipRecord, Path, float]]:
        """Return the errors, worst first and each clip once, with their files and excerpts."""
        rank_error = self.corpus.task.rank_error
        errors: dict[int, tuple[ClipRecord, Path, float]] = {}
        tested = zip(self.records, self._excerpts, strict=True)
        for record, (clip, start) in sorted(tested, key=lambda row: -rank_error(row[0])):
            if rank_error(record):
                errors.setdefault(clip, (record, self.corpus.clips[clip].path, start))
        return list(errors.values())

    def _list_mistakes(self, grid: TimeGrid) -> list[Mistake]:
        """Return the worst errors. The first have the attribution of the model of their fold."""
        mistakes, seconds = [], PLAYBACK_SECONDS / grid.time_expansion
        for index, (record, path, start) in enumerate(self._rank_errors()[:MAX_LISTED_ERRORS]):
            player = None
            if index < MAX_ATTRIBUTED_ERRORS and record.predicted != "":
                model = self._models[record.fold]
                labels = [
                    name for name in (record.predicted, record.label) if name in model.classes
                ]
                excerpt = Excerpt(model, path, start, seconds)
                # A number is no class, and its model has one output.
                player = build_attribution_player(model, excerpt, labels or model.classes[:1])
            sound = (
                "" if player else encode_audio_segments(path, grid, [(start, start + seconds)])[0]
            )
            mistakes.append(Mistake(record, sound, player))
        return mistakes

    def write_pages(
        self, report: Report, model: Model, reader: FeatureReader, directory: Path
    ) -> None:
        settings, task = self.settings, self.corpus.task
        clips = np.union1d(self.folds[-1].train, self.folds[-1].test)
        if settings.learns_features:
            compute_code_metrics(model.extractor, self.corpus, clips, settings.seed)
        atom_sets, mistakes = self._collect_atoms(), self._list_mistakes(model.extractor.grid)
        results = [CaptionedFigure(*figure) for figure in task.draw_figures(report)]
        if "curve" in report:
            figure = plot_learning_curves({"": {settings.experiment or "model": report["curve"]}})
            caption = "The band is one standard deviation over the draws of training clips."
            results.append(CaptionedFigure("curve", caption, figure))
            write_atomically(directory / "curve.png", render_figure(figure, "png"))
        atoms = build_atom_figures(atom_sets)
        root = os.path.commonpath([os.path.dirname(record.path) for record in self.records])
        write_page(
            directory / "report.html",
            report=report,
            summary=task.summarize(report),
            results=results,
            mistakes=mistakes,
            unsure=task.has_classes and all(mistake.record.score <= 0.5 for mistake in mistakes),
            is_paper=settings.protocol.kind == "paper",
            scored=self.records[0].score is not None,
            shortened=lambda path: os.path.relpath(path, root),
            atoms=atoms,
        )
        if settings.trainer.logger is True:
            points = learn_embedding(reader, clips, MAX_PROJECTED_CLIPS).clips
            log_summary(
                directory / "tensorboard", settings, report, atom_sets, results + atoms, points
            )
