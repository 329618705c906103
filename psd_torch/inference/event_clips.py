"""Save detected events as audio files, in one directory per label."""

import itertools
import logging
import os
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path

import numpy as np
from pathvalidate import sanitize_filename

from psd_torch.audio.excerpts import read_excerpts, read_sample_rate
from psd_torch.audio.wav import write_wav
from psd_torch.datasets.clips import UNNAMED, casefold_text, escape_path
from psd_torch.datasets.tables import back_up_files
from psd_torch.inference.annotation_files import RecordingEvents
from psd_torch.runtime.atomic import open_atomically
from psd_torch.runtime.plurals import format_count
from psd_torch.runtime.progress import create_progress_bar
from psd_torch.runtime.workers import count_workers, run_in_workers

log = logging.getLogger(__name__)

CLIPS_NAME = "clips"
CONTEXT_SECONDS = 0.5  # on each side of an event
MAX_NAME_BYTES = 200  # leaves room for the suffixes within a file system's 255

type _Export = tuple[Path, dict[Path, tuple[float, float]]]  # a recording, and each clip's times


def export_clips(
    directory: Path, results: Sequence[RecordingEvents], time_expansion: float, workers: int | None
) -> None:
    """Write each event to `directory/LABEL/RECORDING_STARTs.wav`, at its recording's rate.

    An existing `directory` is renamed first. `RECORDING` includes the directories below those that
    all recordings share.
    """
    root = os.path.commonpath([result.path.parent for result in results])
    stems = _build_file_names(
        ["_".join(result.path.with_suffix("").relative_to(root).parts) for result in results]
    )
    labels = sorted({event.label for result in results for event in result.events})
    label_names = dict(zip(labels, _build_file_names(labels), strict=True))
    context, exports = CONTEXT_SECONDS / time_expansion, list[_Export]()
    for (path, events, _), stem in zip(results, stems, strict=True):
        times_by_path = {}
        for start, end, label, _ in events:
            clip_path = directory / label_names[label] / f"{stem}_{start:08.3f}s.wav"
            times_by_path[clip_path] = start - context, end + context
        if times_by_path:
            exports.append((path, times_by_path))
    back_up_files([directory])
    with create_progress_bar("Exporting clips", len(exports), "file") as bar:
        worker_count = count_workers(workers, len(exports))
        for _ in run_in_workers(partial(_write_clips, exports), worker_count):
            bar.update()
    if clip_count := sum(len(times_by_path) for _, times_by_path in exports):
        log.info("Wrote %s to %s", format_count(clip_count, "clip"), directory)


def _build_file_names(texts: Sequence[str]) -> list[str]:
    """Return a portable path component for each text. They differ even if case is ignored."""
    names, counters, used_names = [], dict[str, Iterator[int]](), set[str]()
    for text in texts:
        base = sanitize_filename(escape_path(text), "_", max_len=MAX_NAME_BYTES)
        name = base = base.strip(". ") or UNNAMED  # sanitize_filename keeps . and ..
        counter = counters.setdefault(casefold_text(base), itertools.count(2))
        while casefold_text(name) in used_names:
            name = f"{base}_{next(counter)}"
        used_names.add(casefold_text(name))
        names.append(name)
    return names


def _write_clips(
    exports: Sequence[_Export], worker_index: int, worker_count: int
) -> Iterator[None]:
    """Write this worker's clips, and yield after each recording."""
    for path, times_by_path in exports[worker_index::worker_count]:
        sample_rate, clip_paths = read_sample_rate(path), list(times_by_path)
        for index, samples in read_excerpts(path, sample_rate, list(times_by_path.values())):
            peak = np.abs(samples).max(initial=1)  # floating-point audio may exceed full scale
            with open_atomically(clip_paths[index], durable=False) as file:
                write_wav(file, [samples / peak], sample_rate)
        yield None
