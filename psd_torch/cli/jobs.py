"""One job function per command. Heavy modules are imported only by the jobs that use them."""

import contextlib
import json
import logging
import shlex
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from psd_torch.cli.console import is_rank_zero_process
from psd_torch.cli.output_directory import lock_output_directory
from psd_torch.runtime.checks import TimeLimitExceeded
from psd_torch.runtime.cluster import get_placement
from psd_torch.settings.commands import (
    ClusterSettings,
    DetectSettings,
    EvaluateSettings,
    ExportSettings,
    ExtractSettings,
    InferenceSettings,
    InspectSettings,
    PredictSettings,
    RunSettings,
    SearchSettings,
    StudyRunSettings,
    TrainSettings,
)
from psd_torch.settings.compose import compose_settings
from psd_torch.settings.data import DataSettings
from psd_torch.settings.detection import STDIN_PATH
from psd_torch.settings.header import MODEL_FILE_NAME, read_header
from psd_torch.settings.parse import to_plain

if TYPE_CHECKING:
    from psd_torch.datasets.listing import Listing
    from psd_torch.inference.loaded import LoadedModel
    from psd_torch.model.model import Model

log = logging.getLogger(__name__)

CONFLICT_HINT = "choose another output_dir"
RESULT_CONFLICTS = {
    MODEL_FILE_NAME: f"already holds a trained model; {CONFLICT_HINT}",
    "report.json": f"already holds an evaluation; {CONFLICT_HINT}",
    "features/*.parquet": f"holds another model's features; {CONFLICT_HINT}",
}
CHECKPOINT_CONFLICTS = {
    "checkpoints/*.ckpt": f"holds an interrupted run; add resume=true, or {CONFLICT_HINT}"
}


def _log_recipe(model: "Model") -> None:
    recipe, factor = model.settings.experiment or "custom", model.settings.time_expansion
    suffix = f", at time_expansion={factor:g}" if factor != 1 else ""
    log.info("Using recipe %s, with frequency range %s%s.", recipe, model.extractor.band, suffix)


@contextlib.contextmanager
def _open_train_run(
    settings: RunSettings, conflicts: Mapping[str, str]
) -> Iterator[tuple["Model", Path]]:
    """Validate `settings`, join the process group and lock the output directory.

    Yields:
        The initial model and the output directory.
    """
    from psd_torch.runtime import ranks
    from psd_torch.training.run_setup import build_initial_model, select_training_device

    device = select_training_device(settings.trainer)
    with ranks.join_process_group(device):
        model = build_initial_model(settings, device)
        _log_recipe(model)
        with lock_output_directory(settings, conflicts) as directory:
            yield model, directory


@contextlib.contextmanager
def _open_inference_run(
    settings: InferenceSettings,
    source: str | None,
    conflicts: Mapping[str, str],
    list_source: Callable[[str, DataSettings], "Listing"] | None = None,
) -> Iterator[tuple["LoadedModel", "Listing", Path]]:
    """Load the model on this rank's device, list `source` and lock the output directory.

    Args:
        list_source: lists `source`. The default lists its files and ignores labels and times.

    Yields:
        The model, the listing of input files and the output directory.
    """
    from psd_torch.datasets.listing import Listing, list_path
    from psd_torch.inference.loaded import load
    from psd_torch.runtime import ranks
    from psd_torch.runtime.devices import choose_device

    model = load(
        settings.model, getattr(settings, "time_expansion", None), settings.trusted_modules
    )
    model.to(choose_device(settings.device, get_placement().local_rank))
    _log_recipe(model)
    with ranks.join_process_group():
        listing = Listing("", [])
        if source is not None:
            list_source = list_source or partial(list_path, labelled=False)
            listing = ranks.run_on_rank_zero(partial(list_source, source, settings.data))
        with lock_output_directory(settings, conflicts) as directory:
            yield model, listing, directory


def train(settings: TrainSettings) -> None:
    from psd_torch.training import train as training

    conflicts = RESULT_CONFLICTS if settings.resume else RESULT_CONFLICTS | CHECKPOINT_CONFLICTS
    # Without checkpoints/, existing files of these names were not written by a training run.
    if not Path(settings.output_dir, "checkpoints").exists():
        conflicts = conflicts | {
            name: f"has a {name} of its own; {CONFLICT_HINT}" for name in training.RUN_FILE_NAMES
        }
    with _open_train_run(settings, conflicts) as (model, directory):
        try:
            training.train(settings, model, directory)
        except TimeLimitExceeded as error:
            if not settings.trainer.enable_checkpointing:
                raise
            resume_command = shlex.join(["psd-train", f"resume={directory}"])
            log.warning(
                "Unfinished, with no model yet: %s. Continue with: %s", error, resume_command
            )


