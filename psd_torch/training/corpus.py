"""List, decode and index the training and test clips of a run."""

import functools
import hashlib
import logging
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from psd_torch.audio.band import OUTSIDE_BAND
from psd_torch.datasets.cache import Cache, get_cache_directory
from psd_torch.datasets.clips import Clip, SkippedFile, escape_path
from psd_torch.datasets.duplicates import find_duplicates, merge_groups
from psd_torch.datasets.listing import (
    Listing,
    add_supplementary_clips,
    has_segments,
    list_classes,
    list_corpus,
)
from psd_torch.datasets.read_errors import ReadErrors
from psd_torch.model.extractor import Extractor
from psd_torch.model.silence import NO_SOUND_MESSAGE
from psd_torch.runtime import ranks
from psd_torch.runtime.checks import InputError, require
from psd_torch.runtime.plurals import format_count
from psd_torch.settings.commands import RunSettings
from psd_torch.tasks.registry import select_task
from psd_torch.training.label_summary import describe_labels
from psd_torch.training.rows import RowLayout
from psd_torch.training.store import AudioStore, ClipMetadata, RowStore, Waveform
from psd_torch.training.transposition import normalize_chord_names, uses_transposition

log = logging.getLogger(__name__)

Indices = NDArray[np.intp]


def list_clips(
    settings: RunSettings,
    model_classes: Sequence[str] = (),
    existing_listing: Listing | None = None,
) -> Listing:
    """List a run's clips, with their labels parsed for its task.

    Args:
        model_classes: the classes of a trained model, whose chord spellings the clips adopt.
        existing_listing: used instead of listing `data.root`.
    """
    task = select_task(settings)
    data = task.configure_reading(settings.data)

    def build_listing() -> Listing:
        listing = existing_listing or list_corpus(
            data, get_cache_directory(settings.cache.dir) / "data"
        )
        listing.clips = task.parse_labels(listing, data)
        add_supplementary_clips(listing, data)
        listing.clips = task.parse_corrections(listing.clips, data)
        if uses_transposition(settings):
            listing.clips = normalize_chord_names(listing.clips, model_classes)
        for line in describe_labels(listing, select_task(settings, listing.clips), data):
            log.info("%s", line)
        return listing

    return ranks.run_on_rank_zero(build_listing)


class Corpus:
    """The readable, non-silent `clips` of a listing, with their lengths in `samples`.

    The constructor decodes each uncached clip once. A run that learns features caches the
    spectrograms of `extractor`'s front ends. A run that segments or augments clips caches audio.

    Args:
        waveforms: the samples and sample rate of in-memory clips, by path.
    """

    def __init__(
        self,
        listing: Listing,
        extractor: Extractor,
        settings: RunSettings,
        waveforms: Mapping[Path, Waveform] | None = None,
    ) -> None:
        self.task = select_task(settings, listing.clips)
        self.name, self.workers = listing.name, settings.workers
        self.sample_rate, cache = extractor.grid.sample_rate, Cache(settings.cache)
        self.layout = RowLayout(extractor, with_spectrograms=settings.learns_features)
        self.audio = AudioStore(self.sample_rate, cache, waveforms or {})
        caches_audio = (
            settings.classifier.augmentation
            or settings.fine_tune
            or not settings.learns_features
            or has_segments(listing.clips)
        )
        self.store = RowStore(extractor, self.layout, self.audio, bool(caches_audio))

        self.read_errors, self.clips = ReadErrors(list(listing.skipped)), list[Clip]()
        self._metadata: list[ClipMetadata] = []
        paths = [clip.path for clip in listing.clips]
        scanned = self.store.scan(paths, extractor, self.workers, self.read_errors)
        for index, metadata in sorted(scanned.items()):
            if metadata.active_row_count:
                self.clips.append(listing.clips[index])
                self._metadata.append(metadata)
            else:
                self.read_errors.skipped.append(
                    SkippedFile(escape_path(paths[index]), NO_SOUND_MESSAGE)
                )
        _check_clips_in_band(listing, self.read_errors)
        if not self.clips:
            last_skipped = self.read_errors.skipped[-1]
            raise InputError(
                f"no file in {self.name} can be used; {last_skipped.path}: {last_skipped.reason}"
            )
        self.samples = np.array([metadata.samples for metadata in self._metadata])
        # The number of hops in each clip that contribute to its features.
        self.active_hop_counts = extractor.grid.count_hops(self.samples)
        if extractor.skip_silence:
            self.active_hop_counts = np.array(
                [metadata.active_row_count for metadata in self._metadata]
            )

        self.read_errors.report()
        minutes = self.samples.sum() / extractor.grid.sample_rate / 60
        contents = [format_count(len(self.clips), "clip"), f"{minutes:.1f} minutes"]
        if self.task.has_classes:
            contents.insert(1, format_count(len(list_classes(self.clips)), "class"))
        log.info("%s: %s; computing on %s.", self.name, ", ".join(contents), extractor.device)

    @functools.cached_property
    def duplicate_ids(self) -> Indices:
        """An integer ID for each clip. Clips with the same audio have the same ID."""
        return find_duplicates([metadata.fingerprint for metadata in self._metadata])

    @functools.cached_property
    def groups(self) -> Indices:
        """A group ID for each clip: the transitive closure of same audio and same `group`."""
        return merge_groups(self.duplicate_ids, [clip.group for clip in self.clips])

    def select_labelled(self, clips: Iterable[int]) -> Indices:
        return np.array([index for index in clips if self.clips[index].label is not None], np.intp)

    def select_trainable(self, clips: Indices) -> Indices:
        """Return the indices in `clips` that the task may train on."""
        return np.array(
            [index for index in clips if self.task.is_trainable(self.clips[index])], np.intp
        )

    def compute_clip_hash(self, index: int) -> str:
        return hashlib.blake2b(self._metadata[index].fingerprint, digest_size=6).hexdigest()

    def mask_tuned_clips(self, extractor: Extractor) -> NDArray[np.bool_]:
        """Return a mask (clips,) of those that fine-tuned `extractor`, and of their duplicates."""
        if not extractor.tuned_clips:
            return np.zeros(len(self.clips), bool)
        hashes = map(self.compute_clip_hash, range(len(self.clips)))
        is_tuned = [clip_hash in extractor.tuned_clips for clip_hash in hashes]
        return np.isin(self.duplicate_ids, self.duplicate_ids[is_tuned])

    def compute_digest(self, clips: Indices) -> str:
        """Return a SHA-256 hex digest of the audio and the order of `clips`."""
        digest = hashlib.sha256(self.samples[clips].tobytes())
        for clip in clips:
            digest.update(self._metadata[clip].fingerprint)
        return digest.hexdigest()


def _check_clips_in_band(listing: Listing, read_errors: ReadErrors) -> None:
    """Raise `InputError` if most clips of any class are outside the model's frequency band."""
    reason_by_path = {
        entry.path: entry.reason for entry in read_errors.skipped if OUTSIDE_BAND in entry.reason
    }
    clip_counts = Counter(clip.label for clip in listing.clips)
    out_of_band = [clip for clip in listing.clips if escape_path(clip.path) in reason_by_path]
    for label, count in Counter(clip.label for clip in out_of_band).most_common():
        example_path = next(escape_path(clip.path) for clip in out_of_band if clip.label == label)
        require(
            2 * count <= clip_counts[label],
            f"the model's frequency band excludes {count} of "
            f"{format_count(clip_counts[label], 'clip')} of {label or listing.name}, "
            f"such as {example_path}: {reason_by_path[example_path]}",
        )
