"""Jobs that decode audio files and collect their features or events."""

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from psd_torch.audio.sources import Source, read_source
from psd_torch.datasets.listing import Listing
from psd_torch.datasets.read_errors import ReadErrors
from psd_torch.detection.decoder import Event
from psd_torch.inference.runner import Collector, Job, Reader, Result, map_sources
from psd_torch.model.chunking import ChunkResult
from psd_torch.model.detector import Detector, EventTracker
from psd_torch.model.extractor import Extractor
from psd_torch.model.features import Features
from psd_torch.model.model import Model
from psd_torch.model.windows import ClipCollector
from psd_torch.runtime import ranks
from psd_torch.runtime.checks import require
from psd_torch.runtime.devices import get_cpu_module
from psd_torch.settings.detection import EventSettings

EMBEDDING_BATCH_SIZE = 256  # amortises reading the embedding's axes
MIN_WAVEFORMS_FOR_WORKERS = 2000  # below this, the kernels' own threads are faster


def build_reader(extractor: Extractor, sample_rate: int | None = None) -> Reader[Any]:
    """Return a reader that decodes files, or waveforms at `sample_rate`, for `extractor`."""
    target_rate = extractor.grid.sample_rate
    return partial(
        read_source, target_rate=target_rate, band=extractor.band, sample_rate=sample_rate
    )


def count_list_workers(clips: Sequence[Source], workers: int | None) -> int | None:
    """Return `workers`, or by default none for waveforms that would not repay forking."""
    needs_decoding = any(isinstance(clip, Path) for clip in clips)
    is_small = not needs_decoding and len(clips) < MIN_WAVEFORMS_FOR_WORKERS
    return 0 if workers is None and is_small else workers


def build_features_job(
    description: str,
    extractor: Extractor,
    transform: Callable[[Features], Any] = lambda features: features,
    sample_rate: int | None = None,
) -> Job[Any]:
    """Build a job that returns `transform(features)` for each clip, evaluated on the CPU."""
    create_windower = get_cpu_module(extractor).create_windower

    def create_collector(_: Source) -> Collector:
        collect = ClipCollector(create_windower())
        return lambda chunk: (features := collect(chunk)) and transform(features)

    read = build_reader(extractor, sample_rate)
    return Job(description, read, extractor.build_computation(), create_collector)


@torch.no_grad()
def embed_clips(
    model: Model, clips: Sequence[Source], sample_rate: int | None, workers: int | None
) -> Tensor:
    """Return the embeddings (clips, size), on the model's device."""
    embeddings = torch.zeros(len(clips), model.embedding.size, device=model.device)
    means: dict[int, Tensor] = {}  # by index, of the clips that are not yet embedded

    def embed_means() -> None:
        with model.extractor.use_full_precision():
            batch = torch.stack(list(means.values())).to(model.device)
            embeddings[list(means)] = model.embedding(batch)
        means.clear()

    def collect_mean(result: Result) -> None:
        if len(means) == EMBEDDING_BATCH_SIZE:
            embed_means()
        if result.last:
            means[result.source_index] = result.value

    job = build_features_job("Embedding", model.extractor, Features.mean, sample_rate)
    map_sources(
        clips, job, model.device, count_list_workers(clips, workers), on_result=collect_mean
    )
    if means:
        embed_means()
    return embeddings


class Detections(NamedTuple):
    """The result for one recording."""

    events: list[list[Event]]  # one list per `EventSettings`, sorted by start time
    seconds: float


def build_events_job(
    model: Model, settings: Sequence[EventSettings], sample_rate: int | None = None
) -> Job[Any]:
    """Build a job that returns the `Detections` of each recording."""
    detector = Detector(model)

    def create_collector(_: Source) -> Collector:
        tracker = EventTracker(detector, settings)
        event_lists: list[list[Event]] = [[] for _ in settings]

        def collect(chunk: ChunkResult) -> Detections | None:
            for events, new_events in zip(event_lists, tracker.push(chunk), strict=True):
                events += new_events
            if not chunk.last:
                return None
            return Detections(list(map(sorted, event_lists)), chunk.end / model.sample_rate)

        return collect

    read = build_reader(model.extractor, sample_rate)
    return Job("Detecting", read, detector.computation, create_collector)


def report_read_errors(read_errors: ReadErrors, listing: Listing, directory: Path) -> None:
    """Write and log the run's and the listing's read errors. Raise if no file was readable."""
    all_errors = ReadErrors(listing.skipped + read_errors.skipped, read_errors.damaged)
    ranks.run_on_rank_zero(lambda: all_errors.write(directory))
    all_errors.report()
    require(len(read_errors.skipped) < len(listing.clips), f"no file in {listing.name} is readable")
