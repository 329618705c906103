"""Learn features by running the Lightning stages of each branch in sequence."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from psd_torch.model.extractor import Extractor, build_extractor
from psd_torch.runtime import ranks
from psd_torch.runtime.checks import require, require_setting
from psd_torch.runtime.precision import use_full_precision
from psd_torch.runtime.workers import (
    MIN_SOURCES_PER_WORKER,
    USES_FORK,
    count_workers,
    run_in_workers,
)
from psd_torch.settings.commands import RunSettings
from psd_torch.sparse.coder import SparseCoder
from psd_torch.sparse.shift_invariant.coder import ShiftInvariantCoder
from psd_torch.training.atom_logger import AtomLogger
from psd_torch.training.basis_module import BasisModule
from psd_torch.training.batches import Source
from psd_torch.training.corpus import Corpus, Indices
from psd_torch.training.modules import DictionaryModule, EncoderModule
from psd_torch.training.run_setup import StageRun, adopt_learned_settings
from psd_torch.training.sampling import Sampler
from psd_torch.training.stage_runner import Stage, StageRunner

PROBE_FRAMES = 2048
MAX_THREADS_PER_RUN = 4  # with more threads per run, the runs are sequential and use all threads


def learn_features(
    settings: RunSettings,
    corpus: Corpus,
    clips: Indices,
    device: torch.device,
    run: StageRun | None = None,
) -> Extractor:
    """Train a new extractor on `clips`, without labels.

    Returns:
        The extractor, frozen, on `device`.

    Raises:
        TimeLimitExceeded: if `trainer.max_time` expires.
    """
    extractor = build_extractor(settings.model_settings, settings.seed).to(device)
    runner = StageRunner(settings.trainer, settings.seed, device, run or StageRun())
    with use_full_precision(device):
        for name, branch in zip(extractor.branches, extractor.branch_list, strict=True):
            sampler, coder = Sampler(corpus, clips, branch), branch.coder
            sampler.fit_whitening(settings.seed)
            if not isinstance(coder, SparseCoder):
                continue
            prefix = "" if name == "main" else f"{name}_"
            stage = build_dictionary_stage(coder, settings, sampler, f"{prefix}dictionary")
            stage.callbacks = [AtomLogger(sampler, reconstructs=coder.encoder is None)]
            runner.run(stage)
            extractor.to(device)  # Lightning leaves a module on the CPU
            coder.settings = replace(coder.settings, sparsity=stage.module.solver.sparsity)  # type: ignore[union-attr,arg-type]
            branch.settings = replace(branch.settings, coder=coder.settings)  # type: ignore[arg-type]
            _check_nonzero_codes(name, coder, sampler, settings.seed)
            if coder.encoder is not None:
                runner.run(_build_encoder_stage(coder, settings, sampler, f"{prefix}encoder"))
                extractor.to(device)
    return extractor


def learn_features_in_parallel(
    settings: RunSettings,
    corpus: Corpus,
    runs: Sequence[tuple[Indices, Path]],
    device: torch.device,
) -> Iterator[Extractor]:
    """Yield the result of `learn_features` for each (clips, TensorBoard directory), in order.

    Half of a step is single-threaded Python, so on a CPU the runs are distributed over processes.
    """
    process_count = min(
        count_workers(settings.workers, len(runs) * MIN_SOURCES_PER_WORKER), len(runs)
    )
    can_fork = USES_FORK and device.type == "cpu" and ranks.get_world_size() == 1
    # Autograd raises an error in a fork of a process that has trained on a GPU, as in a sweep.
    can_fork = can_fork and not torch.cuda.is_initialized()
    if (
        not can_fork
        or process_count < 2
        or torch.get_num_threads() > MAX_THREADS_PER_RUN * process_count
    ):
        for clips, log_directory in runs:
            yield learn_features(settings, corpus, clips, device, StageRun(log_directory))
        return
    quiet_settings = replace(settings, trainer=replace(settings.trainer, enable_progress_bar=False))

    def run_worker(worker_index: int, worker_count: int) -> Iterator[tuple[Any, Any]]:
        for clips, log_directory in runs[worker_index::worker_count]:
            trained = learn_features(quiet_settings, corpus, clips, device, StageRun(log_directory))
            yield adopt_learned_settings(settings, trained).model_settings, trained.state_dict()

    for model_settings, state in run_in_workers(run_worker, process_count, round_robin=True):
        extractor = build_extractor(model_settings, settings.seed)
        extractor.load_state_dict(state)
        yield extractor


def build_dictionary_stage(
    coder: SparseCoder, settings: RunSettings, source: Source, name: str = "dictionary"
) -> Stage:
    """Return the stage that learns the dictionary of `coder` from the examples of `source`."""
    schedule = settings.trainer.override_schedule(settings.training.dictionary)
    target_l0 = coder.settings.target_l0
    if isinstance(coder, ShiftInvariantCoder):
        require_setting(
            schedule.optimizer is None,
            "training.dictionary.optimizer",
            "does not apply to shift-invariant bases, which coder.update selects a solver for",
        )
        solver = coder.build_solver(schedule.iterations, coder.settings.tolerance)
        basis_module = BasisModule(coder, solver, name)
        basis_module.needs_initialization = schedule.steps > 0  # or else the bases stay random
        return Stage("dictionary", basis_module, schedule, source, 1, precision="32-true")
    # A fixed iteration count avoids synchronizing with the device.
    solver = coder.build_solver(schedule.iterations, tolerance=0)
    module = DictionaryModule(
        coder.dictionary, solver, schedule.learning_rate, None, target_l0, name
    )
    module.uses_cuda_graph = target_l0 is None  # a graph would fix λ
    return Stage("dictionary", module, schedule, source, 1)


def _build_encoder_stage(
    coder: SparseCoder, settings: RunSettings, sampler: Sampler, name: str
) -> Stage:
    assert coder.encoder is not None
    schedule = settings.trainer.override_schedule(settings.training.encoder)
    module = EncoderModule(
        coder.encoder,
        coder.dictionary,
        coder.build_solver(schedule.iterations, coder.settings.tolerance),
        schedule.learning_rate,
        target_l0=coder.settings.target_l0,
        name=name,
    )
    module.uses_cuda_graph = True
    callbacks = [AtomLogger(sampler, reconstructs=True)]
    return Stage("encoder", module, schedule, sampler, 2, module.solve, callbacks)


def _check_nonzero_codes(branch_name: str, coder: SparseCoder, sampler: Sampler, seed: int) -> None:
    # The lasso's first iteration returns zero only if zero is the solution.
    signals = sampler.draw(max(PROBE_FRAMES // coder.excerpt, 8), seed).float()
    setting = (
        "coder.sparsity" if branch_name == "main" else f"branches.{branch_name}.coder.sparsity"
    )
    require(
        coder.build_solver(max_iterations=3, tolerance=0)(signals, coder.dictionary).any(),
        f"every code is zero, so the features would be constant; lower {setting}, which is "
        f"{coder.settings.sparsity:g}",
    )
