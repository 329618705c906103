"""Implement `psd-evaluate`: one loop over the folds, shared by all tasks."""

import json
import logging
from collections.abc import Iterator, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np

from psd_torch.datasets.clips import escape_path
from psd_torch.datasets.listing import Listing
from psd_torch.evaluation.clips import ClipEvaluator
from psd_torch.evaluation.protocols import Few, Fold, Paper, Protocol, build_protocol
from psd_torch.evaluation.recordings import RecordingEvaluator
from psd_torch.model.detector import Detector
from psd_torch.model.extractor import Extractor
from psd_torch.model.file import save
from psd_torch.model.model import Model
from psd_torch.runtime import ranks
from psd_torch.runtime.atomic import write_atomically
from psd_torch.runtime.checks import require
from psd_torch.settings.commands import EvaluateSettings
from psd_torch.settings.header import MODEL_FILE_NAME
from psd_torch.settings.parse import to_plain
from psd_torch.tasks.registry import get_default_task, select_task
from psd_torch.training.corpus import Corpus, list_clips
from psd_torch.training.examples import ExampleTable
from psd_torch.training.reader import FeatureReader
from psd_torch.training.run_setup import StageRun, check_classes
from psd_torch.training.train import fit_model

log = logging.getLogger(__name__)

REPORT_NAME = "report.json"


def evaluate(settings: EvaluateSettings, initial_model: Model, output_directory: Path) -> str:
    """Fit and test each fold, and write the report.

    Args:
        initial_model: the stored model, or an untrained one.

    Returns:
        The results as a table for the terminal.
    """
    protocol = build_protocol(settings.protocol)
    default_task = get_default_task(settings.classifier.kind, initial_model.task.multi_label)
    if not protocol.fits_head and initial_model.task.name != default_task.name:
        settings = replace(settings, task=initial_model.task.name)
    listing = list_clips(settings, () if protocol.fits_head else initial_model.classes)
    task = select_task(settings, listing.clips)
    for name in ("threshold", "gap", "shortest"):
        require(
            task.timed or getattr(settings, name) is None,
            f"{name}= would have no effect, because {listing.name} has no annotated recordings",
        )
    require(
        not isinstance(protocol, Few) or (task.has_classes and not task.timed),
        f"protocol=few requires clips with class labels, which the task {task.name} does not have",
    )
    evaluator_class = RecordingEvaluator if task.timed else ClipEvaluator
    # Validate the folds and the classes before decoding.
    evaluator_class.split_clips(protocol, listing.clips, None, settings.seed)
    _check_classes(protocol, settings, initial_model, listing)
    corpus = Corpus(listing, initial_model.extractor, settings)
    classes = _check_classes(protocol, settings, initial_model, corpus)
    folds = evaluator_class.split_clips(protocol, corpus.clips, corpus.duplicate_ids, settings.seed)
    folds = [replace(fold, train=corpus.select_trainable(fold.train)) for fold in folds]
    used_clips = np.unique(np.concatenate([(*fold.train, *fold.test) for fold in folds]))
    test_clips = np.unique(np.concatenate([fold.test for fold in folds]))
    tuned_count = corpus.mask_tuned_clips(initial_model.extractor)[test_clips].sum()
    require(
        not (tuned_count and protocol.fits_head),
        f"{settings.model} was fine-tuned with the labels of {tuned_count} of these test clips, so "
        "the result would be too high. Evaluate the model that it started from with fine_tune=true",
    )
    table = ExampleTable(
        corpus, used_clips, settings, initial_model.extractor.with_short_cells().grid.cell
    )
    evaluator = evaluator_class(settings, corpus, table, classes, folds)

    summaries, reader = [], None
    extractors = _generate_extractors(
        protocol, settings, initial_model, corpus, folds, output_directory / "tensorboard"
    )
    for fold_number, (fold, extractor) in enumerate(zip(folds, extractors, strict=True), 1):
        if reader is None or reader.extractor is not extractor:
            reader = FeatureReader(corpus, extractor, retains=True)
        model = initial_model
        if protocol.fits_head:
            run = StageRun(output_directory / "tensorboard" / f"fold_{fold_number}")
            model, summary, _ = fit_model(
                settings, reader, table, fold.train, initial_model, run, for_evaluation=True
            )
            summaries.append(summary | (vars(Detector(model).decoding) if task.timed else {}))
        # Fitting may have tuned the encoders, or chosen other windows.
        is_unchanged = model.extractor.branches is extractor.branches
        test_reader = reader if is_unchanged else FeatureReader(corpus, model.extractor)
        records = evaluator.test_fold(model, test_reader, fold_number)
        log.info("Fold %d of %d: %s", fold_number, len(folds), task.describe_fold(records))
    assert reader is not None

    report = evaluator.build_report() | _describe_evaluation(settings, protocol, corpus)
    report["classifier"] = summaries
    StageRun().log_results(settings, report)
    # Its features are from all clips, so a head on all of them completes the paper's model.
    saves_model = isinstance(protocol, Paper) and not task.timed
    if saves_model:
        all_clips = corpus.select_trainable(used_clips)
        final_model = fit_model(settings, reader, table, all_clips, initial_model, StageRun()).model

    def write_report() -> None:
        corpus.read_errors.write(output_directory)
        write_atomically(output_directory / REPORT_NAME, json.dumps(report, indent=1))
        evaluator.write_pages(report, model, test_reader, output_directory)
        if saves_model:
            save(final_model, output_directory / MODEL_FILE_NAME)

    ranks.run_on_rank_zero(write_report)
    return evaluator.format_table(report)


