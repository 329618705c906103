from pathlib import Path

import numpy as np
import pytest
import torch
from scipy.io import wavfile

import psd_torch
from psd_torch import InputError
from psd_torch.inference import files
from tests.signals import SAMPLE_RATE, make_silence, make_white_noise
from tests.sounds import make_music


@pytest.fixture(scope="module")
def general():
    return psd_torch.load("general")


def assert_matches_single_calls(model, actual, clips):
    expected = torch.stack([model.embed(clip, SAMPLE_RATE) for clip in clips])
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("workers", [0, 2])
def test_embed_keeps_order_of_mixed_list(general, workers, monkeypatch):
    monkeypatch.setattr(files, "EMBEDDING_BATCH_SIZE", 2)
    stereo = np.stack([make_music(1, 3), make_music(1, 4)])
    clips = [make_music(6), make_silence(1), stereo, make_music(0.2, 1), make_music(1, 2)]
    wavfile.write("clip.wav", SAMPLE_RATE, clips[4])
    actual = general.embed([*clips[:4], "clip.wav"], SAMPLE_RATE, workers=workers)
    assert_matches_single_calls(general, actual, clips)
    assert not actual[1].any()
    torch.testing.assert_close(general.embed(Path("clip.wav")), actual[4], atol=1e-4, rtol=0)
    assert general.embed(np.array(["clip.wav"])).shape == (1, 256)


def test_embed_distinguishes_clips_from_channels(general):
    noise = np.random.default_rng(0).normal(0, 0.1, (70, 2000)).astype(np.float32)
    for clips in (noise, torch.from_numpy(noise[:3]), noise[:4].reshape(2, 2, -1), list(noise[:2])):
        assert_matches_single_calls(general, general.embed(clips, SAMPLE_RATE, workers=0), clips)
    for clip in (noise[:2], noise[:1], noise[[0, 0, 0]], noise[0, :, None], noise[0].tolist()):
        assert general.embed(clip, SAMPLE_RATE).shape == (256,)
    assert general.embed([]).shape == (0, 256)


def test_embed_of_one_waveform_has_gradient():
    model = psd_torch.load("general").requires_grad_(True)
    model.embed(make_music(0.3), SAMPLE_RATE)[0].backward()
    assert model.extractor.branch_list[0].coder.encoder.weight.grad.any()


@pytest.mark.parametrize(
    ("audio", "sample_rate", "message"),
    [
        (make_white_noise(0.1), None, "sample_rate is required"),
        ([make_white_noise(0.1)], None, "sample_rate is required"),
        (np.zeros((1000, 2)), SAMPLE_RATE, "shape must be"),
        (["missing.wav"], None, "cannot read"),
        (None, SAMPLE_RATE, "must be a list"),
    ],
)
def test_embed_rejects_invalid_input(general, audio, sample_rate, message):
    with pytest.raises(InputError, match=message):
        general.embed(audio, sample_rate)
