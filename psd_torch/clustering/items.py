"""The items to cluster, which are whole clips, windows or marked segments, and their vectors."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
from sklearn.preprocessing import normalize

from psd_torch.clustering.segment_reader import Recording, SegmentReader
from psd_torch.datasets.clips import UNKNOWN, Clip, Segment, SkippedFile, escape_path
from psd_torch.datasets.listing import has_segments
from psd_torch.datasets.read_errors import ReadErrors
from psd_torch.datasets.segments import expand_point, truncate_segments
from psd_torch.inference.files import build_features_job, build_reader
from psd_torch.inference.index import build_indexing_job
from psd_torch.inference.passages import MIN_PARTS
from psd_torch.inference.runner import MAX_READERS, Job, Result, map_sources
from psd_torch.inference.search_frames import SILENCE_MARKER, fit_search_frames
from psd_torch.model.chunking import ChunkResult
from psd_torch.model.features import Features, concatenate_windows
from psd_torch.model.model import Model
from psd_torch.model.silence import NO_SOUND_MESSAGE
from psd_torch.model.time import TimeGrid
from psd_torch.runtime import ranks
from psd_torch.runtime.devices import get_cpu_module
from psd_torch.runtime.workers import count_workers
from psd_torch.settings.commands import ClusterSettings

# Both are in seconds at the analysis rate.
MAX_CLIP_SECONDS = 35  # excerpts of music often last just over 30 s
SHORT_SEGMENT_SECONDS = 0.3  # an embedding's patches are too long to resolve a shorter sound


class Item(NamedTuple):
    path: Path
    start: float  # in seconds
    end: float
    is_whole_file: bool = False


type _Embedded = tuple[list[Item], np.ndarray]  # the array is (items, size)


def embed_items(
    model: Model, clips: Sequence[Clip], settings: ClusterSettings, read_errors: ReadErrors
) -> _Embedded:
    """Return the segments of `clips` if they have any, or else the clips or their windows.

    Returns:
        The items, and their unit vectors (items, size). A marked segment with no sound has a zero
        vector. A silent window is omitted, and a silent file is added to `read_errors`.
    """
    if not has_segments(clips):
        return _embed_files(model, clips, settings, read_errors)
    grid = model.extractor.grid
    times = [get_audible_times(item, grid) for clip in clips for item in _list_segments(clip)]
    is_short = np.median(np.diff(times)) * grid.time_expansion < SHORT_SEGMENT_SECONDS
    embed_segments = _embed_short_segments if is_short else _embed_long_segments
    return embed_segments(model, clips, settings.workers, read_errors)


def get_audible_times(item: Item, grid: TimeGrid) -> tuple[float, float]:
    """Return the seconds of an item to read: at most `MAX_CLIP_SECONDS`, and more than a point."""
    segment = expand_point(Segment(item.start, item.end, UNKNOWN), math.inf, grid.time_expansion)
    return segment.start, min(segment.end, segment.start + MAX_CLIP_SECONDS / grid.time_expansion)


def _list_segments(clip: Clip) -> list[Item]:
    return sorted({Item(clip.path, segment.start, segment.end) for segment in clip.segments or ()})


def _get_bounds(item: Item, grid: TimeGrid, hop: int = 1) -> tuple[int, int]:
    """Return a segment's non-empty range, in units of `hop` samples."""
    start, end = (seconds * grid.sample_rate / hop for seconds in get_audible_times(item, grid))
    return round(start), round(start) + max(round(end - start), 1)


def _concatenate(results: Sequence[_Embedded], size: int) -> _Embedded:
    vectors = [np.zeros((0, size), np.float32), *(vectors for _, vectors in results)]
    return [item for items, _ in results for item in items], np.concatenate(vectors)


def _embed_short_segments(
    model: Model, clips: Sequence[Clip], workers: int | None, read_errors: ReadErrors
) -> _Embedded:
    """Represent a segment as a short search query is: by the centred mean frames of its parts."""
    frames, grid = fit_search_frames(model), model.extractor.grid

    def average_parts(result: Result) -> _Embedded | None:
        if not result.last:
            return None
        clip, entry = clips[result.source_index], result.value
        truncate_segments(clip, entry.seconds, UNKNOWN)  # raises past the end
        items = _list_segments(clip)
        means = np.zeros((len(items), MIN_PARTS, frames.dim), np.float32)
        for item, item_means in zip(items, means, strict=True):
            rows = entry.frames[slice(*_get_bounds(item, grid, frames.hop))]
            if len(rows := rows[rows[:, 0] != SILENCE_MARKER]):
                item_means[:] = rows.repeat(MIN_PARTS, 0).reshape(MIN_PARTS, len(rows), -1).mean(1)
        return items, means.reshape(len(items), -1)

    paths, job = [clip.path for clip in clips], build_indexing_job("Embedding", model, frames)
    results = map_sources(paths, job, model.device, workers, read_errors, average_parts)
    items, vectors = _concatenate(list(results.values()), MIN_PARTS * frames.dim)
    if not (has_sound := vectors.any(1)).any():
        return items, vectors
    # One extra zero in the mean keeps the vectors of equal segments from vanishing.
    centre = vectors.reshape(-1, frames.dim).sum(0, np.float64) / (MIN_PARTS * has_sound.sum() + 1)
    np.subtract(vectors, np.tile(centre, MIN_PARTS), out=vectors, where=has_sound[:, None])
    return items, normalize(vectors, copy=False)