def _check_classes(
    protocol: Protocol, settings: EvaluateSettings, initial_model: Model, corpus: Listing | Corpus
) -> list[str]:
    """Return the classes of the report. A trained model's classes may differ from the corpus's."""
    if protocol.fits_head:
        return check_classes(corpus.name, corpus.clips, settings, initial_model.extractor)
    initial_model.require_head()
    return initial_model.task.check_test_labels(corpus.name, corpus.clips, initial_model.classes)


def _generate_extractors(
    protocol: Protocol,
    settings: EvaluateSettings,
    initial_model: Model,
    corpus: Corpus,
    folds: Sequence[Fold],
    tensorboard_directory: Path,
) -> Iterator[Extractor]:
    """Yield each fold's extractor. Folds that share features get the same object."""
    extractor = initial_model.extractor
    if settings.learns_features:
        # Lightning takes seconds to import.
        from psd_torch.training.learning import learn_features, learn_features_in_parallel

        shared_clips = protocol.get_shared_training_clips(corpus.clips, folds)
        if shared_clips is None:
            runs = [
                (fold.train, tensorboard_directory / f"fold_{fold_number}")
                for fold_number, fold in enumerate(folds, 1)
            ]
            yield from learn_features_in_parallel(settings, corpus, runs, initial_model.device)
            return
        extractor = learn_features(
            settings, corpus, shared_clips, initial_model.device, StageRun(tensorboard_directory)
        )
    yield from [extractor] * len(folds)


def _describe_evaluation(
    settings: EvaluateSettings, protocol: Protocol, corpus: Corpus
) -> dict[str, Any]:
    """Return the report fields that describe the data, the protocol and the settings."""
    origin = protocol.origin if settings.learns_features else "These features involve no learning."
    if settings.model is not None:
        origin = (
            f"Features are those of {escape_path(settings.model)}. If it was trained "
            "on these clips, its training data includes the test clips."
        )
    if settings.fine_tune:
        origin += " The encoders were then fine-tuned in each fold, on its training clips only."
    return {
        "skipped": [asdict(entry) for entry in corpus.read_errors.skipped],
        "task": corpus.task.name,
        "data": escape_path(corpus.name),
        "protocol": settings.protocol.kind,
        "protocol_description": protocol.description,
        "features_learned_from": origin,
        "settings": to_plain(settings),
    }
