import tracemalloc

import numpy as np
import pytest
from sklearn.decomposition import sparse_encode
from sklearn.utils.estimator_checks import check_estimator

from psd_torch import DictionaryLearning


def make_planted_vectors(count=3000, positive=False):
    rng = np.random.default_rng(0)
    atoms = rng.normal(size=(24, 16))
    atoms /= np.linalg.norm(atoms, axis=1, keepdims=True)
    signs = 1 if positive else rng.choice([-1, 1], (count, 24))
    codes = (rng.random((count, 24)).argsort(1) < 2) * rng.uniform(0.5, 2, (count, 24)) * signs
    return atoms, codes @ atoms


@pytest.mark.slow
@pytest.mark.parametrize("parameters", [{}, {"n_nonzero_coefs": 2}])
def test_estimator_passes_sklearn_checks(parameters):
    results = check_estimator(DictionaryLearning(3, max_steps=2, **parameters), on_skip=None)
    assert sum(result["status"] == "passed" for result in results) > 40


@pytest.mark.parametrize(("positive", "scale"), [(False, 1e-20), (True, 1e4)])
def test_fit_recovers_planted_atoms_at_any_scale(positive, scale):
    atoms, vectors = make_planted_vectors(positive=positive)
    learner = DictionaryLearning(32, n_nonzero_coefs=2, positive_code=positive, batch_size=256)
    codes = learner.set_params(random_state=0).fit_transform(scale * vectors)
    assert np.abs(atoms @ learner.components_.T).max(1).min() > 0.97
    assert np.count_nonzero(codes, axis=1).max() == 2 and (codes.min() == 0) == positive
    residual = learner.inverse_transform(codes) / scale - vectors
    assert np.square(residual).sum() < 0.05 * np.square(vectors).sum()


def test_transform_matches_sklearn_lasso_as_dense_and_sparse_output():
    vectors = make_planted_vectors(200)[1]
    learner = DictionaryLearning(24, alpha=0.2, max_steps=20, random_state=0).fit(vectors)
    expected = sparse_encode(vectors, np.float64(learner.components_), alpha=0.2)
    assert np.linalg.norm(learner.transform(vectors) - expected) < 0.02 * np.linalg.norm(expected)
    sparse_codes = learner.set_params(sparse_output=True).transform(vectors)
    np.testing.assert_allclose(
        learner.inverse_transform(sparse_codes), expected @ learner.components_, atol=0.01
    )


def test_fit_reads_only_sampled_rows_of_memory_map():
    vectors = np.lib.format.open_memmap("large.npy", "w+", np.float16, (2**27, 16))  # a sparse 4 GB
    DictionaryLearning(8, max_steps=1).fit(np.ones((4, 16)))  # imports
    tracemalloc.start()
    learner = DictionaryLearning(8, max_steps=3, batch_size=64).fit(vectors)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < 2**24 and learner.components_.shape == (8, 16)
