"""The frame features that a search index stores, used to match short queries."""

import contextlib
import shutil
from functools import partial
from pathlib import Path

import numpy as np
import safetensors.torch
import torch
from safetensors import SafetensorError
from scipy import fft
from torch import Tensor

from psd_torch.audio.noise import synthesize_assorted_sounds
from psd_torch.frontend.frontend import Frontend
from psd_torch.model.extractor import Activations, Extractor
from psd_torch.model.frames import FrameFeatures, mask_active_frames, select_frame_hop
from psd_torch.model.model import Model
from psd_torch.runtime.atomic import write_atomically
from psd_torch.settings.frontend import MelSettings

TABLE = "files"  # name of the index's Parquet table
COMPONENTS_NAME = "components.safetensors"
BYTES_PER_SECOND = 4900
MAX_PATCH_SECONDS = 0.1  # longer patches would mostly cover a short query's context
CEPSTRUM_SIZE, MEL_BANDS = 20, 64
CEPSTRA_WEIGHT = 0.35  # gives the cepstra about the weight of the codes
CUT_CEPSTRA_GAIN = 2.0  # for a query without its surrounding audio, which the codes depend on
BYTE_SCALE = 12  # int8 quantization scale; a component's standard deviation is about 1
SILENCE_MARKER = -128  # first byte of a silent frame


class SearchFrames(FrameFeatures):
    """Components of the sparse codes, concatenated with cepstral coefficients.

    Codes depend on the level of the surrounding audio, which an excerpt lacks. Cepstra do not, so
    they distinguish an excerpt's source position from similar positions.
    """

    to_cepstra: Tensor  # (MEL_BANDS, CEPSTRUM_SIZE), without coefficient 0, which is the gain

    def __init__(self, extractor: Extractor) -> None:
        hop, rate = select_frame_hop(extractor), extractor.grid.analysis_rate
        super().__init__(
            extractor, hop, int(BYTES_PER_SECOND * hop / rate) - CEPSTRUM_SIZE, MAX_PATCH_SECONDS
        )
        self.dim += CEPSTRUM_SIZE
        self.mel = Frontend(MelSettings(sample_rate=rate, hop_length=hop, n_bins=MEL_BANDS))
        orders = np.arange(1, CEPSTRUM_SIZE + 1)
        liftered = fft.dct(np.eye(MEL_BANDS), norm="ortho")[:, orders] * np.sqrt(orders)
        to_cepstra = torch.from_numpy(CEPSTRA_WEIGHT * liftered).float()
        self.register_buffer("to_cepstra", to_cepstra, persistent=False)

    def read_bytes(self, extractor: Extractor, activations: Activations) -> list[Tensor]:
        """Return the frames as int8: (batch, cells, frames in a cell, dim)."""
        active = mask_active_frames(extractor, activations, self.hop)
        cepstra = self.mel(activations.waveforms, active).mT @ self.to_cepstra
        frames = torch.cat([self(self.compute_sources(extractor, activations)), cepstra], 2)
        frames = (BYTE_SCALE * frames).round().clamp(-127, 127).to(torch.int8)
        frames[..., 0].masked_fill_(~active, SILENCE_MARKER)
        return [extractor.grid.split_into_cells(frames, 1, self.hop)]


def fit_search_frames(model: Model) -> SearchFrames:
    """Fit the components on synthetic sounds, so that they depend only on the model."""
    extractor = model.extractor
    features = SearchFrames(extractor).to(model.device)
    sounds = torch.from_numpy(synthesize_assorted_sounds(extractor.grid.analysis_rate))[None].to(
        model.device
    )
    lengths = torch.tensor(sounds.shape[1:], device=model.device)
    with torch.no_grad():
        readout = partial(features.compute_sources, extractor)
        features.fit(extractor.compute(extractor.grid.pad(sounds), lengths, readout))
    return features


def load_search_frames(model: Model, directory: Path) -> SearchFrames:
    """Load the frame features of the index in `directory`, or fit and store their components."""
    components_path = directory / COMPONENTS_NAME
    with contextlib.suppress(OSError, SafetensorError, RuntimeError):
        state = safetensors.torch.load(components_path.read_bytes())
        features = SearchFrames(model.extractor).to(model.device)
        features.load_state_dict(state)
        return features
    for table in (TABLE, "passages"):  # rows are invalid once the components change
        shutil.rmtree(directory / table, ignore_errors=True)
    features = fit_search_frames(model)
    state = {name: value.cpu().contiguous() for name, value in features.state_dict().items()}
    write_atomically(components_path, safetensors.torch.save(state))
    return features
