"""A dictionary of bases that shift in time."""

from torch import Tensor

from psd_torch.sparse.dictionary import Dictionary
from psd_torch.sparse.shift_invariant.convolution import reconstruct


class ConvolutionalDictionary(Dictionary):
    """x ≈ Σⱼ aⱼ ∗ sⱼ, with one band of bases aⱼ, whose norms are bounded and not fixed."""

    has_unit_norm = False

    def __init__(self, channels: int, atoms: int, length: int) -> None:
        super().__init__(length * channels, atoms)
        self.length = length

    @property
    def bases(self) -> Tensor:
        """(atoms, length, channels), a view of `atoms`."""
        return self.atoms[0].unflatten(1, (self.length, -1))

    def forward(self, codes: Tensor) -> Tensor:
        """Map `codes` (1, n, T − length + 1, atoms) to signals (1, n, T, channels)."""
        return reconstruct(codes[0], self.bases)[None]

    def extra_repr(self) -> str:
        atom_count, length, channels = self.bases.shape
        return f"channels={channels}, atoms={atom_count}, length={length}"
