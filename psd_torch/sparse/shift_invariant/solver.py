"""The base class of the solvers for shift-invariant codes."""

import torch
from torch import Tensor

from psd_torch.runtime.checks import require
from psd_torch.sparse.lasso import LassoSolver, use_solver_context
from psd_torch.sparse.shift_invariant.dictionary import ConvolutionalDictionary


class ConvolutionalSolver(LassoSolver):
    """Solve min_s ½‖x − Σⱼ aⱼ ∗ sⱼ‖² + λ Σⱼ‖sⱼ‖₁. The paper's β is 2λ."""

    def forward(  # type: ignore[override]
        self, signals: Tensor, atoms: Tensor | ConvolutionalDictionary, start: Tensor | None = None
    ) -> Tensor:
        """Map (n, T, channels), (J, q, channels) to (n, T − q + 1, J).

        `start` holds the initial codes. With a dictionary, signals and codes have its band axis.
        """
        if isinstance(atoms, ConvolutionalDictionary):
            return self(signals[0], atoms.bases, start)[None]
        require(
            signals.ndim == atoms.ndim == 3
            and signals.shape[2] == atoms.shape[2]
            and signals.shape[1] >= atoms.shape[1],
            f"signals {tuple(signals.shape)} do not match bases {tuple(atoms.shape)}: expected "
            "(n, T, channels) and (J, q, channels), with T ≥ q",
        )
        dtype = torch.promote_types(torch.result_type(signals, atoms), torch.float32)
        if signals.shape[0] == 0:
            steps = signals.shape[1] - atoms.shape[1] + 1
            return signals.new_zeros(0, steps, len(atoms), dtype=dtype)
        with use_solver_context(signals.device):
            return self.solve(signals.to(dtype), atoms.to(dtype), start)
