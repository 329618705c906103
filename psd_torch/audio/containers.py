"""Container parsing that FFmpeg does not expose: stream boundaries and truncation."""

import io
import itertools
import re
from collections.abc import Iterator
from typing import BinaryIO

import av

LARGE_TAG_BYTES = 2**16  # FFmpeg probes a file's first bytes, which cover art may fill
OGG_PAGE = b"OggS\0"
OGG_FIRST_PAGE = OGG_PAGE + b"\x02" + bytes(8)
OGG_HEADER_BYTES = 27  # the last byte is the page's segment count
MAX_OGG_PAGE_BYTES = OGG_HEADER_BYTES + 255 + 255 * 255
MAX_WAV_CHUNK_BYTES = 2**24
MIN_TRAILING_BYTES = 1024  # fewer are treated as padding
RF64_TAGS = (b"RF64", b"BW64")
SEARCH_BYTES = 2**20
UNKNOWN_WAV_SIZE = 0x7F000000  # programs that write to a pipe state a size above this
# Other formats' durations are estimated from the bit rate.
FORMATS_WITH_DURATION = {"aiff", "ape", "caf", "flac", "matroska", "mov", "ogg", "tak", "tta", "wv"}
DURATION_TOLERANCE_SECONDS = 0.25  # for the delay and padding of codecs


class Section:
    """An unnamed file-like view of a byte range of `file`."""

    def __init__(self, file: BinaryIO, start: int, end: int) -> None:
        self._file, self._start, self.size = file, start, end - start
        self._position = self.seek(0)

    def read(self, count: int) -> bytes:
        data = self._file.read(max(min(count, self.size - self._position), 0))
        self._position += len(data)
        return data

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        if whence != io.SEEK_SET:
            offset += self._position if whence == io.SEEK_CUR else self.size
        if not 0 <= offset < 2**42:  # FFmpeg looks for tags before the start of very short files
            return -1
        self._file.seek(self._start + offset)
        self._position = offset
        return offset

    def tell(self) -> int:
        return self._position

    def read_at(self, offset: int, count: int) -> bytes:
        self.seek(offset)
        return self.read(count)


def iter_sections(file: BinaryIO) -> Iterator[Section]:
    """Yield the byte ranges to decode in sequence. Only a chained Ogg file has more than one."""
    file_section = Section(file, 0, file.seek(0, io.SEEK_END))
    header = file_section.read(10)
    if header.startswith(OGG_PAGE):
        starts = [0, *_find_chained_ogg_offsets(file_section)]
    else:
        tag_size = _parse_id3_size(header)
        starts = [tag_size if LARGE_TAG_BYTES < tag_size < file_section.size else 0]
    for start, end in itertools.pairwise([*starts, file_section.size]):
        yield Section(file, start, end)


def detect_format(section: Section) -> str | None:
    """Return FFmpeg's name for a common format, so that it need not probe, or else None."""
    header = section.read_at(0, 12)
    section.seek(0)
    if header.startswith((b"RIFF", *RF64_TAGS)) and header.endswith(b"WAVE"):
        return "wav"
    if header[4:8] == b"ftyp":
        return "mov"
    return {b"OggS": "ogg", b"fLaC": "flac"}.get(header[:4])


def is_wav_chunk(header: bytes) -> bool:
    """Return whether the 8 bytes after a WAV's audio start a chunk or a tag, not more samples."""
    has_chunk_id = re.match(rb"[A-Za-z_][A-Za-z0-9_]{2}[A-Za-z0-9 ]", header) is not None
    has_plausible_size = int.from_bytes(header[4:8], "little") < MAX_WAV_CHUNK_BYTES
    return header.startswith((b"RIFF", b"data", b"ID3", b"TAG", b"APETAGEX")) or (
        has_chunk_id and has_plausible_size
    )


def _read_rf64_sizes(section: Section) -> tuple[int, int] | None:
    """Return the file and data sizes from the `ds64` chunk, or None unless the file is RF64."""
    header = section.read_at(0, 36)
    if not header.startswith(RF64_TAGS) or header[12:16] != b"ds64":
        return None
    return int.from_bytes(header[20:28], "little"), int.from_bytes(header[28:], "little")


def iter_wav_chunks(section: Section) -> Iterator[tuple[bytes, int, int]]:
    """Yield the ID of each chunk of a WAV file, and the offset and size of its content."""
    offset = 12
    while len(header := section.read_at(offset, 8)) == 8:
        size = int.from_bytes(header[4:], "little")
        if header.startswith(b"data") and (rf64_sizes := _read_rf64_sizes(section)):
            _, size = rf64_sizes
        yield header[:4], offset + 8, size
        offset += 8 + size + size % 2


