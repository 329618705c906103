"""Clusters of unit vectors: the Leiden communities of their nearest-neighbour graph."""

import math

import graspologic_native
import numpy as np
from scipy import sparse
from sklearn.cluster import KMeans
from sklearn.metrics import silhouette_score
from sklearn.preprocessing import normalize
from usearch.index import BatchMatches, Index, MetricKind, search

MAX_NEIGHBOURS = 10
MAX_EXACT_SEARCH_COUNT = 5000
RESOLUTIONS = (0.25, 0.5, 1.0, 2.0, 3.0)
SILHOUETTE_SAMPLE_SIZE = 5000


def find_clusters(vectors: np.ndarray, cluster_count: int | None = None) -> np.ndarray:
    """Return the cluster (n,) of each of `vectors` (n, size), numbered from the largest down.

    Args:
        cluster_count: the number of clusters, at most n. None selects the one of `RESOLUTIONS`
            whose communities have the highest silhouette coefficient.
    """
    if len(vectors) < 3 or cluster_count in (1, len(vectors)):
        return np.arange(len(vectors)) % (cluster_count or 1)
    graph = build_neighbour_graph(vectors)
    if cluster_count is None:
        partitions = [_find_communities(graph, resolution) for resolution in RESOLUTIONS]
        labels = max(partitions, key=lambda labels: _compute_silhouette(vectors, labels))
    else:
        resolution = RESOLUTIONS[0]
        while (count := (labels := _find_communities(graph, resolution)).max() + 1) < cluster_count:
            resolution *= max(cluster_count / count, math.sqrt(2))
        labels = _merge_communities(vectors, labels, cluster_count)
    return np.argsort(np.argsort(-np.bincount(labels), stable=True))[labels]


def build_neighbour_graph(vectors: np.ndarray) -> sparse.csr_array:
    """Return A + Aᵀ (n, n), where A[i, j] is 1 if j is among the nearest neighbours of i."""
    count, size = vectors.shape
    match_count = min(MAX_NEIGHBOURS, math.isqrt(count)) + 1  # a vector also matches itself
    if count <= MAX_EXACT_SEARCH_COUNT:
        matches = search(vectors, vectors, match_count, MetricKind.Cos, exact=True)
    else:
        index = Index(ndim=size, metric=MetricKind.Cos, dtype="i8")
        index.add(np.arange(count), vectors, threads=1)  # with more, the graph varies between runs
        matches = index.search(vectors, match_count)
    assert isinstance(matches, BatchMatches)
    rows, ranks = np.nonzero(np.arange(match_count) < matches.counts[:, None])
    columns = matches.keys[rows, ranks].astype(np.int64)
    is_edge = rows != columns
    edges = rows[is_edge], columns[is_edge]
    adjacency = sparse.csr_array((np.ones(len(edges[0])), edges), (count, count))
    return adjacency + adjacency.T


def _find_communities(graph: sparse.csr_array, resolution: float) -> np.ndarray:
    """Maximise modularity with the Leiden algorithm (Traag, Waltman and van Eck, 2019)."""
    node_count = graph.shape[0]
    _, community_by_node = graspologic_native.leiden_csr(
        *(graph.indptr.astype(np.int64), graph.indices.astype(np.int32), graph.data, node_count),
        resolution=resolution,
        iterations=2,
        seed=0,
    )
    communities = [community_by_node[node] for node in range(node_count)]
    return np.unique(communities, return_inverse=True)[1]


def _compute_silhouette(vectors: np.ndarray, labels: np.ndarray) -> float:
    sample = np.random.default_rng(0).permutation(len(labels))[:SILHOUETTE_SAMPLE_SIZE]
    if not 1 < len(set(labels[sample])) < len(sample):
        return 0.0
    return float(silhouette_score(vectors[sample], labels[sample], metric="cosine"))


def compute_centroids(vectors: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Return the mean direction (clusters, size) of each cluster's vectors."""
    indicator = sparse.csr_array((np.ones_like(vectors[:, 0]), (labels, np.arange(len(labels)))))
    return normalize(indicator @ vectors)


def _merge_communities(vectors: np.ndarray, labels: np.ndarray, cluster_count: int) -> np.ndarray:
    """Join whole communities into `cluster_count` clusters, by k-means on their centroids."""
    k_means = KMeans(cluster_count, n_init=10, random_state=0)
    merged = k_means.fit_predict(compute_centroids(vectors, labels), None, np.bincount(labels))
    return np.unique(merged[labels], return_inverse=True)[1]
