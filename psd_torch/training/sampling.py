"""Sample a branch's training examples from the cache."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from psd_torch.frontend.whitening import Whitening
from psd_torch.model.branch import Branch, SecondLayer
from psd_torch.model.extractor import Extractor
from psd_torch.runtime import ranks
from psd_torch.runtime.integer_math import ceil_div
from psd_torch.sparse.coder import SparseCoder
from psd_torch.training.corpus import Corpus, Indices
from psd_torch.training.splits import split_validation

MAX_CLIPS = 4096  # read for one pool
HELD_OUT_FRACTION = 0.05
MAX_HELD_OUT_CLIPS = 256
HELD_OUT_FRAMES = 1024
WHITENING_EXAMPLES = 16384
USAGE_EXAMPLES = 4096
RUN_LENGTH = 32  # consecutive second-layer examples, which reuse the same first-layer codes
VALUES_PER_BATCH = 2**20


class _Excerpts(NamedTuple):
    indices: Tensor  # (n,): positions in the output
    frames: Tensor  # (n, bins, length)
    mask: Tensor  # (n, length): false in silence


@dataclass
class Sampler:
    """Draw training examples for `branch` from the active frames of `clips`."""

    corpus: Corpus
    clips: Indices
    branch: Branch

    def draw(self, count: int, *seed: int) -> Tensor:
        """Return float16 (dictionaries, count, dim), or (dictionaries, count, excerpt, dim)."""
        return self._draw(count, seed, whiten=True)

    def draw_spectrogram(self, length: int) -> Tensor:
        """Return the same excerpt (1, bins, length) of the branch's front end on every call."""
        return next(self._draw_excerpts(1, length, np.random.default_rng(0))).frames

    def fit_whitening(self, seed: int) -> None:
        """Fit the branch's whitening. For a second layer, first fit that of its pooled codes."""
        branch = self.branch
        count = max(WHITENING_EXAMPLES // branch.coder.excerpt, 64)
        if isinstance(branch, SecondLayer):

            def draw_pooled_codes() -> Tensor:
                runs = self._draw_excerpts(
                    count // RUN_LENGTH, RUN_LENGTH * branch.frame, np.random.default_rng(seed)
                )
                return torch.cat(
                    [branch.pooled.pool(*_encode_with_source(branch, run)) for run in runs], 1
                )

            _fit_on_rank_zero(branch.pooled.whitening, draw_pooled_codes)
        if branch.whitening is not None:
            _fit_on_rank_zero(branch.whitening, lambda: self._draw(count, (seed,), whiten=False))

    @torch.no_grad()
    def compute_code_metrics(self, seed: int) -> dict[str, float]:
        """Set the branch's `usage`, and return the reconstruction error and non-zero count."""
        coder = self.branch.coder
        signals = self.draw(max(USAGE_EXAMPLES // coder.excerpt, 8), seed).float()
        signals = signals.reshape(*signals.shape[:2], coder.excerpt, -1)
        codes = coder(signals)
        nonzero_mask = (codes != 0).flatten(1, 2).float()
        self.branch.usage.copy_(nonzero_mask.mean(1).flatten())
        error = (signals - coder.reconstruct(codes)[:, :, : coder.excerpt]).square().sum()
        assert isinstance(coder, SparseCoder)
        chosen = {"sparsity": coder.settings.sparsity} if coder.settings.target_l0 else {}
        return chosen | {
            "reconstruction_error": float(error / signals.square().sum().clamp_min(1e-12)),
            "non_zeros": float(nonzero_mask.sum(-1).mean()),
        }

    @property
    def held_out_count(self) -> int:
        return max(HELD_OUT_FRAMES // self.branch.coder.excerpt, 8)

    def hold_out(self, seed: int) -> tuple["Sampler", "Sampler"]:
        """Return training and validation samplers. A very small corpus uses all clips for both."""
        count = min(int(len(self.clips) * HELD_OUT_FRACTION), MAX_HELD_OUT_CLIPS)
        training, validation = (self.clips[k] for k in split_validation(self.clips, count, seed))
        return replace(self, clips=training), replace(self, clips=validation if count else training)

    @torch.no_grad()
    def _draw(self, count: int, seed: tuple[int, ...], whiten: bool) -> Tensor:
        branch, rng = self.branch, np.random.default_rng(seed)
        excerpt_length = branch.coder.excerpt
        run_length = RUN_LENGTH if isinstance(branch, SecondLayer) else 1
        # Every band of an excerpt is an example for a shared dictionary.
        shared_band_count = branch.bands.count if branch.settings.bands.shared else 1
        run_count, examples = ceil_div(count, run_length * shared_band_count), None
        length = branch.bands.get_input_length(excerpt_length + run_length - 1) * branch.frame
        for excerpts in self._draw_excerpts(run_count, length, rng):
            frames = excerpts.frames
            if isinstance(branch, SecondLayer):
                frames = branch.pooled(*_encode_with_source(branch, excerpts))
            signals = branch.bands.extract_patches(frames)
            if whiten and branch.whitening is not None:
                signals = branch.group_by_band(
                    branch.whitening(branch.group_by_dictionary(signals))
                )
            # (bands, run_count, run_length, excerpt_length, dim)
            signals = signals.half().unfold(2, excerpt_length, 1).mT
            if examples is None:
                examples = signals.new_empty(len(signals), run_count, *signals.shape[2:])
            examples[:, excerpts.indices] = signals
        assert examples is not None
        examples = branch.group_by_dictionary(examples.transpose(1, 2).flatten(1, 2))
        if shared_band_count > 1:
            examples = examples[:, torch.from_numpy(rng.permutation(examples.shape[1]))]
        return examples[:, :count].squeeze(2)

    def _draw_excerpts(
        self, count: int, length: int, rng: np.random.Generator
    ) -> Iterator[_Excerpts]:
        """Yield `count` excerpts of `length` frames, in batches.

        A clip's weight is its active length, capped at the median so that no long clip dominates.
        """
        corpus, branch = self.corpus, self.branch
        clips = rng.permutation(self.clips)[:MAX_CLIPS]
        weights = np.minimum(
            corpus.active_hop_counts[clips], np.median(corpus.active_hop_counts[clips])
        )
        counts = rng.multinomial(count, weights / weights.sum())
        order, start, stop = rng.permutation(count), 0, 0
        device, pending = branch.usage.device, []
        for clip, excerpt_count in zip(clips[counts > 0], counts[counts > 0], strict=True):
            with corpus.store.open(corpus.clips[clip].path) as entry:
                rows = entry.open_memmap()
                pending.append(
                    corpus.layout.draw_excerpts(
                        rows, branch.frontend_index, excerpt_count, length, rng
                    )
                )
            stop += excerpt_count
            if (stop - start) * length * branch.frontend.bins >= VALUES_PER_BATCH or stop == count:
                arrays = order[start:stop], *map(np.concatenate, zip(*pending, strict=True))
                indices, frames, mask = (torch.from_numpy(array).to(device) for array in arrays)
                yield _Excerpts(indices, frames.float().mT, mask)
                start, pending = stop, []


def compute_code_metrics(
    extractor: Extractor, corpus: Corpus, clips: Indices, seed: int
) -> dict[str, float]:
    """Set the atom `usage` of each sparse branch, and return the first such branch's metrics."""
    metrics = [
        Sampler(corpus, clips, branch).compute_code_metrics(seed)
        for branch in extractor.branch_list
        if isinstance(branch.coder, SparseCoder)
    ]
    return metrics[0] if metrics else {}


@torch.no_grad()
def _encode_with_source(branch: SecondLayer, excerpts: _Excerpts) -> tuple[Tensor, Tensor]:
    """Encode excerpts with a second layer's source branch, and return the codes and their mask."""
    return branch.source(excerpts.frames), branch.source.compute_step_mask(excerpts.mask)


def _fit_on_rank_zero(whitening: Whitening, draw: Callable[[], Tensor]) -> None:
    ranks.fit_on_rank_zero(whitening, lambda: whitening.fit(draw()))
