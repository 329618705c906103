"""Benchmark detection and search on real recordings with annotated events.

    python -m benchmarks.events detect finch.csv drums.csv voice.csv birds.csv
    python -m benchmarks.events examples finch.csv drums.csv
    python -m benchmarks.events review finch.csv
    python -m benchmarks.events speed finch.csv

A manifest has the columns path, start, end, label and split. Only the `test` rows are scored.
"""

import argparse
import json
import resource
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

import psd_torch
from benchmarks.measure import limit_threads
from benchmarks.runs import Rows, print_table, read_table, run_evaluation, run_job, write_table
from benchmarks.workbench import SAMPLE_RATE, write_wav
from psd_torch.audio.decoding import read_audio
from psd_torch.datasets.clips import Segment
from psd_torch.detection.matching import match_events

LOG_MEL = ("experiment=spectrogram", "classifier=ridge", "frontend.hop_length=256")
LOG_MEL += ("frontend.n_fft=512", "frontend.n_bins=64")
COLUMNS = ("path", "start", "end", "label")
EXAMPLES_PER_CLASS = 5
DRAW_COUNT = 3
TOLERANCE_SECONDS = 0.02  # maximum distance of a match's midpoint outside a true event
REVIEW_COUNT = 200

Results = Iterator[dict[str, object]]


def _read_split(manifest: Path, name: str) -> Rows:
    return [row for row in read_table(manifest) if row["split"] == name]


def _group_segments(rows: Rows) -> dict[str, list[Segment]]:
    by_path = defaultdict(list)
    for row in (row for row in rows if row["label"]):
        by_path[row["path"]].append(Segment(float(row["start"]), float(row["end"]), row["label"]))
    return by_path


def _draw_examples(manifest: Path, seed: int) -> dict[str, Rows]:
    """Return `EXAMPLES_PER_CLASS` random training events for each class."""
    rows, rng = _read_split(manifest, "train"), np.random.default_rng(seed)
    return {
        label: rng.permutation([row for row in rows if row["label"] == label])[
            :EXAMPLES_PER_CLASS
        ].tolist()
        for label in sorted({row["label"] for row in rows} - {""})
    }


def _compute_test_f1(model: Path, manifest: Path) -> float:
    report = run_evaluation(
        model / "test", f"model={model}", "protocol=test", f"data.root={manifest}"
    )
    return report["event_f1"]


def measure_detection(manifest: Path, temp_directory: Path, model: str) -> Results:
    """Train with default settings on the model's codes and on log mel frames, and report F1."""
    for name, features in (("codes", [f"model={model}"]), ("log mel", LOG_MEL)):
        seconds = run_job("train", temp_directory / name, f"data.root={manifest}", *features)
        summary = json.loads((temp_directory / name / "summary.json").read_text())
        yield {
            "frames": name,
            "training (s)": round(seconds),
            "held-out F1": summary.get("validation_event_f1", ""),
            "test F1": _compute_test_f1(temp_directory / name, manifest),
        }


def compute_average_precision(matches: Rows, truth: dict[str, list[Segment]]) -> float:
    """Return the average precision of ranked matches. Each true event is matched at most once."""
    unmatched = {path: list(events) for path, events in truth.items()}
    hits, total = 0, 0.0
    for rank, match in enumerate(matches, 1):
        midpoint = (float(match["start"]) + float(match["end"])) / 2
        for event in unmatched.get(match["path"], []):
            if event.start - TOLERANCE_SECONDS <= midpoint <= event.end + TOLERANCE_SECONDS:
                unmatched[match["path"]].remove(event)
                hits += 1
                total += hits / rank
                break
    return total / max(sum(map(len, truth.values())), 1)


