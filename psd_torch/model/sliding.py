"""Frame scores from a sliding clip head, for labels that overlap or have no gaps between them."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from psd_torch.model.extractor import Activations, Extractor
from psd_torch.model.frames import compute_moving_mean
from psd_torch.model.live import LiveExtractor
from psd_torch.model.model import Model
from psd_torch.model.stage_cache import CachedStage, Segment
from psd_torch.settings.detection import Decoding

WINDOW_SECONDS = 0.5  # unless the task or `window.dwell` sets another length
GAP_SECONDS = 0.5
NO_LABEL_SCORE = 0.2  # the threshold for a chord; with a ridge head, noise scores about half of it
DWELL_FRACTION = 0.15  # the radius of the label smoothing, as a fraction of `window.dwell`


class SlidingScorer:
    """Score each cell of `extractor` by the windows around it.

    Attributes:
        context: the samples to each side that a score needs beyond those of a cell.
        decoding: the default for these scores.
    """

    def __init__(self, model: Model, extractor: Extractor) -> None:
        self._model, self._extractor = model, extractor
        grid, dwell = extractor.grid, model.settings.window.dwell
        seconds = model.task.get_sliding_seconds(model.require_head())
        self._follows_labels = dwell is not None and seconds is None
        if dwell is not None and self._follows_labels:
            self._span = grid.span
            self._smoothing = round(DWELL_FRACTION * dwell * grid.analysis_rate / grid.cell)
            self.decoding = Decoding(NO_LABEL_SCORE, 0.0, 0.0)
        else:
            seconds = seconds or WINDOW_SECONDS / grid.time_expansion
            self._span = max(min(round(seconds / grid.cell_seconds), grid.span), 1)
            self._smoothing = 0
            self.decoding = Decoding(model.threshold, GAP_SECONDS / grid.time_expansion, 0.0)
        self.context = (self._span - 1 + self._smoothing) * grid.cell

    @staticmethod
    def is_required(model: Model) -> bool:
        """Return false only if `model` detects separate events of one class each."""
        task = model.task
        return not task.has_classes or task.multi_label or model.settings.window.dwell is not None

    def read_scores(self, activations: Activations) -> list[Tensor]:
        """Return the scores (batch, cells, 1, classes)."""
        cells = self._extractor.sum_cells(activations)
        padded = functional.pad(cells, (0, 0, self._span - 1, self._span - 1))
        return [self._score_cells(self._score_windows(padded), cells)[:, :, None]]

    def add_stages(self, live: LiveExtractor) -> Callable[[int, int], list[Tensor]]:
        """Return a function from (start, stop) to that segment of the result of `read_scores`."""
        cell = self._extractor.grid.cell
        overlap, cells = (self._span - 1) * cell, live.add_readout(self._extractor.read_cells)
        read_history, read_cells = (
            cells.create_reader(),
            cells.create_reader(self._smoothing * cell),
        )

        def score_windows(start: int, stop: int) -> Segment:
            """Score the window that ends with each cell."""
            history = read_history(start - overlap, stop).select(start - overlap, stop)
            return Segment([self._score_windows(history.tensors[0])], start, stop)

        read_windows = CachedStage(score_windows, live.audio, cell, cells.lookahead).create_reader()

        def read_scores(start: int, stop: int) -> list[Tensor]:
            segment = read_cells(start, stop)
            (window_scores,) = read_windows(segment.start, segment.stop + overlap).tensors
            scores = self._score_cells(window_scores, segment.tensors[0])[:, :, None]
            return segment._replace(tensors=[scores]).select(start, stop).tensors

        return read_scores

    def _score_windows(self, cells: Tensor) -> Tensor:
        """Map cells (batch, cells, columns) to the scores (batch, windows, classes) of each run."""
        model, length = self._model, cells.shape[1] * self._extractor.grid.cell
        lengths = torch.full(cells.shape[:1], length, device=cells.device)
        windows = self._extractor.create_windower(self._span).finish(cells, length, lengths)
        values, weights = windows.values.flatten(0, 1)[:, None], windows.sound.flatten()[:, None]
        _, scores = model.score_clips(values, weights, open_set=not self._follows_labels)
        is_event = [name != model.background for name in model.classes]
        return scores.unflatten(0, windows.sound.shape) * torch.tensor(
            is_event, device=cells.device
        )

    def _score_cells(self, window_scores: Tensor, cells: Tensor) -> Tensor:
        """Map the scores of all windows that overlap `cells` to (batch, cells, classes)."""
        if self._follows_labels:
            centred = window_scores.narrow(1, (self._span - 1) // 2, cells.shape[1])
            return self._score_by_mean(centred, (cells[..., :1] > 0).to(cells))
        # A window scores as soon as it overlaps a sound, and the minimum removes that spread.
        return window_scores.unfold(1, self._span, 1).amin(-1)

    def _score_by_mean(self, scores: Tensor, active: Tensor) -> Tensor:
        """Rank the labels of each `active` cell by their geometric mean over the windows around it.

        The top label gets the mean of the windows' maximum scores, which does not drop at the
        transition between two labels.
        """
        active_fraction = compute_moving_mean(active, self._smoothing).clamp_min(1e-6)

        def average_active(values: Tensor) -> Tensor:
            return compute_moving_mean(values * active, self._smoothing) / active_fraction

        log_scores = average_active((scores + 1e-4).log())
        relative = (log_scores - log_scores.amax(2, keepdim=True)).exp()
        return relative * average_active(scores.amax(2, keepdim=True)) * active
