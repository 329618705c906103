"""`clusters.html`: a map of a sample of the items, and each cluster's most typical ones."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from sklearn.manifold import TSNE

from psd_torch.clustering.communities import compute_centroids
from psd_torch.clustering.items import Item
from psd_torch.clustering.previews import Preview, PreviewRequest, build_previews
from psd_torch.inspection.pages.render import write_page
from psd_torch.model.time import TimeGrid
from psd_torch.runtime.plurals import format_count
from psd_torch.settings.commands import ClusterSettings
from psd_torch.settings.parse import to_plain

PAGE_NAME = "clusters.html"
EXAMPLE_COUNT = 5  # per cluster
# These limits keep the page under 25 MB. A second of audio takes 5.3 kB of it.
MAX_POINTS = 2000
MAX_LISTED_CLUSTERS = 200
TOTAL_PLAYBACK_SECONDS = 3200
MAX_PLAYBACK_SECONDS = 5.0
MAX_NAME_LENGTH = 60
MAX_PERPLEXITY = 30


class Point(NamedTuple):
    cluster: int
    x: float  # from 0 to 1
    y: float
    file_name: str
    times: str
    preview: Preview


class ListedCluster(NamedTuple):
    name: str
    description: str
    examples: range  # indices of points


def select_examples(vectors: np.ndarray, labels: np.ndarray) -> list[np.ndarray]:
    """Return, for each cluster, the indices of the `EXAMPLE_COUNT` vectors nearest its centroid."""
    similarities = np.vecdot(vectors, compute_centroids(vectors, labels)[labels])
    members = np.split(np.lexsort((-similarities, labels)), np.bincount(labels).cumsum()[:-1])
    return [indices[:EXAMPLE_COUNT] for indices in members]


def compute_map(vectors: np.ndarray) -> np.ndarray:
    """Return t-SNE coordinates (n, 2), each from 0 to 1."""
    if len(vectors) < 3 or np.allclose(vectors, vectors[0]):  # t-SNE's PCA would divide by zero
        return np.column_stack([np.linspace(0, 1, len(vectors)), np.full(len(vectors), 0.5)])
    perplexity = min(MAX_PERPLEXITY, len(vectors) / 4)
    positions = TSNE(perplexity=perplexity, max_iter=500, random_state=0).fit_transform(vectors)
    return (positions - positions.min(0)) / np.ptp(positions, 0).clip(1e-9)


def write_cluster_page(
    path: Path,
    items: Sequence[Item],
    vectors: np.ndarray,
    labels: np.ndarray,
    names: Sequence[str],
    grid: TimeGrid,
    settings: ClusterSettings,
) -> None:
    """Write the page of `items`, with their `vectors` (items, size) and `labels` (items,)."""
    examples = select_examples(vectors, labels)[:MAX_LISTED_CLUSTERS]
    example_indices = np.concatenate(examples)
    other_indices = np.random.default_rng(0).permutation(
        np.delete(range(len(items)), example_indices)
    )
    indices = np.concatenate([example_indices, other_indices])[:MAX_POINTS]
    previews = build_previews(
        _request_previews([items[index] for index in indices], len(example_indices)),
        grid,
        settings.workers,
    )
    positions, root = (
        compute_map(vectors[indices]),
        os.path.commonpath({i.path.parent for i in items}),
    )
    points = [
        Point(int(labels[index]), x, y, *_describe_item(items[index], root), preview)
        for index, (x, y), preview in zip(indices, positions.tolist(), previews, strict=True)
    ]
    clusters, first = [], 0
    for label, members in enumerate(examples):
        member_items = [items[index] for index in np.flatnonzero(labels == label).tolist()]
        point_indices = range(first, first + len(members))
        clusters.append(ListedCluster(names[label], _describe_items(member_items), point_indices))
        first = point_indices.stop
    write_page(
        path,
        title=f"{format_count(len(names), 'cluster')} of {Path(settings.input).name}",
        description=_describe_items(items),
        item_count=len(items),
        names=names,
        points=points,
        clusters=clusters,
        settings=to_plain(settings),
    )


def _request_previews(items: Sequence[Item], example_count: int) -> list[PreviewRequest]:
    """Divide `TOTAL_PLAYBACK_SECONDS`. The first `example_count` items may take half of it."""
    example_seconds = min(MAX_PLAYBACK_SECONDS, TOTAL_PLAYBACK_SECONDS / 2 / example_count)
    remaining_seconds = TOTAL_PLAYBACK_SECONDS - example_count * example_seconds
    other_seconds = min(
        MAX_PLAYBACK_SECONDS, remaining_seconds / max(len(items) - example_count, 1)
    )
    return [PreviewRequest(item, example_seconds, True) for item in items[:example_count]] + [
        PreviewRequest(item, other_seconds, False) for item in items[example_count:]
    ]


def _describe_item(item: Item, root: str) -> tuple[str, str]:
    name = str(item.path.relative_to(root))
    times = "" if item.is_whole_file else f"{item.start:.2f} to {item.end:.2f} s"
    return name if len(name) <= MAX_NAME_LENGTH else f"…{name[-MAX_NAME_LENGTH:]}", times


def _describe_items(items: Sequence[Item]) -> str:
    files = format_count(len({item.path for item in items}), "file")
    if all(item.is_whole_file for item in items):
        return files
    return f"{format_count(len(items), 'segment')} of {files}"
