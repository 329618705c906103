from unittest.mock import Mock

import pytest
import torch
from torch.autograd import forward_ad

from psd_torch.kernels import encoder_numba, operands
from psd_torch.kernels.folding import fold_branch
from psd_torch.kernels.threads import run_parallel
from tests.kernels.encoder_checks import (
    assert_matches_reference,
    create_extractor,
    create_random_branch,
    create_spectrograms,
)
from tests.models import make_untrained_model
from tests.sounds import compute_relative_error, make_music


@pytest.fixture(params=["floats", "integers"])
def tolerance(request, monkeypatch):
    """Select float or integer products, and return the tolerance relative to the largest value."""
    if request.param == "floats":
        monkeypatch.setattr(operands, "HAS_INT16_DOT", False)
        return 2e-6
    if not operands.HAS_INT16_DOT:
        pytest.skip("needs AVX2")
    return 2e-3


@pytest.mark.parametrize("samples", [1000, 24_000])
def test_encoder_matches_reference_on_random_branches(samples, tolerance):
    extractor = create_extractor(map(create_random_branch, range(60)))
    assert_matches_reference(
        encoder_numba.run, extractor, create_spectrograms(extractor, samples), tolerance
    )


@pytest.mark.parametrize("seed", range(2, 30, 3))  # seeds of branches with normalisation
def test_worst_case_inputs_do_not_overflow_accumulators(seed, tolerance):
    extractor = create_extractor([create_random_branch(seed)])
    spectrograms, branch = create_spectrograms(extractor), extractor.branch_list[0]
    bands, (frames,) = branch.bands, spectrograms.spectrograms
    # Set the lowest band's patches to the bound wherever a component's weight has this sign.
    weights = fold_branch(branch).projection[0]
    for sign in (1, -1):
        column = (sign * weights).relu().sum(0).argmax()
        pattern = (sign * weights[:, column] > 0).view(bands.frames, bands.width)
        patch_frames = (
            (torch.arange(frames.shape[2]) + bands.left_padding) // bands.merge % bands.frames
        )
        frames[:, : bands.width] = operands.get_spectrogram_bound(branch) * pattern[patch_frames].T
        assert_matches_reference(encoder_numba.run, extractor, spectrograms, tolerance)


@pytest.mark.parametrize("position", [0, 11_025, 22_049])
def test_isolated_click_or_tone_stays_within_spectrogram_bound(position):
    extractor = make_untrained_model("experiment=general").extractor
    waveforms = torch.zeros(2, 22_050)
    waveforms[0, position] = 1e4
    waveforms[1, position : position + 2048] = (
        1e4 * torch.arange(22_050.0).sin()[position : position + 2048]
    )
    padded, lengths = extractor.grid.pad(waveforms), torch.full((2,), 22_050)
    frames = extractor.compute_spectrograms(padded, lengths).spectrograms
    for branch in extractor.branch_list:
        minimum, maximum = frames[branch.frontend_index].aminmax()
        assert 0 <= minimum < maximum <= operands.get_spectrogram_bound(branch)


@pytest.mark.parametrize(
    "experiment",
    [
        "octave",
        "general",
        "octave bands.shared=true bands.step=2 pooling.pitch_classes=true",
        "multiscale +branch=rhythm",
    ],
)
def test_encoder_matches_reference_on_recipes(experiment, tolerance):
    extractor = make_untrained_model(f"experiment={experiment}").extractor
    assert_matches_reference(
        encoder_numba.run, extractor, create_spectrograms(extractor), tolerance
    )


def test_cells_are_independent_of_batch_and_thread_count(monkeypatch):
    extractor = create_extractor(map(create_random_branch, range(6)))
    spectrograms = create_spectrograms(extractor)
    batched = extractor.sum_cells(spectrograms)
    monkeypatch.setattr("psd_torch.kernels.threads.MIN_COST_PER_THREAD", 1)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 5)
    loudness, mask, frames, *_ = spectrograms
    second_clip = type(spectrograms)(
        loudness[1:2], mask[1:2], [spectrogram[1:2] for spectrogram in frames]
    )
    assert torch.equal(extractor.sum_cells(second_clip)[0], batched[1])


def test_silent_steps_are_not_read():
    extractor = create_extractor([create_random_branch(2)])
    spectrograms = create_spectrograms(extractor)
    expected = extractor.sum_cells(spectrograms)
    frames = spectrograms.spectrograms[0]
    frames[2, :, frames.shape[2] // 2 :] = torch.nan
    assert torch.equal(extractor.sum_cells(spectrograms), expected)


def test_packed_weights_are_updated_after_in_place_parameter_change(tolerance):
    extractor = create_extractor([create_random_branch(2)])
    spectrograms, branch = create_spectrograms(extractor), extractor.branch_list[0]
    for parameter in [*branch.coder.encoder.parameters(), *branch.whitening.parameters()]:
        before = extractor.sum_cells(spectrograms)
        parameter.numpy()[...] *= 1.5  # bypasses torch's version counter
        assert not torch.equal(extractor.sum_cells(spectrograms), before)
        assert_matches_reference(encoder_numba.run, extractor, spectrograms, tolerance)


def test_kernel_is_used_unless_disabled_or_gradient_is_required(monkeypatch):
    monkeypatch.setattr(encoder_numba, "run_parallel", spy := Mock(wraps=run_parallel))
    calls = spy.call_args_list
    model, waveforms = make_untrained_model(), torch.from_numpy(make_music(0.5))[None]
    fused = model(waveforms)
    assert len(calls) == 1
    assert model(waveforms.clone().requires_grad_()).requires_grad
    with forward_ad.dual_level():
        dual_output = model(forward_ad.make_dual(waveforms, torch.randn_like(waveforms)))
        assert forward_ad.unpack_dual(dual_output).tangent.any()
    assert model.requires_grad_(True)(waveforms).requires_grad
    model.requires_grad_(False).extractor.use_kernels = False
    assert compute_relative_error(model(waveforms), fused) < 1e-5 and len(calls) == 1


@pytest.mark.parametrize(
    "overrides",
    [
        "coder.atoms=20",
        "experiment=chords coder.atoms=8",
        "bands.shared=true pooling.zones=3 pooling.rectify=split whitening={keep:8,normalise:0.1} "
        "pooling.statistics=[mean,max,trend] pooling.power=0.5 window.seconds=0.5 coder.atoms=20",
    ],
)
def test_gradient_kernel_matches_autograd(overrides):
    extractor = make_untrained_model(overrides).extractor.requires_grad_(True)
    waveforms, lengths = 0.1 * torch.randn(3, 20000), torch.tensor([20000, 9000, 15000])
    parameters = [tensor for encoder in extractor.encoders for tensor in encoder.parameters()]
    results = []
    for extractor.use_kernels in (True, False):
        values = extractor(waveforms, lengths).values
        direction = torch.randn(values.shape, generator=torch.Generator().manual_seed(0))
        results.append([values, *torch.autograd.grad((values * direction).sum(), parameters)])
    for actual, expected in zip(*results, strict=True):
        assert (actual - expected).norm() < 5e-3 * expected.norm()
