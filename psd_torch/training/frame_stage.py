"""The Lightning stage that trains a frame head, and its batches of scenes."""

from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from psd_torch.frontend.prominence import BANDS
from psd_torch.inference.runner import Job, Result, map_sources
from psd_torch.model.chunking import ChunkResult, ChunkSpec, Computation
from psd_torch.model.extractor import Extractor
from psd_torch.model.frames import FrameHead
from psd_torch.model.time import CHUNK_SECONDS
from psd_torch.runtime import ranks
from psd_torch.runtime.integer_math import ceil_div, round_up
from psd_torch.training.base_module import Batch, StageModule, get_signals
from psd_torch.training.scenes import IGNORE_TARGET, SceneGenerator

EXAMPLE_FRAMES = 256
DROPOUT = 0.3  # of the components of codes, for a whole example
WHITENING_EXAMPLES = 32
HELD_OUT_EXAMPLES = 24


@dataclass
class SceneSampler:
    """Draw examples: frames of a scene, followed in the last axis by their targets.

    Args:
        validation_scenes: the scenes for the held-out loss.
    """

    scenes: SceneGenerator
    validation_scenes: SceneGenerator
    extractor: Extractor
    head: FrameHead
    workers: int | None
    held_out_count = HELD_OUT_EXAMPLES

    @property
    def _examples_per_scene(self) -> int:
        """The number of examples in a scene, enough for most frames to have full context."""
        return ceil_div(3 * self.head.prominence.context, EXAMPLE_FRAMES * self.head.settings.hop)

    @property
    def _scene_length(self) -> int:
        frame_count = self._examples_per_scene * EXAMPLE_FRAMES
        return round_up(frame_count * self.head.settings.hop, self.head.prominence.block)

    def hold_out(self, seed: int) -> tuple["SceneSampler", "SceneSampler"]:
        return self, replace(self, scenes=self.validation_scenes)

    @torch.no_grad()
    def fit_components(self, seed: int) -> None:
        if (features := self.head.features) is None:
            return
        count, length = ceil_div(WHITENING_EXAMPLES, self._examples_per_scene), self._scene_length
        samples = [self.scenes.generate(length, (seed, index)).samples for index in range(count)]
        waveforms = torch.from_numpy(np.stack(samples)).to(self.extractor.device)
        lengths = torch.full((count,), length, device=waveforms.device)
        readout = partial(features.compute_sources, self.extractor)
        features.fit(self.extractor.compute(waveforms, lengths, readout))

    def _compute_frames(self, waveforms: Tensor, lengths: Tensor) -> list[Tensor]:
        extractor, head = self.extractor, self.head
        if head.features:
            (frames,) = extractor.compute(waveforms, lengths, partial(head.read_frames, extractor))
        else:  # the extractor's front ends would go unused
            with extractor.use_full_precision():
                frames = head.prominence(waveforms, lengths)
        return [frames.half()]

    def draw(self, count: int, *seed: int) -> Tensor:
        """Return (1, count, EXAMPLE_FRAMES, dim + outputs), in float16."""
        head, length = self.head.to(self.extractor.device), self._scene_length
        hop, per_scene = head.settings.hop, self._examples_per_scene
        spec = ChunkSpec(hop, 1, max(CHUNK_SECONDS * self.scenes.analysis_rate, length) // hop)
        computation = Computation(self._compute_frames, spec, int, self.extractor.load_kernels)

        def append_targets(chunk: ChunkResult) -> np.ndarray:
            frames = np.concatenate([chunk.outputs[0].numpy(), chunk.metadata.payload], 1)
            return frames[: per_scene * EXAMPLE_FRAMES].reshape(per_scene, EXAMPLE_FRAMES, -1)

        def store_result(result: Result) -> None:
            pool.numpy()[:, result.source_index] = result.value  # so that a batch has many scenes

        seeds = [(*seed, index) for index in range(ceil_div(count, per_scene))]
        shape = per_scene, len(seeds), EXAMPLE_FRAMES, head.dim + len(head.is_event)
        pool = torch.empty(shape, dtype=torch.half)
        read = partial(self.scenes.read, length, head.settings)
        job = Job("", read, computation, lambda _: append_targets)
        with (
            ranks.disable_collectives()
        ):  # every rank builds the whole pool and trains on a slice of it
            map_sources(seeds, job, self.extractor.device, self.workers, on_result=store_result)
        return pool.flatten(0, 1)[None, :count].to(self.extractor.device)


class FrameModule(StageModule):
    """Minimize the cross-entropy over the frames whose targets are known.

    A batch is (batch, 1, frames, dim + outputs), as `SceneSampler` draws it.
    """

    weight_decay = 0.05

    def __init__(self, head: FrameHead, learning_rate: float, name: str) -> None:
        super().__init__(name, learning_rate, None)
        self.head, self.uses_cuda_graph = head, True

    @property
    def trained(self) -> nn.Module:
        return self.head.network

    def unpack_batch(self, batch: Batch) -> list[Tensor]:
        examples, dim = get_signals(batch)[:, 0], self.head.dim - BANDS
        if not self.training:
            return [examples]
        # The dropout depends on the step alone, so resuming is reproducible.
        rng = np.random.default_rng([len(self.name), self.global_step, self.global_rank])
        gains = np.ones((len(examples), 1, examples.shape[2]), np.float32)
        gains[..., :dim] = (rng.random((len(examples), 1, dim)) > DROPOUT) / (1 - DROPOUT)
        return [examples * torch.from_numpy(gains).to(examples.device, non_blocking=True)]

    def compute_loss(self, *inputs: Tensor) -> tuple[Tensor, Tensor]:
        frames, targets = inputs[0].tensor_split([self.head.dim], 2)
        logits, known_mask = self.head.compute_log_odds(frames), targets != IGNORE_TARGET
        if self.head.tags:
            losses = functional.binary_cross_entropy_with_logits(
                logits, targets.relu(), reduction="none"
            )
            return (losses * known_mask).sum(2).mean(), logits.detach()
        # The negative log of the total probability of the classes that the targets allow.
        padded_logits = functional.pad(logits, (0, 1))
        allowed = torch.cat([targets != 0, targets.amax(2, keepdim=True) < 1], 2)
        losses = padded_logits.logsumexp(2) - padded_logits.masked_fill(~allowed, -1e4).logsumexp(2)
        return losses.mean(), logits.detach()
