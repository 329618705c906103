"""Log a finished run to TensorBoard: settings, figures, audio and projector embeddings."""

import io
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.utils.tensorboard import SummaryWriter

from psd_torch.datasets.clips import Clip, escape_path
from psd_torch.inspection.atoms import BranchAtoms
from psd_torch.inspection.figures import CaptionedFigure, build_model_figures
from psd_torch.model.model import Model
from psd_torch.plots.canvas import render_figure
from psd_torch.runtime.integer_math import ceil_div
from psd_torch.settings.commands import RunSettings
from psd_torch.settings.parse import flatten_settings, to_plain

NON_HYPERPARAMETER_KEYS = ("cache", "command", "output_dir", "resume", "workers")
MAX_PROJECTED_CLIPS = 500


def log_training(
    log_directory: Path,
    settings: RunSettings,
    summary: Mapping[str, float],
    model: Model,
    embeddings: Mapping[Clip, Tensor],
) -> None:
    """Log a training run. Atoms and embeddings are omitted if the run only fitted a head."""
    metrics = {f"summary/{name}": value for name, value in summary.items()}
    if settings.model is not None:
        log_summary(log_directory, settings, metrics, [], [], {})
        return
    points = dict(list(embeddings.items())[:: ceil_div(len(embeddings), MAX_PROJECTED_CLIPS)])
    atom_sets, figures = build_model_figures(model)
    log_summary(log_directory, settings, metrics, atom_sets, figures, points)


def log_summary(
    log_directory: Path,
    settings: RunSettings,
    results: Mapping[str, object],
    atom_sets: Sequence[BranchAtoms],
    figures: Sequence[CaptionedFigure],
    points: Mapping[Clip, Tensor],
) -> None:
    """Write one run's event file. `points` maps clips to their vectors for the projector."""
    values = to_plain(settings)
    logged_settings = {
        name: value for name, value in values.items() if name not in NON_HYPERPARAMETER_KEYS
    }
    hyperparameters = {
        name: value if isinstance(value, int | float) else escape_path(str(value))
        for name, value in flatten_settings(logged_settings)
        if not name.startswith("branches.main.")
    }
    metrics = {name: value for name, value in results.items() if isinstance(value, float)}
    with SummaryWriter(str(log_directory)) as writer:
        writer.add_hparams(hyperparameters, metrics, run_name=".")
        for entry in figures:
            image = np.asarray(Image.open(io.BytesIO(render_figure(entry.figure, "png"))))
            writer.add_image(f"figures/{entry.name}", image[..., :3], dataformats="HWC")
        for atoms in atom_sets:
            for kind, atom_index in atoms.select_examples().items():
                samples, rate = atoms.synthesize_audio(atom_index)
                writer.add_audio(f"{atoms.branch}_atoms/{kind}", samples, sample_rate=rate)
        if len(points) > 1:
            rows = [[clip.label or "unlabelled", escape_path(clip.path.name)] for clip in points]
            cells = [[" ".join(cell.split()) for cell in row] for row in rows]  # it is a TSV file
            vectors = torch.stack(list(points.values()))
            writer.add_embedding(vectors, cells, tag="clips", metadata_header=["label", "file"])