def measure_search(manifest: Path, temp_directory: Path, model: str) -> Results:
    """Search the test recordings for each class, and for 0.5 s excerpts."""
    test = _read_split(manifest, "test")
    paths = sorted({row["path"] for row in test})
    collection = write_table(
        temp_directory / "test.csv", [{"path": path} for path in paths], ["path"]
    )
    search_arguments = f"model={model}", f"input={collection}", f"index={temp_directory / 'index'}"
    precisions = []
    for seed in range(DRAW_COUNT):
        for label, rows in _draw_examples(manifest, seed).items():
            query = f"query={write_table(temp_directory / 'query.csv', rows, COLUMNS)}"
            expected_rows = [row for row in test if row["label"] == label]
            options = "together=true", "each_file=all", f"top={5 * len(expected_rows) + 1}"
            run_job("search", temp_directory / "found", *search_arguments, query, *options)
            matches = read_table(temp_directory / "found" / "matches.csv")
            precisions += (
                [compute_average_precision(matches, _group_segments(expected_rows))]
                if expected_rows
                else []
            )

    source_positions = {}
    for index, row in enumerate(
        np.random.default_rng(0).choice([r for r in test if r["label"]], 40)
    ):
        audio = read_audio(Path(row["path"]), SAMPLE_RATE)
        start = max(min(round(float(row["start"]) * SAMPLE_RATE), len(audio) - SAMPLE_RATE // 2), 0)
        excerpt = write_wav(
            temp_directory / "cuts" / f"{index}.wav", [audio[start : start + SAMPLE_RATE // 2]]
        )
        source_positions[str(excerpt)] = row["path"], start / SAMPLE_RATE
    run_job(
        "search",
        temp_directory / "own",
        *search_arguments,
        f"query={temp_directory / 'cuts'}",
        "top=1",
    )
    is_located = [
        row["path"] == source_positions[row["query"]][0]
        and abs(float(row["start"]) - source_positions[row["query"]][1]) < 0.05
        for row in read_table(temp_directory / "own" / "matches.csv")
    ]
    hours = sum(len(read_audio(Path(path), SAMPLE_RATE)) for path in paths) / SAMPLE_RATE / 3600
    size = sum(file.stat().st_size for file in (temp_directory / "index").rglob("*.parquet"))
    yield {
        "mean average precision": float(np.mean(precisions)),
        "excerpts located first": f"{sum(is_located)} of {len(source_positions)}",
        "index (MB an hour)": round(size / 1e6 / hours, 1),
    }


def measure_review(manifest: Path, temp_directory: Path, model: str) -> Results:
    """Train on a few examples, relabel some detections from the annotations, and retrain."""
    example_rows = [row for rows in _draw_examples(manifest, 0).values() for row in rows]
    table = write_table(temp_directory / "few.csv", example_rows, COLUMNS)
    train_arguments = f"model={model}", f"data.root={table}", "data.exhaustive=false"
    run_job("train", temp_directory / "first", *train_arguments)

    truth = _group_segments(_read_split(manifest, "train"))
    collection = write_table(
        temp_directory / "train.csv", [{"path": path} for path in truth], ["path"]
    )
    run_job(
        "detect",
        temp_directory / "found",
        f"model={temp_directory / 'first'}",
        f"input={collection}",
    )
    detections = read_table(temp_directory / "found" / "events.csv")
    reviewed_rows = np.random.default_rng(0).permutation(detections)[:REVIEW_COUNT].tolist()
    for row in reviewed_rows:  # the simulated review changes only the label
        events = truth[row["path"]]
        unlabelled = [Segment(event.start, event.end, "") for event in events]
        pairs = match_events(unlabelled, [Segment(float(row["start"]), float(row["end"]), "")])
        row["label"] = events[pairs[0]].label if pairs else "background"
    reviewed = write_table(temp_directory / "reviewed.csv", reviewed_rows, COLUMNS)
    run_job("train", temp_directory / "second", *train_arguments, f"data.reviewed={reviewed}")
    yield {
        "examples": len(example_rows),
        "F1": _compute_test_f1(temp_directory / "first", manifest),
        "reviewed": len(reviewed_rows),
        "F1 after review": _compute_test_f1(temp_directory / "second", manifest),
    }


def measure_speed(manifest: Path, temp_directory: Path, model: str) -> Results:
    """Time detection on one core, in a file of repeated test recordings."""
    run_job(
        "train",
        temp_directory / "run",
        f"data.root={manifest}",
        f"model={model}",
        "trainer.max_steps=300",
    )
    paths = sorted({row["path"] for row in _read_split(manifest, "test")})
    minute = np.resize(
        np.concatenate([read_audio(Path(path), SAMPLE_RATE) for path in paths[:40]]),
        60 * SAMPLE_RATE,
    )
    detector = psd_torch.load(temp_directory / "run")
    for minutes in (10, 180):
        path = write_wav(temp_directory / "long.wav", [minute] * minutes)
        Path("/proc/self/clear_refs").write_text("5")  # resets the peak RSS on Linux
        start_time = time.perf_counter()
        with limit_threads(1):
            events = len(detector.detect(path))
        realtime_factor = round(60 * minutes / (time.perf_counter() - start_time))
        peak_mb = round(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024)
        yield {
            "minutes": minutes,
            "events": events,
            "times real time": realtime_factor,
            "peak (MB)": peak_mb,
        }


BENCHMARKS = {
    "detect": measure_detection,
    "examples": measure_search,
    "review": measure_review,
    "speed": measure_speed,
}


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.events", description=__doc__)
    parser.add_argument("measure", choices=BENCHMARKS)
    parser.add_argument("manifests", type=Path, nargs="+")
    parser.add_argument("--model", default="general")
    options = parser.parse_args(arguments)
    rows = []
    for manifest in options.manifests:
        with tempfile.TemporaryDirectory() as temp_directory:
            results = BENCHMARKS[options.measure](
                manifest, Path(temp_directory).resolve(), options.model
            )
            rows += [{"set": manifest.stem} | result for result in results]
    print_table(list(rows[0]), [list(row.values()) for row in rows])


if __name__ == "__main__":
    main()
