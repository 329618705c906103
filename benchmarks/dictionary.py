"""Benchmark of dictionary learning against SPAMS and scikit-learn: time to the same objective.

Each point on the curves of psd_torch and SPAMS is a complete run of that length. All learners get
the same frames in memory.
"""

import itertools
import math
import time
import warnings
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
import torch
from torch import Tensor

from benchmarks.convergence import collect_curve, compare_convergence, generate_doubling_counts
from benchmarks.measure import CORE_COUNT, Row, is_installed, time_once
from benchmarks.workbench import Workbench
from psd_torch import sparse_encode
from psd_torch.sparse.lasso import compute_lasso_objective

SPARSITY = 0.3
CASES = [(24, 128, 1.0), (96, 512, 3.0)]  # dim, atoms, a peer's time budget in seconds

Points = Iterator[tuple[float, float]]
Score = Callable[[Tensor | np.ndarray], float]


def _learn_spams(frames: np.ndarray, atom_count: int, batch_size: int, score: Score) -> Points:
    import spams

    options = {
        "K": atom_count,
        "lambda1": SPARSITY,
        "batchsize": batch_size,
        "numThreads": CORE_COUNT,
    }
    for steps in generate_doubling_counts(2048 // batch_size):
        training_frames = frames[
            : steps * batch_size
        ].T  # SPAMS copies and shuffles its whole input
        start = time.perf_counter()
        learned = spams.trainDL(training_frames, iter=steps, verbose=False, **options)
        yield time.perf_counter() - start, score(learned.T)


def _learn_sklearn(frames: np.ndarray, atom_count: int, score: Score) -> Points:
    from sklearn.decomposition import MiniBatchDictionaryLearning

    learner = MiniBatchDictionaryLearning(
        atom_count, alpha=SPARSITY, fit_algorithm="cd", transform_max_iter=30
    )
    batches, elapsed = itertools.cycle(np.array_split(frames, math.ceil(len(frames) / 256))), 0.0
    for steps in generate_doubling_counts(2):
        with warnings.catch_warnings(action="ignore"):
            for batch in itertools.islice(batches, steps):
                elapsed += time_once(partial(learner.partial_fit, batch))
        # scikit-learn uses one thread at this batch size, so assume ideal parallel scaling.
        yield elapsed / CORE_COUNT, score(learner.components_)


def _learn_psd_torch(
    bench: Workbench, overrides: tuple[str, ...], frames: Tensor, score: Score
) -> Points:
    for steps in generate_doubling_counts(4):
        run = bench.create_run(*overrides, "coder.codes=exact", f"trainer.max_steps={steps}")
        yield time_once(partial(run.learn_dictionary, frames)), score(run.coder.dictionary.atoms[0])


def _compute_objective(frames: Tensor, atoms: Tensor | np.ndarray) -> float:
    atoms = torch.as_tensor(atoms).detach().float().cpu()
    codes = sparse_encode(frames, atoms, SPARSITY)
    return float(compute_lasso_objective(frames, atoms, codes, SPARSITY).mean())


def benchmark_dictionary(bench: Workbench) -> Iterator[Row]:
    for dim, atom_count, budget in [(24, 128, 0.0)] if bench.quick else CASES:
        # One band, so that every learner fits one dictionary to the same kind of frames.
        overrides = f"bands.width={dim}", f"coder.atoms={atom_count}", f"frontend.n_bins={dim}"
        overrides += (f"coder.sparsity={SPARSITY}",)
        run = bench.create_run(*overrides)
        sampled_frames = run.draw(run.training_clips, bench.scale_size(400_000))[0]
        frames = sampled_frames.cpu().numpy()
        score = partial(_compute_objective, run.draw(run.held_out, bench.scale_size(2000))[0].cpu())
        peers = {"scikit-learn": collect_curve(budget, _learn_sklearn(frames, atom_count, score))}
        if is_installed("spams"):
            for batch_size in (128, 512):
                peers[f"SPAMS by {batch_size}"] = collect_curve(
                    budget, _learn_spams(frames, atom_count, batch_size, score)
                )
        next(
            _learn_psd_torch(bench, overrides, sampled_frames, score)
        )  # loads the kernels and Lightning
        curve = collect_curve(budget / 2, _learn_psd_torch(bench, overrides, sampled_frames, score))
        yield from compare_convergence(f"dictionary {dim} × {atom_count}", curve, peers)
