import struct
from pathlib import Path

import pytest

from psd_torch.audio.start_time import read_start_time

AUDIOMOTH = "Recorded at 19:30:05 02/06/2023 ({}) by AudioMoth 24A04F085FDF2793 at medium gain."


def write_chunks(name, comment=None, guano=None):
    """Write a WAV file with AudioMoth's comment before its samples, and GUANO after them."""

    def pack_chunk(chunk_id, content):
        return struct.pack("<4sI", chunk_id, len(content)) + content + bytes(len(content) % 2)

    body = b"WAVE" + pack_chunk(b"fmt ", struct.pack("<HHIIHH", 1, 1, 8000, 16000, 2, 16))
    if comment:
        body += pack_chunk(b"LIST", b"INFO" + pack_chunk(b"ICMT", comment.encode()))
    body += pack_chunk(b"data", bytes(16000))
    if guano:
        body += pack_chunk(b"guan", f"GUANO|Version: 1.0\n{guano}".encode())
    Path(name).write_bytes(pack_chunk(b"RIFF", body))
    return Path(name)


def read_iso_time(path):
    return (start_time := read_start_time(path)) and start_time.isoformat()


@pytest.mark.parametrize(
    "stem",
    [
        "20230602_193005",
        "24A04F085FDF2793_20230602_193005T",
        "S4A01234_20230602_193005",
        "SM3_0+1_20230602$193005",
        "site 2023-06-02 19.30.05",
        "20230602193005",
        "20230602_193005-0700",
    ],
)
def test_year_first_name_gives_naive_time(stem):
    assert read_iso_time(write_chunks(f"{stem}.WAV")) == "2023-06-02T19:30:05"


@pytest.mark.parametrize(
    "stem",
    [
        "02-06-2023_193005",
        "02062023_193005",
        "20112012_193005",
        "230602_193005",
        "20230602",
        "20230231_193005",
        "19700101_000000",
        "20230602_073005 PM",
        "20230602_193005_20230603_060000",
        "20230602_193005_0012.500s",
        "120230602193005",
    ],
)
def test_ambiguous_or_invalid_name_gives_none(stem):
    assert read_start_time(write_chunks(f"{stem}.wav")) is None


@pytest.mark.parametrize(
    ("stem", "comment", "guano", "expected_suffix"),
    [
        ("20230602T193005+1000_a", None, None, "+10:00"),
        ("20230602_193005Z", None, None, "+00:00"),
        ("647A4345", AUDIOMOTH.format("UTC"), None, "+00:00"),
        ("20230602_193005", AUDIOMOTH.format("UTC-3:30"), None, "-03:30"),
        ("20230602_173005", AUDIOMOTH.format("UTC+2"), None, "+02:00"),
        ("a", None, "Timestamp: 2023-06-02T19:30:05", ""),
        ("SMM01_20230602_193005", None, "Timestamp:2023-06-02 19:30:05-4:00", "-04:00"),
        ("20230602_193005", None, "Timestamp: unknown", ""),
        ("20230602_203005", AUDIOMOTH.format("UTC"), None, None),
        ("a", AUDIOMOTH.format("UTC+99"), None, None),
        ("a", None, "Timestamp: 2023-06-02", None),
        ("20230602_193005", None, "Timestamp: 0001-01-01T00:00:00+01:00", None),
        ("20230602_193005", None, "TE: 10", None),
    ],
)
def test_metadata_gives_time_and_zone_unless_contradicted(stem, comment, guano, expected_suffix):
    expected = None if expected_suffix is None else f"2023-06-02T19:30:05{expected_suffix}"
    assert read_iso_time(write_chunks(f"{stem}.wav", comment, guano)) == expected
