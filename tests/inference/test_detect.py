import io
import json
import signal
import subprocess
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch

import psd_torch
from psd_torch.audio import decoding
from psd_torch.datasets.annotations import parse_annotations
from psd_torch.inference import detect, parquet_shards
from psd_torch.settings.data import DataSettings
from tests.commands import (
    BASE_OVERRIDES,
    BIN_DIRECTORY,
    ROOT,
    read_csv,
    read_scalars,
    run_cli,
    run_cli_checked,
)
from tests.recordings import make_random_events, make_recording, write_recording
from tests.signals import SAMPLE_RATE, make_silence, make_white_noise
from tests.sounds import write_audio_file
from tests.tasks.conftest import BASE

pytestmark = pytest.mark.slow

# Covers an event at sample 0, two adjacent events, a long event and a short event.
TRUTH = [(0, 1, "hum"), (6, 7, "whistle"), (7, 8.5, "hum"), (11, 19, "hum"), (21, 21.4, "whistle")]
SECONDS = 23
SHORT_SCHEDULE = tuple(
    f"training.frames.{setting}" for setting in ("steps=100", "batch_size=4", "passes=10")
)
# For timed labels, where detection does not use the clip head.
NO_AUGMENTATION = tuple(
    f"classifier.{name}=[]" for name in ("speeds", "sample_rates", "noise_db", "rooms")
)


def assert_events(actual, expected, tolerance=0.15):
    assert [event[2] for event in actual] == [event[2] for event in expected]
    times = [[event[:2] for event in events] for events in (actual, expected)]
    np.testing.assert_allclose(*times, atol=tolerance)


def train_on(root, *arguments, model=BASE):
    directory = root.with_name(f"{root.name}_run")
    paths = f"data.root={root}", f"output_dir={directory}"
    run_cli_checked("train", f"model={model}", *paths, *BASE_OVERRIDES, *SHORT_SCHEDULE, *arguments)
    return directory


@pytest.fixture(scope="module")
def annotated_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("annotated")
    for seed in range(2):  # the rattles have no label, and so are background
        path = write_recording(
            directory / f"{seed}.wav",
            *make_random_events(["hum", "whistle", "rattle"], 9, seed),
            seed,
        )
        lines = path.with_suffix(".txt").read_text().splitlines(keepends=True)
        path.with_suffix(".txt").write_text("".join(line for line in lines if "rattle" not in line))
    return directory


@pytest.fixture(scope="module")
def trained(annotated_directory, private_cache):
    return train_on(annotated_directory, *NO_AUGMENTATION, model="general")


@pytest.fixture(scope="module")
def field_recording(tmp_path_factory):
    return write_recording(tmp_path_factory.mktemp("new") / "field.wav", TRUTH, SECONDS, 9, False)


def read_events(directory):
    rows = read_csv(Path(directory, "events.csv"))
    return [(float(row["start"]), float(row["end"]), row["label"]) for row in rows]


def test_detect_locates_events_with_subsecond_accuracy(trained, field_recording):
    run_cli_checked(
        "detect",
        f"model={trained}",
        f"input={field_recording}",
        "annotations=audacity",
        "output_dir=o",
    )
    assert list(read_csv("o/events.csv")[0]) == ["path", "start", "end", "label", "score"]
    assert_events(read_events("o"), TRUTH)
    labels = parse_annotations(Path("o/annotations/field.txt"), DataSettings()).rows
    assert_events([(*row.span, row.label) for _, row in labels], read_events("o"), 1e-3)
    rerun = run_cli("detect", f"model={trained}", f"input={field_recording}", "output_dir=o")
    assert "already holds events.csv" in rerun.error


def test_detect_with_workers_skips_unreadable_file_and_separates_equal_stems(trained):
    for name, label in (("a.wav", "hum"), ("a.flac", "whistle")):
        write_recording(Path("in", name), [(1, 2, label)], 3, labelled=False)
    Path("in/bad.wav").write_text("no audio")
    run_cli_checked(
        "detect", f"model={trained}", "input=in", "workers=2", "annotations=lab", "output_dir=o"
    )
    assert_events(read_events("o"), [(1, 2, "whistle"), (1, 2, "hum")])
    assert Path("o/annotations/a.wav.lab").read_text().split()[2::3] == ["N", "hum", "N"]
    assert [Path(row["path"]).name for row in read_csv("o/skipped.csv")] == ["bad.wav"]


