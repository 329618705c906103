import json
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

import psd_torch
from psd_torch import InputError
from psd_torch.runtime.dispatch import set_kernels_enabled
from tests.chords import make_triad
from tests.recordings import make_recording
from tests.sounds import compute_relative_error

STORED_DIRECTORY = Path(__file__).parents[1] / "stored"


def generate_chirp():
    """Return the test signal. Do not change it: the stored outputs were computed from it."""
    time = np.arange(7 * 22050) / 22050
    return sum(np.sin(2 * np.pi * k * (70 * time + 5 * time**2)) / k for k in range(1, 9)) / 4


def load_stored_model(name):
    path = STORED_DIRECTORY / f"{name}.safetensors"
    return psd_torch.load(path), json.loads(path.with_suffix(".json").read_text())


@pytest.mark.parametrize(
    "name", sorted(path.stem for path in STORED_DIRECTORY.glob("*.safetensors"))
)
def test_stored_models_reproduce_stored_output(name):
    model, expected = load_stored_model(name)
    with set_kernels_enabled(False):
        features, embedding = (
            model.extract(generate_chirp(), 22050),
            model.embed(generate_chirp(), 22050),
        )
    np.testing.assert_allclose(features.values[:2], expected["features"], atol=1e-3)
    # The root amplifies the kernels' quantisation error near zero, so compare by norm.
    fused = model.extract(generate_chirp(), 22050)
    assert compute_relative_error(fused.values, features.values) < 3e-3
    assert model.embed(generate_chirp(), 22050) @ embedding > 0.999
    assert len(model.extractor.tuned_clips) == expected.get("tuned_clip_count", 0)
    label, score = model.classify(fused)
    assert label == pytest.approx(expected["label"], abs=0.1)
    if expected["score"] is not None:
        assert score == pytest.approx(expected["score"], abs=1e-2)
    if not name.startswith("version_1"):
        assert model.threshold == pytest.approx(expected["threshold"], abs=1e-4)
        np.testing.assert_allclose(embedding, expected["embedding"], atol=2e-3)


@pytest.mark.parametrize(
    "name",
    [
        *("2_detector", "2_chords", "3_detector", "3_clip_detector", "3_tag_detector", "3_ridge"),
        *("3_tagger", "3_svm_tagger", "3_guarded_svm", "3_gda", "3_multiexp", "3_time_expansion"),
        "4_classification",
    ],
)
def test_stored_models_detect_stored_events(name):
    model, expected = load_stored_model(f"version_{name}")
    audio = make_recording([(1, 2, "whistle"), (4, 5, "hum")], 7, 9)
    if name == "2_chords":
        audio = np.concatenate(
            [make_triad(chord, 1.5, 58, reed=True) for chord in ("F#m", "D", "E")]
        )
    events = model.detect(audio, 22050)
    assert [event.label for event in events] == [event[2] for event in expected["events"]]
    times = [event[:2] for event in expected["events"]]
    np.testing.assert_allclose([event[:2] for event in events], times, atol=0.3)


def test_stored_anomaly_model_gives_stored_scores():
    model, expected = load_stored_model("version_3_novelty")
    clips = [make_recording([(0, 2, kind)], 2, 99) for kind in ("hum", "whistle", "rattle")]
    scores = [model.judge(model.extract(clip, 22050)).score for clip in clips]
    assert scores == pytest.approx(expected["clip_scores"], abs=1e-2)


def test_general_1_reproduces_stored_output():
    model, expected = psd_torch.load("general-1"), np.load(STORED_DIRECTORY / "general_1.npz")
    for name, actual in {
        "features": model.features(generate_chirp(), 22050),
        "resampled": model.features(generate_chirp(), 44100),
        "embedding": model.embed(generate_chirp(), 22050),
    }.items():
        assert compute_relative_error(actual, torch.from_numpy(expected[name]).float()) < 2e-3


def test_round_trip_preserves_model_and_rng_state(model):
    psd_torch.save(model, "copy.safetensors")
    state = torch.get_rng_state()
    copy = psd_torch.load("copy.safetensors")
    assert torch.equal(state, torch.get_rng_state())
    assert (copy.classes, copy.settings) == (model.classes, model.settings)
    torch.testing.assert_close(copy.state_dict(), model.state_dict(), atol=0, rtol=0)


@pytest.mark.parametrize(
    "corrupt",
    [
        lambda data: b"",
        lambda data: b"not a model at all",
        lambda data: data[:100],
        lambda data: data[:-1000],
        lambda data: data[:-50] + bytes([data[-50] ^ 1]) + data[-49:],
        lambda data: data.replace(b"constant_q", b"os.system_"),
    ],
)
def test_corrupt_file_raises_input_error(trained, corrupt):
    Path("bad").write_bytes(corrupt((trained / "model.safetensors").read_bytes()))
    with pytest.raises(InputError, match="damaged"):
        psd_torch.load("bad")


def test_newer_format_and_foreign_file_raise_distinct_errors(trained):
    path = trained / "model.safetensors"
    with safe_open(path, "pt") as file:
        save_file(load_file(path), "newer", file.metadata() | {"format_version": "99"})
    with pytest.raises(InputError, match="newer release"):
        psd_torch.load("newer")
    save_file(load_file(path), "foreign")
    with pytest.raises(InputError, match="not a psd_torch model"):
        psd_torch.load("foreign")
