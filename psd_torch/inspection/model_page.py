"""Implementation of `psd-inspect`."""

import base64
import io
import logging
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from psd_torch.audio.decoding import UnreadableAudio
from psd_torch.audio.wav import write_wav
from psd_torch.datasets.clips import Clip, escape_path
from psd_torch.inspection import figures
from psd_torch.inspection.activations import collect_atom_examples, parse_atom_names
from psd_torch.inspection.atoms import BranchAtoms
from psd_torch.inspection.pages.render import write_page
from psd_torch.model.branch import SecondLayer
from psd_torch.model.model import Model
from psd_torch.plots.canvas import format_note_name, render_figure
from psd_torch.runtime.atomic import write_atomically
from psd_torch.runtime.checks import require
from psd_torch.runtime.progress import create_progress_bar
from psd_torch.runtime.workers import count_workers, run_in_workers
from psd_torch.settings.parse import to_plain

log = logging.getLogger(__name__)

PAGE_NAME = "inspect.html"
MAX_CLIPS = 4
IMAGE_FORMATS = ("pdf", "png")


def inspect(
    model: Model,
    title: str,
    clips: Sequence[Clip],
    directory: Path,
    chords: bool = False,
    workers: int | None = None,
    atom_names: Sequence[str] = (),
) -> None:
    """Write the HTML page, and each figure as PDF and PNG.

    Args:
        chords: whether the page includes chord names and audio for pitched atoms.
        atom_names: the atoms whose strongest excerpts of `clips` are shown, such as main:12.
    """
    require(clips or not atom_names, "atoms= needs input=, the audio to find their excerpts in")
    atom_sets, captioned_figures = figures.build_model_figures(model, chords)
    atom_ids = parse_atom_names(atom_names, atom_sets)
    figures_by_path: dict[str, list[figures.CaptionedFigure]] = {}
    read_errors = []
    for clip in clips:
        if len(figures_by_path) == MAX_CLIPS:
            log.info("Showing the first %d of %d files.", MAX_CLIPS, len(clips))
            break
        try:
            clip_figures = figures.build_clip_figures(
                model, clip.path, f"input_{len(figures_by_path) + 1}"
            )
            figures_by_path[escape_path(clip.path)] = clip_figures
        except UnreadableAudio as error:
            read_errors.append(str(error))
    require(figures_by_path or not read_errors, read_errors[0] if read_errors else "")
    for read_error in read_errors:
        log.warning("Skipped: %s.", read_error)

    all_figures = captioned_figures + [
        captioned for group in figures_by_path.values() for captioned in group
    ]
    _write_figures(all_figures, directory / "figures", workers)

    figures_by_name = {captioned.name: captioned for captioned in captioned_figures}
    write_page(
        directory / PAGE_NAME,
        title=escape_path(title),
        model=model,
        clips=_strip_common_directory(figures_by_path),
        figures_by_name=figures_by_name,
        atom_sets=atom_sets,
        branches=_build_branch_rows(model, atom_sets),
        cards={atoms.branch: _build_cards(atoms) for atoms in atom_sets if atoms.musical},
        examples=collect_atom_examples(model, atom_sets, [clip.path for clip in clips], atom_ids),
        settings=to_plain(model.settings),
    )
    log.info("Wrote %s", directory / PAGE_NAME)


def _write_figures(
    captioned_figures: Sequence[figures.CaptionedFigure], directory: Path, workers: int | None
) -> None:
    """Render the figures, in at most `workers` forked processes if there are enough of them."""

    def write_shard(worker_index: int, worker_count: int) -> Iterator[None]:
        for captioned in captioned_figures[worker_index::worker_count]:
            for image_format in IMAGE_FORMATS:
                write_atomically(
                    directory / f"{captioned.name}.{image_format}",
                    render_figure(captioned.figure, image_format),
                )
            yield

    process_count = (
        0
        if workers == 0
        else count_workers(None, len(IMAGE_FORMATS) * len(captioned_figures), max_workers=workers)
    )
    with create_progress_bar("Figures", len(captioned_figures), "figure") as bar:
        for _ in run_in_workers(write_shard, process_count):
            bar.update()


def _strip_common_directory(
    figures_by_path: dict[str, list[figures.CaptionedFigure]],
) -> dict[str, list[figures.CaptionedFigure]]:
    """Remove the common parent directory from the keys."""
    if not figures_by_path:
        return {}
    root = os.path.commonpath([os.path.dirname(path) for path in figures_by_path])
    return {
        os.path.relpath(path, root): captioned_figures
        for path, captioned_figures in figures_by_path.items()
    }


def _build_branch_rows(model: Model, atom_sets: Sequence[BranchAtoms]) -> list[list[object]]:
    """Return one row of the page's table for each branch that has a dictionary."""
    branches = dict(zip(model.extractor.branches, model.extractor.branch_list, strict=True))
    rows = []
    for atoms in atom_sets:
        branch = branches[atoms.branch]
        height = f"{branch.bands.width} of {branch.frontend.bins}"
        if isinstance(branch, SecondLayer):
            height = "another branch's codes"
        duration, active = f"{1000 * atoms.seconds:.0f}", f"{atoms.usage.mean():.0%}"
        rows.append([atoms.branch, atoms.usage.size, duration, height, active, branch.pooling.dim])
    return rows


def _build_cards(atoms: BranchAtoms) -> list[dict[str, Any]]:
    """Return a card for each chord name, with its clearest atom, audio and atom count."""
    cards = []
    for kind, index in atoms.select_examples().items():
        samples, rate = atoms.synthesize_audio(index)
        write_wav(wav := io.BytesIO(), [samples], rate)
        card = {
            "kind": kind,
            "count": atoms.describe_count(kind),
            "notes": " ".join(map(format_note_name, atoms.chords[index].pitches)),
            "spectrum": atoms.get_spectrum(index)[0],
            "sound": base64.b64encode(wav.getvalue()).decode(),
        }
        cards.append(card)
    return cards