def test_event_stream_matches_file_detection_within_latency(model, field_recording):
    samples, stream, events = (
        decoding.read_audio(field_recording, SAMPLE_RATE),
        model.event_stream(SAMPLE_RATE),
        [],
    )
    for start in range(0, len(samples), 9001):
        for event in stream.push(samples[start : start + 9001]):
            assert start / SAMPLE_RATE - event.end <= stream.latency
            events.append(event)
    assert len(events) >= 3
    events, expected = events + stream.finish(), model.detect(field_recording)
    assert_events(events, expected, 1e-6)
    np.testing.assert_allclose(
        [event.score for event in events], [event.score for event in expected], atol=1e-3
    )


def shorten_header_size(content):
    """Return the WAV with a header that declares 1 s, like a recorder's header beyond 2 GB."""
    return content[:40] + (2 * SAMPLE_RATE).to_bytes(4, "little") + content[44:]


def encode_flac(content):
    samples = np.frombuffer(content[44:], np.int16) / 2**15
    return write_audio_file(Path("a.flac"), samples, codec="flac", container="flac").read_bytes()


def test_detect_reads_past_data_size_in_wav_header(model, field_recording):
    Path("long.wav").write_bytes(shorten_header_size(field_recording.read_bytes()))
    assert_events(model.detect("long.wav"), TRUTH)


@pytest.mark.parametrize(
    ("transform", "rate_arguments"),
    [
        (shorten_header_size, []),
        (lambda content: content[44:], [f"sample_rate={SAMPLE_RATE}"]),
        (lambda content: content, ["sample_rate=8000"]),
        (encode_flac, []),
    ],
)
def test_detect_from_pipe_finds_expected_events(trained, transform, rate_arguments, monkeypatch):
    truth = [(0, 1, "hum"), (2, 3, "whistle")]
    content = transform(write_recording(Path("a.wav"), truth, 4, 9, False).read_bytes())
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BufferedReader(io.BytesIO(content))))
    result = run_cli_checked(
        "detect", f"model={trained}", "input=-", "output_dir=o", *rate_arguments
    )
    assert read_csv("o/events.csv")[0]["path"] == "-"
    assert "latency is at most" in result.err and len(result.out.splitlines()) == len(truth)
    assert_events(read_events("o"), truth)


