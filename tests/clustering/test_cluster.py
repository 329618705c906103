import base64
import io
import itertools
import re
import shlex
from html.parser import HTMLParser
from pathlib import Path

import av
import numpy as np
import pytest
from scipy.io import wavfile
from sklearn.metrics import adjusted_rand_score

import psd_torch
from psd_torch.audio.decoding import read_audio
from psd_torch.clustering import page
from psd_torch.clustering.cluster import list_input
from psd_torch.clustering.items import embed_items
from psd_torch.datasets.read_errors import ReadErrors
from psd_torch.settings.commands import ClusterSettings
from tests.commands import BASE_OVERRIDES, ROOT, read_csv, run_cli, run_cli_checked
from tests.mock_gpu import use_mock_gpu
from tests.recordings import make_random_events, make_recording, write_recording
from tests.signals import SAMPLE_RATE

MODEL = ROOT / "tests" / "stored" / "version_3_ridge.safetensors"
KINDS = ("hum", "whistle", "rattle")


def run_cluster(*arguments):
    result = run_cli_checked("cluster", f"model={MODEL}", "output_dir=out", "workers=0", *arguments)
    return read_csv("out/clusters.csv"), result


def embed_input(path, device="cpu", **options):
    settings, read_errors = ClusterSettings(input=path, output_dir="", **options), ReadErrors()
    clips = list_input(path, settings.data).clips
    return *embed_items(psd_torch.load(MODEL).to(device), clips, settings, read_errors), read_errors


def write_clips(directory, kinds, count):
    # Clips with one seed would share their background noise, and so resemble each other.
    for seed, (kind, index) in enumerate(itertools.product(kinds, range(count))):
        write_recording(Path(directory, f"{kind}{index}.wav"), [(0, 1, kind)], 1, seed, False)


def write_silence(path, seconds=1):
    wavfile.write(path, SAMPLE_RATE, np.zeros(seconds * SAMPLE_RATE, np.int16))


def write_segments(path, rows):
    Path(path).write_text("path,start,end\n" + "".join(f"{n},{a},{b}\n" for n, a, b in rows))


def read_page_elements():
    elements, parser = [], HTMLParser()
    parser.handle_starttag = lambda tag, attributes: elements.append((tag, dict(attributes)))
    parser.feed(Path("out/clusters.html").read_text())
    return elements


def decode_sound(attributes):
    with av.open(io.BytesIO(base64.b64decode(attributes["data-sound"])), format="mp3") as file:
        return np.concatenate([frame.to_ndarray()[0] for frame in file.decode()])


@pytest.mark.slow
def test_guide_commands_train_classifier_and_detector_from_renamed_clusters():
    write_clips("my_audio", KINDS, 6)
    events, seconds = make_random_events(KINDS[:2], 6, 0)
    Path("found").mkdir()
    paths = [write_recording(Path(f"{k}.wav"), events, seconds, k, False) for k in range(2)]
    write_segments("found/events.csv", [(f"../{p}", a, b) for p in paths for a, b, _ in events])
    blocks = re.findall("```bash\n(.*?)```", (ROOT / "docs/clustering.md").read_text(), re.DOTALL)
    commands = [shlex.split(line) for line in "".join(blocks).splitlines()]
    assert len(commands) == 4
    for cluster_command, train_command in zip(commands[::2], commands[1::2], strict=True):
        run_cli_checked("cluster", *cluster_command[1:], f"model={MODEL}", "workers=0")
        table = Path(cluster_command[-1].removeprefix("output_dir="), "clusters.csv")
        rows, text = read_csv(table), table.read_text()
        kinds = [kind for *_, kind in events] * 2
        if not rows[0]["start"]:
            kinds = [Path(row["path"]).stem[:-1] for row in rows]
        labels = [row["label"] for row in rows]
        assert len(set(zip(labels, kinds, strict=True))) == len(set(labels)) <= 4  # none is mixed
        for row, kind in zip(rows, kinds, strict=True):
            text = text.replace(row["label"], kind)
        table.write_text(text)
        steps = "training.frames.steps=0"
        run_cli_checked("train", *train_command[2:], f"model={MODEL}", steps, *BASE_OVERRIDES)
    assert psd_torch.load("classifier").predict(Path("my_audio/rattle0.wav")) == ["rattle"]
    detections = psd_torch.load("call_detector").detect(
        make_recording(events, seconds, 9), SAMPLE_RATE
    )
    assert [event.label for event in detections] == [kind for *_, kind in events]


