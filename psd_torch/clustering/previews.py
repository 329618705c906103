"""Compressed audio and spectrogram thumbnails of items, for embedding in a page."""

import base64
import io
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

import av
import numpy as np
from PIL import Image
from scipy import signal

from psd_torch.audio.excerpts import read_excerpts
from psd_torch.clustering.items import Item, get_audible_times
from psd_torch.model.time import TimeGrid
from psd_torch.runtime.progress import create_progress_bar
from psd_torch.runtime.workers import count_workers, run_in_workers

MP3_SAMPLE_RATE, MP3_BIT_RATE = 22050, 32000
FADE_SECONDS = 0.003
THUMBNAIL_SIZE = (96, 48)
FFT_SIZE = 256
DYNAMIC_RANGE_DB = 50


class PreviewRequest(NamedTuple):
    item: Item
    max_seconds: float  # of playback; a longer item is represented by its loudest part
    has_thumbnail: bool


class Preview(NamedTuple):
    sound: str = ""  # MP3, in Base64
    thumbnail: str = ""  # WebP, in Base64


def build_previews(
    requests: Sequence[PreviewRequest], grid: TimeGrid, workers: int | None
) -> list[Preview]:
    """Decode each file once. Under time expansion the audio is slowed, as it is for the model."""
    requests_by_path = defaultdict[Path, dict[int, PreviewRequest]](dict)
    for index, request in enumerate(requests):
        requests_by_path[request.item.path][index] = request
    previews = [Preview()] * len(requests)
    produce = partial(_iter_previews, list(requests_by_path.items()), grid)
    with create_progress_bar("Encoding previews", len(requests), "clip") as bar:
        for index, preview in run_in_workers(
            produce, count_workers(workers, len(requests_by_path))
        ):
            previews[index] = preview
            bar.update()
    return previews


def _iter_previews(
    files: Sequence[tuple[Path, dict[int, PreviewRequest]]],
    grid: TimeGrid,
    worker_index: int,
    worker_count: int,
) -> Iterator[tuple[int, Preview]]:
    for path, requests in files[worker_index::worker_count]:
        indices = list(requests)
        times = [get_audible_times(request.item, grid) for request in requests.values()]
        sample_rate = round(MP3_SAMPLE_RATE * grid.time_expansion)
        for position, samples in read_excerpts(path, sample_rate, times):
            _, max_seconds, has_thumbnail = requests[indices[position]]
            samples = _select_loudest_part(samples, int(max_seconds * MP3_SAMPLE_RATE))
            files_content = _encode_mp3(samples), _draw_thumbnail(samples) if has_thumbnail else b""
            yield indices[position], Preview(*(base64.b64encode(c).decode() for c in files_content))


def _select_loudest_part(samples: np.ndarray, max_length: int) -> np.ndarray:
    """Return the `max_length` samples with the most energy, normalised and faded at both ends."""
    length = min(len(samples), max_length)
    energy = np.cumulative_sum(np.square(samples), dtype=np.float64, include_initial=True)
    start = int((energy[length:] - energy[: len(energy) - length]).argmax())
    part = samples[start : start + length]
    fade = signal.windows.tukey(length, 2 * FADE_SECONDS * MP3_SAMPLE_RATE / max(length, 1))
    return (part * fade * (0.5 / np.abs(part).max(initial=1e-4))).astype(np.float32)


def _encode_mp3(samples: np.ndarray) -> bytes:
    """Return bare MP3 frames, which every browser plays."""
    codec = av.CodecContext.create("libmp3lame", "w")
    assert isinstance(codec, av.AudioCodecContext)
    codec.sample_rate, codec.layout, codec.format = MP3_SAMPLE_RATE, "mono", "fltp"
    codec.bit_rate = MP3_BIT_RATE
    # The default cutoff at this bit rate would remove high bird calls. Level 7 is the fast one.
    codec.options = {"cutoff": str(MP3_SAMPLE_RATE // 2), "compression_level": "7"}
    frame = av.AudioFrame.from_ndarray(np.pad(samples, (0, 1))[None], "fltp", "mono")
    frame.sample_rate = MP3_SAMPLE_RATE
    return b"".join(map(bytes, [*codec.encode(frame), *codec.encode(None)]))


def _draw_thumbnail(samples: np.ndarray) -> bytes:
    """Return a grey spectrogram with a linear frequency axis, stretched to `THUMBNAIL_SIZE`."""
    hop = int(np.clip(len(samples) // THUMBNAIL_SIZE[0], 1, FFT_SIZE))
    transform = signal.ShortTimeFFT(signal.windows.hann(FFT_SIZE), hop, MP3_SAMPLE_RATE)
    power = transform.spectrogram(np.pad(samples, (0, max(FFT_SIZE - len(samples), 0))))
    image = Image.fromarray(power[::-1].astype(np.float32))
    decibels = 10 * np.log10(np.asarray(image.resize(THUMBNAIL_SIZE, Image.Resampling.BOX)) + 1e-12)
    pixels = 255 * np.minimum((decibels.max() - decibels) / DYNAMIC_RANGE_DB, 1)
    Image.fromarray(pixels.astype(np.uint8)).save(file := io.BytesIO(), "webp", quality=60)
    return file.getvalue()
