"""Compare the accuracy of models and baselines, all with the same ridge head and augmentation.

    python -m benchmarks.accuracy esc50.csv urban.csv --models general mn04 --weights DIRECTORY
    python -m benchmarks.accuracy esc50.csv --altered NOISE_DIRECTORY
    python -m benchmarks.accuracy ravdess.csv --models general+openai/whisper-tiny

Each manifest needs a `fold` or a `split` column. For a psd_torch model, the `clean` result equals
that of `psd-evaluate protocol=split`. `--altered` also tests the same heads on altered clips.
`MODEL+NETWORK` adds a pretrained branch to a model, and `+NETWORK` is that branch alone.
"""

import argparse
import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from benchmarks.networks import NETWORKS, Network
from benchmarks.runs import print_table, read_table, write_table
from psd_torch.audio.decoding import read_audio
from psd_torch.audio.noise import add_noise, add_reverberation
from psd_torch.audio.waveforms import write_waveform
from psd_torch.datasets.listing import build_tag_matrix, list_path
from psd_torch.evaluation.protocols import build_protocol
from psd_torch.heads.ranking import rank_tags
from psd_torch.model.features import Features
from psd_torch.model.model import Model
from psd_torch.runtime.workers import count_workers, run_in_workers
from psd_torch.settings.compose import compose_settings
from psd_torch.settings.data import DataSettings
from psd_torch.settings.header import DEFAULT_MODEL_NAME, read_header
from psd_torch.tasks.base import Example
from psd_torch.training.corpus import Corpus, list_clips
from psd_torch.training.examples import ExampleTable, list_clip_examples
from psd_torch.training.fitting import fit_head
from psd_torch.training.reader import FeatureReader, read_example
from psd_torch.training.run_setup import build_initial_model

SAMPLE_RATE = 32000  # of altered clips; the highest analysis rate of these models
ROOM_SECONDS = (0.4, 0.9)
NOISE_DB = 10
ATTENUATION = 10 ** (-25 / 20)


class NetworkReader(FeatureReader):
    """Compute a baseline network's features for the windows of the same examples."""

    def __init__(self, corpus: Corpus, extractor: Any, network: Network) -> None:
        extractor.dim, self.network = network.dim, network
        super().__init__(corpus, extractor, retains=True)

    def _compute_network_features(self, example: Example) -> Features:
        grid, source = self.extractor.grid, (self.corpus.clips[example.clip].path, example)
        samples = torch.cat([*read_example(self.corpus.audio, grid, source)]).numpy()
        starts = np.arange(grid.count_windows(len(samples))) * grid.cell
        windows = (samples[start : start + grid.span * grid.cell] for start in starts)
        values = torch.from_numpy(
            np.stack([self.network(window, grid.sample_rate) for window in windows])
        )
        ones = torch.ones(len(values))
        return Features(values, 0 * ones, ones, ones, 100 * ones, ones < 0, ones[:, None] > 0)

    def _compute(self, examples: dict[int, Example], keep: Callable[..., Any]) -> dict[int, Any]:
        def compute_shard(worker_index: int, worker_count: int) -> Iterator[tuple[int, Features]]:
            return (
                (k, self._compute_network_features(examples[k]))
                for k in list(examples)[worker_index::worker_count]
            )

        results = (
            run_in_workers(compute_shard, count_workers(None, len(examples), None))
            if examples
            else ()
        )
        return {k: keep(k, features) for k, features in results}


def list_model_overrides(model: str) -> list[str]:
    """Return the overrides that select `MODEL`, `MODEL+NETWORK` or `+NETWORK`."""
    name, _, network = model.partition("+")
    overrides = [f"model={name or DEFAULT_MODEL_NAME}"]
    if network:
        overrides += ["+branch=pretrained", f"branches.pretrained.frontend.network={network}"]
    if not name:
        branches = read_header(DEFAULT_MODEL_NAME).settings.branches
        overrides += [f"branches.{branch}=null" for branch in branches]
    return overrides


