"""Train a model's frame head, and choose how its scores are decoded."""

import itertools
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from psd_torch.datasets.clips import UNKNOWN
from psd_torch.datasets.segments import expand_point
from psd_torch.model.frames import (
    DEFAULT_DECODING,
    FRAME_SECONDS,
    MAX_FLOOR_SECONDS,
    MAX_SMOOTHING_SECONDS,
    PRESENCE_FACTOR,
    FrameHead,
    select_frame_hop,
)
from psd_torch.model.model import Model
from psd_torch.runtime import ranks
from psd_torch.runtime.integer_math import select_evenly_spaced
from psd_torch.runtime.seeding import seed_torch
from psd_torch.settings.commands import RunSettings
from psd_torch.settings.detection import Decoding, FrameSettings
from psd_torch.settings.training import Schedule
from psd_torch.training.corpus import Corpus, Indices
from psd_torch.training.examples import ExampleTable
from psd_torch.training.fitting import CROSSES_GROUPS
from psd_torch.training.frame_validation import validate_frame_head
from psd_torch.training.reader import FeatureReader
from psd_torch.training.run_setup import StageRun
from psd_torch.training.scenes import MIN_PAUSE_SECONDS, Passage, SceneGenerator
from psd_torch.training.splits import split_validation

# (steps per second of audio, minimum steps, maximum steps)
CODE_STEPS = 8, 300, 1000
PROMINENCE_STEPS = 0.2, 10, 200
PROMINENCE_RATE_FACTOR = 0.2
SECOND_STAGE_FRACTION = 0.3  # of the steps; that stage also trains on the held-out passages
VALIDATION_FRACTION = 0.2
MIN_GROUPS = 5  # with fewer groups, individual passages are held out
MIN_VALIDATION_EVENTS = 10
PASSAGE_SECONDS = 20
MIN_EVENT_FRAMES = 3  # in all but the shortest tenth of the events
LONG_EVENT_SECONDS = 0.7
MIN_FLOOR_SECONDS = 0.7
MAX_MEASURED_CLIPS = 60


def add_frame_head(
    model: Model,
    settings: RunSettings,
    reader: FeatureReader,
    table: ExampleTable,
    clips: Indices,
    run: StageRun,
) -> dict[str, float]:
    """Train a frame head on the labels of `clips`, unless detection slides the clip head.

    Returns:
        With timed labels: the decoder's settings, and the metrics of any held-out recordings.
    """
    corpus = reader.corpus
    passages = _list_passages(corpus, table, clips)
    schedule = _plan_schedule(settings, model, passages)
    if not schedule.steps:
        return {}
    from psd_torch.training.frame_stage import FrameModule, SceneSampler  # Lightning is slow
    from psd_torch.training.stage_runner import Stage, StageRunner

    def build_scenes(subset: Sequence[Passage]) -> SceneGenerator:
        return SceneGenerator(corpus.audio, subset, model, table.background)

    with seed_torch(settings.seed):
        is_event = [name != table.background for name in model.classes]
        frame_settings = _choose_frame_settings(model, build_scenes(passages))
        head = FrameHead(model.extractor, frame_settings, is_event, model.task.multi_label)
    model.frame_head = head.to(model.device).requires_grad_(False)
    training, validation = _split_passages(passages, table.background, settings.seed)
    scenes = build_scenes(training), build_scenes(validation or passages)
    sampler = SceneSampler(*scenes, model.extractor, head, corpus.workers)
    ranks.fit_on_rank_zero(head, lambda: sampler.fit_components(settings.seed))

    runner, metrics = (
        StageRunner(settings.trainer, settings.seed, model.device, run),
        dict[str, float](),
    )
    second_stage_steps = int(SECOND_STAGE_FRACTION * schedule.steps) if validation else 0
    schedule = replace(schedule, steps=schedule.steps - second_stage_steps)
    module = FrameModule(head, schedule.learning_rate, "frames")
    runner.run(Stage("frames", module, schedule, sampler, seed_offset=3))
    if validation:
        head.settings, metrics = validate_frame_head(
            model.to(model.device), scenes[1], corpus.workers
        )
        if {passage.group for passage in validation} & {passage.group for passage in training}:
            metrics[CROSSES_GROUPS] = 1.0
    if second_stage_steps:
        schedule = replace(
            schedule, steps=second_stage_steps, learning_rate=schedule.learning_rate / 2
        )
        module = FrameModule(head, schedule.learning_rate, "frames_all")
        sampler = replace(sampler, scenes=build_scenes(passages))
        runner.run(Stage("frames", module, schedule, sampler, seed_offset=4))
    model.to(model.device)
    return metrics | vars(head.settings.decoding) if corpus.task.timed else {}


