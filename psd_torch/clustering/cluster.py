"""Implementation of `psd-cluster`."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from psd_torch.clustering.communities import find_clusters
from psd_torch.clustering.items import Item, embed_items
from psd_torch.clustering.page import PAGE_NAME, write_cluster_page
from psd_torch.datasets.clips import UNKNOWN, escape_path
from psd_torch.datasets.listing import Listing, has_segments, list_path, list_queries
from psd_torch.datasets.read_errors import ReadErrors
from psd_torch.datasets.tables import Row, open_csv_writer
from psd_torch.inference.files import report_read_errors
from psd_torch.model.model import Model
from psd_torch.model.time import TimeGrid
from psd_torch.runtime import ranks
from psd_torch.runtime.checks import require
from psd_torch.runtime.plurals import format_count
from psd_torch.settings.commands import ClusterSettings
from psd_torch.settings.data import DataSettings

log = logging.getLogger(__name__)

TABLE_NAME = "clusters.csv"
OUTPUT_NAMES = (TABLE_NAME, PAGE_NAME)
HEADER = ("path", "start", "end", "label")


def list_input(path: str, data: DataSettings) -> Listing:
    """List the files of `path` or, if it marks segments, only the recordings that have some."""
    listing = list_path(path, data, True) if data.annotated is True else list_queries(path, data)
    if not has_segments(listing.clips):
        return listing
    marked_clips = [clip for clip in listing.clips if clip.segments]
    require(marked_clips, f"{listing.name} marks no segments")
    if omitted_count := len(listing.clips) - len(marked_clips):
        log.info("Omitting %s with no marked segments.", format_count(omitted_count, "file"))
    return replace(listing, clips=marked_clips)


def cluster(model: Model, listing: Listing, directory: Path, settings: ClusterSettings) -> None:
    """Embed the items of `listing`, and write `clusters.csv` and `clusters.html`."""
    require(
        settings.windows == "auto" or not has_segments(listing.clips),
        f"windows= would have no effect, because {listing.name} marks segments; "
        "data.annotated=false ignores the times of a manifest",
    )
    read_errors = ReadErrors()
    items, vectors = embed_items(model, listing.clips, settings, read_errors)
    report_read_errors(read_errors, listing, directory)
    grid = model.extractor.grid
    ranks.run_on_rank_zero(lambda: write_clusters(items, vectors, grid, directory, settings))


def write_clusters(
    items: Sequence[Item],
    vectors: np.ndarray,
    grid: TimeGrid,
    directory: Path,
    settings: ClusterSettings,
) -> None:
    """Cluster `items` by their `vectors` (items, size). One with a zero vector gets no label."""
    active_indices = np.flatnonzero(vectors.any(1))
    require(len(active_indices), f"every segment of {settings.input} is silent")
    require(
        (settings.cluster_count or 0) <= len(active_indices),
        f"cluster_count={settings.cluster_count} exceeds the "
        f"{format_count(len(active_indices), 'item')} with sound in {settings.input}",
    )
    if silent_count := len(items) - len(active_indices):
        log.warning("Leaving %s with no sound unlabelled.", format_count(silent_count, "segment"))
    vectors = vectors[active_indices]
    log.info("Clustering %s.", format_count(len(vectors), "item"))
    labels = find_clusters(vectors, settings.cluster_count)
    cluster_count = int(labels.max()) + 1
    # With a fixed width, no name is a prefix of another, so find-and-replace can rename each.
    names = [f"cluster_{k + 1:0{len(str(cluster_count))}}" for k in range(cluster_count)]
    item_names = np.full(len(items), UNKNOWN, object)
    item_names[active_indices] = np.array(names, object)[labels]
    with open_csv_writer(directory / TABLE_NAME, HEADER) as append:
        append(map(_format_row, items, item_names))
    active_items = [items[index] for index in active_indices.tolist()]
    write_cluster_page(directory / PAGE_NAME, active_items, vectors, labels, names, grid, settings)
    log.info(
        "Found %s. Wrote %s and %s",
        *(format_count(cluster_count, "cluster"), directory / TABLE_NAME, directory / PAGE_NAME),
    )


def _format_row(item: Item, label: str) -> Row:
    times = ("", "") if item.is_whole_file else (round(item.start, 6), round(item.end, 6))
    return escape_path(item.path), *times, label
