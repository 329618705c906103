import numpy as np
import pytest
import torch
from sklearn.linear_model import LassoLars
from torch.nn.functional import pad

from psd_torch import ConvolutionalDescent, ConvolutionalFISTA, FeatureSign, InputError
from psd_torch.settings.branch import SISCSettings
from psd_torch.sparse.shift_invariant.bases import (
    Statistics,
    project_bases,
    solve_bases_by_dual,
    update_bases_by_gradient,
)
from psd_torch.sparse.shift_invariant.coder import ConvolutionalEncoder, ShiftInvariantCoder
from psd_torch.sparse.shift_invariant.convolution import (
    compute_convolutional_objective,
    reconstruct,
)

SOLVERS = [
    ConvolutionalFISTA(0.5, 20000, 1e-6),
    FeatureSign(0.5, 2000),
    FeatureSign(0.5, windowed=False),
    ConvolutionalFISTA(0.5, 20000, 1e-6, domain="fourier"),
    ConvolutionalDescent(0.5, 20000, 1e-6),
]


def make_problem(frames, channels, count=5, length=4, n=2):
    bases = project_bases(torch.randn(count, length, channels, dtype=torch.float64), 1.0)
    return torch.randn(n, frames, channels, dtype=torch.float64), bases


def build_toeplitz(bases, frames):
    """Return the Toeplitz dictionary, with one row per (step, basis)."""
    max_shift = frames - bases.shape[1]
    return torch.cat(
        [pad(bases, (0, 0, t, max_shift - t)).flatten(1) for t in range(max_shift + 1)]
    )


@pytest.mark.parametrize("solver", SOLVERS)
@pytest.mark.parametrize(("frames", "channels"), [(4, 3), (21, 3), (90, 6), (90, 1)])
def test_solver_is_optimal_and_matches_dense_lasso(solver, frames, channels, device):
    signals, bases = make_problem(frames, channels)
    codes = solver(signals.to(device), bases.to(device)).cpu()
    x, z, dense = signals.flatten(1), codes.flatten(1), build_toeplitz(bases, frames)
    torch.testing.assert_close(reconstruct(codes, bases).flatten(1), z @ dense)
    correlation = (x - z @ dense) @ dense.T
    assert correlation.abs().max() < 0.5 + 1e-4
    assert (correlation - 0.5 * z.sign())[z != 0].abs().max() < 1e-4
    lasso = LassoLars(0.5 / x.shape[1], fit_intercept=False, max_iter=5000).fit(dense.T, x.T)
    np.testing.assert_allclose(z, lasso.coef_, atol=5e-3)


@pytest.mark.parametrize("seed", range(6))
def test_float32_fista_converges_with_coherent_bases_at_any_scale(seed):
    torch.manual_seed(seed)
    scale = 10.0 ** (seed - 2)
    signals, bases = make_problem(40, 3, count=12)
    signals[0] = 0
    signals, bases = scale * signals, project_bases(bases + 1, 1.0)
    actual = ConvolutionalFISTA(0.3 * scale, 600, 0)(signals.float(), bases.float()).double()
    exact = FeatureSign(0.3 * scale, windowed=False)(signals, bases)
    values = (
        compute_convolutional_objective(signals, bases, z, 0.3 * scale) for z in (actual, exact)
    )
    torch.testing.assert_close(*values, rtol=1e-4, atol=0)


@pytest.mark.parametrize(("count", "length"), [(1, 1), (16, 3), (37, 6)])
def test_descent_converges_for_any_start_and_basis_norm(count, length):
    signals, bases = make_problem(23, 9, count, length)
    bases = bases * torch.linspace(2, 0, count)[:, None, None]
    exact = FeatureSign(1.0, windowed=False)(signals, bases)
    start = torch.randn_like(exact)
    warm_start = start.clone()
    for initial in (None, warm_start):
        actual = ConvolutionalDescent(1.0, tolerance=1e-4)(signals, bases, initial)
        torch.testing.assert_close(actual, exact, atol=5e-3, rtol=0)
    assert exact.any() and torch.equal(warm_start, start)