def test_page_plays_each_file_and_keeps_names_as_text():
    write_clips("in", KINDS[:2], 4)
    name = "hum\"'><img src=x onerror=alert(1)><h2>{{7*7}}.wav"
    Path("in/hum0.wav").rename(Path("in", name))
    write_silence("in/silent.wav")
    Path("in/empty.wav").touch()
    rows, _ = run_cluster("input=in")
    assert len(rows) == 8 and {(row["start"], row["end"]) for row in rows} == {("", "")}
    skipped = {Path(row["path"]).name for row in read_csv("out/skipped.csv")}
    assert skipped == {"silent.wav", "empty.wav"}
    elements = read_page_elements()
    assert all(a["src"].startswith("data:") for _, a in elements if "src" in a)
    points = {a["data-name"]: a for _, a in elements if "data-sound" in a}
    assert {name: point["data-cluster"] for name, point in points.items()} == {
        Path(row["path"]).name: row["label"] for row in rows
    }
    for name, point in points.items():
        samples = decode_sound(point)
        peak_hz = np.abs(np.fft.rfft(samples)).argmax() * SAMPLE_RATE / len(samples)
        assert peak_hz == pytest.approx(200 if name.startswith("hum") else 3000, rel=0.15)
    assert "already holds clusters.csv" in run_cli("cluster", "input=in", "output_dir=out").error


def test_page_limits_points_and_plays_loudest_part(monkeypatch):
    for name, value in {
        "MAX_POINTS": 7,
        "MAX_LISTED_CLUSTERS": 1,
        "TOTAL_PLAYBACK_SECONDS": 4,
    }.items():
        monkeypatch.setattr(page, name, value)
    for seed in range(12):
        write_recording(Path(f"in/{seed}.wav"), [(1.5, 2.8, KINDS[seed % 2])], 3, seed, False)
    rows, _ = run_cluster("input=in", "cluster_count=2")
    sounds = [decode_sound(a) for _, a in read_page_elements() if "data-sound" in a]
    assert len(rows) == 12 and len(sounds) == 7
    assert sum(map(len, sounds)) / SAMPLE_RATE == pytest.approx(4 + 7 * 0.06, abs=0.2)
    assert all(np.median(np.abs(samples)) > 0.05 for samples in sounds)


def test_long_file_gives_disjoint_windows_and_short_file_matches_embed():
    Path("in").mkdir()
    audio, clip = make_recording([(0, 76, "hum")], 76), make_recording([(0, 9, "rattle")], 9)
    audio[20 * SAMPLE_RATE : 40 * SAMPLE_RATE] = 0
    wavfile.write("in/long.wav", SAMPLE_RATE, audio)
    wavfile.write("in/short.wav", SAMPLE_RATE, clip)
    (*windows, whole), vectors, _ = embed_input("in")
    assert whole.is_whole_file and not any(window.is_whole_file for window in windows)
    np.testing.assert_allclose(
        vectors[-1], psd_torch.load(MODEL).embed(clip, SAMPLE_RATE), atol=1e-3
    )
    for time, expected_count in [(t + 0.01, 1) for t in (*range(20), *range(40, 76))] + [(30, 0)]:
        assert sum(window.start <= time < window.end for window in windows) == expected_count
    assert len(embed_input("in", windows=False)[0]) == 2
    assert not any(item.is_whole_file for item in embed_input("in", windows=True)[0])


