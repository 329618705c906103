from datetime import datetime
from pathlib import Path

import numpy as np
import pytest
from scipy.io import wavfile

from psd_torch.datasets.reviewed import read_annotation_files
from psd_torch.detection.decoder import Event
from psd_torch.inference.annotation_files import RecordingEvents
from psd_torch.inference.event_clips import export_clips
from psd_torch.settings.data import DataSettings
from tests.commands import ROOT, read_csv, run_cli, run_cli_checked
from tests.recordings import write_recording

MODEL = ROOT / "tests" / "stored" / "version_3_ridge.safetensors"
RATE = 48000


def write_noise(path, seconds=3):
    path.parent.mkdir(exist_ok=True)
    samples = np.random.default_rng(0).integers(-3000, 3000, seconds * RATE, np.int16)
    wavfile.write(path, RATE, samples)
    return samples


def test_clips_hold_source_samples_with_context(tmp_path):
    samples = write_noise(path := tmp_path / "a.wav")
    events = [Event(0.1, 0.2, "owl", 1), Event(1, 1.5, "owl", 1), Event(2.75, 3, "fox", 1)]
    export_clips(Path("clips"), [RecordingEvents(path, events, 3)], 1, 0)
    expected = {
        "owl/a_0000.100s": (0, 0.7),
        "owl/a_0001.000s": (0.5, 2),
        "fox/a_0002.750s": (2.25, 3),
    }
    for name, (start, end) in expected.items():
        sample_rate, actual = wavfile.read(f"clips/{name}.wav")
        assert sample_rate == RATE
        np.testing.assert_allclose(actual, samples[round(start * RATE) : round(end * RATE)], atol=1)


def test_any_label_and_name_gives_distinct_file_inside_directory(tmp_path):
    labels = ["..", ".", "../../up", str(tmp_path / "x"), "a/b", "a\\b", "a_b", "a_b_2", "CM", "Cm"]
    labels += ["CON", " ", "é" * 300, "é" * 301, "a\0\n"]
    paths = [tmp_path / name for name in ("x/a.wav", "x/a.WAV", "x_a.wav", "n" * 250 + ".wav")]
    for path in paths:
        write_noise(path, 1)
    Path("out/clips").mkdir(parents=True)
    Path("out/clips/notes.txt").touch()
    before = set(tmp_path.rglob("*"))
    events = [Event(0, 0.1, label, 1) for label in labels]
    export_clips(Path("out/clips"), [RecordingEvents(path, events, 1) for path in paths], 1, 2)
    created = {path for path in set(tmp_path.rglob("*")) - before if path.is_file()}
    created.remove(tmp_path / "out/clips.1/notes.txt")
    assert {path.parent.parent for path in created} == {tmp_path / "out/clips"}
    assert len({str(path).casefold() for path in created}) == len(labels) * len(paths)


def test_detect_writes_clips_and_timestamps_and_table_remains_reviewable():
    for name in ("20231231_235959.wav", "01-02-2023_120000.wav"):
        write_recording(Path("in", name), [(2, 3, "hum")], 5, labelled=False)
    arguments = f"model={MODEL}", "export_clips=true", "threshold=0.01", "workers=0"
    run_cli_checked("detect", "input=in", "output_dir=out", *arguments)
    rows = read_csv("out/events.csv")
    assert len({row["path"] for row in rows}) == 2
    assert len(list(Path("out/clips").glob("*/*.wav"))) == len(rows)
    for row in rows:
        if "01-02" in row["path"]:
            assert row["timestamp"] == ""
        else:
            elapsed = datetime.fromisoformat(row["timestamp"]) - datetime(2023, 12, 31, 23, 59, 59)
            assert elapsed.total_seconds() == pytest.approx(float(row["start"]), abs=1e-6)
    table = read_annotation_files([Path("out/events.csv").absolute()], [], DataSettings())
    assert [(str(row.path), row.span, row.label) for row in table.rows] == [
        (row["path"], (float(row["start"]), float(row["end"])), row["label"]) for row in rows
    ]
    assert "not valid with input=-" in run_cli("detect", "input=-", *arguments).error
