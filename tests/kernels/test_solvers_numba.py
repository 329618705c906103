import os
import subprocess
import sys

import pytest
import torch

from psd_torch import ConvolutionalDescent, FeatureSign, sparse_encode
from psd_torch.sparse.lasso import is_near_optimum
from tests.commands import ROOT
from tests.kernels.solver_checks import (
    assert_active_set_matches_reference,
    assert_fista_matches_reference,
)

SHAPES = ((128, 24), (67, 5), (7, 33))


def assert_solvers_match_reference():

    from psd_torch.kernels import active_set_numba, fista_numba

    assert_fista_matches_reference(fista_numba.run, SHAPES)
    assert_active_set_matches_reference(active_set_numba.run, SHAPES)
    signals, bases = torch.randn(2, 20, 9), torch.randn(37, 3, 9) / 5
    actual, exact = (
        solver_class(1.0, 2000, 1e-5)(signals, bases)
        for solver_class in (ConvolutionalDescent, FeatureSign)
    )
    assert exact.any()
    torch.testing.assert_close(actual, exact, atol=1e-3, rtol=0)


@pytest.mark.slow
def test_solver_kernels_match_reference():
    assert_solvers_match_reference()


@pytest.mark.slow
def test_solver_kernels_match_reference_on_generic_cpu_with_avx512_tile_and_no_cache():
    settings = {"NUMBA_CPU_NAME": "generic", "NUMBA_OPT": "1", "PYTHONPATH": str(ROOT)}
    settings["NUMBA_CACHE_LOCATOR_CLASSES"] = "UserProvidedCacheLocator"
    settings["NUMBA_CACHE_DIR"] = os.path.join(__file__, "directory under a regular file")
    process = subprocess.run([sys.executable, __file__], env=os.environ | settings, timeout=200)
    assert process.returncode == 0


@pytest.mark.parametrize("tolerance", [0, 0.1])
def test_fista_codes_are_independent_of_thread_count(tolerance, monkeypatch):
    from psd_torch.kernels import fista_numba

    signals, atoms = 10 * torch.randn(2, 300, 24), torch.randn(2, 128, 24) / 20
    codes = []
    for thread_count in (1, 3):
        monkeypatch.setattr(
            torch, "get_num_threads", lambda thread_count=thread_count: thread_count
        )
        codes.append(fista_numba.run(signals, atoms, None, 30, tolerance))
    assert codes[0].any() and torch.equal(*codes)


def test_sparse_encode_is_independent_of_batch_and_thread_count(monkeypatch):
    signals, atoms = torch.randn(300, 24), torch.randn(100, 24) / 5
    batched = sparse_encode(signals, atoms)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
    assert batched.any() and torch.equal(sparse_encode(signals[37:], atoms), batched[37:])


@pytest.mark.parametrize("kind", ["repeated", "of any size", "non-negative"])
def test_active_set_converges_on_ill_conditioned_atoms(kind):
    from psd_torch.kernels import active_set_numba

    signals, atoms = torch.randn(1, 100, 24), torch.randn(1, 80, 24) / 5
    atoms = {
        "repeated": torch.cat([atoms, -atoms, atoms + 1e-4 * torch.randn_like(atoms)], 1),
        "of any size": atoms * torch.logspace(-2, 1.5, 80)[:, None],
        "non-negative": atoms.abs(),
    }[kind]
    codes, converged = active_set_numba.run(signals, atoms, 0.1, 1e-3)
    assert converged.float().mean() > 0.95
    in_float64 = (tensor.double() for tensor in (signals, atoms, codes))
    assert is_near_optimum(*in_float64, 0.1, 2e-3)[converged].all()


if __name__ == "__main__":
    import psd_torch.sparse.encode  # noqa: F401

    assert "numba" not in sys.modules
    from psd_torch.kernels import vectors

    vectors.ROWS, vectors.LANES = vectors.get_tile_shape("+avx512f", "x86_64")
    assert_solvers_match_reference()
    assert sys.modules["psd_torch.kernels.fista_numba"]._solve.stats.cache_path is None
