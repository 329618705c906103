"""Implement `psd-train`."""

import json
import logging
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
from torch import Tensor

from psd_torch.datasets.clips import Clip
from psd_torch.datasets.listing import Listing
from psd_torch.model.file import save
from psd_torch.model.model import Model
from psd_torch.runtime import ranks
from psd_torch.runtime.atomic import write_atomically
from psd_torch.runtime.checks import require
from psd_torch.runtime.plurals import format_count
from psd_torch.settings.commands import SETTINGS_FILE_NAME, RunSettings, TrainSettings
from psd_torch.settings.header import MODEL_FILE_NAME
from psd_torch.settings.parse import to_plain
from psd_torch.tasks.base import Task
from psd_torch.training.corpus import Corpus, Indices, list_clips
from psd_torch.training.detector import add_frame_head
from psd_torch.training.embedding import learn_embedding
from psd_torch.training.examples import ExampleTable
from psd_torch.training.fitting import CROSSES_GROUPS, fit_head
from psd_torch.training.reader import FeatureReader
from psd_torch.training.run_setup import StageRun, adopt_learned_settings, check_classes
from psd_torch.training.sampling import compute_code_metrics
from psd_torch.training.store import Waveform

log = logging.getLogger(__name__)

AUDIO_DIGEST_PATH = "checkpoints/audio.sha256"
SUMMARY_NAME = "summary.json"
RUN_FILE_NAMES = (SETTINGS_FILE_NAME, SUMMARY_NAME)  # may collide with a user's own files


class TrainingResult(NamedTuple):
    model: Model
    summary: dict[str, float]  # the selected hyperparameters and the held-out metrics
    clip_embeddings: dict[Clip, Tensor]  # of the clips that a new embedding was fitted to


def train(settings: TrainSettings, initial_model: Model, output_directory: Path) -> Model:
    """Train a model and save it in `output_directory`, resuming from any checkpoints there."""
    corpus, clips = select_clips(settings, initial_model, list_clips(settings))
    ranks.run_on_rank_zero(lambda: _write_resume_files(settings, corpus, clips, output_directory))
    run = StageRun(output_directory / "tensorboard", output_directory / "checkpoints")
    model, summary, clip_embeddings = learn_model(settings, initial_model, corpus, clips, run)

    def write_outputs() -> None:
        write_atomically(output_directory / SUMMARY_NAME, json.dumps(summary, indent=1))
        save(model, output_directory / MODEL_FILE_NAME)
        if settings.trainer.logger is True:
            from psd_torch.training.summary import log_training  # Matplotlib imports slowly

            log_training(
                output_directory / "tensorboard", settings, summary, model, clip_embeddings
            )

    ranks.run_on_rank_zero(write_outputs)
    log.info("Saved %s", output_directory / MODEL_FILE_NAME)
    return model


def select_clips(
    settings: RunSettings,
    initial_model: Model,
    listing: Listing,
    waveforms: Mapping[Path, Waveform] | None = None,
) -> tuple[Corpus, Indices]:
    """Read the audio, and return the corpus and the indices of its training clips.

    Checks that need no audio run first.
    """
    non_test_clips = [clip for clip in listing.clips if clip.resolve_split() != "test"]
    require(listing.clips, f"{listing.name} has no clips")
    require(non_test_clips, f"every clip of {listing.name} is in the test split")
    require(
        check_classes(listing.name, non_test_clips, settings, initial_model.extractor)
        or not (settings.model or settings.fine_tune)
        or (initial_model.extractor.network_dim and not initial_model.embedding.is_fitted),
        f"{listing.name} has no labels. A classifier needs a directory for each class; "
        "classifier=novelty needs no labels",
    )
    corpus = Corpus(listing, initial_model.extractor, settings, waveforms)
    clips = corpus.select_trainable(_select_training_clips(corpus))
    check_classes(corpus.name, [corpus.clips[k] for k in clips], settings, initial_model.extractor)
    return corpus, clips


def learn_model(
    settings: RunSettings, initial_model: Model, corpus: Corpus, clips: Indices, run: StageRun
) -> TrainingResult:
    """Learn features, unless `initial_model` has them, and fit a model on them."""
    extractor, summary = initial_model.extractor, dict[str, float]()
    if settings.learns_features:
        from psd_torch.training.learning import learn_features  # Lightning takes seconds to import

        extractor = learn_features(settings, corpus, clips, initial_model.device, run)
        summary = compute_code_metrics(extractor, corpus, clips, settings.seed)
    table = ExampleTable(corpus, clips, settings, extractor.with_short_cells().grid.cell)
    result = fit_model(settings, FeatureReader(corpus, extractor), table, clips, initial_model, run)
    log.info("%s", _describe_validation(corpus.task, result, table))
    run.log_results(settings, summary | result.summary)
    return result._replace(summary=summary | result.summary)


