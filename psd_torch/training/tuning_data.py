"""The examples of fine-tuning: augmented batches, and the groups held out for validation."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from lightning import LightningDataModule
from torch.utils.data import DataLoader

from psd_torch.audio.augmentation import Augmentation, augment, draw_augmentation
from psd_torch.heads.held_out_loss import Score, predict_held_out, score_predictions
from psd_torch.model.extractor import Extractor
from psd_torch.runtime import ranks
from psd_torch.runtime.integer_math import round_up, select_evenly_spaced
from psd_torch.runtime.workers import USES_FORK, count_workers
from psd_torch.settings.commands import RunSettings
from psd_torch.tasks.base import Example
from psd_torch.training.batches import StepSampler
from psd_torch.training.corpus import Corpus, Indices
from psd_torch.training.reader import FeatureReader
from psd_torch.training.splits import can_hold_out_groups, split_validation

VALIDATION_FRACTION = 0.2
MAX_VALIDATION_EXAMPLES = 2000  # held out from tuning
MAX_SCORED_EXAMPLES = 600  # of those, in each validation; the ridge gets as many others too
MIN_EXAMPLES_PER_CLASS = 5  # in a batch; a class needs other groups to be predicted from
REGION_FACTOR = 3  # an excerpt is drawn by its energy from a region this many times as long
MAX_LOADER_WORKERS = 8


@dataclass
class TuningSet:
    """Labelled examples, divided by group into those to tune on and those to validate on.

    Attributes:
        labels: (examples,) class indices, or (examples, outputs) tags or standardised numbers.
        strata: (examples,): the class, or the rarest tag, by which batches are balanced.
    """

    corpus: Corpus
    examples: Sequence[Example]
    labels: np.ndarray
    strata: Indices
    groups: Indices
    training: Indices
    validation: Indices

    @classmethod
    def from_examples(
        cls, corpus: Corpus, examples: Sequence[Example], is_tuned: np.ndarray, seed: int
    ) -> "TuningSet":
        """Split `examples`. Those that `is_tuned` masks have tuned the encoders before."""
        task, (_, labels) = corpus.task, corpus.task.encode_targets(examples)
        if labels.dtype.kind == "f":
            labels = ((labels - labels.mean()) / (labels.std() or 1)).astype(np.float32)
        names = [example.labels[0] * task.has_classes for example in examples]
        strata = np.unique(names, return_inverse=True)[1]
        groups = corpus.groups[[example.clip for example in examples]]
        if not can_hold_out_groups(strata, groups):
            groups = corpus.duplicate_ids[[example.clip for example in examples]]
        count = min(VALIDATION_FRACTION * len(examples), MAX_VALIDATION_EXAMPLES)
        _, validation = split_validation(groups, count, seed, [[name] for name in names])
        validation = validation[~np.isin(groups[validation], groups[is_tuned])]
        training = np.setdiff1d(np.arange(len(examples)), validation)
        return cls(corpus, examples, labels, strata, groups, training, validation)

    @property
    def scored(self) -> Indices:
        return self.validation[select_evenly_spaced(len(self.validation), MAX_SCORED_EXAMPLES)]

    @torch.no_grad()
    def validate(self, extractor: Extractor) -> Score:
        """Score the middle window of each validation example, by a ridge without its group."""
        others = self.training[np.argsort(self.strata[self.training], kind="stable")]
        others = others[select_evenly_spaced(len(others), MAX_SCORED_EXAMPLES)]
        rows, length = np.r_[self.scored, others], extractor.grid.span * extractor.grid.cell
        windows = []
        for example in (self.examples[row] for row in rows):
            start = max((example.start + example.stop - length) // 2, example.start)
            windows.append(example._replace(start=start, stop=min(start + length, example.stop)))
        reader = FeatureReader(self.corpus, extractor)
        features = torch.stack(reader.read(windows, lambda _, features: features.mean()))
        labels, groups = (torch.from_numpy(column[rows]) for column in (self.labels, self.groups))
        predictions = predict_held_out(
            *(t.to(extractor.device) for t in (features, labels, groups))
        )
        return score_predictions(predictions[: len(self.scored)].cpu(), labels[: len(self.scored)])


class TuningBatches(LightningDataModule):
    """Map each step to a batch of augmented excerpts, of which each rank reads its own part."""

    def __init__(self, data: TuningSet, settings: RunSettings, extractor: Extractor) -> None:
        super().__init__()
        self.data, self.settings, self.grid = data, settings, extractor.grid
        options = settings.training.fine_tune
        self.rank, self.rank_count = ranks.get_rank(), ranks.get_world_size()
        self.batch_size = round_up(min(options.batch_size, len(data.training)), self.rank_count)
        window_length = self.grid.span * self.grid.cell
        self.max_length = min(round(options.seconds * self.grid.analysis_rate), window_length)
        strata = data.strata[data.training]
        self.members = [data.training[strata == stratum] for stratum in np.unique(strata)]
        # On a CPU the model's threads already use every core.
        self.uses_workers = USES_FORK and extractor.device.type != "cpu"

    def __getitem__(self, step: int) -> dict[str, Any]:
        """Return the local "signals" (n, samples) and "lengths", and every rank's labels."""
        rng, data = np.random.default_rng([self.settings.seed, step]), self.data
        class_count = min(len(self.members), max(self.batch_size // MIN_EXAMPLES_PER_CLASS, 2))
        quotas = np.bincount(np.arange(self.batch_size) % class_count)
        classes = rng.permutation(len(self.members))[:class_count]
        rows = np.concatenate(
            [
                np.resize(rng.permutation(self.members[index]), quota)
                for index, quota in zip(classes, quotas.tolist(), strict=True)
            ]
        )
        local_size = self.batch_size // self.rank_count
        positions = range(self.rank * local_size, (self.rank + 1) * local_size)
        excerpts = [self._read_excerpt(rows[position], step, position) for position in positions]
        lengths = np.array(list(map(len, excerpts)))
        signals = np.stack([np.pad(row, (0, lengths.max() - len(row))) for row in excerpts])
        labels, groups = data.labels[rows], data.groups[rows]
        return {"signals": signals, "lengths": lengths, "labels": labels, "groups": groups}

    def _read_excerpt(self, row: int, step: int, position: int) -> np.ndarray:
        example, corpus = self.data.examples[row], self.data.corpus
        seed, ranges = (self.settings.seed, step, position), self.settings.classifier.augmentation
        steps = draw_augmentation(ranges, position, seed) if ranges else Augmentation(seed=seed)
        region_length = REGION_FACTOR * self.max_length
        max_offset = max(example.stop - example.start - region_length, 0)
        start = example.start + int(np.random.default_rng([*seed, 2]).integers(max_offset + 1))
        with corpus.audio.open(corpus.clips[example.clip].path) as entry:
            samples = entry.read(start, min(start + region_length, example.stop))[:, 0]
        return augment(samples, steps, self.max_length, self.grid.analysis_rate)

    def train_dataloader(self) -> DataLoader[dict[str, Any]]:
        epoch_steps, workers = self.settings.trainer.epoch_steps, self.settings.workers
        worker_count = count_workers(workers, epoch_steps, MAX_LOADER_WORKERS) * self.uses_workers
        return DataLoader(
            self,  # type: ignore[arg-type]
            batch_size=None,
            sampler=StepSampler(self, epoch_steps),
            num_workers=worker_count,
            collate_fn=dict,  # arrays go through pipes, where tensors would need /dev/shm
            multiprocessing_context="fork" if worker_count else None,
            generator=torch.Generator(),
        )
