"""Implementation of `psd-detect`."""

import hashlib
import json
import logging
import shutil
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from datetime import datetime, timedelta
from io import BufferedIOBase
from pathlib import Path
from typing import cast

from psd_torch.audio.live import open_pipe
from psd_torch.audio.start_time import read_start_time
from psd_torch.datasets.cache import get_file_state
from psd_torch.datasets.clips import SkippedFile, escape_path
from psd_torch.datasets.listing import Listing
from psd_torch.datasets.read_errors import ReadErrors
from psd_torch.datasets.tables import (
    Row,
    open_csv_writer,
    open_streaming_csv_writer,
    sanitize_for_terminal,
)
from psd_torch.detection.decoder import Event
from psd_torch.inference.annotation_files import (
    ANNOTATIONS_NAME,
    RecordingEvents,
    write_annotation_directory,
)
from psd_torch.inference.event_clips import CLIPS_NAME, export_clips
from psd_torch.inference.files import build_events_job, report_read_errors
from psd_torch.inference.parquet_shards import (
    ShardWriter,
    build_record_batch,
    list_completed_files,
    read_columns,
    repeat_string,
    to_binary_column,
)
from psd_torch.inference.runner import Result, map_sources
from psd_torch.model.detector import Detector, EventStream
from psd_torch.model.model import Model
from psd_torch.runtime import ranks
from psd_torch.runtime.checks import require
from psd_torch.runtime.plurals import format_count
from psd_torch.settings.commands import DetectSettings
from psd_torch.settings.detection import STDIN_PATH, Decoding

log = logging.getLogger(__name__)

EVENTS_NAME = "events.csv"
PARTIAL_RESULTS_NAME = ".finished"  # per-file results, deleted when the run completes
TABLE = "events"
HEADER = ("path", "start", "end", "label", "score")


def detect(
    model: Model, checksum: str, listing: Listing, settings: DetectSettings, directory: Path
) -> list[RecordingEvents]:
    """Write `events.csv` and any requested annotation files and clips.

    An interrupted run with the same model and decoding settings is resumed.

    Args:
        checksum: checksum of the model file.
    """
    decoding = settings.override_decoding(Detector(model).decoding)
    run_id = hashlib.sha256(f"{checksum} {decoding}".encode()).hexdigest()[:16]
    writer, read_errors = (
        ShardWriter(directory / PARTIAL_RESULTS_NAME / run_id, {"model": run_id}),
        ReadErrors(),
    )
    paths = {escape_path(clip.path): clip.path for clip in listing.clips}
    states = {name: get_file_state(path) for name, path in paths.items()}
    completed = ranks.run_on_rank_zero(
        lambda: list_completed_files(writer.directory, (TABLE,), writer.identity, states)
    )
    pending = [name for name in paths if name not in completed]
    if completed:
        log.info(
            "Resuming after the %s that a previous run completed.",
            format_count(len(paths) - len(pending), "file"),
        )

    def store_result(result: Result) -> None:
        if result.last:
            name, ((events,), seconds) = pending[result.source_index], result.value
            payload = to_binary_column(json.dumps([events, seconds, result.read_error]).encode())
            writer.append(
                result.worker_index,
                TABLE,
                build_record_batch(path=repeat_string(name, 1), found=payload),
            )
            writer.finish_file(result.worker_index, name, states[name])

    def write_outputs() -> list[RecordingEvents]:
        stored = {
            name: json.loads(payload)
            for rows in read_columns(writer.directory, TABLE, ["path", "found"])
            for name, payload in rows
        }
        results = [
            RecordingEvents(path, [Event(*fields) for fields in stored[name][0]], stored[name][1])
            for name, path in paths.items()
            if name in stored
        ]
        read_errors.damaged += [
            SkippedFile(name, stored[name][2])
            for name in paths
            if name in completed and stored[name][2]
        ]
        if results:
            _write_annotations(model, results, settings, directory)
            if settings.export_clips:
                time_expansion = model.settings.time_expansion
                export_clips(directory / CLIPS_NAME, results, time_expansion, settings.workers)
            _write_events(directory / EVENTS_NAME, results)
        shutil.rmtree(directory / PARTIAL_RESULTS_NAME, ignore_errors=True)
        return results

    with writer:
        job = build_events_job(model, [settings])
        map_sources(
            [paths[name] for name in pending],
            job,
            model.device,
            settings.workers,
            read_errors,
            store_result,
        )
    results = ranks.run_on_rank_zero(write_outputs)
    report_read_errors(read_errors, listing, directory)
    _log_summary(results, decoding, directory)
    return results


