"""Adapt a user's `nn.Module` to the interface of a front end's transform."""

import dataclasses
import inspect
import zlib
from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

from psd_torch.runtime.checks import check_integer, require_setting
from psd_torch.runtime.integer_math import ceil_div, round_up
from psd_torch.runtime.targets import TARGET_KEY, build_target, import_class
from psd_torch.settings.frontend import CustomFrontendSettings, FrontendSettings
from psd_torch.settings.parse import get_union_members

MAX_MEASURED_CONTEXT_SECONDS = 2
_BUILT_IN_SETTINGS = {
    field.name
    for schema in get_union_members(FrontendSettings)
    for field in dataclasses.fields(schema)
}


class CustomTransform(nn.Module):
    """Run `module`: (batch, samples) -> (batch, n_bins, samples / hop_length).

    The module needs the attribute `hop_length`, unless the settings give it. It may have `context`,
    the samples to each side that a frame depends on, which is measured otherwise; and
    `frequencies`, each bin's centre in Hz. The signal is padded with `context` zeros, so that the
    module's own padding has no effect, and batches, chunks and streams agree.
    """

    def __init__(self, settings: CustomFrontendSettings) -> None:
        super().__init__()
        self.module = _build_module(settings).eval()
        self.sample_rate = settings.sample_rate
        hop_length = getattr(self.module, "hop_length", settings.others.get("hop_length"))
        check_integer(1, 2**16, hop_length=hop_length)
        self.hop_length = int(hop_length)  # type: ignore[arg-type]
        probe = self._create_probe()
        with torch.no_grad():
            frames = self.module(probe)
            self._check_output(probe, frames, settings)
            context = getattr(self.module, "context", None)
            self.context = self._measure_context(probe, frames) if context is None else int(context)
        self.n_bins = frames.shape[1]
        frequencies: Sequence[float] | None = getattr(self.module, "frequencies", None)
        self.frequencies = None if frequencies is None else list(map(float, frequencies))

    def forward(self, waveforms: Tensor) -> Tensor:
        padding = round_up(self.context, self.hop_length)
        frames = self.module(functional.pad(waveforms, (padding, padding)))
        return frames[..., padding // self.hop_length :]

    @torch.no_grad()
    def compute_fingerprint(self) -> int:
        """Return a checksum of an output, which changes with the module's code and weights."""
        device = next(iter(self.state_dict().values()), torch.empty(0)).device
        return zlib.crc32(self(self._create_probe().to(device)).half().cpu().numpy().tobytes())

    def _create_probe(self) -> Tensor:
        """Return noise (1, samples), of an even number of hops."""
        hop_count = 2 * ceil_div(MAX_MEASURED_CONTEXT_SECONDS * self.sample_rate, self.hop_length)
        rng = torch.Generator().manual_seed(0)
        return 0.1 * torch.randn(1, hop_count * self.hop_length, generator=rng)

    def _check_output(
        self, probe: Tensor, frames: Tensor, settings: CustomFrontendSettings
    ) -> None:
        require_setting(
            isinstance(frames, Tensor) and frames.ndim == 3 and frames.is_floating_point(),
            TARGET_KEY,
            "must map (batch, samples) to a real tensor (batch, bins, frames)",
        )
        half_length = probe.shape[1] // 2
        added_count = frames.shape[2] - self.module(probe[:, :half_length]).shape[2]
        require_setting(
            added_count * self.hop_length == half_length,
            "hop_length",
            f"is {self.hop_length}, but {half_length} more samples give {added_count} more frames",
        )
        require_setting(
            settings.compression == "none" or frames.min() >= 0,
            "compression",
            f"must be none for a module with negative outputs, not {settings.compression}",
        )

    def _measure_context(self, probe: Tensor, frames: Tensor) -> int:
        """Return a bound on the distance from a sample to the frames that it changes."""
        middle, perturbed = probe.shape[1] // 2, probe.clone()
        perturbed[:, middle : middle + self.hop_length] += 1
        change = (self.module(perturbed) - frames).abs().amax((0, 1))
        changed = (change > 1e-6 * change.max()).nonzero()[:, 0]
        require_setting(
            len(changed) and changed[0] > 0 and changed[-1] < len(change) - 1,
            TARGET_KEY,
            f"must compute a frame from at most {MAX_MEASURED_CONTEXT_SECONDS} s to each side, or "
            "have the attribute context, in samples; a statistic of the whole input is not allowed",
        )
        return (int((changed - middle // self.hop_length).abs().max()) + 2) * self.hop_length


def _build_module(settings: CustomFrontendSettings) -> nn.Module:
    """Pass the module its own settings, and those of a built-in front end that it has a use for."""
    parameters = inspect.signature(import_class(settings.others, nn.Module).__init__).parameters
    config = {
        name: value
        for name, value in ({"sample_rate": settings.sample_rate} | settings.others).items()
        if name in parameters or name not in _BUILT_IN_SETTINGS
    }
    return build_target(config, nn.Module)
