"""One branch of the extractor: a spectrogram -> patches -> whitening -> codes -> cells."""

import zlib
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

from psd_torch.frontend.bands import Bands
from psd_torch.frontend.frontend import Frontend
from psd_torch.frontend.pooled_codes import PooledCodes
from psd_torch.frontend.whitening import Whitening
from psd_torch.model.pooling import Pooling
from psd_torch.model.time import TimeGrid
from psd_torch.runtime.checks import check_choice, prefix_setting_errors, require
from psd_torch.runtime.dispatch import dispatch_to_kernels
from psd_torch.runtime.tracing import split_axis
from psd_torch.settings.branch import BranchSettings, CoderSettings, PSDSettings, SISCSettings
from psd_torch.sparse.coder import Coder, PredictiveCoder
from psd_torch.sparse.shift_invariant.coder import ShiftInvariantCoder


def _build_coder(dictionary_count: int, dim: int, settings: CoderSettings) -> Coder:
    if isinstance(settings, PSDSettings):
        return PredictiveCoder(dictionary_count, dim, settings)
    if isinstance(settings, SISCSettings):
        return ShiftInvariantCoder(dictionary_count, dim, settings)
    return Coder(dim)


class Branch(nn.Module):
    """Encode one spectrogram, and hold the `pooling` of its codes.

    Branches may share a `frontend`, so the extractor owns it, at `frontend_index`. Codes are `step`
    samples apart, and depend on the spectrogram for `context` samples to each side.

    Args:
        bins: the number of frequency bins of the input.
        frame: the number of front-end frames per input frame.
    """

    frontend: Frontend
    usage: Tensor  # (dictionaries·atoms,): the fraction of training signals using each atom

    def __init__(
        self,
        settings: BranchSettings,
        frontend: Frontend,
        frontend_index: int,
        bins: int,
        frame: int = 1,
    ) -> None:
        super().__init__()
        object.__setattr__(self, "frontend", frontend)  # not as a submodule
        self.settings, self.frontend_index, self.frame = settings, frontend_index, frame
        with prefix_setting_errors("bands"):
            self.bands = Bands(bins, settings.bands)
        dictionary_count = 1 if settings.bands.shared else self.bands.count
        self.whitening: Whitening | None = None
        if settings.whitening is not None:
            with prefix_setting_errors("whitening"):
                self.whitening = Whitening(dictionary_count, self.bands.dim, settings.whitening)
        with prefix_setting_errors("coder"):
            dim = self.whitening.keep if self.whitening else self.bands.dim
            self.coder = _build_coder(dictionary_count, dim, settings.coder)
        with prefix_setting_errors("pooling"):
            self.pooling = Pooling(self.bands.count, self.coder.width, settings.pooling)
        self.channels = self.bands.count * self.coder.width  # codes in one step
        self.register_buffer("usage", torch.zeros(dictionary_count * self.coder.width))
        self.step = frame * frontend.hop_length * self.bands.hop
        self.context = frame * frontend.hop_length * self.bands.context
        self.context += self.coder.context * self.step

    def group_by_dictionary(self, values: Tensor) -> Tensor:
        """Reshape (bands, batch, ...) to (1, bands·batch, ...) if the bands share a dictionary."""
        return values.flatten(0, 1)[None] if self.settings.bands.shared else values

    def group_by_band(self, values: Tensor) -> Tensor:
        """Invert `group_by_dictionary`."""
        if self.settings.bands.shared:
            return values[0].unflatten(0, (self.bands.count, -1))
        return values

    def forward(self, spectrogram: Tensor) -> Tensor:
        """Encode `spectrogram`: (batch, bins, frames) -> (bands, batch, steps, atoms)."""
        context_steps = self.coder.context
        if context_steps:  # makes the last codes independent of the amount of padding
            spectrogram = functional.pad(spectrogram, (0, context_steps * self.bands.hop))
        signals = self.group_by_dictionary(self.bands(spectrogram))
        codes = self.group_by_band(
            self.coder(self.whitening(signals) if self.whitening else signals)
        )
        return codes[:, :, :-context_steps] if context_steps else codes

    def compute_step_mask(self, frame_mask: Tensor) -> Tensor:
        """Return a (batch, steps) mask that is true where a step has an unmasked frame.

        Args:
            frame_mask: (batch, frames), over the frames of the front end.
        """
        return split_axis(frame_mask, 1, self.frame * self.bands.hop).any(2)

    def compute_cell_mask(self, hop_mask: Tensor, grid: TimeGrid) -> Tensor:
        """Convert `hop_mask` (batch, hops) into a mask (batch, cells, steps per cell)."""
        frame_mask = grid.repeat(hop_mask, grid.hop, self.frontend.hop_length)
        return grid.split_into_cells(self.compute_step_mask(frame_mask), 1, self.step)

    def sum_cells(self, codes: Tensor, hop_mask: Tensor, grid: TimeGrid) -> Tensor:
        """Sum the `codes` from `forward` over each cell, where `hop_mask` (batch, hops) is true."""
        cell_codes = grid.split_into_cells(codes, 2, self.step)
        return self.pooling.sum_cells(cell_codes, self.compute_cell_mask(hop_mask, grid))

    def reconstruct(self, codes: Tensor, spectrogram: Tensor) -> Tensor:
        """Reconstruct `spectrogram` from its `codes`, with one frame per step.

        The scale of normalised patches is restored from `spectrogram`. Centring is not inverted.
        """
        signals = self.coder.reconstruct(self.group_by_dictionary(codes))[:, :, : codes.shape[2]]
        if self.whitening is not None:
            projected = self.whitening.project(self.group_by_dictionary(self.bands(spectrogram)))
            signals = (
                signals * self.whitening.compute_scale(projected) - self.whitening.bias[:, None]
            )
            signals = self.whitening.inverse_transform(signals)
        return self.bands.join(self.group_by_band(signals))