def evaluate(settings: EvaluateSettings) -> None:
    from psd_torch.evaluation import evaluate as evaluation

    with _open_train_run(settings, RESULT_CONFLICTS | CHECKPOINT_CONFLICTS) as (model, directory):
        table = evaluation.evaluate(settings, model, directory)
    if is_rank_zero_process():
        print(f"{table}\nWrote {directory / 'report.html'}")


def study(settings: StudyRunSettings) -> None:
    from psd_torch.evaluation.studies.study import format_study_table, run_study

    # The baselines use the same sample rate, hop length and windows.
    frontend = to_plain(settings.frontend)
    shared_overrides = [
        f"frontend.{name}={frontend[name]}"
        for name in ("sample_rate", "hop_length")
        if name in frontend
    ]
    shared_overrides += [
        f"window.{name}={json.dumps(value)}" for name, value in to_plain(settings.window).items()
    ]
    baselines = {
        name: compose_settings("train", [f"experiment={name}", *shared_overrides]).model_settings
        for name in settings.study.baselines
    }
    with _open_train_run(settings, RESULT_CONFLICTS | CHECKPOINT_CONFLICTS) as (model, directory):
        table = format_study_table(run_study(settings, model, baselines, directory))
        print(f"{table}\n\nWrote {directory}")


def extract(settings: ExtractSettings) -> None:
    from psd_torch.inference import extract

    feature_key = read_header(settings.model).compute_feature_key(settings.time_expansion)
    with _open_inference_run(settings, settings.input, {}) as (model, listing, directory):
        extras = settings.codes, settings.embeddings
        extract.extract(model, feature_key, listing, directory, *extras, settings.workers)


def search(settings: SearchSettings) -> None:
    from psd_torch.datasets.listing import list_queries
    from psd_torch.inference import search

    feature_key = read_header(settings.model).compute_feature_key(settings.time_expansion)
    queries = list_queries(settings.query, settings.data)
    with _open_inference_run(settings, settings.input, {}) as (model, listing, directory):
        matches = search.search(model, feature_key, listing, queries, directory, settings)
    if is_rank_zero_process():
        for line in search.format_matches(matches):
            print(line, flush=True)


def cluster(settings: ClusterSettings) -> None:
    from psd_torch.clustering import cluster

    conflicts = {name: f"already holds {name}; {CONFLICT_HINT}" for name in cluster.OUTPUT_NAMES}
    with _open_inference_run(settings, settings.input, conflicts, cluster.list_input) as run:
        cluster.cluster(*run, settings)


def export(settings: ExportSettings) -> None:
    from psd_torch.inference import export
    from psd_torch.inference.loaded import load

    conflicts = {export.ONNX_NAME: f"already holds {export.ONNX_NAME}; {CONFLICT_HINT}"}
    with lock_output_directory(settings, conflicts) as directory:
        model = load(settings.model, trusted_modules=settings.trusted_modules)
        export.export(model, directory / export.ONNX_NAME)


def inspect(settings: InspectSettings) -> None:
    from psd_torch.inspection import model_page

    conflicts = {
        model_page.PAGE_NAME: f"already holds {model_page.PAGE_NAME}; {CONFLICT_HINT}",
        "figures/*": f"already holds figures; {CONFLICT_HINT}",
    }
    with _open_inference_run(settings, settings.input, conflicts) as (model, listing, directory):
        options = settings.chords, settings.workers, settings.atoms
        model_page.inspect(model, settings.model, listing.clips, directory, *options)


def detect(settings: DetectSettings) -> None:
    from psd_torch.inference import detect

    conflicts = {detect.EVENTS_NAME: f"already holds {detect.EVENTS_NAME}; {CONFLICT_HINT}"}
    # An interrupted run may overwrite its own annotations.
    if not Path(settings.output_dir, detect.PARTIAL_RESULTS_NAME).exists():
        conflicts[f"{detect.ANNOTATIONS_NAME}/*"] = f"already holds annotations; {CONFLICT_HINT}"
    source = None if settings.input == STDIN_PATH else settings.input
    with _open_inference_run(settings, source, conflicts) as (model, listing, directory):
        if source is None:
            detect.detect_live(model, settings, directory, lambda line: print(line, flush=True))
            return
        detections = detect.detect(
            model, read_header(settings.model).checksum, listing, settings, directory
        )
    if is_rank_zero_process():
        for line in detect.format_events(detections):
            print(line)


def predict(settings: PredictSettings) -> None:
    from psd_torch.inference import predict

    with _open_inference_run(settings, settings.input, {}) as (model, listing, directory):
        predictions = predict.predict(
            model, listing, directory, settings.timeline, settings.workers, settings.threshold
        )
    if is_rank_zero_process():
        for line in predict.format_predictions(predictions):
            print(line, flush=True)
