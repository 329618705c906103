"""Time the bundled model against mn04 and YAMNet, in memory and from disk, at common rates."""

import multiprocessing
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path

import numpy as np
import soundfile
import torch
from threadpoolctl import threadpool_limits

from benchmarks.extraction import benchmark_stream, run_extract_job
from benchmarks.measure import CORE_COUNT, Row, compare_timings, limit_threads
from benchmarks.networks import MN04, NETWORKS, Network
from benchmarks.workbench import SAMPLE_RATE, Workbench, write_wav
from psd_torch import load, save
from psd_torch.audio.decoding import read_audio
from psd_torch.datasets.listing import list_path
from psd_torch.inference.loaded import LoadedModel
from psd_torch.settings.compose import compose_settings
from psd_torch.settings.data import DataSettings
from psd_torch.training.run_setup import build_initial_model

RATES, SECONDS = (44100, 48000, 16000), (1, 5, 30)
DISK_RATE, DISK_SECONDS = 44100, 5  # as ESC-50 is published

LIST_LENGTH, BATCH_SIZES = 400, (1, 4, 16, 64)
SPEECH_BRANCHES = ("attack", "movement", "dynamics", "beats", "pulses")

_network: Network  # one per worker process


class BatchedMN04(MN04):
    """mn04 on clips of equal length. A call for one clip returns only its spectrogram."""

    def _run(self, spectrogram: np.ndarray) -> np.ndarray:
        return spectrogram

    def embed_clips(self, clips: list[np.ndarray], sample_rate: int, batch_size: int) -> np.ndarray:
        batches = (clips[start : start + batch_size] for start in range(0, len(clips), batch_size))
        inputs = (np.stack([self(clip, sample_rate) for clip in batch]) for batch in batches)
        return np.concatenate([MN04._run(self, spectrograms) for spectrograms in inputs])


def _load_networks(bench: Workbench, thread_count: int) -> dict[str, Network]:
    network_classes = NETWORKS.values() if bench.weights else ()
    return {
        network_class.name: network_class(bench.weights, thread_count)
        for network_class in network_classes
    }


def _time_embed(
    bench: Workbench,
    case: str,
    model: LoadedModel,
    networks: dict[str, Network],
    seconds: int,
    rate: int,
    thread_count: int,
) -> Row:
    clip = np.resize(read_audio(bench.paths[0], rate), seconds * rate)
    baselines = {name: partial(network, clip, rate) for name, network in networks.items()}
    # The baselines' only NumPy product is small, and fastest on one thread.
    with limit_threads(thread_count), threadpool_limits(1, "blas"):
        return compare_timings(case, partial(model.embed, clip, rate), baselines)


def measure_in_memory(bench: Workbench) -> Iterator[Row]:
    model = load("general")
    for thread_count in sorted({1, CORE_COUNT}):
        networks = _load_networks(bench, thread_count)
        for rate in RATES[: 1 if bench.quick else None]:
            for seconds in SECONDS[: 1 if bench.quick else None]:
                case = f"`embed`, {seconds} s at {rate / 1000:g} kHz, threads: {thread_count}"
                yield _time_embed(bench, case, model, networks, seconds, rate, thread_count)
    clip = read_audio(bench.paths[0], SAMPLE_RATE)[: (1 if bench.quick else 5) * SAMPLE_RATE]
    yield benchmark_stream("`general`, `Stream.push`, 20 ms of audio", model, clip)


def measure_five_branches(bench: Workbench) -> Iterator[Row]:
    """Time `embed` with only `SPEECH_BRANCHES`, on one thread."""
    dropped = [name for name in load("general").settings.branches if name not in SPEECH_BRANCHES]
    overrides = ["model=general", *(f"branches.{name}=null" for name in dropped)]
    path = bench.scratch / "five_branches.safetensors"
    save(build_initial_model(compose_settings("train", overrides), torch.device("cpu")), path)
    model = load(path)
    networks = _load_networks(bench, 1)
    for seconds in SECONDS[: 1 if bench.quick else None]:
        case = f"`embed`, five branches, {seconds} s"
        yield _time_embed(bench, case, model, networks, seconds, RATES[0], 1)


def measure_list(bench: Workbench) -> Iterator[Row]:
    """Time `embed` on a list of 1 s clips, against mn04 at each batch size."""
    model, rate, count = load("general"), RATES[0], bench.scale_size(LIST_LENGTH)
    audio = np.concatenate([read_audio(path, rate) for path in bench.paths[:20]])
    clips = list(np.resize(audio, (count, rate)))
    for core_count in sorted({1, CORE_COUNT}):
        baselines = {}
        if bench.weights:
            embed_clips = partial(BatchedMN04(bench.weights, core_count).embed_clips, clips, rate)
            baselines = {f"mn04 by {size}": partial(embed_clips, size) for size in BATCH_SIZES}
        embed = partial(model.embed, clips, rate, workers=0 if core_count == 1 else None)
        with limit_threads(core_count), threadpool_limits(1, "blas"):
            row = compare_timings(
                f"`embed`, {count} clips of 1 s, cores: {core_count}", embed, baselines
            )
        yield row


def _open_network(network_class: type[Network], weights: Path) -> None:
    global _network
    threadpool_limits(1)
    _network = network_class(weights)


def _embed_file(path: Path) -> np.ndarray:
    samples, rate = soundfile.read(path, dtype="float32")
    return _network(samples if samples.ndim == 1 else sum(samples.T) / samples.shape[1], rate)


def _time_extraction(bench: Workbench, case: str, root: Path, paths: Sequence[Path]) -> Row:
    """Time extraction. The baselines use libsndfile and one process per core, and write nothing."""
    context = multiprocessing.get_context("fork")
    pools = {
        network_class.name: context.Pool(CORE_COUNT, _open_network, (network_class, bench.weights))
        for network_class in (NETWORKS.values() if bench.weights else ())
    }
    baselines = {name: partial(pool.map, _embed_file, paths) for name, pool in pools.items()}
    run_extract = partial(run_extract_job, bench, "general", root, "embeddings=true")
    row = compare_timings(
        f"`psd-extract embeddings=true`, {len(paths)} clips {case}", run_extract, baselines
    )
    for pool in pools.values():
        pool.terminate()
    return row


def measure_from_disk(bench: Workbench) -> Iterator[Row]:
    sources = bench.paths
    if bench.sounds:
        sources = [clip.path for clip in list_path(bench.sounds, DataSettings(), False).clips]
    wav_paths = [
        write_wav(
            bench.scratch / "sounds" / f"{k}.wav",
            [read_audio(path, DISK_RATE)[: DISK_SECONDS * DISK_RATE]],
            DISK_RATE,
        )
        for k, path in enumerate(sources[: 2 if bench.quick else None])
    ]
    yield _time_extraction(bench, "as WAV", wav_paths[0].parent, wav_paths)
    if (suffix := sources[0].suffix) != ".wav":
        listing = bench.scratch / "sounds.csv"
        listing.write_text("\n".join(["path", *(f'"{path.resolve()}"' for path in sources)]))
        yield _time_extraction(bench, f"as `{suffix}`", listing, sources)