@pytest.mark.parametrize("workers", [0, 3])
def test_segment_vectors_match_embed_of_excerpts(workers):
    audio = make_recording([(0, 9, "hum"), (9, 20, "rattle"), (20, 30, "whistle")], 30)
    times = [(0, 26), (1, 2), (1, 3), (11, 13), (21, 22), (29, 30.05)]  # nested, and across blocks
    for name in ("a.wav", "b.wav"):
        wavfile.write(name, SAMPLE_RATE, audio)
    Path("bad.wav").write_text("not audio")
    Path("b.wav").write_bytes(Path("b.wav").read_bytes()[:-4000])
    write_segments("m.csv", [(f"{n}.wav", *t) for n in ("a", "bad", "b") for t in times])
    items, vectors, read_errors = embed_input("m.csv", workers=workers)
    assert [(item.path.stem, *item[1:3]) for item in items] == [
        (n, *t) for n in "ab" for t in times
    ]
    assert [Path(entry.path).name for entry in read_errors.skipped] == ["bad.wav"]
    assert [Path(entry.path).name for entry in read_errors.damaged] == ["b.wav"]
    model = psd_torch.load(MODEL)
    for item, vector in zip(items, vectors, strict=True):
        excerpt = read_audio(item.path, SAMPLE_RATE)[
            int(item.start * SAMPLE_RATE) : int(item.end * SAMPLE_RATE)
        ]
        assert vector @ model.embed(excerpt, SAMPLE_RATE).numpy() > 0.99


@pytest.mark.parametrize("arguments", [["input=in/a.txt"], ["input=in", "data.annotated=true"]])
def test_short_annotated_segments_group_by_kind_and_silent_one_is_unlabelled(arguments):
    events = [(0.3 * k + 0.2, 0.3 * k + 0.28, KINDS[k % 3]) for k in range(24)]
    Path("in").mkdir()
    audio = np.pad(make_recording(events, 8), (0, 2 * SAMPLE_RATE))
    wavfile.write("in/a.wav", SAMPLE_RATE, audio)
    Path("in/a.txt").write_text("".join(f"{a}\t{b}\tx\n" for a, b, _ in [*events, (9, 9.1, "")]))
    (*rows, silent), result = run_cluster(*arguments)
    assert silent["label"] == "" and "1 segment with no sound" in result.err
    assert [float(row["start"]) for row in rows] == pytest.approx([event[0] for event in events])
    assert adjusted_rand_score([e[2] for e in events], [row["label"] for row in rows]) == 1


@pytest.mark.parametrize(
    ("segment", "argument", "message"),
    [
        (("a.wav", 0, 1), "cluster_count=2", "exceeds the 1 item"),
        (("a.wav", 0, 1), "cluster_count=0", "1 to 1000"),
        (("a.wav", 0, 1), "windows=true", "marks segments"),
        (("a.wav", 5, 7), "workers=0", "has a label at 5 s"),
        (("a.wav", 5, 5.1), "workers=0", "has a label at 5 s"),
        (("silent.wav", 0, 1), "workers=0", "is silent"),
        (("m.csv", 0, 1), "workers=0", "is readable"),
    ],
)
def test_invalid_input_gives_one_line_error(segment, argument, message):
    write_recording(Path("a.wav"), [(0, 1, "hum")], 1, labelled=False)
    write_silence("silent.wav")
    write_segments("m.csv", [segment])
    assert message in run_cli("cluster", f"model={MODEL}", "input=m.csv", argument).error


@pytest.mark.parametrize("end", [0.1, 1, ""])
def test_vectors_on_mock_gpu_match_cpu(end):
    pytest.importorskip("triton")
    write_clips("in", KINDS, 1)
    write_segments("m.csv", [(path, end and 0, end) for path in Path("in").iterdir()])
    with use_mock_gpu() as mock_gpu:
        _, actual, _ = embed_input("m.csv", "cuda")
    assert mock_gpu.launch_count and np.vecdot(actual, embed_input("m.csv")[1]).min() > 0.99