def test_sigterm_ends_live_input_and_flushes_open_event(trained):
    content = write_recording(Path("a.wav"), [(1, 2, "whistle"), (7, 9, "hum")], 9).read_bytes()
    command = [BIN_DIRECTORY / "psd-detect", f"model={trained}", "input=-", "output_dir=o"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        process.stdin.write(content + content[-200_000:-190_000] * 9)  # exceeds the pipe buffer
        process.stdin.flush()
        assert b"whistle" in process.stdout.readline()
        process.send_signal(signal.SIGTERM)
        assert process.wait(60) == 0
    assert [row[2] for row in read_events("o")] == ["whistle", "hum"]


def test_interrupted_detect_resumes_with_remaining_files(trained):
    for seed in range(4):
        write_recording(Path(f"in/{seed}.wav"), [(1, 2, "hum")], 3, seed, labelled=False)
    arguments = f"model={trained}", "input=in", "workers=0", "output_dir=o"
    with (
        mock.patch.object(parquet_shards, "MAX_SHARD_SECONDS", 0),
        mock.patch.object(
            detect,
            "to_binary_column",
            side_effect=[mock.DEFAULT] * 2 + [KeyboardInterrupt],
            wraps=parquet_shards.to_binary_column,
        ),
    ):
        assert run_cli("detect", *arguments).status
    assert "after the 2 files" in run_cli_checked("detect", *arguments).err
    assert_events(read_events("o"), [(1, 2, "hum")] * 4)
    assert not Path("o/.finished").exists()


def test_detect_returns_one_event_for_minute_long_sound(model):
    truth = [(2, 65, "hum")]
    assert_events(model.detect(make_recording(truth, 67), SAMPLE_RATE), truth)


def test_train_separates_adjacent_short_events_and_logs_held_out_f1():
    def generate_song(seed):
        labels = np.random.default_rng(seed).choice(["hum", "whistle"], 200)
        return [(0.5 + 0.06 * k, 0.54 + 0.06 * k, label) for k, label in enumerate(labels)]

    for seed in range(3):
        write_recording(Path(f"song/{seed}.wav"), generate_song(seed), 13, seed)
    paths = f"model={BASE}", "data.root=song", "output_dir=run"
    options = "workers=0", "trainer.log_every_n_steps=10", *SHORT_SCHEDULE, *NO_AUGMENTATION
    result = run_cli_checked("train", *paths, *options)
    hum_count = sum(label == "hum" for seed in range(3) for *_, label in generate_song(seed))
    assert f"Events in the annotations: {hum_count} hum, {600 - hum_count} whistle." in result.err
    assert float(result.err.split("held-out recordings is ")[1][:4]) > 0.95
    assert "from 200 events in 1 recording." in result.err
    assert len(read_scalars("run/tensorboard", "frames/loss")) > 3
    assert_events(
        psd_torch.load("run").detect(make_recording(generate_song(9), 13, 9), SAMPLE_RATE),
        generate_song(9),
        0.02,
    )


def test_non_exhaustive_training_does_not_treat_unlabelled_audio_as_background():
    events, seconds = make_random_events(["hum", "whistle", "rattle"], 15, 0)
    path = write_recording(Path("night/a.wav"), events, seconds)
    path.with_suffix(".txt").write_text("".join(f"{a}\t{b}\thum\n" for a, b, _ in events[:6:3]))
    rows = [
        f"night/a.wav,{a},{b},{'hum' if label == 'hum' else 'background'}"
        for a, b, label in events[6:9]
    ]
    Path("checked.csv").write_text("\n".join(["path,start,end,label", *rows]))
    directory = train_on(
        Path("night"), "data.exhaustive=false", "data.reviewed=checked.csv", *NO_AUGMENTATION
    )
    assert_events(psd_torch.load(directory).detect(path), events[::3], 0.3)


def test_detect_rejects_pipe_without_audio(trained, monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BufferedReader(io.BytesIO(bytes(9000)))))
    assert "sample_rate=" in run_cli("detect", f"model={trained}", "input=-").error
    assert "only psd-detect" in run_cli("predict", f"model={trained}", "input=-").error


def test_detect_finds_events_in_loud_noise(model):
    truth = [(2, 3, "whistle"), (5, 6.5, "hum")]
    assert_events(model.detect(make_recording(truth, 9, noise_db=-33), SAMPLE_RATE), truth)


def test_detect_returns_no_events_for_silence_low_noise_and_background(model):
    rattle = make_recording([(1, 2.5, "rattle")], 4)
    assert (
        model.detect(
            np.concatenate([make_silence(2), make_white_noise(8, -50), rattle]), SAMPLE_RATE
        )
        == []
    )
    assert (
        model.detect(
            np.concatenate([make_silence(2), make_white_noise(8, -60)]), SAMPLE_RATE, threshold=0
        )
        == []
    )


def test_predict_with_auto_threshold_leaves_unknown_class_unlabelled():
    for label in ("hum", "whistle"):
        for seed in range(6):
            write_recording(Path(f"clips/{label}/{seed}.wav"), [(0, 1, label)], 1, seed + 1, False)
    trained = train_on(Path("clips"))
    for label in ("hum", "rattle"):
        write_recording(Path(f"in/{label}.wav"), [(0, 1, label)], 1, labelled=False)
    run_cli_checked("predict", f"model={trained}", "input=in", "threshold=auto", "output_dir=o")
    rows = [(row["label"], row["note"]) for row in read_csv("o/predictions.csv")]
    assert rows == [("hum", ""), ("", "it is unlike any class")]


