"""Time live streams in blocks of 0.25 s, against the offline call that gives the same result."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

import numpy as np
import torch

import psd_torch
from benchmarks.measure import Row, limit_threads, measure_median_times
from benchmarks.workbench import Workbench
from psd_torch.audio.decoding import read_audio
from psd_torch.audio.sources import read_source
from psd_torch.heads.kinds import build_head
from psd_torch.inference.loaded import LoadedModel
from psd_torch.model.chunking import compute_signal
from psd_torch.model.frames import FrameHead, build_default_frame_head

RATE, SECONDS, BLOCK_SECONDS = 44100, 60, 0.25
CLASSES = ("a", "b", "c")


def add_random_head(
    base: LoadedModel, tags: bool = False, reads_codes: bool = False
) -> LoadedModel:
    """Return `base` with an untrained head, and with `reads_codes` an untrained frame head."""
    head = build_head(base.settings.classifier, base.dim, len(CLASSES), tags=tags)
    head.requires_grad_(False).weight.normal_(generator=torch.Generator().manual_seed(0))
    model = LoadedModel(base.settings, base.extractor, head, CLASSES, embedding=base.embedding)
    if reads_codes:
        settings = build_default_frame_head(base.extractor).settings
        settings = replace(settings, layers=5, smoothing=4, proposes=False, reads_codes=True)
        model.frame_head = FrameHead(base.extractor, settings, [True] * len(CLASSES), tags)
    return model


def _compare(
    case: str, audio: np.ndarray, offline: Callable, open_stream: Callable, read=id
) -> Row:
    """Time a new stream on all of `audio`, with `read` applied to the result of each block."""
    blocks = np.array_split(audio, round(len(audio) / RATE / BLOCK_SECONDS))

    def run_stream() -> None:
        stream = open_stream(RATE)
        for block in blocks:
            read(stream.push(block))
        read(stream.finish())

    with limit_threads(1):
        seconds, offline_seconds = measure_median_times([run_stream, partial(offline, audio, RATE)])
    note = (
        f"{seconds / offline_seconds:.1f} times offline; latency {open_stream(RATE).latency:.2f} s"
    )
    return Row(f"{case}, {len(audio) / RATE:g} s", seconds, {"offline": offline_seconds}, note)


def _compute_codes(model: LoadedModel, audio: np.ndarray, sample_rate: int) -> None:
    extractor = model.extractor
    computation = extractor.build_computation(extractor.mask_codes, with_codes=True)
    list(
        compute_signal(
            computation, read_source(audio, model.sample_rate, None, sample_rate), model.device
        )
    )


def benchmark_live(bench: Workbench) -> Iterator[Row]:
    general = psd_torch.load("general")
    clips = [read_audio(path, RATE)[: 5 * RATE] for path in bench.paths[:12]]
    audio = np.resize(np.concatenate(clips), (1 if bench.quick else SECONDS) * RATE)
    yield _compare("`stream`", audio, general.features, general.stream)
    compute_codes = partial(_compute_codes, general)
    yield _compare("`stream`, codes", audio, compute_codes, general.stream, lambda row: row.codes)

    detector = add_random_head(general, reads_codes=True)
    cases = [("timed labels, gap 0", detector, 0.0), ("timed labels, gap 0.5", detector, 0.5)]
    if not bench.quick:
        cases.append(("whole clips", add_random_head(general), None))
        cases.append(("tags", add_random_head(general, tags=True), None))
        for seconds in (1, 5):
            normal = [clip[: seconds * RATE] for clip in clips]
            model = psd_torch.fit(normal, None, RATE, overrides=["classifier=novelty"])
            cases.append((f"anomalies, windows of {seconds} s", model, None))
    for name, model, gap in cases:
        functions = partial(model.detect, gap=gap), partial(model.event_stream, gap=gap)
        yield _compare(f"`event_stream`, {name}", audio, *functions)