def detect_live(
    model: Model, settings: DetectSettings, directory: Path, print_line: Callable[[str], None]
) -> None:
    """Detect events on stdin until EOF or a signal, and write and print each one when it ends."""
    model.require_head()
    require(ranks.get_world_size() == 1, "input=- requires a single rank")
    require(not sys.stdin.isatty(), "input=- requires a pipe on stdin, got a terminal")
    pipe, read_errors = cast(BufferedIOBase, sys.stdin.buffer), list[str]()
    events, sample_count = list[Event](), 0
    with (
        open_pipe(pipe, settings.sample_rate, read_errors) as (sample_rate, blocks),
        open_streaming_csv_writer(directory / EVENTS_NAME, HEADER) as append,
    ):

        def emit_events(new_events: list[Event]) -> None:
            events.extend(new_events)
            append(_format_rows(Path(STDIN_PATH), new_events))
            for event in new_events:
                print_line(_format_event(event, STDIN_PATH))

        stream = EventStream(model, sample_rate, settings)
        log.info(
            "Reading stdin. The latency is at most %.1f s after an event ends.", stream.latency
        )
        for block in blocks:
            sample_count += block.shape[1]
            emit_events(stream.push(block))
        emit_events(stream.finish())
    if read_errors:
        log.warning("The audio on stdin was only partially decoded: %s.", read_errors[0])
    results = [RecordingEvents(Path("live"), events, sample_count / sample_rate)]
    _write_annotations(model, results, settings, directory)
    _log_summary(results, stream.decoding, directory)


def _write_events(table_path: Path, results: Sequence[RecordingEvents]) -> None:
    """Write the table, with a `timestamp` column if any recording's start time is known."""
    start_times = [read_start_time(result.path) for result in results]
    header = (*HEADER, "timestamp") if any(start_times) else HEADER
    with open_csv_writer(table_path, header) as append:
        for (path, events, _), start_time in zip(results, start_times, strict=True):
            append(
                (*row, _format_timestamp(start_time, event.start))[: len(header)]
                for row, event in zip(_format_rows(path, events), events, strict=True)
            )


def _format_timestamp(start_time: datetime | None, seconds: float) -> str:
    if start_time is None:
        return ""
    return (start_time + timedelta(seconds=round(seconds, 3))).isoformat(timespec="milliseconds")


def _format_rows(path: Path, events: Iterable[Event]) -> Iterator[Row]:
    for start, end, label, score in events:
        yield escape_path(path), f"{start:.3f}", f"{end:.3f}", label, f"{score:.4f}"


def _write_annotations(
    model: Model, results: Sequence[RecordingEvents], settings: DetectSettings, directory: Path
) -> None:
    if settings.annotations is not None:
        write_annotation_directory(
            directory / ANNOTATIONS_NAME, results, settings.annotations, model.sample_rate / 2
        )


def _log_summary(results: Sequence[RecordingEvents], decoding: Decoding, directory: Path) -> None:
    log.info(
        "Found %s in %.1f minutes, at threshold=%.2f gap=%g shortest=%g. Wrote %s",
        format_count(sum(len(result.events) for result in results), "event"),
        sum(result.seconds for result in results) / 60,
        *vars(decoding).values(),
        directory / EVENTS_NAME,
    )


def format_events(results: Sequence[RecordingEvents]) -> Iterator[str]:
    for path, events, _ in results:
        yield from (_format_event(event, escape_path(path)) for event in events)


def _format_event(event: Event, path: str) -> str:
    line = f"{event.start:9.2f} {event.end:9.2f}  {event.label}  {event.score:.2f}  {path}"
    return sanitize_for_terminal(line)