def test_svm_head_detects_events_from_whole_clips_with_named_background(tmp_path):
    for label in ("hum", "whistle", "rattle"):
        for seed in range(6):
            write_recording(tmp_path / f"clips/{label}/{seed}.wav", [(0, 1, label)], 1, seed, False)
    root = tmp_path / "clips"
    model = psd_torch.load(
        train_on(root, "classifier=svm", "data.background=Rattle", model="general")
    )
    assert model.background == "rattle" and model.threshold == float(model.guard.threshold)
    truth = [(1, 2, "whistle"), (6, 7, "hum")]
    assert_events(
        model.detect(make_recording([*truth, (3.5, 4.5, "rattle")], 9), SAMPLE_RATE), truth
    )
    assert "is no class" in run_cli("train", f"data.root={root}", "data.background=rain").error


def test_overlapping_labels_produce_overlapping_events(tmp_path):
    events = [(1, 2, "hum"), (4, 5, "whistle"), (7, 10, "hum"), (8, 9, "whistle")]
    for seed in range(4):
        write_recording(tmp_path / f"tags/{seed}.wav", events, 12, seed)
    model = psd_torch.load(train_on(tmp_path / "tags", *NO_AUGMENTATION))
    truth = [(1, 9, "hum"), (3, 4.5, "whistle")]
    assert_events(model.detect(make_recording(truth, 11, seed=7), SAMPLE_RATE), truth)


def test_train_accepts_single_class_and_decodes_recording_once_for_all_rows(tmp_path, monkeypatch):
    events, seconds = make_random_events(["whistle"], 12, 0)
    write_recording(tmp_path / "one.wav", events, seconds, labelled=False)
    rows = [f"one.wav,0:{start:06.3f},{end},{label}" for start, end, label in events]
    (tmp_path / "rows.csv").write_text("\n".join(["path,start,end,label", *rows]))
    opened, sections = [], decoding.containers.iter_sections
    monkeypatch.setattr(
        decoding.containers, "iter_sections", lambda f: opened.append(f) or sections(f)
    )
    model = psd_torch.load(train_on(tmp_path / "rows.csv", *NO_AUGMENTATION))
    assert (
        model.classes == ["background", "whistle"] and len(opened) <= 2
    )  # one open checks for truncation
    assert_events(model.detect(tmp_path / "one.wav"), events)


def test_format_1_model_detects_sound_and_ignores_silence():
    model = psd_torch.load(ROOT / "tests/stored/version_1.safetensors")
    events = model.detect(
        torch.from_numpy(make_recording([(2, 5, "hum")], 9)), SAMPLE_RATE, threshold=0
    )
    assert (events[0].start, events[-1].end) == pytest.approx((2, 5), abs=0.25)
    assert 0 < model.threshold <= 0.5


def test_evaluate_counts_events_and_embeds_audio_of_errors(trained):
    write_recording(Path("test/a.wav"), [(1, 2, "hum"), (4, 5, "whistle"), (7, 8, "hum")], 12)
    Path("test/a.txt").write_text("1\t2\thum\n4\t5\t<b>\n7\t8\thum\n10\t11\thum\n")
    run_cli_checked(
        "evaluate", f"model={trained}", "protocol=test", "data.root=test", "output_dir=o"
    )
    report = json.loads(Path("o/report.json").read_text())
    assert (report["hits"], report["false_alarms"], report["misses"]) == (2, 1, 2)
    assert report["false_alarms_an_hour"] == pytest.approx(300)
    assert report["by_class"]["hum"]["event_recall"] == pytest.approx(2 / 3)
    assert report["share_of_time_right"] == pytest.approx(10 / 12, abs=0.05)
    page = Path("o/report.html").read_text()
    assert page.count("<audio") == 3 and "<b>" not in page
    run_cli_checked(
        "evaluate",
        f"model={trained}",
        "protocol=test",
        "data.root=test",
        "shortest=2",
        "output_dir=p",
    )
    assert json.loads(Path("p/report.json").read_text())["hits"] == 0
