"""A pretrained network as the transform of a front end."""

import functools
import itertools
import math
from collections import defaultdict
from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

from psd_torch.frontend.network_files import locate_network
from psd_torch.frontend.networks import load_network
from psd_torch.runtime.checks import (
    InputError,
    SettingError,
    check_integer,
    require,
    require_setting,
)
from psd_torch.runtime.integer_math import ceil_div, round_up
from psd_torch.runtime.tracing import has_concrete_values
from psd_torch.settings.frontend import PretrainedSettings

BLOCK_SECONDS_RANGE = 0.5, 30.0
PADDING_SECONDS = 0.25  # the last block is padded to a multiple of this, so that it can be batched
CPU_BATCH_SECONDS, GPU_BATCH_SECONDS = 10, 320


class PretrainedTransform(nn.Module):
    """Run a frozen network on fixed blocks: (batch, samples) -> (batch, n_bins, samples / hop).

    Block k covers the samples k·`block_length` to (k + 1)·`block_length` of the whole signal, and
    the last block ends with the signal. Each frame repeats the nearest of its block's outputs. The
    network is no submodule, so it is never trained, copied or saved.

    Attributes:
        pinned_settings: the settings, with the network's revision and checksum.
    """

    frequencies = None

    def __init__(self, settings: PretrainedSettings) -> None:
        super().__init__()
        check_integer(1, 2**16, hop_length=settings.hop_length)
        min_seconds, max_seconds = BLOCK_SECONDS_RANGE
        require_setting(
            min_seconds <= settings.block_seconds <= max_seconds,
            "block_seconds",
            f"must be from {min_seconds} to {max_seconds}, not {settings.block_seconds}",
        )
        self.sample_rate, self.hop_length = settings.sample_rate, settings.hop_length
        self.block_length = self.context = self._convert_to_samples(settings.block_seconds)
        self._padding_unit = self._convert_to_samples(PADDING_SECONDS)
        self._files, self.pinned_settings = locate_network(settings)
        try:
            self._probe_network(settings)
        except InputError:
            raise
        except Exception as error:  # each library has its own types
            cause = str(error).strip().partition("\n")[0]
            raise SettingError(
                "network", f"{settings.network} cannot be run on a waveform: {cause}"
            ) from None

    def _convert_to_samples(self, seconds: float) -> int:
        return round_up(math.ceil(seconds * self.sample_rate), self.hop_length)

    def _probe_network(self, settings: PretrainedSettings) -> None:
        """Set the network's sample rate and `n_bins`, and test it on two lengths."""
        rate = settings.network_sample_rate
        rate = load_network(self._files, torch.device("cpu")).sample_rate if rate is None else rate
        require_setting(
            rate is not None,
            "network_sample_rate",
            f"is required, since {settings.network} has no metadata property sample_rate",
        )
        check_integer(1000, 768_000, network_sample_rate=rate)
        self.network_sample_rate = int(rate or 0)
        short, long = (
            self._run_network(torch.zeros(1, count * self._padding_unit, device="cpu"))
            for count in (1, 2)
        )
        require_setting(
            short.ndim == 3 and short.shape[2] == long.shape[2],
            "layer",
            f"must have the shape (batch, dim) or (batch, frames, dim), not {tuple(short.shape)}",
        )
        require_setting(short.isfinite().all(), "network", "must have finite outputs for silence")
        self.n_bins = short.shape[2]
        # Otherwise the outputs are tokens of a padded input, which are not in order of time.
        self._has_frames = long.shape[1] > short.shape[1]

    def forward(
        self, waveforms: Tensor, lengths: Tensor | None = None, starts: Sequence[int] | None = None
    ) -> Tensor:
        """Compute the frames. Those of a block that begins before its waveform are zero.

        Args:
            waveforms: (batch, samples) of whole hops, zero-padded.
            lengths: (batch,), the samples of each waveform.
            starts: the index of each waveform's first sample in its signal, a multiple of the hop.
        """
        require(
            has_concrete_values(waveforms)
            and not (waveforms.requires_grad and torch.is_grad_enabled()),
            "a pretrained network cannot be traced, or differentiated with respect to the waveform",
        )
        (batch_size, sample_count), hop = waveforms.shape, self.hop_length
        frames = waveforms.new_zeros(batch_size, sample_count // hop, self.n_bins)
        blocks_by_length = defaultdict(list)
        for row, length in enumerate(
            [sample_count] * batch_size if lengths is None else lengths.tolist()
        ):
            first = -starts[row] % self.block_length if starts else 0
            for start in range(first, length, self.block_length):
                padded_length = min(round_up(length - start, self._padding_unit), self.block_length)
                blocks_by_length[padded_length].append((row, start))

        padded = functional.pad(waveforms, (0, self._padding_unit))
        batch_seconds = CPU_BATCH_SECONDS if waveforms.is_cpu else GPU_BATCH_SECONDS
        for length, blocks in blocks_by_length.items():
            for batch in itertools.batched(
                blocks, ceil_div(batch_seconds * self.sample_rate, length), strict=False
            ):
                inputs = torch.stack([padded[row, start : start + length] for row, start in batch])
                for (row, start), values in zip(batch, self._compute_frames(inputs), strict=True):
                    target = frames[row, start // hop : (start + length) // hop]
                    target.copy_(values[: len(target)])
        return frames.mT

    def _compute_frames(self, blocks: Tensor) -> Tensor:
        """Map `blocks` (batch, samples) to (batch, samples / hop_length, n_bins)."""
        outputs, frame_count = self._run_network(blocks), blocks.shape[1] // self.hop_length
        outputs = outputs.to(blocks) if self._has_frames else outputs.to(blocks).mean(1, True)
        centres = 2 * torch.arange(frame_count, device=blocks.device) + 1
        return outputs[:, centres * outputs.shape[1] // (2 * frame_count)]

    @torch.no_grad()
    def _run_network(self, blocks: Tensor) -> Tensor:
        resampler = _build_resampler(self.sample_rate, self.network_sample_rate, blocks.device)
        network = load_network(self._files, blocks.device)
        return network(resampler(blocks.float()), self.pinned_settings.layer)


@functools.cache
def _build_resampler(source_rate: int, target_rate: int, device: torch.device) -> nn.Module:
    from torchaudio.transforms import Resample

    return Resample(source_rate, target_rate, lowpass_filter_width=32).to(device)