def _list_passages(corpus: Corpus, table: ExampleTable, clips: Indices) -> list[Passage]:
    """List the single-label clips whole, and the annotated recordings split into passages."""
    passages, max_length = [], PASSAGE_SECONDS * corpus.layout.grid.analysis_rate
    expansion = corpus.layout.grid.time_expansion
    for index in clips.tolist():
        clip, length, rate = corpus.clips[index], int(corpus.samples[index]), corpus.sample_rate
        clip_passage = Passage(
            clip.path, 0, length, int(corpus.groups[index]), exhaustive=clip.exhaustive
        )
        if index not in table.segments:
            if clip.label and len(clip.tags) < 2:
                passages.append(clip_passage._replace(label=clip.label))
            continue
        segments = [
            expand_point(segment, length / rate, expansion) for segment in table.segments[index]
        ]
        starts, ends = (
            np.reshape([(segment.start, segment.end) for segment in segments], (-1, 2)).T * rate
        )
        edges = np.linspace(0, length, length // max_length + 2).astype(int).tolist()
        for start, stop in itertools.pairwise(edges):
            overlapping = tuple(
                segments[k] for k in np.flatnonzero((ends > start) & (starts < stop))
            )
            if overlapping or clip.exhaustive:
                passages.append(clip_passage._replace(start=start, stop=stop, segments=overlapping))
    return passages


def _has_real_background(model: Model, passages: Sequence[Passage]) -> bool:
    """Return whether the data has non-event audio. Without it, codes would overfit the noise."""
    return bool(model.background) or any(passage.label is None for passage in passages)


def _plan_schedule(settings: RunSettings, model: Model, passages: Sequence[Passage]) -> Schedule:
    """Return a schedule with steps proportional to the audio duration.

    It has zero steps if detection slides the clip head.
    """
    frames, task = settings.training.frames, model.task
    timed = any(passage.label is None for passage in passages)
    has_events = model.head is not None and task.has_classes and settings.window.dwell is None
    if not has_events or (task.multi_label and not timed):
        return frames.to_schedule(0)
    steps, reads_codes = frames.steps, _has_real_background(model, passages)
    if steps is None:
        seconds = (
            sum(passage.stop - passage.start for passage in passages)
            / model.extractor.grid.analysis_rate
        )
        steps_per_second, min_steps, max_steps = CODE_STEPS if reads_codes else PROMINENCE_STEPS
        steps = int(np.clip(steps_per_second * seconds, min_steps, max_steps))
    if not reads_codes:  # synthetic backgrounds differ from real ones, so keep the correction small
        frames = replace(frames, learning_rate=PROMINENCE_RATE_FACTOR * frames.learning_rate)
    return frames.to_schedule(settings.trainer.resolve_step_count(steps))


def _choose_frame_settings(model: Model, scenes: SceneGenerator) -> FrameSettings:
    """Size the head, and set its initial decoding, from the durations of the events and gaps."""
    passages, non_event_labels = scenes.passages, (scenes.background, UNKNOWN)
    clips = [row for row in passages if row.label not in (None, scenes.background)]
    sample = (clips[index] for index in select_evenly_spaced(len(clips), MAX_MEASURED_CLIPS))
    runs = [scenes.read_trimmed(clip)[1] / scenes.rate for clip in sample]
    durations, gaps = [float(clip_runs[-1, 1]) for clip_runs in runs], list[float]()
    for passage in passages:
        ends: dict[str, float] = {}
        for segment in (row for row in passage.segments if row.label not in non_event_labels):
            durations.append(segment.end - segment.start)
            gaps += [max(segment.start - ends[segment.label], 0)] if segment.label in ends else []
            ends[segment.label] = segment.end
    expansion = model.settings.time_expansion  # from here on, seconds are after the expansion
    short, median = (expansion * np.quantile(durations or [1], [0.1, 0.5])).tolist()
    hop = select_frame_hop(model.extractor, np.clip(short / MIN_EVENT_FRAMES, 0.003, FRAME_SECONDS))
    smoothing = round(min(median / 2, MAX_SMOOTHING_SECONDS) * scenes.analysis_rate / hop)
    timed = any(passage.label is None for passage in passages)
    reads_codes = _has_real_background(model, passages)
    if timed:
        short_gap = expansion * float(np.quantile(gaps, 0.1)) if gaps else median
        gap = min(short_gap, median, 2.0) / 2
        min_duration = min(short, 0.5) / 2
    else:
        short_run = expansion * float(np.quantile(np.diff(np.concatenate(runs or [[(0, 1)]])), 0.1))
        # A head that reads codes learns to bridge short pauses, so its gap would only join words.
        gap = min(max(median - MIN_PAUSE_SECONDS * reads_codes, 0) / 7, 0.7)
        min_duration = min(short / 3, short_run / 2, 0.12)
    return FrameSettings(
        hop,
        layers=5 + (median > LONG_EVENT_SECONDS),
        smoothing=smoothing if reads_codes else smoothing // PRESENCE_FACTOR,
        floor=round(np.clip(median, MIN_FLOOR_SECONDS, MAX_FLOOR_SECONDS) * scenes.analysis_rate),
        decoding=Decoding(
            DEFAULT_DECODING.threshold,
            round(gap / expansion, 4),
            round(min_duration / expansion, 4),
        ),
        proposes=not timed,
        reads_codes=reads_codes,
    )


def _split_passages(
    passages: Sequence[Passage], background: str, seed: int
) -> tuple[list[Passage], list[Passage]]:
    """Return the passages to train on, and those of annotated recordings to validate on, if any."""
    annotated = [passage for passage in passages if passage.label is None]
    groups = np.array([passage.group for passage in annotated], np.intp)
    if len(set(groups)) < MIN_GROUPS:
        groups = np.arange(len(annotated))
    labels = [[row.label for row in passage.segments] or [background] for passage in annotated]
    _, indices = split_validation(groups, VALIDATION_FRACTION * len(annotated), seed, labels)
    event_count = sum(label not in (background, UNKNOWN) for k in indices for label in labels[k])
    if event_count < MIN_VALIDATION_EVENTS:
        return list(passages), []
    validation = [annotated[index] for index in indices]
    held_out = {(passage.path, passage.start) for passage in validation}
    return [row for row in passages if (row.path, row.start) not in held_out], validation
