import copy

import numpy as np
import pytest
import torch
from scipy.optimize import nnls
from sklearn.linear_model import Lasso, orthogonal_mp
from torch.nn.functional import normalize

import psd_torch
from psd_torch import ADMM, FISTA, Dictionary, sparse_encode
from psd_torch.runtime.dispatch import set_kernels_enabled
from psd_torch.sparse.lasso import compute_lasso_objective
from psd_torch.sparse.pursuit import run_matching_pursuit

SOLVERS = {
    "fista": lambda x, b, **options: FISTA(0.3, **options)(x, b),
    "admm": lambda x, b, **options: ADMM(0.3, tolerance=1e-5, **options)(x, b),
    "sparse_encode": lambda x, b, **options: sparse_encode(x, b, 0.3, **options),
}


@pytest.mark.parametrize("positive", [False, True])
@pytest.mark.parametrize("name", SOLVERS)
def test_implicit_gradient_passes_gradcheck(name, positive):
    signals = torch.randn(2, 3, 4, dtype=torch.double)
    signals[0, 0] *= 0.01  # its code is zero
    atoms = normalize(torch.randn(2, 6, 4, dtype=torch.double), dim=-1)
    assert torch.autograd.gradcheck(
        lambda x, b: SOLVERS[name](x, b, positive=positive, differentiable=True),
        (signals.requires_grad_(), atoms.requires_grad_()),
        fast_mode=True,
    )


def test_implicit_gradient_of_orthonormal_atoms_is_that_of_soft_threshold():
    signals = torch.randn(20, 5, requires_grad=True)
    FISTA(0.5, differentiable=True)(signals, torch.eye(5)).sum().backward()
    torch.testing.assert_close(signals.grad, (signals.abs() > 0.5).float())


def test_unconverged_codes_have_finite_gradients_and_no_worse_objective():
    dictionary, signals = Dictionary(8, 40), torch.randn(50, 8, requires_grad=True)
    dictionary.atoms.data[0, 1] = dictionary.atoms.data[0, 0]
    codes = FISTA(0.1, 5, differentiable=True)(signals, dictionary)
    codes.square().sum().backward()
    assert signals.grad.isfinite().all() and dictionary.atoms.grad.isfinite().all()
    plain_codes = FISTA(0.1, 5)(signals, dictionary)
    assert not plain_codes.requires_grad
    objectives = [
        compute_lasso_objective(signals, dictionary.atoms[0], z, 0.1) for z in (codes, plain_codes)
    ]
    assert (objectives[0] <= objectives[1] + 1e-5).all()


@pytest.mark.parametrize("kernels", [True, False])
@pytest.mark.parametrize("name", SOLVERS)
def test_positive_codes_match_sklearn(name, kernels):
    signals, atoms = torch.randn(30, 12), normalize(torch.randn(40, 12), dim=-1)
    with set_kernels_enabled(kernels):
        codes = SOLVERS[name](signals, atoms, positive=True)
    lasso = Lasso(0.3 / 12, fit_intercept=False, positive=True, tol=1e-8, max_iter=10**5)
    expected = torch.from_numpy(lasso.fit(atoms.T.double(), signals.T.double()).coef_).float()
    objectives = [compute_lasso_objective(signals, atoms, z, 0.3) for z in (codes, expected)]
    assert codes.min() == 0
    torch.testing.assert_close(*objectives, rtol=2e-3, atol=0)


@pytest.mark.parametrize("optimizer_class", [torch.optim.SGD, torch.optim.Adam])
def test_dictionary_keeps_unit_norm_under_optimizer(optimizer_class):
    dictionary = copy.deepcopy(Dictionary(6, 10, bands=2))
    initial, optimizer = dictionary.atoms.clone(), optimizer_class(dictionary.parameters(), lr=0.5)
    for _ in range(5):
        optimizer.zero_grad()
        (dictionary(torch.randn(2, 9, 10)) - 3).square().mean().backward()
        optimizer.step()
        torch.testing.assert_close(dictionary.atoms.norm(dim=-1), torch.ones(2, 10))
    assert (dictionary.atoms - initial).abs().max() > 0.1


def test_matching_pursuit_matches_sklearn_and_non_negative_least_squares():
    signals, atoms = torch.randn(10, 12), normalize(torch.randn(30, 12), dim=-1)
    expected = orthogonal_mp(atoms.T.numpy(), signals.T.numpy(), n_nonzero_coefs=5).T
    np.testing.assert_allclose(run_matching_pursuit(signals, atoms, 5), expected, atol=1e-4)
    for signal, code in zip(signals, run_matching_pursuit(signals, atoms, 8, True), strict=True):
        np.testing.assert_allclose(code[code != 0], nnls(atoms[code != 0].T, signal)[0], atol=1e-4)
    exact = run_matching_pursuit(torch.stack([2 * atoms[3], 0 * atoms[3]]), atoms, 5)
    assert exact.nonzero().tolist() == [[0, 3]]


def test_modules_print_sizes():
    assert repr(Dictionary(24, 128)) == "Dictionary(dim=24, atoms=128, bands=1)"
    assert "dim=3, atoms=5, bands=2, steps=4" in repr(psd_torch.LISTAEncoder(3, 5, 2, 4))
    assert "positive=True" in repr(FISTA(positive=True))
    assert "n_bins=96" in repr(psd_torch.ConstantQ())
