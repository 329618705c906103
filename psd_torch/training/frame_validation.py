"""Choose the smoothing and the decoding of a frame head on held-out recordings."""

from collections.abc import Sequence
from dataclasses import astuple, replace
from functools import cache, partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from psd_torch.audio.sources import Blocks, SourceMetadata
from psd_torch.datasets.clips import UNKNOWN, Segment
from psd_torch.detection.decoder import EventDecoder
from psd_torch.detection.matching import Counts, count_event_matches, filter_annotated_time
from psd_torch.inference.runner import Job, map_sources
from psd_torch.model.chunking import ChunkResult
from psd_torch.model.detector import Detector
from psd_torch.model.frames import MAX_SMOOTHING_SECONDS, smooth_class_distribution
from psd_torch.model.model import Model
from psd_torch.runtime.integer_math import ceil_div, select_evenly_spaced
from psd_torch.settings.detection import FrameSettings
from psd_torch.training.scenes import Passage, SceneGenerator

# A higher threshold could score best on an easy task, but leaves no margin for other noise.
THRESHOLDS = (0.2, 0.3, 0.4, 0.5, 0.6, 0.7)
FACTORS = (0, 0.5, 1, 2, 3)  # of the initial gap and minimum duration
SMOOTHING_FACTORS = (1, 4, 16, 64)  # of the initial smoothing radius
MIN_GAIN = 0.015  # in F1; the standard error of very few passages is unreliable
MIN_PASSAGES = 3  # for changing a setting; one passage has a standard error of zero
MAX_PASSAGES = 300


class ScoredPassage(NamedTuple):
    scores: Tensor  # (frames, classes), without smoothing
    segments: list[Segment]


def validate_frame_head(
    model: Model, scenes: SceneGenerator, workers: int | None
) -> tuple[FrameSettings, dict[str, float]]:
    """Return the best settings for the held-out passages of `scenes`, and their metrics.

    Only exhaustively labelled passages show false alarms. Without any, the settings stay as they
    are, and the recall replaces the F1.
    """
    assert model.frame_head is not None
    settings, multi_label = model.frame_head.settings, model.task.multi_label
    exhaustive = any(passage.exhaustive for passage in scenes.passages)
    passages = [passage for passage in scenes.passages if passage.exhaustive == exhaustive]
    passages = [passages[index] for index in select_evenly_spaced(len(passages), MAX_PASSAGES)]
    model.frame_head.settings = replace(settings, smoothing=0)
    scored = _score_passages(model, scenes, passages, workers)
    model.frame_head.settings = settings
    hop_seconds = settings.hop / model.sample_rate

    def count_matches(passage: ScoredPassage, candidate: FrameSettings) -> Counts:
        scores, segments = passage
        if not multi_label:
            scores = smooth_class_distribution(scores[None], candidate.smoothing)[0]
        decoder = EventDecoder(model.classes, multi_label, hop_seconds, candidate.decoding)
        events = filter_annotated_time(decoder.push(scores.numpy(), True), segments, exhaustive)
        truth = [row for row in segments if row.label not in (model.background, UNKNOWN)]
        return sum(count_event_matches([truth], [events]).values(), Counts())

    @cache
    def count_by_passage(candidate: FrameSettings) -> list[Counts]:
        return [count_matches(passage, candidate) for passage in scored]

    if exhaustive and len(scored) >= MIN_PASSAGES:
        options = _list_options(settings, hop_seconds, model.settings.time_expansion)
        for name, values in [*options.items()] * 2:  # coordinate ascent
            candidates = [settings, *(_replace_option(settings, name, value) for value in values)]
            baseline = count_by_passage(settings)
            gains = [bound_f1_gain(count_by_passage(row), baseline) for row in candidates[1:]]
            settings = candidates[np.argmax([0, *gains])]
    counts = sum(count_by_passage(settings), Counts())
    metrics = {"event_f1": counts.f1} if exhaustive else {"event_recall": counts.recall}
    metrics["events"] = counts.hits + counts.misses
    metrics["recordings"] = len({passage.path for passage in passages})
    return settings, {f"validation_{name}": value for name, value in metrics.items()}


def bound_f1_gain(candidate: Sequence[Counts], baseline: Sequence[Counts]) -> float:
    """Return a lower bound on the F1 that `candidate` gains, from the counts of each passage.

    It is the measured gain, less one event and one paired standard error over passages, so a few
    passages with many events cannot decide the choice.
    """
    scores, residuals = [], []
    for counts in (candidate, baseline):
        hits, false_alarms, misses = np.array(list(map(astuple, counts))).T
        sizes = 2 * hits + false_alarms + misses
        scores.append(sum(counts, Counts()).f1)
        residuals.append((2 * hits - scores[-1] * sizes) / max(sizes.sum(), 1))  # the delta method
    standard_error = float(np.linalg.norm(residuals[0] - residuals[1]))
    event_count = sum(row.hits + row.misses for row in baseline)
    return scores[0] - scores[1] - max(standard_error, MIN_GAIN) - 0.5 / max(event_count, 1)


def _list_options(
    initial: FrameSettings, hop_seconds: float, time_expansion: float
) -> dict[str, Sequence[float]]:
    max_radius = round(MAX_SMOOTHING_SECONDS / time_expansion / hop_seconds)
    return {
        "smoothing": [min(factor * initial.smoothing, max_radius) for factor in SMOOTHING_FACTORS],
        "threshold": THRESHOLDS,
        "gap": [round(factor * max(initial.decoding.gap, hop_seconds), 3) for factor in FACTORS],
        "shortest": [round(factor * initial.decoding.shortest, 3) for factor in FACTORS],
    }


def _replace_option(settings: FrameSettings, name: str, value: float) -> FrameSettings:
    if name == "smoothing":
        return replace(settings, smoothing=int(value))
    return replace(settings, decoding=replace(settings.decoding, **{name: value}))


def _score_passages(
    model: Model, scenes: SceneGenerator, passages: Sequence[Passage], workers: int | None
) -> list[ScoredPassage]:
    detector = Detector(model)

    def collect(chunk: ChunkResult) -> ScoredPassage:  # each passage is one chunk
        scores = chunk.outputs[-1].flatten(0, 1)[: ceil_div(chunk.end, detector.hop)]
        return ScoredPassage(scores, chunk.metadata.payload)

    read = partial(_read_passage, scenes)
    job = Job("Held-out recordings", read, detector.computation, lambda _: collect)
    return list(map_sources(passages, job, model.device, workers).values())


def _read_passage(scenes: SceneGenerator, passage: Passage) -> Blocks:
    scene = scenes.read_excerpt(passage, passage.start, passage.stop - passage.start)
    yield torch.from_numpy(scene.samples)
    return SourceMetadata(payload=scene.segments)
