"""Results that must not depend on the noise level, the targets' offset or the entry point."""

from pathlib import Path

import numpy as np
import pytest
import torch
from scipy.io import wavfile

import psd_torch
from psd_torch import InputError
from tests.commands import BASE_OVERRIDES, read_csv, run_cli_checked, run_cli_evaluate
from tests.recordings import make_random_events, make_recording, write_recording
from tests.signals import SAMPLE_RATE, make_silence
from tests.tasks.conftest import BASE, KINDS, fit, synthesize_clips

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def small_model(private_cache):
    return psd_torch.fit(*synthesize_clips(4), SAMPLE_RATE, overrides=["workers=0"])


@pytest.mark.parametrize("noise_db", [-70, -60, -50, -45])
def test_twelve_clips_find_ten_tones_at_any_noise_level(small_model, noise_db):
    expected = [(2 + 3 * index, 3 + 3 * index, "hum") for index in range(10)]
    events = small_model.detect(make_recording(expected, 32, 1, noise_db), SAMPLE_RATE)
    assert [event.label for event in events] == ["hum"] * 10
    np.testing.assert_allclose([row[:2] for row in events], [row[:2] for row in expected], atol=0.2)


def test_gap_decides_whether_close_tones_merge(small_model):
    audio = make_recording([(2, 3, "hum"), (3.45, 4.45, "hum")], 7, 1)
    assert [len(small_model.detect(audio, SAMPLE_RATE, gap=gap)) for gap in (0, 1)] == [2, 1]


@pytest.mark.parametrize("method", ["embed", "features", "extract", "predict", "detect"])
def test_every_entry_point_refuses_sound_outside_the_band(small_model, method):
    tone = np.sin(2 * np.pi * 30_000 * np.arange(96_000) / 96_000) / 4
    with pytest.raises(InputError, match="time_expansion"):
        getattr(small_model, method)(tone, 96_000)


def test_timeline_applies_the_threshold(get_model):
    psd_torch.save(get_model("classification"), "model.safetensors")
    write_recording(Path("hum.wav"), [(0, 3, "hum")], 3, labelled=False)
    for threshold, expected in ((0.01, {"hum"}), (1, {""})):
        arguments = "input=hum.wav", "timeline=true", f"threshold={threshold}"
        run_cli_checked(
            "predict", "model=model.safetensors", f"output_dir=out{threshold}", *arguments
        )
        assert {row["label"] for row in read_csv(f"out{threshold}/timeline.csv")} == expected


def test_users_skipped_file_is_kept(get_model):
    psd_torch.save(get_model("classification"), "model.safetensors")
    write_recording(Path("audio/hum.wav"), [(0, 1, "hum")], 1, labelled=False)
    Path("out").mkdir()
    Path("out/skipped.csv").write_text("my notes\n")
    run_cli_checked("predict", "model=model.safetensors", "input=audio", "output_dir=out")
    assert Path("out/skipped.1.csv").read_text() == "my notes\n"


def test_empty_predictions_count_against_recall(get_model):
    psd_torch.save(get_model("classification"), "model.safetensors")
    for kind in KINDS:
        write_recording(Path(f"test/{kind}/0.wav"), [(0, 1, kind)], 1, 50, labelled=False)
        wavfile.write(
            f"test/{kind}/1.wav",
            SAMPLE_RATE,
            make_recording([(0, 2, "hum")], 2, KINDS.index(kind)) / 100,
        )
    report = run_cli_evaluate(
        "model=model.safetensors", "data.root=test", "protocol=test", *BASE_OVERRIDES
    )
    assert report["accuracy"] == report["balanced_accuracy"] == pytest.approx(0.5)
    assert report["no_label"] == [1, 1, 1]


def test_regression_does_not_depend_on_the_targets_offset():
    clips, labels = synthesize_clips(6)
    targets = 10.0 * np.array(list(map(KINDS.index, labels)))
    near, far = (
        np.array(fit(clips, targets + offset, "classifier=regression").predict(clips, SAMPLE_RATE))
        - offset
        for offset in (0, 1.7e9)
    )
    np.testing.assert_allclose(far, near, atol=0.05)
    np.testing.assert_allclose(far, targets, atol=2)


def test_partial_labels_give_recall_and_keep_the_threshold():
    for seed in range(6):
        write_recording(Path(f"data/{seed}.wav"), *make_random_events(KINDS[:2], 12, seed), seed)
    arguments = f"model={BASE}", "data.root=data", "training.frames.steps=40", *BASE_OVERRIDES
    outcome = run_cli_checked("train", "data.exhaustive=false", "output_dir=run", *arguments)
    assert "recall" in outcome.out + outcome.err and "F1" not in outcome.out + outcome.err
    assert psd_torch.load("run").frame_head.settings.decoding.threshold == 0.5


def test_validation_within_groups_is_reported():
    rows = ["path,label,group"]
    for index, (clip, label) in enumerate(zip(*synthesize_clips(6), strict=True)):
        wavfile.write(f"{index}.wav", SAMPLE_RATE, clip)
        rows.append(f"{index}.wav,{label},{label} speaker")
    Path("clips.csv").write_text("\n".join(rows))
    outcome = run_cli_checked(
        "train", f"model={BASE}", "data.root=clips.csv", "output_dir=run", *BASE_OVERRIDES
    )
    assert "could not be held out" in outcome.out + outcome.err


def test_half_precision_and_autocast_change_nothing(small_model):
    clip = make_recording([(0, 1, "whistle")], 1, 70)
    expected = small_model.judge(small_model.extract(clip, SAMPLE_RATE))
    with torch.autocast("cpu", torch.bfloat16):
        assert small_model.half().judge(small_model.extract(clip, SAMPLE_RATE)) == expected


def test_stream_accepts_a_column_and_refuses_raw_bytes(small_model):
    clip = make_recording([(0, 1, "whistle")], 1, 70)
    stream = small_model.stream(SAMPLE_RATE)
    assert stream.push(clip[:, None]).labels + stream.finish().labels == ["whistle"]
    for convert in (bytes, bytearray, memoryview):
        with pytest.raises(InputError, match="frombuffer"):
            small_model.stream(SAMPLE_RATE).push(convert(make_silence(0.1).tobytes()))
