import numpy as np
import pytest
from sklearn.metrics import adjusted_rand_score
from sklearn.neighbors import kneighbors_graph
from sklearn.preprocessing import normalize

from psd_torch.clustering import communities
from psd_torch.clustering.communities import build_neighbour_graph, find_clusters
from psd_torch.clustering.page import compute_map, select_examples


def make_blobs(sizes, seed=0):
    rng, labels = np.random.default_rng(seed), np.repeat(range(len(sizes)), sizes)
    vectors = rng.normal(size=(len(sizes), 64))[labels] + 0.5 * rng.normal(size=(len(labels), 64))
    return normalize(vectors).astype(np.float32), labels


@pytest.mark.parametrize("sizes", [(8, 6), (200, 60, 20), range(60, 20, -2)])
def test_find_clusters_recovers_planted_clusters_largest_first(sizes):
    vectors, expected = make_blobs(sizes)
    assert find_clusters(vectors).tolist() == expected.tolist()


@pytest.mark.parametrize("cluster_count", [1, 2, 4, 9, 79, 80])
def test_find_clusters_returns_requested_count(cluster_count):
    vectors, expected = make_blobs([20] * 4)
    labels = find_clusters(vectors, cluster_count)
    assert set(labels) == set(range(cluster_count))
    assert cluster_count != 4 or adjusted_rand_score(expected, labels) == 1


@pytest.mark.parametrize(("exact_limit", "min_recall"), [(5000, 1), (0, 0.9)])
def test_neighbour_graph_matches_sklearn(monkeypatch, exact_limit, min_recall):
    monkeypatch.setattr(communities, "MAX_EXACT_SEARCH_COUNT", exact_limit)
    vectors, _ = make_blobs([150, 150])
    directed = kneighbors_graph(vectors, 10, metric="cosine").toarray()
    expected, actual = directed + directed.T, build_neighbour_graph(vectors).toarray()
    assert np.minimum(actual, expected).sum() >= min_recall * expected.sum()
    assert actual.sum() == expected.sum()
    assert (build_neighbour_graph(vectors).toarray() == actual).all()


@pytest.mark.parametrize("count", [1, 2, 3, 4, 40])
def test_identical_vectors_form_one_cluster_with_finite_map(count):
    vectors = make_blobs([1])[0].repeat(count, 0)
    assert find_clusters(vectors).tolist() == [0] * count
    assert np.isfinite(compute_map(vectors)).all()


def test_select_examples_ranks_members_by_angle_to_centroid():
    angles = np.array([-0.3, 0.1, 2.0, 0.0, 0.35, -0.15, 0.5, -0.5])
    vectors = np.column_stack([np.cos(angles), np.sin(angles)])
    examples = select_examples(vectors, (angles > 1).astype(int))
    assert [indices.tolist() for indices in examples] == [[3, 1, 5, 0, 4], [2]]
