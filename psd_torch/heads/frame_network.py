"""A small convolutional network that scores every frame."""

from torch import Tensor, nn
from torch.nn import functional

CHANNELS = 64
MIN_GRADIENT = 1e-20  # far below the epsilon of Adam, and far above float32's subnormal range


class FrameNetwork(nn.Module):
    """h₀ = gelu(Wx), hₖ₊₁ = hₖ + gelu(Wₖ ∗ hₖ), with three taps 2ᵏ frames apart; then logits.

    Args:
        layers: the number of convolutions. A logit depends on `context` frames on each side.
    """

    def __init__(self, dim: int, outputs: int, layers: int) -> None:
        super().__init__()
        self.context = 2**layers - 1
        self.first = nn.Conv2d(dim, CHANNELS, 1)
        self.layers = nn.ModuleList(
            nn.Conv2d(CHANNELS, CHANNELS, (1, 3), padding=(0, 2**k), dilation=(1, 2**k))
            for k in range(layers)
        )
        self.last = nn.Conv2d(CHANNELS, outputs, 1)

    def forward(self, frames: Tensor, mask: Tensor | None = None) -> Tensor:
        """Map frames (batch, frames, dim) to logits (batch, frames, outputs).

        Args:
            mask: (batch, frames), false for the padding after a clip, which then has no effect.
        """
        # A channels-last image of height 1 is torch's fastest layout on every device.
        hidden = functional.gelu(_flush_gradient(self.first(frames[:, None].permute(0, 3, 1, 2))))
        for layer in self.layers:
            if mask is not None:
                hidden = hidden * mask[:, None, None]
            hidden = hidden + functional.gelu(_flush_gradient(layer(hidden)))
        return _flush_gradient(self.last(hidden))[:, :, 0].mT


def _flush_gradient(output: Tensor) -> Tensor:
    """Zero the entries of `output`'s gradient that are below `MIN_GRADIENT`.

    Saturated logits and GELUs give subnormal gradients, which slow convolutions on Intel CPUs.
    """
    if output.requires_grad and output.is_cpu:
        output.register_hook(lambda gradient: functional.hardshrink(gradient, MIN_GRADIENT))
    return output
