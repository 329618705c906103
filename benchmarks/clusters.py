"""Benchmark `psd-cluster` on labelled audio, whose labels it does not see.

    python -m benchmarks.clusters accuracy esc50.csv finch.csv --peers DIRECTORY
    python -m benchmarks.clusters detector finch.csv
    python -m benchmarks.clusters scale finch.csv

A manifest has the columns path and label. One of segments also has start, end and split.
"""

import argparse
import resource
import tempfile
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
from sklearn.metrics import adjusted_mutual_info_score
from sklearn.preprocessing import normalize

import psd_torch
from benchmarks.measure import limit_threads
from benchmarks.runs import Rows, print_table, read_table, run_evaluation, run_job, write_table
from psd_torch.audio.decoding import read_audio
from psd_torch.clustering.cluster import HEADER, TABLE_NAME, list_input, write_clusters
from psd_torch.clustering.communities import find_clusters
from psd_torch.clustering.items import Item, embed_items
from psd_torch.clustering.page import PAGE_NAME, select_examples
from psd_torch.datasets.read_errors import ReadErrors
from psd_torch.settings.commands import ClusterSettings

ESC10_CLASSES = {"chainsaw", "clock tick", "crackling fire", "crying baby", "dog", "helicopter"}
ESC10_CLASSES |= {"rain", "rooster", "sea waves", "sneezing"}
DRAW_COUNT = 10
JITTER_SECONDS = 0.02

Results = Iterator[dict[str, object]]


def _embed_rows(rows: Rows, directory: Path) -> tuple[list[Item], np.ndarray, ClusterSettings]:
    """Embed `rows` as `psd-cluster` does with default settings."""
    table = write_table(directory / "input.csv", rows, HEADER[:3])
    settings = ClusterSettings(input=str(table), output_dir=str(directory), workers=0)
    clips = list_input(settings.input, settings.data).clips
    return *embed_items(psd_torch.load(settings.model), clips, settings, ReadErrors()), settings


def _write_clusters(items: list[Item], vectors: np.ndarray, settings: ClusterSettings) -> Rows:
    directory = Path(settings.output_dir)
    write_clusters(
        items, vectors, psd_torch.load(settings.model).extractor.grid, directory, settings
    )
    return read_table(directory / TABLE_NAME)


def _find_true_labels(items: Sequence[Item], rows: Rows) -> np.ndarray:
    labels = {(Path(row["path"]), float(row.get("start", 0))): row["label"] for row in rows}
    return np.array([labels[item.path, item.start] for item in items])


def _embed_with_network(items: Sequence[Item], peers: Path) -> np.ndarray:
    from benchmarks.networks import MN04

    network, features, path = MN04(peers), [], None
    for item in items:
        if item.path != path:
            path, audio = item.path, read_audio(item.path, network.rate)
        features.append(
            network.embed(audio[int(item.start * network.rate) : int(item.end * network.rate)])
        )
    return normalize(features - np.mean(features, 0))


def measure_accuracy(manifest: Path, directory: Path, options: argparse.Namespace) -> Results:
    """Report the adjusted mutual information (AMI) between the clusters and the true labels."""
    rows = read_table(manifest)
    items, vectors, _ = _embed_rows(rows, directory)
    truth, vectors_by_name = _find_true_labels(items, rows), {"general": vectors}
    if options.peers:
        vectors_by_name["mn04"] = _embed_with_network(items, options.peers)
    classes = np.unique(truth)
    subsets = {"all": [classes]}
    esc10 = [name for name in classes if name.lower().replace("_", " ") in ESC10_CLASSES]
    if len(esc10) == len(ESC10_CLASSES):
        rng = np.random.default_rng(0)
        subsets["ESC-10"] = [np.array(esc10)]
        subsets["ten at random"] = [rng.choice(classes, 10, False) for _ in range(DRAW_COUNT)]
    for subset, draws in subsets.items():
        for name, vectors in vectors_by_name.items():
            scores = []
            for mask in (np.isin(truth, draw) for draw in draws):
                labels = find_clusters(vectors[mask])
                scores.append((adjusted_mutual_info_score(truth[mask], labels), labels.max() + 1))
            amis, counts = np.transpose(scores)
            yield {
                "classes": subset,
                "features": name,
                "AMI": amis.mean(),
                "minimum": amis.min(),
                "clusters": round(counts.mean()),
            }


def measure_detector(manifest: Path, directory: Path, options: argparse.Namespace) -> Results:
    """Name each cluster of the training segments by its typical examples, and train on those."""
    rows = [row for row in read_table(manifest) if row["split"] == "train"]
    items, vectors, settings = _embed_rows(rows, directory)
    truth, clustered = _find_true_labels(items, rows), _write_clusters(items, vectors, settings)
    labels = np.unique([row["label"] for row in clustered], return_inverse=True)[1]
    examples = select_examples(vectors, labels)
    names = np.array([Counter(truth[indices]).most_common(1)[0][0] for indices in examples])[labels]
    renamed = [row | {"label": name} for row, name in zip(clustered, names, strict=True)]
    table, run = write_table(directory / "renamed.csv", renamed, HEADER), directory / "run"
    run_job("train", run, "model=general", f"data.root={table}")
    report = run_evaluation(run / "test", f"model={run}", "protocol=test", f"data.root={manifest}")
    yield {
        "segments": len(items),
        "clusters": len(examples),
        "correct labels": np.mean(names == truth),
        "test F1": report["event_f1"],
    }


def measure_scale(manifest: Path, directory: Path, options: argparse.Namespace) -> Results:
    """Time all that follows the embedding, on one core, for segments with jittered edges."""
    rng, rows = np.random.default_rng(0), read_table(manifest)
    segments = [
        row
        | {
            edge: abs(float(row[edge]) + rng.uniform(-1, 1) * JITTER_SECONDS)
            for edge in HEADER[1:3]
        }
        for row in (rows[index % len(rows)] for index in range(options.segments))
    ]
    for row in segments:
        row["end"] = max(row["end"], row["start"] + JITTER_SECONDS)
    embedded = _embed_rows(segments, directory)
    start_time = time.process_time()
    with limit_threads(1):
        clustered = _write_clusters(*embedded)
    yield {
        "segments": len(clustered),
        "clusters": len({row["label"] for row in clustered} - {""}),
        "CPU time (s)": round(time.process_time() - start_time),
        "peak (MB)": round(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024),
        "page (MB)": (directory / PAGE_NAME).stat().st_size / 1e6,
    }


BENCHMARKS = {"accuracy": measure_accuracy, "detector": measure_detector, "scale": measure_scale}


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.clusters", description=__doc__)
    parser.add_argument("measure", choices=BENCHMARKS)
    parser.add_argument("manifests", type=Path, nargs="+")
    parser.add_argument("--peers", type=Path, help="the directory of mn04.onnx")
    parser.add_argument("--segments", type=int, default=100_000)
    options, rows = parser.parse_args(arguments), []
    for manifest in options.manifests:
        with tempfile.TemporaryDirectory() as directory:
            results = BENCHMARKS[options.measure](manifest, Path(directory).resolve(), options)
            rows += [{"set": manifest.stem} | result for result in results]
    print_table(list(rows[0]), [list(row.values()) for row in rows])


if __name__ == "__main__":
    main()
