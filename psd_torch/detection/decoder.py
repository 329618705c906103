"""Decode frame scores into events."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from psd_torch.settings.detection import Decoding

TIME_TOLERANCE = 1e-6  # seconds


class Event(NamedTuple):
    """One occurrence of a class."""

    start: float  # in seconds, as is the end
    end: float
    label: str
    score: float  # from 0 to 1


class EventDecoder:
    """Find the runs of frames in which a class scores at least the threshold, and merge them.

    An event's score is the maximum over its frames. The events do not depend on how the frames are
    batched.

    Args:
        tags: whether classes may overlap. If false, only a frame's top class is active.
        hop_seconds: the time between consecutive frames.
    """

    def __init__(
        self, classes: Sequence[str], tags: bool, hop_seconds: float, decoding: Decoding
    ) -> None:
        self._classes, self._tags, self._hop = classes, tags, hop_seconds
        self._threshold = max(decoding.threshold, float(np.finfo(np.float32).tiny))
        self._merger = RunMerger(tags, decoding)
        self._frame_count = 0
        self._open_runs: dict[int, Event] = {}  # by class: runs that include the last frame

    def push(self, scores: np.ndarray, last: bool = False) -> list[Event]:
        """Consume the next `scores` (frames, classes), and return the events that are complete."""
        if not len(scores) and not last:
            return []
        active = scores >= self._threshold
        if not self._tags:
            active &= np.arange(scores.shape[1]) == scores.argmax(1)[:, None]
        labels, edges = np.nonzero(np.diff(active.T, axis=1, prepend=False, append=False))
        previous_runs, self._open_runs = self._open_runs, {}
        runs = []
        for label, first, stop in zip(
            labels[::2].tolist(), *edges.reshape(-1, 2).T.tolist(), strict=True
        ):
            start, end = (
                (self._frame_count + first) * self._hop,
                (self._frame_count + stop) * self._hop,
            )
            run = Event(start, end, self._classes[label], float(scores[first:stop, label].max()))
            if first == 0 and label in previous_runs:
                run = _merge_events(previous_runs.pop(label), run)
            if stop == len(scores) and not last:
                self._open_runs[label] = run
            else:
                runs.append(run)
        self._frame_count += len(scores)
        ended = sorted([*previous_runs.values(), *runs])
        return self._merger.push(
            ended, np.inf if last else self._frame_count * self._hop, self._open_runs.values()
        )


class RunMerger:
    """Merge runs of one class that are at most `decoding.gap` apart, and drop short events.

    If `tags` is false, a run of another class between them prevents the merge, unless that run is
    shorter than `decoding.shortest`.
    """

    def __init__(self, tags: bool, decoding: Decoding) -> None:
        self._tags = tags
        self._gap, self._min_duration = (
            decoding.gap + TIME_TOLERANCE,
            decoding.shortest - TIME_TOLERANCE,
        )
        self._open_events: dict[str, Event] = {}

    def push(
        self, runs: Sequence[Event], current_time: float, open_runs: Iterable[Event] = ()
    ) -> list[Event]:
        """Consume finished `runs` in time order, and return the events that are complete.

        Args:
            current_time: the earliest start of any future run, in seconds.
            open_runs: the unfinished runs, which may have started before `current_time`.
        """
        ended = []
        for run in runs:
            interrupts = not self._tags and run.end - run.start >= self._min_duration
            for label, event in list(self._open_events.items()):
                exceeds_gap = run.start - event.end > self._gap
                if exceeds_gap if label == run.label else interrupts:
                    ended.append(self._open_events.pop(label))
            self._open_events[run.label] = _merge_events(self._open_events.get(run.label, run), run)
        next_starts = {run.label: run.start for run in open_runs}
        for label, event in list(self._open_events.items()):
            if next_starts.get(label, current_time) - event.end > self._gap:
                ended.append(self._open_events.pop(label))
        return sorted(event for event in ended if event.end - event.start >= self._min_duration)


def _merge_events(first: Event, second: Event) -> Event:
    return Event(first.start, second.end, first.label, max(first.score, second.score))
