"""Split a spectrogram into the bands, or patches, that are encoded separately."""

from torch import Tensor, nn
from torch.nn import functional

from psd_torch.runtime.checks import check_integer, require_setting
from psd_torch.runtime.integer_math import ceil_div
from psd_torch.runtime.tracing import split_axis
from psd_torch.settings.branch import BandsSettings

MAX_PATCH_DIM = 4096
CENTRED_AXES = {"patch": (-2, -1), "time": (-2,), "frequency": (-1,)}


class Bands(nn.Module):
    """Extract patches from bands of `width` bins, with one band every `step` bins.

    By default the bands do not overlap, and if `width` is None there is one band. Bins above the
    last whole band are dropped. Along time, each group of `merge` frames is averaged, and a patch
    of `frames` merged frames is centred on every `stride`-th one.

    `centre` subtracts a mean from each patch: over `time` in each bin, which keeps the temporal
    changes; over `frequency` in each frame, which keeps the fine structure; or over the `patch`.
    """

    def __init__(self, bins: int, settings: BandsSettings) -> None:
        super().__init__()
        self.bins = bins
        self.width = bins if settings.width is None else settings.width
        self.step = self.width if settings.step is None else settings.step
        self.frames, self.stride, self.merge = settings.frames, settings.stride, settings.merge
        self.centre = settings.centre
        check_integer(1, bins, width=self.width)
        check_integer(1, self.width, step=self.step)
        check_integer(1, 1024, frames=self.frames, stride=self.stride, merge=self.merge)
        self.count = (bins - self.width) // self.step + 1
        self.dim = self.frames * self.width
        require_setting(
            self.dim <= MAX_PATCH_DIM,
            "frames",
            f"× width must be at most {MAX_PATCH_DIM}, not {self.dim}",
        )
        averaged_sizes = {"patch": self.dim, "time": self.frames, "frequency": self.width}
        require_setting(
            self.centre is None or averaged_sizes[self.centre] > 1,
            "centre",
            f"over {self.centre} leaves nothing, because a patch has one value along it",
        )
        self.hop = self.merge * self.stride  # input frames from one patch to the next
        self.left_padding = (self.frames - 1) // 2 * self.merge  # left padding, in input frames
        self.context = self.frames // 2 * self.merge

    def get_input_length(self, patch_count: int) -> int:
        """Return the number of input frames that `patch_count` consecutive patches cover."""
        return (patch_count - 1) * self.hop + self.frames * self.merge

    def pad_frames(self, spectrogram: Tensor) -> Tensor:
        """Zero-pad both ends: (batch, bins, n) -> (batch, bins, frames of ⌈n / hop⌉ patches)."""
        if self.frames == 1 and self.hop == 1:
            return spectrogram
        length = spectrogram.shape[-1]
        right_padding = (
            self.get_input_length(ceil_div(length, self.hop)) - self.left_padding - length
        )
        return functional.pad(spectrogram.mT, (0, 0, self.left_padding, right_padding)).mT

    def merge_frames(self, spectrogram: Tensor) -> Tensor:
        """Average each group of `merge` frames: (batch, bins, n·merge) -> (batch, n, bins)."""
        frames = spectrogram.mT
        return split_axis(frames, 1, self.merge).mean(2) if self.merge > 1 else frames

    def extract_patches(self, spectrogram: Tensor) -> Tensor:
        """Extract n patches without padding: (batch, bins, frames) -> (bands, batch, n, dim)."""
        merged = self.merge_frames(spectrogram)
        patches = merged.unfold(1, self.frames, self.stride).unfold(2, self.width, self.step)
        return self.centre_patches(patches.permute(2, 0, 1, 3, 4).flatten(3))

    def centre_patches(self, patches: Tensor) -> Tensor:
        """Subtract the mean that `centre` selects from `patches` (..., dim).

        This is an orthogonal projection, so it can be folded into the filters.
        """
        if self.centre is None:
            return patches
        patches = patches.unflatten(-1, (self.frames, self.width))
        return (patches - patches.mean(CENTRED_AXES[self.centre], keepdim=True)).flatten(-2)

    def forward(self, spectrogram: Tensor) -> Tensor:
        """Pad and extract patches: (batch, bins, n) -> (bands, batch, ⌈n / hop⌉, dim).

        The last axis is a flattened (frames, width).
        """
        return self.extract_patches(self.pad_frames(spectrogram))

    def join(self, patches: Tensor) -> Tensor:
        """Reassemble a spectrogram (batch, bins, n) from the middle frames of `patches`.

        Overlapping bands are averaged.
        """
        middle = patches.unflatten(-1, (self.frames, -1))[..., (self.frames - 1) // 2, :]
        columns = middle.permute(1, 2, 3, 0).flatten(0, 1)
        size = (self.count - 1) * self.step + self.width
        total, overlap_count = (
            functional.fold(values, (1, size), (1, self.width), stride=(1, self.step))
            for values in (columns, columns.new_ones(1, *columns.shape[1:]))
        )
        return (total / overlap_count).view(*middle.shape[1:3], size).mT

    def extra_repr(self) -> str:
        return f"count={self.count}, width={self.width}, frames={self.frames}, hop={self.hop}"
