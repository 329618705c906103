"""Benchmarks of this checkout against a baseline, such as the last release, in subprocesses."""

import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from benchmarks.measure import (
    ROOT,
    Row,
    build_checkout_environment,
    compute_relative_error,
    measure_command,
)
from benchmarks.workbench import SAMPLE_RATE, Workbench, sample_evenly
from psd_torch.audio.decoding import read_audio


def _get_checkouts(bench: Workbench) -> tuple[Path, Path]:
    """Return this checkout and a copy of the baseline, so that both can cache compiled files."""
    copy = bench.scratch / "released"
    if not copy.exists():
        for part in ("psd_torch", "conf"):
            shutil.copytree(bench.released / part, copy / part, symlinks=True)
    return ROOT, copy


def _run_in_checkout(bench: Workbench, checkout: Path, *argv: object) -> tuple[float, float, Path]:
    """Run a command from `checkout`, and return seconds, peak megabytes and output directory."""
    directory = Path(tempfile.mkdtemp(dir=bench.scratch))
    cache = [f"cache.dir={directory / 'cache'}"] if argv[0] in ("psd-train", "psd-evaluate") else []
    return *measure_command(
        *argv, *cache, f"output_dir={directory / 'run'}", checkout=checkout
    ), directory / "run"


def _link_files(directory: Path, paths: Sequence[Path]) -> Path:
    for path in paths:
        (directory / path.parent.name).mkdir(parents=True, exist_ok=True)
        os.link(path, directory / path.parent.name / path.name)
    return directory


def _benchmark_command(bench: Workbench, case: str, repeats: int, *argv: object) -> Row:
    """Return a row with the medians of `repeats` interleaved runs of both checkouts."""
    measurements = [
        [_run_in_checkout(bench, checkout, *argv)[:2] for checkout in _get_checkouts(bench)]
        for _ in range(repeats)
    ]
    (seconds, peak_mb), (baseline_seconds, baseline_peak_mb) = np.median(
        measurements, axis=0
    ).tolist()
    note = f"peak {peak_mb:.0f} MB, against {baseline_peak_mb:.0f} MB"
    return Row(f"{case}, whole command", seconds, {"released": baseline_seconds}, note=note)


def benchmark_release(bench: Workbench) -> Iterator[Row]:
    """Benchmark both checkouts on one `octave` model, briefly trained by the baseline."""
    subset_directory = _link_files(bench.scratch / "few", sample_evenly(bench.paths, 30))
    quick_overrides = f"data.root={subset_directory}", "trainer.max_steps=20"
    model = (
        _run_in_checkout(bench, _get_checkouts(bench)[1], "psd-train", *quick_overrides)[2]
        / "model.safetensors"
    )
    yield from benchmark_in_memory(bench, model, *_get_checkouts(bench))
    one_clip, all_clips = f"input={bench.paths[0]}", f"input={bench.root}"
    yield _benchmark_command(
        bench, "`psd-predict`, one clip", 3, "psd-predict", f"model={model}", one_clip
    )
    case = f"`psd-extract`, {len(bench.paths)} clips"
    yield _benchmark_command(bench, case, 2, "psd-extract", f"model={model}", all_clips)


def benchmark_bundled(bench: Workbench) -> Iterator[Row]:
    """Benchmark both checkouts on their bundled model, in memory."""
    yield from benchmark_in_memory(bench, "general", *_get_checkouts(bench))


def benchmark_export(bench: Workbench) -> Iterator[Row]:
    """Benchmark `psd-export` of the bundled model, with heads that the baseline briefly trained."""
    directory = _link_files(bench.scratch / "export", sample_evenly(bench.paths, 8))
    overrides = "model=general", f"data.root={directory}", "training.frames.steps=2"
    model = _run_in_checkout(bench, _get_checkouts(bench)[1], "psd-train", *overrides)[2]
    yield _benchmark_command(bench, "`psd-export`", 1, "psd-export", f"model={model}")


def benchmark_in_memory(bench: Workbench, model: Path | str, *checkouts: Path) -> Iterator[Row]:
    np.save(audio := bench.scratch / "clip.npy", read_audio(bench.paths[0], SAMPLE_RATE))
    results = []
    for index, checkout in enumerate(checkouts):
        output = bench.scratch / f"probe_{index}.npz"
        argv = [sys.executable, "-P", ROOT / "benchmarks" / "probe.py", model, audio, output]
        subprocess.run(
            [*argv, "1" if bench.quick else "20"],
            env=build_checkout_environment(checkout),
            check=True,
        )
        results.append(dict(np.load(output)))
    current, baseline = results
    feature_difference = compute_relative_error(current["features"], baseline["features"])
    for case, seconds, baseline_seconds in zip(
        current["cases"], current["seconds"], baseline["seconds"], strict=True
    ):
        row_difference = feature_difference if case.endswith("one clip") else None
        yield Row(
            str(case),
            float(seconds),
            {"released": float(baseline_seconds)},
            difference=row_difference,
        )


def benchmark_default_commands(bench: Workbench) -> Iterator[Row]:
    """Benchmark each checkout with its own bundled model and defaults, from an empty cache."""
    if bench.sounds:
        labelled = "model=general", f"data.root={bench.sounds}"
        yield _benchmark_command(bench, "`psd-train model=general`", 1, "psd-train", *labelled)
        evaluate_argv = "psd-evaluate", *labelled, "protocol=split"
        yield _benchmark_command(bench, "`psd-evaluate model=general`", 1, *evaluate_argv)
    for program in ("psd-train", "psd-evaluate")[: 1 if bench.quick else None]:
        quick_overrides = ["trainer.max_steps=2", *bench.overrides[:1]] * bench.quick
        yield _benchmark_command(
            bench, f"`{program}` on the demo corpus", 1, program, *quick_overrides
        )
