"""A top-k encoder of your own, plugged in by `_target_`.

    python examples/top_k.py my_audio  # a directory for each class

The commands take the same settings, where they can import this file:

    psd-train data.root=my_audio coder.encoder._target_=top_k.TopKEncoder coder.encoder.k=4
"""

import sys
from pathlib import Path

import torch
from torch import nn

import psd_torch


class TopKEncoder(nn.Module):
    """Keep the `k` largest magnitudes of Wx + b: (bands, n, dim) -> (bands, n, atoms)."""

    def __init__(self, dim: int, atoms: int, bands: int, k: int = 8) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.randn(bands, dim, atoms) / dim**0.5)
        self.bias = nn.Parameter(torch.zeros(bands, 1, atoms))
        self.k = k

    @torch.no_grad()
    def start_from(self, atoms: torch.Tensor, signals: torch.Tensor, codes: torch.Tensor) -> None:
        """Optional: training calls this first, with the dictionary and a batch."""
        self.weight.copy_(0.3 * atoms.mT)

    def forward(self, signals: torch.Tensor) -> torch.Tensor:
        drive = signals @ self.weight + self.bias
        return drive * (drive.abs() >= drive.abs().topk(self.k).values[..., -1:])


def main(directory: str, steps: int = 300) -> list[str]:
    paths = sorted(Path(directory).glob("*/*.wav"))
    overrides = ["coder.encoder._target_=top_k.TopKEncoder", "coder.encoder.k=4"]
    overrides += ["coder.target_l0=4", f"trainer.max_steps={steps}"]
    labels = [path.parent.name for path in paths]
    psd_torch.save(
        psd_torch.fit(paths, labels, model=None, overrides=overrides), "top_k.safetensors"
    )
    return psd_torch.load("top_k.safetensors", trusted_modules=["top_k"]).predict(paths)


if __name__ == "__main__":
    print(main(sys.argv[1]))
