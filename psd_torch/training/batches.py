"""Build the batches of a training stage.

A batch depends only on the seed and the step, so a resumed run reproduces an uninterrupted one,
and each rank takes a slice of the same batch.
"""

import math
from collections.abc import Callable, Iterator
from typing import Any, Protocol

import torch
from lightning import LightningDataModule
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from psd_torch.runtime import ranks
from psd_torch.settings.training import Schedule

type Pool = dict[str, Tensor]  # "signals" (bands, n, ...) and, for the encoder, their "codes"
type StepBatch = dict[str, Any]  # the same as (n, bands, ...), and the "weight" of the loss


class Source(Protocol):
    """The interface of a sampler of training examples."""

    @property
    def held_out_count(self) -> int: ...

    def draw(self, count: int, *seed: int) -> Tensor:
        """Return `count` random examples, stacked along axis 1."""

    def hold_out(self, seed: int) -> tuple["Source", "Source"]:
        """Return a training source, and a validation source for the held-out loss."""


class Batches(Dataset[StepBatch]):
    """A dataset that maps each step to this rank's part of a batch, from an on-device pool.

    Args:
        seed: the integers that seed all sampling.
        solve: gives the codes that are stored beside a pool's signals.
    """

    def __init__(
        self,
        sampler: Source,
        schedule: Schedule,
        seed: tuple[int, ...],
        solve: Callable[[Tensor], Tensor] | None,
    ) -> None:
        self.sampler = sampler
        self.schedule = schedule
        self.seed = seed
        self.solve = solve
        required_batch_count = math.ceil(schedule.steps / schedule.passes)
        self._batches_per_pool = max(
            min(schedule.pool // schedule.batch_size, required_batch_count), 1
        )
        self._pool: Pool = {}
        self._pool_index = -1

    def __len__(self) -> int:
        return self.schedule.steps

    def __getitem__(self, step: int) -> StepBatch:
        rank, rank_count = ranks.get_rank(), ranks.get_world_size()
        batch = self.get_batch(step, slice(rank, None, rank_count))
        if rank_count == 1:
            return batch
        # DDP averages over the ranks, whose parts may differ in size by one.
        return batch | {"weight": len(batch["signals"]) * rank_count / self.schedule.batch_size}

    def get_batch(self, step: int, rows: slice = slice(None)) -> StepBatch:
        batch_size = self.schedule.batch_size
        pool_index = step // (self._batches_per_pool * self.schedule.passes)
        if pool_index != self._pool_index:
            self.release_pool()  # free the memory before allocating the next pool
            count = self._batches_per_pool * batch_size
            self._pool = self.build_pool(self.sampler.draw(count, *self.seed, pool_index))
            self._pool_index = pool_index
        start = step % self._batches_per_pool * batch_size
        return _to_batch(
            {
                name: pool[:, start : start + batch_size][:, rows]
                for name, pool in self._pool.items()
            }
        )

    def build_pool(self, signals: Tensor) -> Pool:
        return {"signals": signals} | ({"codes": self.solve(signals)} if self.solve else {})

    def release_pool(self) -> None:
        self._pool, self._pool_index = {}, -1


def _to_batch(pool: Pool) -> StepBatch:
    """Put the batch axis first. The memory stays band-major, which is how modules compute."""
    return {name: values.float().contiguous().transpose(0, 1) for name, values in pool.items()}


class StepSampler:
    """Yield the step indices of one epoch, starting at the trainer's global step."""

    def __init__(self, data: LightningDataModule, step_count: int) -> None:
        self.data, self.step_count = data, step_count

    def __len__(self) -> int:
        return self.step_count

    def __iter__(self) -> Iterator[int]:
        assert self.data.trainer is not None
        start = self.data.trainer.global_step
        yield from range(start, start + self.step_count)


class StageData(LightningDataModule):
    """Provide training batches from most clips, and one validation batch from the rest.

    Args:
        seed_offset: gives each stage an independent random stream.
        solve: as for `Batches`.
    """

    def __init__(
        self,
        sampler: Source,
        schedule: Schedule,
        seed: int,
        seed_offset: int,
        epoch_steps: int,
        solve: Callable[[Tensor], Tensor] | None = None,
    ) -> None:
        super().__init__()
        training_sampler, self._held_out_sampler = sampler.hold_out(seed)
        self.batches = Batches(training_sampler, schedule, (seed, seed_offset), solve)
        self._seed, self._epoch_steps = seed, epoch_steps

    def train_dataloader(self) -> DataLoader[StepBatch]:
        return create_loader(self.batches, StepSampler(self, self._epoch_steps))

    def val_dataloader(self) -> DataLoader[StepBatch]:
        sampler = self._held_out_sampler
        signals = sampler.draw(sampler.held_out_count, self._seed).float()
        return create_loader([_to_batch(self.batches.build_pool(signals))])

    def teardown(self, stage: str) -> None:
        self.batches.release_pool()


def create_loader(batches: Any, sampler: Any = None) -> DataLoader[StepBatch]:
    """Return a loader of whole `batches`, which leaves the global random state unchanged."""
    return DataLoader(batches, batch_size=None, sampler=sampler, generator=torch.Generator())
