"""The clock time at which a recording started, from a field recorder's metadata or file name.

General-purpose tags, such as BWF's origination time and MP4's creation time, are not read: an
editor sets them to the time of export.
"""

import contextlib
import logging
import re
from datetime import UTC, datetime, timedelta, timezone
from itertools import islice
from pathlib import Path

from psd_torch.audio import containers
from psd_torch.audio.containers import Section

log = logging.getLogger(__name__)

HEADER_BYTES = 4096
MAX_GUANO_BYTES = 2**16
MAX_CHUNKS = 64  # silence after a wrong data size would be read as countless empty chunks
VALID_YEARS = range(1980, 2100)  # a clock that was never set starts in 1970
TOLERANCE = timedelta(seconds=5)  # between the name and the metadata of a triggered recording
# Only year-first dates: 01-02-2024 may be in January or February.
NAME_TIME = re.compile(
    r"(?<!\d)((?:19|20)\d\d)[-_.]?(\d\d)[-_.]?(\d\d)(?P<separator>[-_T $]?)"
    r"(\d\d)[-_.:]?(\d\d)[-_.:]?(\d\d)(?!\d)(?![ _]?[AaPp][Mm](?![A-Za-z]))"
    r"(?P<zone>Z(?![A-Za-z])|[+-][01]\d(?:00|30|45)(?!\d))?"
)
EXCERPT_SUFFIX = re.compile(r"_\d+\.\d+s$")  # an offset into the recording that it names
AUDIOMOTH_TIME = re.compile(
    r"Recorded at (\d\d:\d\d:\d\d \d\d/\d\d/\d{4}) \(UTC(?:([+-])(\d+)(?::(\d\d))?)?\)"
)


def read_start_time(path: Path) -> datetime | None:
    """Return when the recording started, with its UTC offset if that is stated.

    Returns:
        None if the time is unknown or ambiguous, as when the name contradicts the metadata.
    """
    if EXCERPT_SUFFIX.search(path.stem):
        return None
    try:
        with path.open("rb") as file:
            section = Section(file, 0, path.stat().st_size)
            guano, header = _read_guano(section), section.read_at(0, HEADER_BYTES)
    except OSError:
        return None
    if guano.get("TE", "1") not in ("1", "1.0", ""):  # its seconds are not those of a clock
        return None
    stored = _parse_audiomoth_comment(header) or _parse_iso_time(guano.get("Timestamp", ""))
    named = _parse_name(path.stem)
    if stored and named and not _are_consistent(stored, named):
        log.warning("%s has no timestamps: its name says %s, its metadata %s.", path, named, stored)
        return None
    start_time = stored or named
    return start_time if start_time and start_time.year in VALID_YEARS else None


def _read_guano(section: Section) -> dict[str, str]:
    """Return the fields of a WAV file's GUANO chunk, which Song Meters and bat detectors write."""
    if containers.detect_format(section) == "wav":
        for chunk_id, offset, size in islice(containers.iter_wav_chunks(section), MAX_CHUNKS):
            if chunk_id == b"guan":
                text = section.read_at(offset, min(size, MAX_GUANO_BYTES)).decode(errors="replace")
                fields = (line.partition(":") for line in text.replace("\0", "").splitlines())
                return {key.strip(): value.strip() for key, _, value in fields}
    return {}


def _parse_iso_time(text: str) -> datetime | None:
    with contextlib.suppress(ValueError):
        if ":" in text:  # a date alone would be read as midnight
            # Wildlife Acoustics writes offsets such as -4:00.
            return datetime.fromisoformat(re.sub(r"([+-])(\d:\d\d)$", r"\g<1>0\2", text))
    return None


def _parse_audiomoth_comment(header: bytes) -> datetime | None:
    with contextlib.suppress(ValueError):
        if match := AUDIOMOTH_TIME.search(header.decode("latin-1")):
            text, sign, hours, minutes = match.groups("")
            offset = timedelta(hours=int(hours[:3] or 0), minutes=int(minutes or 0))
            zone = timezone(-offset if sign == "-" else offset)
            return datetime.strptime(text, "%H:%M:%S %d/%m/%Y").replace(tzinfo=zone)
    return None


def _parse_name(stem: str) -> datetime | None:
    """Return the one valid date and time in `stem`, or None if it has none or several."""
    times = set()
    for match in NAME_TIME.finditer(stem):
        year, month, day, separator, hour, minute, second, zone = match.groups("")
        if separator != "T" and zone != "Z":  # outside ISO 8601, -0700 may be the end time
            zone = ""
        times.add(_parse_iso_time(f"{year}-{month}-{day}T{hour}:{minute}:{second}{zone}"))
    times.discard(None)
    return times.pop() if len(times) == 1 else None


def _are_consistent(stored: datetime, named: datetime) -> bool:
    """Return whether the times agree. A name with no offset may be in local time or in UTC."""
    if stored.tzinfo and not named.tzinfo:
        differences = [named.replace(tzinfo=zone) - stored for zone in (stored.tzinfo, UTC)]
    else:
        differences = [(named if stored.tzinfo else named.replace(tzinfo=None)) - stored]
    return min(map(abs, differences)) <= TOLERANCE
