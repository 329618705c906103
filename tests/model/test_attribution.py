from pathlib import Path

import numpy as np
import pytest
import torch

import psd_torch
from psd_torch.heads.base import TrainingSet
from psd_torch.heads.evidence import compute_feature_evidence
from psd_torch.model import attribution, time
from psd_torch.runtime.checks import InputError
from tests.models import make_untrained_model
from tests.recordings import make_recording
from tests.signals import SAMPLE_RATE

STORED = Path(__file__).parents[1] / "stored"
KINDS = ["hum", "whistle", "rattle"]
MEL = "frontend=mel bands.width=16 frontend.n_bins=32 frontend.compression=relative coder.atoms=16"


def fit_small_model(overrides):
    """Fit a head to six clips of each kind, on a random dictionary."""
    model = make_untrained_model(f"{overrides} window.seconds=1", KINDS)
    model.requires_grad_(False)
    clips = [make_recording([(0, 1, kind)], 1, seed) for kind in KINDS for seed in range(6)]
    features = model(torch.from_numpy(np.stack(clips)))[:, 0]
    indices = torch.arange(len(clips))
    model.head.fit(
        TrainingSet(features, indices // 6, torch.ones(len(clips)), indices % 2, indices, indices)
    )
    return model


@pytest.mark.parametrize("head", ["ridge", "svm", "gda", "multiexp"])
def test_evidence_lies_at_the_time_and_frequency_of_the_planted_sound(head):
    model = fit_small_model(f"{MEL} classifier={head}")
    waveform = make_recording([(0.5, 1.5, "hum"), (2, 3, "whistle")], 3.5, seed=9)
    for label, start, band in (("hum", 0.5, (0, 900)), ("whistle", 2, (2300, 3700))):
        values, frequencies, times = model.compute_attribution(waveform, SAMPLE_RATE, label)
        assert band[0] < frequencies[values.sum(1).argmax()] < band[1]
        assert start <= times[values.sum(0).argmax()] <= start + 1


@pytest.mark.parametrize(
    "name",
    ["1", "1_multiscale", "1_sisc", "2_chords", "3_ridge", "3_regression", "3_svm_tagger", "3_gda"],
)
def test_attribution_conserves_the_evidence_of_the_pooled_features(name):
    model = psd_torch.load(STORED / f"version_{name}.safetensors")
    waveform = make_recording([(0, 0.7, "hum"), (0.8, 1.3, "rattle")], 1.3, noise_db=-40)
    features = model.extract(waveform, SAMPLE_RATE)
    evidence = compute_feature_evidence(model.head, features.values, 0)
    weights = features.compute_weights() / features.compute_weights().sum()
    expected = weights @ evidence[:, : model.extractor.pooled_dim]
    values, frequencies, times = model.compute_attribution(waveform, SAMPLE_RATE, model.classes[0])
    assert values.shape == (len(frequencies), len(times))
    assert times[-1] == pytest.approx(1.3, abs=0.05)
    assert abs(values.sum() - expected.sum()) < 1e-3 * expected.abs().sum()


@pytest.mark.parametrize("head", ["svm", "gda"])
def test_feature_evidence_sums_to_the_change_of_the_margin(head):
    head = fit_small_model(f"{MEL} classifier={head}").head.double()
    features = torch.stack(
        [head.mean + head.deviation * torch.randn_like(head.mean), 0 * head.mean]
    )
    margins = head.compute_margins((features - head.mean) / head.deviation)[:, 1]
    actual = compute_feature_evidence(head, features[:1], 1).sum()
    assert actual == pytest.approx(margins[0] - margins[1])


def test_chunks_give_the_attribution_of_the_whole_signal(monkeypatch):
    model = fit_small_model(f"{MEL} bands.frames=4 pooling.statistics=[mean,std,max]")
    waveform = make_recording([(0.5, 4, "hum"), (3, 9.2, "whistle")], 9.3, noise_db=-40)
    expected = model.compute_attribution(waveform, SAMPLE_RATE, "hum").values
    monkeypatch.setattr(time, "CHUNK_SECONDS", 2)
    monkeypatch.setattr(attribution, "WINDOW_BLOCK_SIZE", 3)
    with torch.inference_mode():
        actual = model.compute_attribution(waveform, SAMPLE_RATE, "hum").values
    assert (actual - expected).norm() < 0.01 * expected.norm()


def test_front_end_without_frequencies_is_attributed_in_time_only():
    model = fit_small_model("experiment=mfcc classifier=ridge")
    waveform = make_recording([(0, 1, "rattle"), (1, 2, "whistle")], 2)
    values, _, times = model.compute_attribution(waveform, SAMPLE_RATE, "whistle")
    assert len(values) == 1 and values[0, times > 1].sum() > values[0, times < 1].sum()


def test_time_expansion_gives_recorded_frequencies_and_seconds():
    model = psd_torch.load(STORED / "version_3_ridge.safetensors")
    expanded = psd_torch.load(STORED / "version_3_ridge.safetensors", time_expansion=4)
    waveform = make_recording([(0, 1, "whistle")], 1)
    expected = model.compute_attribution(waveform, SAMPLE_RATE)
    actual = expanded.compute_attribution(waveform, 4 * SAMPLE_RATE)
    torch.testing.assert_close(actual.frequencies, 4 * expected.frequencies)
    torch.testing.assert_close(4 * actual.times, expected.times)


@pytest.mark.parametrize(
    ("name", "gain", "label", "message"),
    [
        ("novelty", 1, None, "the task anomaly has no attribution"),
        ("ridge", 1, "owl", "label must be one of .*, not 'owl'"),
        ("ridge", 0, None, "it contains no sound"),
    ],
)
def test_meaningless_attribution_is_refused(name, gain, label, message):
    model = psd_torch.load(STORED / f"version_3_{name}.safetensors")
    with pytest.raises(InputError, match=message):
        model.compute_attribution(gain * make_recording([(0, 1, "hum")], 1), SAMPLE_RATE, label)
