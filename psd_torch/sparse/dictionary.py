"""Dictionaries of unit-norm atoms."""

import weakref
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.optim.optimizer import Optimizer, register_optimizer_step_post_hook

from psd_torch.runtime.checks import InputError, check_integer

MAX_ATOMS = 2**16


def group_by_band(name: str, values: Tensor, bands: int, size: int) -> Tensor:
    """Reshape (bands, ..., size) to (bands, n, size). With one band, that axis is optional.

    Raises:
        InputError: if the tensor called `name` has another shape.
    """
    if values.shape[-1] != size or (bands > 1 and (values.ndim < 2 or values.shape[0] != bands)):
        expected = f"({bands}, ..., {size})" if bands > 1 else f"(..., {size})"
        raise InputError(f"{name} must have shape {expected}, not {tuple(values.shape)}")
    return values.reshape(bands, -1, size)


class Dictionary(nn.Module):
    """x ≈ Bz = Σⱼ zⱼbⱼ with ‖bⱼ‖ = 1, for each band. The parameter `atoms` is (bands, atoms, dim).

    Every step of a `torch.optim` optimizer is followed by a projection of the atoms to unit norm.

    Args:
        dim: the size of a signal x.
        atoms: the number of atoms, which are initialised randomly.
        bands: the number of independent dictionaries.

    Example:
        >>> Dictionary(dim=24, atoms=128)(torch.randn(10, 128)).shape
        torch.Size([10, 24])
    """

    has_unit_norm = True

    def __init__(self, dim: int, atoms: int, bands: int = 1) -> None:
        super().__init__()
        check_integer(dim=dim, bands=bands)
        check_integer(1, MAX_ATOMS, atoms=atoms)
        self.atoms = nn.Parameter(functional.normalize(torch.randn(bands, atoms, dim), dim=-1))
        _dictionaries[id(self)] = self

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Register a copy or an unpickled dictionary, which `__init__` has not seen."""
        super().__setstate__(state)
        _dictionaries[id(self)] = self

    def forward(self, codes: Tensor) -> Tensor:
        """Reconstruct signals (bands, ..., dim) from `codes` (bands, ..., atoms).

        With one band, the band axis is optional.
        """
        bands, atom_count, dim = self.atoms.shape
        signals = group_by_band("codes", codes, bands, atom_count) @ self.atoms
        return signals.view(*codes.shape[:-1], dim)

    @torch.no_grad()
    def renormalise(self) -> None:
        """Rescale the atoms to unit norm. Only an update that uses no optimizer needs this."""
        self.atoms.div_(self.atoms.norm(dim=-1, keepdim=True).clamp_min(1e-12))

    @torch.no_grad()
    def revive(self, dead: Tensor, signals: Tensor) -> None:
        """Reinitialise the `dead` (bands, atoms) atoms from distinct `signals` (bands, n, dim).

        If there are more than n such atoms, the others keep their values.
        """
        signal_indices = dead.cumsum(-1) - 1
        replacements = signals.take_along_dim(signal_indices[..., None] % signals.shape[1], dim=1)
        norms = replacements.norm(dim=-1, keepdim=True)
        is_replaced = (dead & (signal_indices < signals.shape[1]))[..., None] & (norms > 1e-6)
        self.atoms.copy_(torch.where(is_replaced, replacements / norms, self.atoms))

    def extra_repr(self) -> str:
        bands, atom_count, dim = self.atoms.shape
        return f"dim={dim}, atoms={atom_count}, bands={bands}"


def _project_atoms(optimizer: Optimizer, *_: object) -> None:
    """Renormalise each dictionary that `optimizer` has just updated.

    A parametrization would need no hook, but then `atoms` would be a temporary tensor, and writing
    to it would silently have no effect.
    """
    for reference in _dictionaries.valuerefs():
        dictionary = reference()
        if dictionary is None or not dictionary.has_unit_norm:
            continue
        atoms = dictionary._parameters.get("atoms")
        parameters = (tensor for group in optimizer.param_groups for tensor in group["params"])
        if atoms is not None and atoms.grad is not None and any(atoms is p for p in parameters):
            dictionary.renormalise()


_dictionaries = weakref.WeakValueDictionary[int, Dictionary]()
register_optimizer_step_post_hook(_project_atoms)
