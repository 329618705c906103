"""Tests that models reject out-of-band or uninformative input and report chance-level accuracy."""

from pathlib import Path

import numpy as np
import pytest
from scipy.io import wavfile

import psd_torch
from psd_torch import InputError
from psd_torch.audio.noise import make_noise
from tests.commands import BASE_OVERRIDES, QUICK_OVERRIDES, read_csv, run_cli, run_cli_checked
from tests.recordings import make_recording, write_recording
from tests.signals import SAMPLE_RATE
from tests.tasks.conftest import BASE

pytestmark = pytest.mark.slow

BAT_SAMPLE_RATE = 384_000
SWEEP_HZ_BY_SPECIES = {"noctule": (28_000, 20_000), "pipistrelle": (70_000, 45_000)}
NOISE_BY_SPECIES = {"noctule": "pink", "pipistrelle": "machine"}
CALL_START_SECONDS = (0.1, 0.3)


def write_bat(path, species, noise_kind, seed):
    rng, time = np.random.default_rng(seed), np.arange(BAT_SAMPLE_RATE // 100) / BAT_SAMPLE_RATE
    noise = make_noise(noise_kind, BAT_SAMPLE_RATE // 2, BAT_SAMPLE_RATE, (), rng)
    samples = 0.002 * noise / noise.std()
    for start in CALL_START_SECONDS:
        frequencies_hz = np.linspace(*SWEEP_HZ_BY_SPECIES[species], len(time)) * rng.uniform(
            0.96, 1.04
        )
        call = (
            0.3
            * np.sin(2 * np.pi * frequencies_hz.cumsum() / BAT_SAMPLE_RATE)
            * np.hanning(len(time))
        )
        samples[int(start * BAT_SAMPLE_RATE) :][: len(time)] += call
    path.parent.mkdir(parents=True, exist_ok=True)
    wavfile.write(path, BAT_SAMPLE_RATE, samples.astype(np.float32))


@pytest.fixture(scope="module")
def bats(tmp_path_factory):
    """A bat corpus. In `new`, each species has the other species' background noise."""
    root = tmp_path_factory.mktemp("bats")
    for species, other in zip(SWEEP_HZ_BY_SPECIES, reversed(SWEEP_HZ_BY_SPECIES), strict=True):
        for seed in range(6):
            write_bat(
                root / f"train/{species}/{seed}.wav", species, NOISE_BY_SPECIES[species], seed
            )
        write_bat(root / f"new/{species}.wav", species, NOISE_BY_SPECIES[other], 9)
    return root


@pytest.mark.parametrize("command", ["train", "evaluate"])
def test_ultrasonic_corpus_is_rejected_with_time_expansion_hint(bats, command):
    folds = ["protocol.folds=2"] * (command == "evaluate")
    result = run_cli(command, "model=general", f"data.root={bats}/train", *folds, *BASE_OVERRIDES)
    assert "outside the model's band" in result.error and "time_expansion=" in result.error
    assert "Using recipe general, with frequency range 0 Hz to 11 kHz" in result.err


def test_time_expansion_classifies_bats_and_reports_original_times(bats):
    arguments = f"data.root={bats}/train", "time_expansion=10", "training.frames.steps=100"
    run_cli_checked("train", "model=general", "output_dir=run", *arguments, *BASE_OVERRIDES)
    model, new_paths = psd_torch.load("run"), sorted(Path(bats, "new").iterdir())
    assert model.predict(new_paths, threshold=0.5) == list(SWEEP_HZ_BY_SPECIES)
    events = model.detect(new_paths[1], threshold=0.3)
    assert (
        events[0].start == pytest.approx(CALL_START_SECONDS[0], abs=0.01) and events[-1].end < 0.33
    )
    assert float(
        model.extract(wavfile.read(new_paths[0])[1], BAT_SAMPLE_RATE).end[-1]
    ) == pytest.approx(0.5)

    run_cli_checked(
        "search",
        f"input={bats}/train",
        f"query={new_paths[1]}",
        "time_expansion=10",
        "output_dir=o",
    )
    assert all("pipistrelle" in row["path"] for row in read_csv("o/matches.csv")[:6])
    run_cli_checked("extract", f"input={new_paths[0]}", "output_dir=features", "time_expansion=10")
    assert (
        "another model" in run_cli("extract", f"input={new_paths[0]}", "output_dir=features").error
    )


@pytest.mark.parametrize("command", ["predict", "detect", "search"])
def test_out_of_band_file_is_skipped_with_reason(trained, corpus, command):
    write_recording(Path("in/whistle.wav"), [(0, 1, "whistle")], 1, labelled=False)
    in_band_path = write_recording(Path("in/hum.wav"), [(0, 1, "hum")], 1, labelled=False)
    query = [f"query={in_band_path}"] * (command == "search")
    run_cli_checked(command, f"model={trained}", "input=in", "output_dir=o", *query)
    (row,) = read_csv("o/skipped.csv")
    assert row["path"].endswith("whistle.wav") and "65 Hz to 1.05 kHz; set model" in row["reason"]


def write_clips(kinds, count=5):
    for kind in kinds:
        for seed in range(count):
            write_recording(Path(f"clips/{kind}/{seed}.wav"), [(0, 1, kind)], 1, seed, False)


def test_default_recipe_rejects_class_above_its_band():
    write_clips(["hum", "whistle"])
    assert "5 of 5 clips of whistle" in run_cli("train", "data.root=clips", *QUICK_OVERRIDES).error


def make_scaled_noise(kind, level_db, seed=0):
    noise = make_noise(kind, 3 * SAMPLE_RATE, SAMPLE_RATE, (), np.random.default_rng(seed))
    return (noise / noise.std() * 10 ** (level_db / 20)).astype(np.float32)


def test_low_level_stationary_noise_gets_no_label_unless_it_is_a_class():
    write_clips(["hum", "rattle"])
    run_cli_checked("train", "model=general", "data.root=clips", "output_dir=loud", *BASE_OVERRIDES)
    model = psd_torch.load("loud")
    for kind in ("pink", "rumble", "machine"):
        for level_db in (-80, -62):
            assert model.judge(model.extract(make_scaled_noise(kind, level_db), SAMPLE_RATE))[
                :2
            ] == (
                "",
                0,
            )
    attenuated = make_recording([(1, 1.5, "rattle")], 3, noise_db=-45) / 300
    assert model.judge(model.extract(attenuated, SAMPLE_RATE)).label == "rattle"

    Path("clips/room").mkdir()
    for seed in range(5):
        wavfile.write(
            f"clips/room/{seed}.wav", SAMPLE_RATE, make_scaled_noise("rumble", -75, seed + 1)
        )
    run_cli_checked("train", "model=general", "data.root=clips", "output_dir=room", *BASE_OVERRIDES)
    model = psd_torch.load("room")
    assert model.judge(model.extract(make_scaled_noise("rumble", -80), SAMPLE_RATE)).label == "room"


def test_train_and_evaluate_warn_about_chance_level_accuracy():
    for seed in range(60):
        write_recording(Path(f"clips/{'ab'[seed % 2]}/{seed}.wav"), [(0, 1, "rattle")], 1, seed, 0)
    for command in ("train", "evaluate"):
        result = run_cli_checked(
            command, f"model={BASE}", "data.root=clips", f"output_dir={command}", *BASE_OVERRIDES
        )
        assert "no better than chance" in result.err + result.out
    write_clips(["hum"], 30)
    assert (
        "chance"
        not in run_cli_checked(
            "train", f"model={BASE}", "data.root=clips", "output_dir=o", *BASE_OVERRIDES
        ).err
    )


def test_train_rejects_continuous_labels(corpus):
    rows = [f"{path},{k / 7:.2f}" for k, path in enumerate(corpus.glob("*/*.wav"))]
    Path("clips.csv").write_text("\n".join(["path,label", *rows]))
    assert (
        "classifier=regression" in run_cli("train", "data.root=clips.csv", *QUICK_OVERRIDES).error
    )


@pytest.mark.parametrize("row_count", [3, 4, 10])
def test_features_rejects_batch_of_clips_as_channels(row_count):
    model, clips = (
        psd_torch.load("general"),
        np.random.default_rng(0).normal(size=(row_count, 8000)),
    )
    with pytest.raises(InputError, match=f"could be {row_count} clips"):
        model.features(clips, 16000)
    if row_count < 8:
        assert model.embed(clips + clips[0], 16000).shape == (256,)