class SecondLayer(Branch):
    """A branch whose spectrogram is the `pooled` codes of its `source`."""

    source: Branch

    def __init__(self, settings: BranchSettings, source: Branch) -> None:
        assert settings.pooled is not None
        with prefix_setting_errors("pooled"):
            pooled = PooledCodes(source.channels, settings.pooled)
        frame = source.bands.hop * pooled.merge
        super().__init__(settings, source.frontend, source.frontend_index, pooled.bins, frame)
        object.__setattr__(self, "source", source)  # not as a submodule
        self.pooled = pooled
        self.context += source.context


@dispatch_to_kernels(cpu="encoder_numba", cuda="encoder_triton")
def encode_and_sum(
    branches: Sequence[Branch], inputs: Sequence[Tensor], hop_mask: Tensor, grid: TimeGrid
) -> list[Tensor]:
    """Encode each branch's input (batch, bins, frames), and return its `sum_cells`.

    Branches run one at a time, so that their codes are summed while they are in the CPU cache.
    """
    pairs = zip(branches, inputs, strict=True)
    return [branch.sum_cells(branch(frames), hop_mask, grid) for branch, frames in pairs]


def build_branches(
    settings: Mapping[str, BranchSettings], design: bool
) -> tuple[list[Frontend], dict[str, Branch]]:
    """Build the distinct front ends, and the branches with first layers before second layers.

    Those on a pretrained network come after all others, so that their features are contiguous.
    """
    frontends: list[Frontend] = []
    branches: dict[str, Branch] = {}

    def build_branch(branch: BranchSettings) -> Branch:
        if branch.frontend is None:
            first_layers = [name for name in branches if settings[name].source is None]
            check_choice(first_layers, source=branch.source)
            return SecondLayer(branch, branches[str(branch.source)])
        if branch.frontend not in [frontend.settings for frontend in frontends]:
            with prefix_setting_errors("frontend"):
                frontends.append(Frontend(branch.frontend, design))
        index = [frontend.settings for frontend in frontends].index(branch.frontend)
        return Branch(branch, frontends[index], index, frontends[index].bins)

    def get_sort_key(name: str) -> tuple[bool, bool]:
        source = settings[name].source
        return settings.get(source or name, settings[name]).is_pretrained, source is not None

    for name in sorted(settings, key=get_sort_key):
        is_valid_name = name.isidentifier() and not hasattr(nn.ModuleDict(), name)
        require(
            is_valid_name,
            f"a branch name must be an identifier and not an nn.ModuleDict attribute, not {name!r}",
        )
        with torch.random.fork_rng(devices=[]):
            if name == "main":  # errors name its settings without a "branches.main" prefix
                branches[name] = build_branch(settings[name])
                continue
            # Seed each branch separately, so that removing one does not change the others.
            torch.default_generator.manual_seed(torch.initial_seed() ^ zlib.crc32(name.encode()))
            with prefix_setting_errors(f"branches.{name}"):
                branches[name] = build_branch(settings[name])
    return frontends, branches
