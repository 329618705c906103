"""Time public calls with each of the extractor's CPU kernels replaced by its torch reference."""

from collections.abc import Callable, Iterator
from functools import partial
from unittest import mock

import numpy as np

from benchmarks.measure import Row, compare_timings, limit_threads
from benchmarks.workbench import Workbench
from psd_torch import load
from psd_torch.audio.decoding import read_audio
from psd_torch.model.extractor import build_extractor
from psd_torch.model.model import Model
from psd_torch.runtime.dispatch import load_kernel
from psd_torch.settings.compose import compose_settings

RATE = 44100
EMBED_KERNELS = ("resampling", "mel", "frontend", "encoder", "windows", "embedding")
OCTAVE_KERNELS = ("resampling", "constant_q")


def _disable_kernel(name: str, function: Callable[[], object]) -> Callable[[], object]:
    """Return `function` with the kernel `name` disabled. The mel kernel is part of `frontend`."""
    module = load_kernel(f"{name}_numba")
    attribute, result = ("is_supported", False) if name == "mel" else ("run", NotImplemented)

    def run_without_kernel() -> object:
        with mock.patch.object(module, attribute, lambda *_: result):
            return function()

    return run_without_kernel


def benchmark_kernels(bench: Workbench) -> Iterator[Row]:
    settings = compose_settings("train", []).model_settings
    general, octave = load("general"), Model(settings, build_extractor(settings, 0))
    cases = [(name, "`general`, `embed`", general.embed) for name in EMBED_KERNELS]
    cases += [(name, "`octave`, `features`", octave.features) for name in OCTAVE_KERNELS]
    for name, case, method in cases:
        for seconds in (1, 30)[: 1 if bench.quick else None]:
            call = partial(
                method, np.resize(read_audio(bench.paths[0], RATE), seconds * RATE), RATE
            )
            with limit_threads(1):
                peers = {"without it": _disable_kernel(name, call)}
                row = compare_timings(f"`{name}_numba`: {case}, {seconds} s", call, peers)
            yield row