def fit_model(
    settings: RunSettings,
    reader: FeatureReader,
    table: ExampleTable,
    clips: Indices,
    initial_model: Model,
    run: StageRun,
    for_evaluation: bool = False,
) -> TrainingResult:
    """Fit everything that follows the reader's features: the embedding, and the heads.

    Args:
        initial_model: its embedding is reused if it is already fitted.
        for_evaluation: leaves out the parts that the task's metrics do not depend on.
    """
    task, settings = reader.corpus.task, adopt_learned_settings(settings, reader.extractor)
    embedding = initial_model.embedding
    clip_embeddings = dict[Clip, Tensor]()
    durations = reader.corpus.samples[clips] / reader.extractor.grid.analysis_rate
    head_settings = task.adapt_head(settings.classifier, settings.window, durations)
    if head_settings != settings.classifier:
        settings = replace(settings, classifier=head_settings)
        reader = FeatureReader(
            reader.corpus, reader.extractor.with_settings(settings.model_settings)
        )
    tuning_metrics = dict[str, float]()
    if settings.fine_tune:
        from psd_torch.training.fine_tuning import fine_tune  # Lightning takes seconds to import

        extractor, tuning_metrics = fine_tune(
            settings, reader.corpus, reader.extractor, table.select_rows(clips), run
        )
        reader = (
            reader if extractor is reader.extractor else FeatureReader(reader.corpus, extractor)
        )
    augmentation = settings.classifier.augmentation
    learn = partial(learn_embedding, reader, clips, augmentation=augmentation)
    if not embedding.is_fitted and (task.reads_embeddings or not for_evaluation):
        embedding, clip_embeddings = ranks.run_on_rank_zero(partial(learn, initial=embedding))
    detects = task.timed or not for_evaluation
    model, metrics = fit_head(settings, reader, table, clips, embedding, open_set=detects)
    metrics |= tuning_metrics
    # The head has used the stored embedding, which describes audio outside these classes.
    if metrics.get("fine_tuned") and embedding is initial_model.embedding and not for_evaluation:
        embedding, clip_embeddings = ranks.run_on_rank_zero(learn)
        model.embedding = embedding.to(model.device)
    if detects:
        if task.timed:  # only the frame head's validation determines this metric
            metrics.pop(CROSSES_GROUPS, None)
        metrics |= add_frame_head(model, settings, reader, table, clips, run)
    return TrainingResult(model, metrics, clip_embeddings)


def _describe_validation(task: Task, result: TrainingResult, table: ExampleTable) -> str:
    if not result.model.classes:
        return "There are no labels, so the model outputs features only."
    text = task.describe_validation(result.summary, [row.labels[0] for row in table.rows])
    if result.summary.get(CROSSES_GROUPS):
        text += (
            " Whole groups or recordings could not be held out, so this estimate applies only to "
            "more audio from those in training, not to new ones."
        )
    return text


def _select_training_clips(corpus: Corpus) -> Indices:
    """Return the indices of all clips except the test split and its duplicates."""
    test_mask = np.array([clip.resolve_split() == "test" for clip in corpus.clips])
    if not test_mask.any():
        return np.arange(len(test_mask))
    clips = np.flatnonzero(~np.isin(corpus.duplicate_ids, corpus.duplicate_ids[test_mask]))
    require(len(clips), f"every clip of {corpus.name} is in the test split, or is a copy of one")
    duplicate_count = len(test_mask) - len(clips) - test_mask.sum()
    suffix = (
        f", or on {format_count(duplicate_count, 'copy')} of such clips" if duplicate_count else ""
    )
    log.info(
        "Not training on the %s of the test split%s.", format_count(test_mask.sum(), "clip"), suffix
    )
    return clips


def _write_resume_files(
    settings: TrainSettings, corpus: Corpus, clips: Indices, output_directory: Path
) -> None:
    """Write the files that `resume` needs. Raise if existing checkpoints used different audio."""
    digest, digest_path = corpus.compute_digest(clips), output_directory / AUDIO_DIGEST_PATH
    if digest_path.exists() and any(digest_path.parent.glob("*.ckpt")):
        require(
            digest_path.read_text() == digest,
            f"the audio has changed since the run in {output_directory} began, so it cannot be "
            "resumed",
        )
    write_atomically(digest_path, digest)
    write_atomically(
        output_directory / SETTINGS_FILE_NAME, json.dumps(to_plain(settings), indent=1)
    )
    corpus.read_errors.write(output_directory)
