"""The implicit gradient of the lasso (Mairal, Bach and Ponce, 2012)."""

import torch
from torch import Tensor

# Added to the Gram matrix, as a fraction of its mean diagonal, since atoms may be duplicates.
RELATIVE_RIDGE = 1e-9


def attach_implicit_gradient(
    signals: Tensor, atoms: Tensor, codes: Tensor, sparsity: float
) -> Tensor:
    """Return `codes` as a differentiable function of `signals` and `atoms`.

    On its support S, a solution satisfies B_Sᵀ(x − Bz) = λ·sign(z_S), which is linear in z_S. One
    Newton step, z_S + (B_SᵀB_S)⁻¹(B_Sᵀ(x − Bz) − λ·sign(z_S)), solves that equation, so autograd
    through the step gives the solution's derivatives. Where the step would change a sign, the
    support is not yet the optimal one, and the code keeps the solver's value.

    Args:
        signals: (bands, n, dim).
        atoms: (bands, atoms, dim).
        codes: (bands, n, atoms), from a solver.
    """
    max_support = int(codes.count_nonzero(-1).max().clamp(1, atoms.shape[2]))
    indices = codes.abs().topk(max_support, sorted=False).indices
    values, x, b = codes.gather(2, indices).double(), signals.double(), atoms.double()
    bands = torch.arange(len(atoms), device=atoms.device)[:, None, None]
    support = b[bands, indices] * (values != 0)[..., None]  # (bands, n, max_support, dim)
    ridge = RELATIVE_RIDGE * b.detach().square().sum(2).mean()
    gram = support @ support.mT + torch.diag_embed(ridge + (values == 0))
    residual = x - codes.double() @ b
    violation = (support @ residual[..., None])[..., 0] - sparsity * values.sign()
    with torch.no_grad():
        stepped = values + torch.linalg.solve(gram, violation)
        changes_sign = (stepped.sign() != values.sign()).any(2, keepdim=True)
    step = torch.linalg.solve(gram, violation - violation.detach() * changes_sign)
    return codes.scatter_add(2, indices, (step * (values != 0)).to(codes.dtype))