def _embed_long_segments(
    model: Model, clips: Sequence[Clip], workers: int | None, read_errors: ReadErrors
) -> _Embedded:
    """Embed each segment as a clip of its own. The time between segments is only decoded."""
    grid, embedding = model.extractor.grid, get_cpu_module(model).embedding
    segments = [sorted(_list_segments(clip), key=partial(_get_bounds, grid=grid)) for clip in clips]
    recordings = [
        Recording(clip, [_get_bounds(item, grid) for item in items])
        for clip, items in zip(clips, segments, strict=True)
    ]
    job = build_features_job(
        "Embedding", model.extractor, lambda features: embedding(features.mean()).numpy()
    )
    job = replace(job, read=SegmentReader(job.read, grid.sample_rate, recordings))
    sources = [(index, k) for index, items in enumerate(segments) for k in range(len(items))]
    workers = count_workers(workers, len(sources), MAX_READERS)
    # map_sources deals sources in turn. This order gives each worker consecutive ones, so that
    # they do not all decode every file.
    reader_count = ranks.get_world_size() * max(workers, 1)
    order = np.argsort(np.argsort(np.arange(len(sources)) % reader_count, stable=True))
    sources, segment_errors = [sources[index] for index in order], ReadErrors()

    def get_result(result: Result) -> tuple[np.ndarray, str | None]:
        return result.value, result.read_error

    results = map_sources(sources, job, model.device, workers, segment_errors, get_result)
    skipped_by_path = {entry.path: entry for entry in segment_errors.skipped}
    read_errors.skipped += skipped_by_path.values()
    embedded = []
    for position in sorted(results, key=sources.__getitem__):
        (index, segment_index), (vector, read_error) = sources[position], results[position]
        if (name := escape_path(clips[index].path)) not in skipped_by_path:
            embedded.append(([segments[index][segment_index]], vector[None]))
            read_errors.damaged += [SkippedFile(name, read_error)] if read_error else []
    return _concatenate(embedded, embedding.size)


def _embed_files(
    model: Model, clips: Sequence[Clip], settings: ClusterSettings, read_errors: ReadErrors
) -> _Embedded:
    extractor, paths = model.extractor, [clip.path for clip in clips]
    max_seconds = {"auto": MAX_CLIP_SECONDS, True: 0, False: math.inf}[settings.windows]
    max_samples = max_seconds * extractor.grid.analysis_rate
    create_collector = partial(_FileCollector, get_cpu_module(model), max_samples)
    job = Job("Embedding", build_reader(extractor), extractor.build_computation(), create_collector)
    results = map_sources(paths, job, model.device, settings.workers, read_errors)
    read_errors.skipped += [
        SkippedFile(escape_path(paths[index]), NO_SOUND_MESSAGE)
        for index, (items, _) in results.items()
        if not items
    ]
    return _concatenate(list(results.values()), model.embedding.size)


class _FileCollector:
    """Embed a file of up to `max_samples` as `Model.embed` does, and a longer one by windows.

    The windows do not overlap, so that they are valid segments of a manifest. A remainder is
    represented by the file's last window, which ends with it.
    """

    def __init__(self, model: Model, max_samples: float, path: Path) -> None:
        self._model, self._max_samples, self._path = model, max_samples, path
        self._windower = model.extractor.create_windower()
        self._pending: list[Features] = []
        self._results: list[_Embedded] = []
        self._covered_until = 0.0

    def __call__(self, chunk: ChunkResult) -> _Embedded | None:
        pool = self._windower.finish if chunk.last else self._windower.push
        if windows := pool(chunk.outputs[0], chunk.end):
            self._pending.append(windows)
        if chunk.end > self._max_samples and self._pending:
            self._add_windows(concatenate_windows(self._pending), chunk.last)
            self._pending.clear()
        if not chunk.last:
            return None
        if self._pending and (mean := concatenate_windows(self._pending).mean()).any():
            item = Item(self._path, 0, chunk.end / self._model.sample_rate, is_whole_file=True)
            return [item], self._model.embedding(mean[None]).numpy()
        return _concatenate(self._results, self._model.embedding.size)

    def _add_windows(self, windows: Features, last: bool) -> None:
        starts, ends, indices, items = windows.start.tolist(), windows.end.tolist(), [], []
        for index, (start, end) in enumerate(zip(starts, ends, strict=True)):
            is_remainder = last and index == len(starts) - 1
            if start >= self._covered_until or is_remainder:
                covered_cells = round(max(self._covered_until - start, 0) / self._model.hop_seconds)
                if windows.sound[index] and windows.active_cells[index, covered_cells:].any():
                    indices.append(index)
                    items.append(Item(self._path, max(start, self._covered_until), end))
                self._covered_until = end
        if items:
            self._results.append((items, self._model.embedding(windows.values[indices]).numpy()))
