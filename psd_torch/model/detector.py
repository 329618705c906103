"""Detection: frame scores from the forward pass, and one decoder that turns them into events."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import torch
from numpy.typing import ArrayLike
from torch import Tensor

from psd_torch.audio.sources import SourceMetadata
from psd_torch.detection.decoder import Event, EventDecoder
from psd_torch.model.chunking import ChunkResult
from psd_torch.model.extractor import Activations
from psd_torch.model.frames import FrameHead, build_default_frame_head, mask_active_frames
from psd_torch.model.live import LiveExtractor
from psd_torch.model.model import Model
from psd_torch.model.segments import SegmentClassifier
from psd_torch.model.sliding import SlidingScorer
from psd_torch.model.stage_cache import Segment
from psd_torch.runtime.checks import require
from psd_torch.runtime.devices import get_cpu_module
from psd_torch.runtime.integer_math import ceil_div, round_up
from psd_torch.settings.detection import EventSettings

# Each chunk of a stream has a fixed cost. Its minimum length is the larger of these two.
MIN_LIVE_SECONDS = 0.25
MIN_LIVE_CONTEXT_FRACTION = 0.25  # which bounds what waiting for it adds to the latency


class Detector:
    """The frame-scoring computation of a model, whose results an `EventTracker` consumes.

    Attributes:
        computation: its last output is the scores (cells, frames in a cell, classes). If the clip
            head labels the events, the cells come before them.
        add_stages: builds that computation on a `LiveExtractor` of `extractor`, and returns a
            function from (start, stop) to the outputs for those samples, as a batch of one.
        hop: the samples from one frame to the next.
        decoding: the defaults for the settings that the user leaves unset.
    """

    def __init__(self, model: Model) -> None:
        model.require_head()
        require(
            model.task.has_events,
            "this model predicts a number, so it has no events; psd-predict timeline=true gives "
            "the number over time",
        )
        extractor, frame_head = model.extractor, model.frame_head
        if not extractor.appends_level:  # a level is that of a cell, and so depends on its length
            extractor = extractor.with_short_cells()
        if frame_head is None and not SlidingScorer.is_required(model):
            frame_head = build_default_frame_head(model.extractor)
        self.frame_settings = frame_head.settings if frame_head else None
        if frame_head is None:
            scorer = SlidingScorer(model, extractor)
            readout, context = scorer.read_scores, scorer.context
            self.hop, self.decoding = extractor.grid.cell, scorer.decoding
            self.add_stages = scorer.add_stages
        else:
            readout, context = partial(frame_head.read_scores, extractor), frame_head.context
            self.hop, self.decoding = frame_head.settings.hop, frame_head.settings.decoding
            self.add_stages = partial(_add_frame_stages, frame_head)
            if frame_head.settings.proposes:
                readout = partial(extractor.read_cells, extra_readout=readout)
                self.decoding = replace(self.decoding, threshold=model.threshold)
        self.computation = extractor.build_computation(readout, False, extractor.grid.cell, context)
        self.extractor, self.cpu_model = extractor, get_cpu_module(model)


def _add_frame_stages(head: FrameHead, live: LiveExtractor) -> Callable[[int, int], list[Tensor]]:
    """Split `FrameHead.read_scores` into cached stages, as `Detector.add_stages` describes."""
    extractor, hop = live.extractor, head.settings.hop

    def read_inputs(activations: Activations) -> list[Tensor]:
        inputs = [mask_active_frames(extractor, activations, hop)]
        if head.features:
            inputs.append(head.features(head.features.compute_sources(extractor, activations)))
        return inputs

    def compute_prominence(segment: Segment) -> list[Tensor]:
        return [head.prominence(segment.tensors[0], live.audio.get_lengths(segment))]

    grid, input_context = extractor.grid, head.prominence.context
    context = head.context - max(input_context - extractor.context, grid.step)  # of the network
    read_frames = live.add_readout(read_inputs).create_reader(context)
    prominence = live.add_stage(compute_prominence, live.audio, input_context, grid.cell)
    read_prominence = prominence.create_reader(context)
    cell_readers = (
        [live.add_readout(extractor.read_cells).create_reader()] if head.settings.proposes else []
    )

    def read_scores(start: int, stop: int) -> list[Tensor]:
        segment = read_frames(start, stop)
        is_active, *features = segment.tensors
        frames = torch.cat([*features, *read_prominence(start, stop).tensors], 2)
        starts = torch.arange(frames.shape[1], device=frames.device) * hop
        scores = head(frames, starts < live.audio.get_lengths(segment)[:, None])
        scores = grid.split_into_cells(scores * is_active[..., None], 1, hop)
        cells = [read(start, stop).tensors[0] for read in cell_readers]
        return cells + segment._replace(tensors=[scores]).select(start, stop).tensors

    return read_scores


class EventTracker:
    """Decode the events of one recording incrementally, once for each of `settings`.

    Attributes:
        delay: the maximum lookahead of a frame's final scores, in seconds.
    """

    def __init__(self, detector: Detector, settings: Sequence[EventSettings]) -> None:
        model, frame_settings = detector.cpu_model, detector.frame_settings
        self._rate, self._hop, self._frame_count = model.sample_rate, detector.hop, 0
        self._classifier = None
        if frame_settings and frame_settings.proposes:
            self._classifier = SegmentClassifier(model, frame_settings)
        self.delay = self._classifier.delay if self._classifier else 0.0
        build_decoder = partial(
            EventDecoder, model.classes, model.task.multi_label, self._hop / self._rate
        )
        self._decoders = [
            build_decoder(variant.override_decoding(detector.decoding)) for variant in settings
        ]

    def push(self, chunk: ChunkResult) -> list[list[Event]]:
        """Consume the next chunk, and return the completed events for each of the settings."""
        new_count = ceil_div(chunk.end, self._hop) - self._frame_count
        scores = chunk.outputs[-1].flatten(0, 1)[:new_count].cpu().numpy()
        self._frame_count += len(scores)
        if self._classifier:
            scores = self._classifier.push(scores, chunk.outputs[0].cpu(), chunk.last)
        duration = chunk.end / self._rate
        return [
            [
                event._replace(end=min(event.end, duration))
                for event in decoder.push(scores, chunk.last)
            ]
            for decoder in self._decoders
        ]


class EventStream:
    """`push` blocks of any size, then `finish`. The events are those of the whole recording.

    An event is returned at most `latency` seconds of audio after its end.
    """

    def __init__(self, model: Model, sample_rate: int, settings: EventSettings) -> None:
        detector = Detector(model)
        self._live = LiveExtractor(detector.extractor, sample_rate)
        self._read_outputs = detector.add_stages(self._live)
        self._cell, self._context, _ = detector.computation.chunk_spec
        min_length = max(
            MIN_LIVE_SECONDS * model.sample_rate,
            MIN_LIVE_CONTEXT_FRACTION * self._context,
            self._live.min_length,
        )
        self._min_length, self._stop = round_up(int(min_length), self._cell), 0
        self._tracker = EventTracker(detector, [settings])
        self.decoding = settings.override_decoding(detector.decoding)
        decoder_delay = self.decoding.gap + detector.hop / model.sample_rate
        input_latency = self._live.get_latency(self._context + self._min_length)
        self.latency = input_latency + self._tracker.delay + decoder_delay

    def push(self, block: Tensor | ArrayLike) -> list[Event]:
        """Consume (samples,) or (channels, samples), and return the completed events."""
        return self._advance(block)

    def finish(self) -> list[Event]:
        """End the audio, and return the remaining events."""
        return self._advance(None)

    @torch.no_grad()
    def _advance(self, block: Tensor | ArrayLike | None) -> list[Event]:
        live, audio, events = self._live, self._live.audio, []
        live.push(block)
        ranges = live.iter_ready_ranges(self._stop, self._cell, self._context, self._min_length)
        for start, self._stop in ranges:
            with live.extractor.use_full_precision():
                outputs = [output[0] for output in self._read_outputs(start, self._stop)]
            is_last = audio.finished and self._stop >= audio.sample_count
            chunk = ChunkResult(outputs, audio.sample_count, is_last, SourceMetadata())
            events += self._tracker.push(chunk)[0]
        return events