class Dataset:
    """A labelled data set, with the feature reader of one model."""

    def __init__(self, manifest: Path, model: str, weights: Path | None, *overrides: str) -> None:
        features = list_model_overrides(model)
        if model in ("mfcc", *NETWORKS):
            features = ["experiment=mfcc", "classifier=ridge"]
            features += [f"frontend.sample_rate={NETWORKS[model].rate}"] if model != "mfcc" else []
        self.settings = compose_settings(
            "evaluate", [f"data.root={manifest}", *features, *overrides]
        )
        start = build_initial_model(self.settings, torch.device("cpu"))
        extractor, self.embedding = start.extractor, start.embedding
        self.corpus = Corpus(list_clips(self.settings), extractor, self.settings)
        self.reader = FeatureReader(self.corpus, extractor, retains=True)
        if model in NETWORKS:
            assert weights is not None, f"{model} needs --weights"
            self.reader = NetworkReader(self.corpus, extractor, NETWORKS[model](weights))

    def fit_heads(self, seed: int) -> Iterator[tuple[Model, set[str]]]:
        """Fit a head to each fold, and yield it with the file stems of the fold's test clips."""
        settings, corpus = replace(self.settings, seed=seed), self.corpus
        table = ExampleTable(
            corpus, np.arange(len(corpus.clips)), settings, corpus.layout.grid.cell
        )
        for fold in build_protocol(settings.protocol).make_folds(
            corpus.clips, corpus.duplicate_ids, seed
        ):
            model, _ = fit_head(settings, self.reader, table, fold.train, self.embedding)
            yield model, {corpus.clips[k].path.stem for k in fold.test}

    def score(self, model: Model, stems: set[str]) -> float:
        """Return the accuracy on the clips with these `stems`, or for tags the mean ROC-AUC."""
        indices = [k for k, clip in enumerate(self.corpus.clips) if clip.path.stem in stems]
        clips = [self.corpus.clips[k] for k in indices]
        predictions = self.reader.read(
            list_clip_examples(self.corpus, indices), lambda _, features: model.judge(features)
        )
        if model.task.multi_label:
            scores = np.array([prediction.scores for prediction in predictions])
            return float(
                np.nanmean(rank_tags(build_tag_matrix(clips, model.classes), scores)[:, 0])
            )
        return float(np.mean([a.label == b.label for a, b in zip(predictions, clips, strict=True)]))


def write_altered(manifest: Path, noises: Path, scratch: Path) -> dict[str, Path]:
    """Write the data set under each condition, and return the manifest of each."""
    rows, rng = read_table(manifest), np.random.default_rng(0)
    sources = [clip.path for clip in list_path(noises, DataSettings(), False).clips]
    attenuated_labels = set(sorted({row["label"] for row in rows})[::2])
    altered = defaultdict(list)
    for row in rows:
        clip = read_audio(Path(row["path"]), SAMPLE_RATE)
        noise = np.resize(read_audio(rng.choice(sources), SAMPLE_RATE), len(clip))
        versions = {
            "room": add_reverberation(clip, SAMPLE_RATE, rng.uniform(*ROOM_SECONDS), 0, rng),
            "noise": add_noise(clip, noise, NOISE_DB),
            "uneven": clip * ATTENUATION ** (row["label"] in attenuated_labels),
            "swapped": clip * ATTENUATION ** (row["label"] not in attenuated_labels),
        }
        for name, samples in versions.items():
            path = scratch / name / f"{Path(row['path']).stem}.wav"
            path.parent.mkdir(exist_ok=True)
            write_waveform(path, samples, SAMPLE_RATE)
            altered[name].append(row | {"path": path})
    return {
        name: write_table(scratch / f"{name}.csv", condition_rows, rows[0])
        for name, condition_rows in altered.items()
    }


def measure_accuracy(
    open_dataset: Callable[[Path], Dataset], manifest: Path, altered: dict[str, Path], seeds: int
) -> dict[str, list[float]]:
    """Return each condition's mean score over the folds, for each seed."""
    trials = [
        (manifest, {"clean": manifest} | {k: altered[k] for k in ("room", "noise") if altered})
    ]
    if altered:
        trials.append((altered["uneven"], {k: altered[k] for k in ("uneven", "swapped")}))
    results = defaultdict(list)
    for training, tests in trials:
        datasets = {path: open_dataset(path) for path in tests.values()}
        for seed in range(seeds if training == manifest else 1):
            by_fold = [
                [datasets[path].score(model, stems) for path in tests.values()]
                for model, stems in datasets[training].fit_heads(seed)
            ]
            for name, mean in zip(tests, np.mean(by_fold, 0), strict=True):
                results[name].append(100 * mean)
    return results


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.accuracy", description=__doc__)
    parser.add_argument("sets", nargs="+", type=Path, help="manifests")
    parser.add_argument("--models", nargs="*", default=["general"], help="or mn04, yamnet, mfcc")
    parser.add_argument("--weights", type=Path, help="the directory of the baselines' weights")
    parser.add_argument("--altered", type=Path, help="noise recordings: a directory or a manifest")
    parser.add_argument("--examples", type=int, help="the number of training clips per class")
    parser.add_argument("--seeds", type=int, default=3)
    options = parser.parse_args(arguments)
    protocol = ["protocol=split"]
    if options.examples:
        protocol = ["protocol=few", f"protocol.examples={options.examples}", "protocol.folds=2"]

    for manifest in options.sets:
        with tempfile.TemporaryDirectory() as directory:
            scratch, rows = Path(directory), []
            altered = write_altered(manifest, options.altered, scratch) if options.altered else {}
            for model in options.models:

                def open_dataset(path: Path, model: str = model) -> Dataset:
                    return Dataset(path, model, options.weights, *protocol)

                for name, values in measure_accuracy(
                    open_dataset, manifest, altered, options.seeds
                ).items():
                    seed_scores = ", ".join(f"{value:.1f}" for value in values)
                    rows.append([manifest.stem, model, name, f"{np.mean(values):.1f}", seed_scores])
        print_table(["set", "model", "test clips", "mean", "seeds"], rows)


if __name__ == "__main__":
    main()
