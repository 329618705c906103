"""Single-pass extraction of excerpts from a long recording."""

from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import av
import numpy as np

from psd_torch.audio import containers
from psd_torch.audio.decoding import CONTAINERS, UnreadableAudio, read_blocks
from psd_torch.audio.mono import Samples


def extract_excerpts(
    blocks: Iterable[Samples], bounds: Sequence[tuple[int, int]]
) -> Iterator[tuple[int, Samples]]:
    """Yield (index in `bounds`, samples) for each excerpt, as soon as it is complete.

    Args:
        bounds: the half-open sample range (start, stop) of each excerpt. Ranges may overlap. One
            that starts after the end of the audio is skipped.
    """
    pending = sorted(range(len(bounds)), key=bounds.__getitem__, reverse=True)
    active: dict[int, list[Samples]] = {}
    position = 0
    for block in blocks:
        while pending and bounds[pending[-1]][0] < position + len(block):
            active[pending.pop()] = []
        for index in list(active):
            start, stop = bounds[index]
            active[index].append(block[max(start - position, 0) : stop - position])
            if stop <= position + len(block):
                yield index, np.concatenate(active.pop(index))
        position += len(block)
        if not pending and not active:
            return
    for index, parts in active.items():
        yield index, np.concatenate(parts)


def read_excerpts(
    path: Path, sample_rate: int, times: Sequence[tuple[float, float]]
) -> Iterator[tuple[int, Samples]]:
    """Decode a file once, and yield as `extract_excerpts` does for each (start, end) in seconds."""
    bounds = [
        (max(round(start * sample_rate), 0), round(end * sample_rate)) for start, end in times
    ]
    return extract_excerpts(read_blocks(path, sample_rate), bounds)


def read_sample_rate(path: Path) -> int:
    """Return the highest sample rate among a file's audio streams."""
    try:
        with path.open("rb") as file:
            section = next(containers.iter_sections(file))
            options = {"format_whitelist": CONTAINERS}
            with av.open(section, "r", containers.detect_format(section), options) as container:
                codecs = [stream.codec_context for stream in container.streams.audio]
                return max(codec.sample_rate for codec in codecs if codec)
    except (av.FFmpegError, OSError, ValueError) as error:
        raise UnreadableAudio(path, str(error)) from None