@pytest.mark.parametrize("solver", SOLVERS)
def test_empty_batch_returns_empty_codes(solver):
    assert solver(*make_problem(20, 3, n=0)).shape == (0, 17, 5)


def test_descent_rejects_non_finite_input():
    signals, bases = make_problem(20, 3)
    signals[1, 7, 0] = torch.nan
    with pytest.raises(InputError, match="finite"):
        ConvolutionalDescent()(signals, bases)


def test_fista_codes_are_independent_of_batch():
    signals, bases = make_problem(30, 3, n=4)
    signals *= torch.tensor([0.5, 1, 5, 30])[:, None, None]
    solver = ConvolutionalFISTA(0.5, 200, 0.1)
    unbatched = torch.cat([solver(signal, bases) for signal in signals.split(1)])
    torch.testing.assert_close(solver(signals, bases), unbatched, atol=1e-3, rtol=0)


@pytest.mark.slow
def test_windowed_feature_sign_reaches_global_optimum():
    signals, bases = make_problem(300, 4, n=1)
    values = [
        compute_convolutional_objective(signals, bases, s(signals, bases), 0.5)
        for s in SOLVERS[1:3]
    ]
    torch.testing.assert_close(*values, rtol=1e-9, atol=0)


@pytest.mark.parametrize("solver", SOLVERS[:2])
def test_solver_is_shift_equivariant_without_wrap_around(solver):
    signals, bases = make_problem(20, 4)
    early, late = (solver(pad(signals, (0, 0, k, 70 - k)), bases) for k in (20, 43))
    assert early.any() and not early[:, 55:].any()
    torch.testing.assert_close(late[:, 23:], early[:, :-23], atol=1e-4, rtol=0)
    assert not solver(pad(signals, (0, 0, 70, 0)), bases)[:, :50].any()


def test_encoder_applies_shrinkage_to_each_patch():
    encoder, signals = ConvolutionalEncoder(3, 5, length=4), torch.randn(1, 2, 12, 3)
    preactivation = signals[0, 1, 6:10].flatten() @ encoder.weight[0].T + encoder.bias[0]
    expected = preactivation.sign() * (preactivation.abs() - encoder.threshold[0]).relu()
    torch.testing.assert_close(encoder(signals)[0, 1, 6], expected)


@pytest.mark.parametrize("bound", [0.2, 1.0, 3.0, 100.0])
@pytest.mark.parametrize("frames", [24, 25])
@pytest.mark.slow
def test_dual_bases_are_feasible_and_no_worse_than_gradient_descent(bound, frames, device):
    signals, start = (tensor.to(device) for tensor in make_problem(frames, 3, n=6))
    codes = SOLVERS[0](signals, start)
    codes[..., 0] = 0  # an unused basis
    statistics = Statistics.from_codes(signals, codes)
    dual = solve_bases_by_dual(statistics, 4, bound)
    assert dual.shape == start.shape and dual.square().sum((1, 2)).max() <= bound * (1 + 1e-9)

    descended = project_bases(start, bound)
    for _ in range(1500):  # uses the signals directly, independently of the statistics
        descended.requires_grad_()
        compute_convolutional_objective(signals, descended, codes, 0).sum().backward()
        descended = project_bases(descended.detach() - 5e-3 * descended.grad, bound)
    dual_objective, reference_objective, gradient_objective = (
        compute_convolutional_objective(signals, bases, codes, 0).sum()
        for bases in (dual, descended, update_bases_by_gradient(statistics, start, bound, 1000))
    )
    assert dual_objective <= reference_objective * (
        1 + 1e-6
    ) and gradient_objective <= reference_objective * (1 + 1e-6)


def test_coder_with_descent_solver_matches_feature_sign():
    settings = SISCSettings(atoms=5, length=4, sparsity=0.5, solver="descent")
    coder, signals = ShiftInvariantCoder(1, 3, settings), torch.randn(1, 2, 20, 3)
    exact = FeatureSign(0.5)(signals[0], coder.bases)
    torch.testing.assert_close(
        coder.build_solver(2000, 1e-5)(signals, coder.dictionary)[0], exact, atol=5e-3, rtol=0
    )
