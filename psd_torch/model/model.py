"""The model: an extractor and, if it was trained with labels, a task and its heads."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Literal, Self

import torch
from numpy.typing import ArrayLike
from torch import Tensor, nn

from psd_torch.audio.sources import read_source
from psd_torch.audio.waveforms import as_batch, repair_batch
from psd_torch.heads.base import Head
from psd_torch.model.attribution import Attribution, attribute_signal, compute_cell_gradients
from psd_torch.model.chunking import compute_signal
from psd_torch.model.embedding import Embedding, build_embedding
from psd_torch.model.extractor import Extractor
from psd_torch.model.features import Features
from psd_torch.model.frames import FrameHead
from psd_torch.model.silence import NO_SOUND_MESSAGE
from psd_torch.model.stream import Stream
from psd_torch.model.windows import ClipCollector
from psd_torch.runtime.checks import InputError, require
from psd_torch.runtime.dispatch import set_kernels_enabled
from psd_torch.settings.detection import check_threshold
from psd_torch.settings.model import ModelSettings
from psd_torch.tasks.base import Label, Prediction, Task
from psd_torch.tasks.registry import get_default_task

type Threshold = float | Literal["auto"] | None


class Model(nn.Module):
    """Waveforms -> `extractor` -> features -> `head` -> scores -> `task` -> a label.

    Args:
        settings: the settings that the submodules were built from.
        extractor: gives `dim` features for each window of audio at `sample_rate`.
        head: scores those features. Without one, the model gives features only.
        classes: the names of the head's outputs.
        guard: the open-set head, a ridge head used if `head` cannot reject unknown sounds.
        background: the class that is no event, if there is one.
        embedding: reduces the features for `embed`. The default is a fixed random projection.
        task: turns scores into labels. The default depends on the head.

    Attributes:
        frame_head: scores frames for detection. Without one, `Detector` uses an untrained frame
            head, or slides the `head`.

    Example:
        >>> model = psd_torch.load("general")
        >>> model.embed(torch.randn(44100), 44100).shape
        torch.Size([256])
    """

    def __init__(
        self,
        settings: ModelSettings,
        extractor: Extractor,
        head: Head | None = None,
        classes: Sequence[str] = (),
        guard: Head | None = None,
        background: str | None = None,
        embedding: Embedding | None = None,
        task: Task | None = None,
    ) -> None:
        super().__init__()
        self.settings, self.classes = settings, list(classes)
        self.extractor, self.head, self.guard = extractor, head, guard
        self.background = background
        self.frame_head: FrameHead | None = None
        self.task = task or get_default_task(settings.classifier.kind, bool(head and head.tags))
        embedding = embedding or build_embedding(extractor.pooled_dim, extractor.network_dim)
        self.embedding = embedding.to(extractor.device)
        self.dim, self.sample_rate = extractor.dim, extractor.grid.sample_rate
        self.hop_seconds = extractor.grid.cell_seconds  # from the start of one window to the next

    @property
    def device(self) -> torch.device:
        return self.extractor.device

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Ignore casts to 16 bits, which cannot represent audio power or the sums of codes."""

        def convert(tensor: Tensor) -> Tensor:
            result = fn(tensor)
            is_16_bit = result.dtype in (torch.float16, torch.bfloat16)
            return tensor.to(result.device) if is_16_bit else result

        return super()._apply(convert, recurse)

    def forward(self, waveforms: Tensor) -> Tensor:
        """Compute the features of a batch. This supports autograd and `torch.export`.

        Args:
            waveforms: (batch, samples), mono, at `sample_rate`.

        Returns:
            (batch, windows, dim).
        """
        return self._extract_batch(waveforms).values

    def _extract_batch(self, waveforms: Tensor) -> Features:
        return self.extractor(repair_batch(as_batch(waveforms), self.sample_rate))

    def compute_logits(self, waveforms: Tensor) -> Tensor:
        """Compute the head's logits for a batch. This supports autograd.

        Gradients reach the waveforms, the extractor's parameters, and those tensors of the head
        that require them.

        Args:
            waveforms: (batch, samples), mono, at `sample_rate`.

        Returns:
            (batch, classes), as `cross_entropy` takes them, or for tags
            `binary_cross_entropy_with_logits`. Under regression, the one column is the number.
        """
        head, features = self.require_head(), self._extract_batch(waveforms)
        weights = self.task.weigh_windows(features.compute_weights())
        with self.extractor.use_full_precision():
            inputs = self.task.prepare_inputs(features.values, self.embedding)
            return head.compute_logits(inputs, weights.to(inputs))

    def compute_outputs(self, waveforms: Tensor) -> dict[str, Tensor]:
        """Compute all of the model's outputs in one pass. This is what `psd-export` writes.

        Args:
            waveforms: (batch, samples), mono, at `sample_rate`. They are not repaired.

        Returns:
            `features` (batch, windows, dim) and `embedding` (batch, size); with a head, `scores`
            (batch, classes); and with a frame head, `frame_scores` (batch, frames, classes), which
            has one column if that head reads no codes.
        """
        extractor, frame_head = self.extractor, self.frame_head
        readout = partial(frame_head.read_scores, extractor) if frame_head else None
        features, frame_scores = extractor.compute_batch(waveforms, None, readout, bool(readout))
        outputs = self.summarize_windows(features)
        if frame_head:
            scores = frame_scores[0].flatten(1, 2)
            starts = torch.arange(scores.shape[1], device=self.device) * frame_head.settings.hop
            valid_indices = (starts < waveforms.shape[1]).nonzero()[:, 0]
            outputs["frame_scores"] = scores.index_select(1, valid_indices)
        return outputs

    def summarize_windows(self, features: Features) -> dict[str, Tensor]:
        """Return the clip-level outputs of `compute_outputs`, from the windows of a batch."""
        with self.extractor.use_full_precision():
            outputs = {"features": features.values, "embedding": self.embedding(features.mean())}
        if self.head:
            labels, scores = self.score_clips(features.values, features.compute_weights())
            # The vote may differ from the argmax of the mean scores, so cap the other classes.
            is_label = labels[:, None] == torch.arange(scores.shape[1], device=self.device)
            ceiling = (1 - 1e-5) * scores.gather(1, labels[:, None])
            outputs["scores"] = scores.where(is_label, scores.minimum(ceiling)).float()
        return outputs

    def extract(self, waveform: Tensor | ArrayLike, sample_rate: int) -> Features:
        """Compute one clip's features and window times. Long audio is processed in chunks.

        Args:
            waveform: (samples,) or (channels, samples).
            sample_rate: the sample rate of `waveform`, in Hz.

        Returns:
            The `values` (windows, dim), and each window's `start`, `end` and seconds of `sound`.
        """
        extractor = self.extractor
        blocks = read_source(waveform, self.sample_rate, extractor.band, sample_rate)
        chunks = compute_signal(extractor.build_computation(), blocks, self.device)
        with set_kernels_enabled(extractor.use_kernels):
            *_, features = map(ClipCollector(extractor.create_windower()), chunks)
        assert features is not None
        return features

    def features(self, waveform: Tensor | ArrayLike, sample_rate: int) -> Tensor:
        """Compute only the `values` of `extract`: (windows, dim)."""
        return self.extract(waveform, sample_rate).values

    def embed(self, waveform: Tensor | ArrayLike, sample_rate: int) -> Tensor:
        """Return the embedding of one clip, computed from the mean of its active windows.

        Args:
            waveform: (samples,) or (channels, samples).
            sample_rate: the sample rate of `waveform`, in Hz.

        Returns:
            (size,), of unit length, so that a dot product is a similarity from −1 to 1. A clip
            with no sound gives zeros, so its similarity to every clip is 0.
        """
        with self.extractor.use_full_precision():
            return self.embedding(self.extract(waveform, sample_rate).mean())

    def require_head(self) -> Head:
        if self.head is None:
            raise InputError(
                "this model was trained without labels, so it has no classes. Train a head with "
                "psd-train model=THIS data.root=DIRECTORY, or search by example with psd-search"
            )
        return self.head

    @property
    def threshold(self) -> float:
        """The minimum open-set score of a known sound, selected on held-out clips.

        A model of format 1 stores none, and gets one from its number of classes.
        """
        return (self.guard or self.require_head()).get_threshold()

    def judge(self, features: Features | Tensor, threshold: Threshold = None) -> Prediction:
        """Predict the label of one clip.

        Args:
            features: from `extract`, with windows weighted by their active duration; or
                (windows, dim) from `features` or `psd-extract`, with equal weights for all active
                windows.
            threshold: the minimum score that gets a label, or "auto" for the model's. The scores
                are then low for a sound unlike every class. With None, every sound gets a label.
                Under novelty it is the score above which a sound is unusual, by default ½.

        Returns:
            The label, its score, and the scores of all classes.
        """
        if isinstance(features, Features):
            features = features.silence_stationary_below(self.extractor.min_stationary_loudness)
            values, weights = features.values, features.compute_weights()
        else:
            values = torch.as_tensor(features, dtype=torch.float32)
            weights = values.any(-1).float()
        require(
            values.ndim == 2 and len(values) and values.shape[1] == self.dim,
            f"features must have shape (windows, {self.dim}), not {tuple(values.shape)}",
        )
        return self._predict_clips(values[None], weights[None], threshold)[0]

    def classify(self, features: Features | Tensor) -> tuple[Label, float]:
        """Return the label and the score from `judge`."""
        return self.judge(features)[:2]

    def judge_windows(self, features: Features, threshold: Threshold = None) -> list[Prediction]:
        """Predict a label for each window of one clip separately. `threshold` is as in `judge`."""
        return self._predict_clips(features.values[:, None], features.sound[:, None], threshold)

    def score_clips(
        self, values: Tensor, weights: Tensor, open_set: bool = False
    ) -> tuple[Tensor, Tensor]:
        """Score the windows, and aggregate them per clip. All predictions use this method.

        Args:
            values: (clips, windows, dim).
            weights: (clips, windows), each window's weight, from its active duration.
            open_set: whether the open-set head, if any, scores the labels that `head` predicted.

        Returns:
            The class indices (clips,), and the scores (clips, classes), which are 0 with no sound.
        """
        head, values = self.require_head(), values.detach().to(self.embedding.mean)
        weights = self.task.weigh_windows(weights.to(values))
        with self.extractor.use_full_precision():
            inputs = self.task.prepare_inputs(values, self.embedding)
            labels, scores = head.score_clips(inputs, weights)
            if open_set and self.guard is not None:
                is_predicted = torch.arange(head.classes, device=self.device) == labels[:, None]
                is_predicted |= (scores > 0.5) & self.task.multi_label
                scores = self.guard.score_clips(inputs, weights)[1] * is_predicted
        return labels, scores

    def _predict_clips(
        self, values: Tensor, weights: Tensor, threshold: Threshold
    ) -> list[Prediction]:
        min_score = self.threshold if threshold == "auto" else threshold
        check_threshold(min_score)
        self.task.check_threshold(min_score)
        labels, scores = self.score_clips(values, weights, open_set=min_score is not None)
        has_weight = (self.task.weigh_windows(weights) > 0).any(1)
        predictions = []
        for class_index, clip_scores, is_active in zip(
            *(tensor.tolist() for tensor in (labels, scores, has_weight)), strict=True
        ):
            label, score = (
                self.task.decide(self.classes, class_index, clip_scores, min_score)
                if is_active
                else ("", 0.0)
            )
            predictions.append(Prediction(label, score, clip_scores))
        return predictions

    @property
    def has_attribution(self) -> bool:
        """Whether `compute_attribution` applies: there is a head, and it reads the features."""
        return self.head is not None and not self.task.reads_embeddings

    @torch.inference_mode(False)
    def compute_attribution(
        self, waveform: Tensor | ArrayLike, sample_rate: int, label: str | None = None
    ) -> Attribution:
        """Map the evidence for a class onto time and frequency. Long audio is processed in chunks.

        Args:
            waveform: (samples,) or (channels, samples).
            sample_rate: the sample rate of `waveform`, in Hz.
            label: one of `classes`. The default is the best one, or under regression the number.

        Returns:
            The `values` (frequencies, times), with the `frequencies` in Hz and the `times` in
            seconds. A branch without frequencies adds the same value to each of them.
        """
        head, extractor = self.require_head(), self.extractor
        require(
            self.has_attribution,
            f"the task {self.task.name} has no attribution: its head scores embeddings, not "
            "features. To see when a sound scores high, use psd-predict timeline=true",
        )
        require(
            label is None or label in self.classes,
            f"label must be one of {', '.join(self.classes[:10])}"
            f"{', ...' * (len(self.classes) > 10)}, not {label!r}",
        )
        read_blocks = partial(read_source, waveform, self.sample_rate, extractor.band, sample_rate)
        with torch.no_grad(), extractor.use_full_precision():
            chunks = list(compute_signal(extractor.build_computation(), read_blocks(), self.device))
            *_, features = map(ClipCollector(extractor.create_windower()), chunks)
            assert features is not None
            weights = self.task.weigh_windows(features.compute_weights())
            require(weights.any(), f"cannot attribute the waveform: {NO_SOUND_MESSAGE}")
            class_index = (
                int(self.score_clips(features.values[None], weights[None])[0])
                if label is None
                else self.classes.index(label)
            )
            cells, sample_count = torch.cat([chunk.outputs[0] for chunk in chunks]), chunks[-1].end
            gradients = compute_cell_gradients(
                extractor, head, class_index, cells, sample_count, weights / weights.sum()
            )
            return attribute_signal(extractor, read_blocks(), gradients, sample_count)

    def stream(self, sample_rate: int) -> Stream:
        """Start a `Stream`, which takes blocks of samples at `sample_rate` as they arrive."""
        return Stream(self.extractor, sample_rate, self.judge_windows if self.head else None)
