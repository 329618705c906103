"""Test front ends that `frontend._target_` names."""

import pytest
import torch
from torch import nn

import psd_torch
from psd_torch.runtime import dispatch
from psd_torch.runtime.checks import InputError
from tests.models import make_untrained_model
from tests.tasks.conftest import SAMPLE_RATE, synthesize_clips


class ConvolutionFrontend(nn.Module):
    def __init__(self, hop_length, channels):
        super().__init__()
        self.convolution = nn.Conv1d(1, channels, 2 * hop_length + 1, hop_length, hop_length)

    def forward(self, waveforms):
        return self.convolution(waveforms[:, None]).abs()


class GloballyNormalisedFrontend(ConvolutionFrontend):
    def forward(self, waveforms):
        return super().forward(waveforms / waveforms.std())


CONVOLUTION = f"frontend._target_={__name__}.ConvolutionFrontend frontend.channels=24"
FRONTENDS = [
    CONVOLUTION,
    "frontend._target_=torchaudio.transforms.MelSpectrogram frontend.n_mels=24 frontend.n_fft=1024",
    "frontend._target_=nnAudio.features.Gammatonegram frontend.n_bins=24 frontend.verbose=false",
]


@pytest.mark.parametrize("frontend", FRONTENDS)
def test_model_trains_saves_loads_and_streams(frontend):
    clips, labels = synthesize_clips(3)
    overrides = f"{frontend} coder=none classifier=gda training.frames.steps=0 workers=0"
    trained = psd_torch.fit(clips, labels, SAMPLE_RATE, None, overrides.split())
    psd_torch.save(trained, "model")
    with pytest.raises(InputError, match="trusted_modules"):
        psd_torch.load("model")
    model = psd_torch.load("model", trusted_modules=["tests", "torchaudio", "nnAudio"])
    assert model.predict(clips, SAMPLE_RATE) == labels
    clip, stream = 0.1 * torch.randn(3 * SAMPLE_RATE), model.stream(SAMPLE_RATE)
    updates = [*map(stream.push, clip.split(20_000)), stream.finish()]
    actual = torch.cat([update.features for update in updates])
    torch.testing.assert_close(actual, trained.features(clip, SAMPLE_RATE), atol=1e-4, rtol=1e-3)


def test_other_branches_keep_their_kernels(monkeypatch):
    model, kernel_names = make_untrained_model(f"{CONVOLUTION} +branch=gesture"), []
    load_kernel = dispatch.load_kernel
    monkeypatch.setattr(
        dispatch, "load_kernel", lambda name: kernel_names.append(name) or load_kernel(name)
    )
    waveforms = 0.1 * torch.randn(1, SAMPLE_RATE)
    actual = model(waveforms)
    assert kernel_names.count("frontend_numba") == kernel_names.count("encoder_numba") == 1
    model.extractor.use_kernels = False
    torch.testing.assert_close(actual, model(waveforms), atol=1e-3, rtol=1e-2)


def test_unbounded_context_is_rejected():
    with pytest.raises(InputError, match="statistic of the whole input"):
        make_untrained_model(CONVOLUTION.replace("Convolution", "GloballyNormalised"))
