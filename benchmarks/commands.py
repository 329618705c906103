"""End-to-end command benchmarks, including start-up: latency, and memory against input size."""

import os
from collections.abc import Iterator

import numpy as np

from benchmarks.measure import Row, measure_command
from benchmarks.workbench import SAMPLE_RATE, Workbench, write_wav
from psd_torch.audio.decoding import read_audio


def _benchmark_command(bench: Workbench, case: str, program: str, *arguments: object) -> Row:
    output_directory = bench.scratch / "runs" / case
    seconds, megabytes = measure_command(program, f"output_dir={output_directory}", *arguments)
    return Row(case, seconds, note=f"peak {megabytes:.0f} MB")


def benchmark_latency(bench: Workbench) -> Iterator[Row]:
    model, cache_override = f"model={bench.model_file}", f"cache.dir={bench.scratch / 'cold'}"
    for case in [
        ("`psd-train --help`", "psd-train", "--help"),
        ("a mistyped option", "psd-train", "coder.sparsty=1"),
        ("`psd-predict`, one clip", "psd-predict", model, f"input={bench.paths[0]}"),
        ("`psd-extract`, `general`, one clip", "psd-extract", f"input={bench.paths[0]}"),
        ("`psd-train`, cold cache", "psd-train", *bench.overrides, cache_override),
        ("`psd-train`, warm cache", "psd-train", *bench.overrides, cache_override),
        ("`psd-evaluate`, ten folds, warm cache", "psd-evaluate", *bench.overrides, cache_override),
    ][: 2 if bench.quick else None]:
        yield _benchmark_command(bench, *case)


def benchmark_lengths(bench: Workbench) -> Iterator[Row]:
    """Time one recording of increasing length. No row should be slower than a later one."""
    audio = read_audio(bench.paths[0], SAMPLE_RATE)
    for minutes in (0.1, 2, 6, 10, 12, 20)[: 1 if bench.quick else None]:
        recording = np.resize(audio, round(minutes * 60 * SAMPLE_RATE))
        path = write_wav(bench.scratch / "recording.wav", [recording])
        case = f"`psd-extract`, `general`, {minutes} minutes"
        yield _benchmark_command(bench, case, "psd-extract", f"input={path}")


def benchmark_scaling(bench: Workbench) -> Iterator[Row]:
    model = f"model={bench.model_file}"
    one_minute_audio = [
        read_audio(path, SAMPLE_RATE)[: 30 * SAMPLE_RATE] for path in bench.paths[:2]
    ]
    for minutes in (18, 180):
        path = write_wav(
            bench.scratch / "recording.wav", one_minute_audio * bench.scale_size(minutes)
        )
        yield _benchmark_command(
            bench,
            f"`psd-extract`, {minutes} minutes in one file",
            "psd-extract",
            model,
            f"input={path}",
        )
    for copy_count in (1, 10):
        root = bench.scratch / f"times_{copy_count}"
        for path in bench.paths:
            (root / path.parent.name).mkdir(parents=True, exist_ok=True)
            for copy_index in range(copy_count):
                os.symlink(path, root / path.parent.name / f"{copy_index}_{path.name}")
        clips = f"{copy_count * len(bench.paths)} clips"
        yield _benchmark_command(
            bench, f"`psd-extract`, {clips}", "psd-extract", model, f"input={root}"
        )
        yield _benchmark_command(
            bench,
            f"`psd-train`, {clips}, cold cache",
            "psd-train",
            *bench.overrides,
            f"data.root={root}",
        )