def has_trailing_wav_samples(section: Section) -> bool:
    """Return whether samples follow a WAV's stated data size, as after an interrupted recording."""
    for chunk_id, offset, size in iter_wav_chunks(section):
        if chunk_id == b"data":
            end = offset + size + size % 2
            # Some programs omit the padding byte of an odd-sized chunk.
            next_headers = (section.read_at(end - skipped, 8) for skipped in (0, size % 2))
            return section.size > end + MIN_TRAILING_BYTES and not any(
                map(is_wav_chunk, next_headers)
            )
    return False


def _parse_id3_size(header: bytes) -> int:
    """Return the size in bytes of the leading ID3v2 tag, or 0 if there is none."""
    if len(header) < 10 or not header.startswith(b"ID3"):
        return 0
    footer_size = 10 if header[5] & 0x10 else 0
    return 10 + footer_size + sum(byte << 7 * index for index, byte in enumerate(header[9:5:-1]))


def _parse_ogg_page_size(page: bytes) -> int:
    segment_count = page[OGG_HEADER_BYTES - 1] if len(page) >= OGG_HEADER_BYTES else 0
    return (
        OGG_HEADER_BYTES
        + segment_count
        + sum(page[OGG_HEADER_BYTES : OGG_HEADER_BYTES + segment_count])
    )


def _find_chained_ogg_offsets(file_section: Section) -> Iterator[int]:
    """Yield the offset of each chained Ogg stream after the first. Each needs its own decoder."""
    previous_end = 0
    for offset in range(0, file_section.size, SEARCH_BYTES):
        data = file_section.read_at(offset, SEARCH_BYTES + len(OGG_FIRST_PAGE) - 1)
        index = -1
        while (index := data.find(OGG_FIRST_PAGE, index + 1)) >= 0:
            start = offset + index
            if start != previous_end:  # the first pages of one recording's tracks are adjacent
                yield start
            previous_end = start + _parse_ogg_page_size(
                file_section.read_at(start, OGG_HEADER_BYTES + 255)
            )


def describe_truncation(
    section: Section, stream: av.AudioStream, decoded_seconds: float
) -> str | None:
    """Return an error message if the `decoded_seconds` of `stream` are incomplete, or else None."""
    container, header = stream.container, section.read_at(0, 10)
    format_name = container.format.name.split(",")[0]
    if format_name == "wav" and not header.startswith(b"RIFX"):
        riff_size = int.from_bytes(header[4:8], "little")
        stated_size, _ = _read_rf64_sizes(section) or (
            riff_size * (riff_size < UNKNOWN_WAV_SIZE),
            0,
        )
        if section.size + 128 < stated_size:  # some programs miscount the header size
            return f"the file is truncated: {section.size} bytes, expected {stated_size}"
    elif format_name == "ogg":
        tail = section.read_at(max(section.size - MAX_OGG_PAGE_BYTES, 0), MAX_OGG_PAGE_BYTES)
        last_page = tail[tail.rfind(OGG_PAGE) :]
        if _parse_ogg_page_size(last_page) > len(last_page):
            return "the file is truncated: its last Ogg page is incomplete"

    first_frame = section.read_at(_parse_id3_size(header), 64) if format_name == "mp3" else b""
    if format_name in FORMATS_WITH_DURATION or any(
        marker in first_frame for marker in (b"Xing", b"Info", b"VBRI")
    ):
        stated_seconds = 0.0
        if stream.duration and stream.time_base:
            stated_seconds = float(stream.duration * stream.time_base)
        elif isinstance(container, av.container.InputContainer) and len(container.streams) == 1:
            stated_seconds = (container.duration or 0) / av.time_base
        if decoded_seconds < 0.99 * stated_seconds - DURATION_TOLERANCE_SECONDS:
            return f"the header states a duration of {stated_seconds:.1f} s"
    return None


def describe_open_error(section: Section) -> str:
    header = section.read_at(0, 64).lstrip().lower()
    if not section.size:
        return "the file is empty"
    if header.startswith(b"version https://git-lfs"):
        return "the file is a Git LFS pointer, not audio (run git lfs pull)"
    if header.startswith((b"<!doctype", b"<html", b"<?xml")):
        return "the file is a web page, not audio (a failed download?)"
    return "the file is not audio in a known format, or its header is corrupt"
