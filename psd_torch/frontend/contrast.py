"""Local contrast normalisation, and the running level."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from psd_torch.runtime.checks import check_integer, check_positive, require_setting
from psd_torch.runtime.precision import use_full_precision
from psd_torch.settings.frontend import ContrastSettings


def _evaluate_gaussian(offsets: Tensor, size: int) -> Tensor:
    """Evaluate at `offsets` a Gaussian with a standard deviation of `size` / 4."""
    return (offsets.square() * (-8 / size**2)).exp()


def build_gaussian_window(size: int, like: Tensor) -> Tensor:
    """Return a Gaussian window of `size` points and peak 1, with the dtype and device of `like`."""
    offsets = torch.arange(-(size // 2), size // 2 + 1, dtype=like.dtype, device=like.device)
    return _evaluate_gaussian(offsets, size)


def _build_frequency_weights(like: Tensor, size: int) -> Tensor:
    """Return the (bins, bins) matrix of a Gaussian average over the last axis of `like`."""
    index = torch.arange(like.shape[-1], dtype=like.dtype, device=like.device)
    offsets = (index[:, None] - index).abs()
    weights = _evaluate_gaussian(offsets.clamp_max(size), size) * (offsets <= size // 2)
    return weights / weights.sum(0)


def _sum_over_time(values: Tensor, size: int) -> Tensor:
    """Return the Gaussian-weighted sums over `size` frames of `values` (batch, frames, bins)."""
    bins, radius = values.shape[-1], size // 2
    weights = build_gaussian_window(size, values)
    if bins == 1 and not torch.compiler.is_exporting():  # torch convolves one channel slowly
        return (
            functional.pad(values[..., 0], [radius, radius]).unfold(1, size, 1) @ weights[:, None]
        )
    image = values[:, None].permute(0, 3, 1, 2)
    sums = functional.conv2d(image, weights.repeat(bins, 1, 1, 1), padding=(0, radius), groups=bins)
    return sums[:, :, 0].mT


def compute_running_mean(values: Tensor, valid: Tensor, size: int) -> Tensor:
    """Return the mean over all bins and a Gaussian window of `size` frames, or 0 if not `valid`.

    (batch, frames, bins), (batch, frames, 1) -> (batch, frames, 1).
    """
    sums = _sum_over_time(values.mean(-1, keepdim=True) * valid, size)
    return sums * valid / _sum_over_time(valid, size).clamp_min(1)


class LocalContrastNorm(nn.Module):
    """v = x − w∗x,  σ = √(w∗v²),  y = v / max(σ, floor·σ̄, epsilon).

    An output depends on `context` frames to each side.

    Args:
        bins: the height of the Gaussian w, which is rescaled to sum to 1 at the edges. It is odd.
        frames: the width of w, also odd. Each standard deviation is a quarter of the size.
        floor: limits the gain of quiet regions that are adjacent to loud ones.
        floor_frames: σ̄ is the mean of σ over all bins and a Gaussian window of this many frames.
        epsilon: the minimum divisor, which limits the gain of digital near-silence.

    Example:
        >>> LocalContrastNorm()(torch.rand(96, 44)).shape
        torch.Size([96, 44])
    """

    def __init__(
        self,
        bins: int = ContrastSettings.bins,
        frames: int = ContrastSettings.frames,
        floor: float = ContrastSettings.floor,
        floor_frames: int = ContrastSettings.floor_frames,
        epsilon: float = ContrastSettings.epsilon,
    ) -> None:
        super().__init__()
        sizes = {"bins": bins, "frames": frames, "floor_frames": floor_frames}
        check_integer(1, 4095, **sizes)
        for name, size in sizes.items():
            require_setting(size % 2, name, f"must be odd, to give the window a centre, not {size}")
        require_setting(bins * frames > 1, "bins", "and frames cannot both be 1")
        check_positive(floor=floor, or_zero=True)
        check_positive(epsilon=epsilon)
        self.bins, self.frames, self.floor_frames = bins, frames, floor_frames
        self.floor, self.epsilon = floor, epsilon
        self.context = 2 * (frames // 2) + (floor_frames // 2 if floor else 0)

    def extra_repr(self) -> str:
        return f"bins={self.bins}, frames={self.frames}"

    def forward(self, spectrogram: Tensor, mask: Tensor | None = None) -> Tensor:
        """Normalise a spectrogram.

        Args:
            spectrogram: (..., bins, frames).
            mask: (..., frames), false for frames to exclude, such as padding.

        Returns:
            y, (..., bins, frames). It is zero where `mask` is false.
        """
        x = spectrogram.mT.reshape(-1, spectrogram.shape[-1], spectrogram.shape[-2])
        shape = *x.shape[:2], 1
        valid = x.new_ones(shape) if mask is None else mask.reshape(shape).to(x)
        with use_full_precision(x.device):
            return self._normalise(x * valid, valid).mT.reshape(spectrogram.shape)

    def _normalise(self, x: Tensor, valid: Tensor) -> Tensor:
        frequency_weights = _build_frequency_weights(x, self.bins)
        local_scale = valid / _sum_over_time(valid, self.frames).clamp_min(1)

        def compute_local_mean(values: Tensor) -> Tensor:
            return _sum_over_time(values @ frequency_weights, self.frames) * local_scale

        contrast = x - compute_local_mean(x)
        deviation = compute_local_mean(contrast * contrast).clamp_min(self.epsilon**2).sqrt()
        if self.floor:
            level = compute_running_mean(deviation, valid, self.floor_frames)
            deviation = torch.maximum(deviation, self.floor * level)
        return contrast / deviation
