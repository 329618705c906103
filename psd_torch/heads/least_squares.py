"""Weighted ridge regression, with the predictions for held-out rows in closed form."""

from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

BLOCK_SIZE = 1024  # rows per block
COLUMN_BLOCK_SIZE = 2048  # columns copied per block
MAX_CACHED_GRAM_SIZE = (
    4096  # the largest Gram matrix that is cached; a penalty search uses fewer rows
)


def _add_products(gram: Tensor, vectors: Tensor) -> None:
    """Add VVᵀ to the lower triangle of `gram` (n, n), where V is `vectors` (n, length)."""
    # NumPy's BLAS is faster than torch's on AMD's CPUs, and computes only half of a symmetric tile.
    sums, rows = (matrix.numpy() if matrix.is_cpu else matrix for matrix in (gram, vectors))
    for start in range(0, len(rows), BLOCK_SIZE):
        tile = slice(start, start + BLOCK_SIZE)
        sums[tile, :start] += rows[tile] @ rows[:start].T
        sums[tile, tile] += rows[tile] @ rows[tile].T


class RidgeProblem:
    """Minimise Σᵢ wᵢ‖yᵢ − Wxᵢ − b‖² + penalty·‖W‖² over a subset of the examples.

    With X the rows centred and scaled by √w, it factorises XXᵀ or XᵀX, whichever is smaller. It
    copies the features only in blocks. Call `solve`, then `compute_weight_and_bias` or
    `predict_held_out`.

    Args:
        features: (examples, dim).
        targets: maps example indices (n,) to y (n, outputs).
        weights: (examples,).
        rows: the indices of the examples to fit.
        scales: (dim,). The penalty then applies to W / scales, so a scale of 0 excludes a feature.
    """

    def __init__(
        self,
        features: Tensor,
        targets: Callable[[Tensor], Tensor],
        weights: Tensor,
        rows: Tensor,
        scales: Tensor | None = None,
    ) -> None:
        self.features, self.targets, self.rows, self.scales = features, targets, rows, scales
        self.sqrt_weights, self.total_weight = weights.sqrt()[:, None], weights[rows].sum()
        self.dual = len(rows) <= features.shape[1]
        self.blocks = rows.split(BLOCK_SIZE)
        normalised_weights = torch.zeros_like(weights).index_copy(
            0, rows, weights[rows] / self.total_weight
        )
        self.feature_mean = normalised_weights @ features
        self.target_mean = (
            sum(weights[block] @ targets(block) for block in self.blocks) / self.total_weight
        )
        # A larger Gram matrix is recomputed for each penalty, and factorised in place.
        self._cached_gram = (
            self._compute_gram()
            if min(len(rows), features.shape[1]) <= MAX_CACHED_GRAM_SIZE
            else None
        )
        self.penalty: float | None = None  # of the last `solve`

    def _scale_inputs(self, rows: Tensor, columns: slice = slice(None)) -> Tensor:
        inputs = self.features[:, columns].index_select(0, rows)
        inputs.sub_(self.feature_mean[columns]).mul_(self.sqrt_weights[rows])
        return inputs if self.scales is None else inputs.mul_(self.scales[columns])

    def _scale_targets(self, rows: Tensor) -> Tensor:
        return (self.targets(rows) - self.target_mean) * self.sqrt_weights[rows]

    def _compute_gram(self) -> Tensor:
        """Return the lower triangle of XXᵀ or of XᵀX."""
        dim = self.features.shape[1]
        size = min(len(self.rows), dim)
        gram = self.features.new_zeros(size, size)
        if self.dual:
            for start in range(0, dim, COLUMN_BLOCK_SIZE):
                _add_products(
                    gram, self._scale_inputs(self.rows, slice(start, start + COLUMN_BLOCK_SIZE))
                )
        else:
            for block in self.blocks:
                _add_products(gram, self._scale_inputs(block).T)
        return gram

    def solve(self, penalty: float) -> None:
        self.penalty, self.factor = penalty, self.sqrt_weights.new_empty(0)  # frees the old factor
        self.factor = (
            self._compute_gram() if self._cached_gram is None else self._cached_gram.clone()
        )
        # A smaller penalty would be below the rounding error of the products.
        self.ridge = max(penalty, 1e-6 * float(self.factor.trace()))
        self.factor.diagonal().add_(self.ridge)
        column_major = self.factor.T  # LAPACK's layout, which avoids a copy
        torch.linalg.cholesky(column_major, upper=True, out=column_major)
        if self.dual:
            rhs = self._scale_targets(self.rows)
        else:
            rhs = self._project(self._scale_targets(block) for block in self.blocks)
        intermediate = torch.linalg.solve_triangular(self.factor, rhs, upper=False)
        self.solution = torch.linalg.solve_triangular(self.factor.T, intermediate, upper=True)

    def _project(self, row_blocks: Iterable[Tensor]) -> Tensor:
        """Return XᵀM (dim, outputs), given the row blocks of M (rows, outputs)."""
        product = self.features.new_zeros(self.features.shape[1], len(self.target_mean))
        for block, values in zip(self.blocks, row_blocks, strict=True):
            product.addmm_(self._scale_inputs(block).T, values)
        return product

    def compute_weight_and_bias(self) -> tuple[Tensor, Tensor]:
        """Return W (outputs, dim) and b (outputs,)."""
        weight = self._project(self.solution.split(BLOCK_SIZE)) if self.dual else self.solution
        weight = weight if self.scales is None else weight * self.scales[:, None]
        return weight.T, self.target_mean - self.feature_mean @ weight

    def predict_held_out(self, groups: Sequence[Tensor]) -> Tensor:
        """Predict each group of examples as a fit without that group would.

        With H the hat matrix, which maps targets to fitted values, a group's residuals r become
        (I − H)⁻¹r, on the group's own rows and columns of H.

        Args:
            groups: tensors of indices from `rows`. Those near the end of `rows` are cheapest.

        Returns:
            The predictions (examples, outputs), concatenated in the order of `groups`.
        """
        predictions = []
        for batch in _batch_groups(groups):
            rows, sizes = torch.cat(batch), np.array([len(group) for group in batch])
            whitened, residuals = self._whiten(rows)
            for size in np.unique(sizes):  # groups of one size are solved together
                ends = sizes.cumsum()[sizes == size]
                indices = torch.as_tensor(ends[:, None] + np.arange(-size, 0), device=rows.device)
                sqrt_weights, columns = self.sqrt_weights[rows[indices]], whitened.T[indices]
                products, identity = columns @ columns.mT, torch.eye(size, device=rows.device)
                complement = self.ridge * products if self.dual else identity - products
                complement -= (
                    sqrt_weights @ sqrt_weights.mT / self.total_weight
                )  # the contribution of b to H
                residuals[indices] = torch.linalg.solve(complement, residuals[indices])
            predictions.append(self.targets(rows) - residuals / self.sqrt_weights[rows])
        return torch.cat(predictions)

    def _whiten(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        """Return the columns whose inner products give H on `rows`, and those rows' residuals."""
        if self.dual:
            selection = self.rows[:, None] == rows
            indices = selection.T.nonzero()[:, 1]
            start = int(indices.min())  # the columns are zero above this row
            factor, rhs = self.factor[start:, start:], selection[start:].to(self.factor)
            residuals = self.ridge * self.solution[indices]
        else:
            factor, rhs = self.factor, self._scale_inputs(rows).T
            residuals = self._scale_targets(rows) - rhs.T @ self.solution
        return torch.linalg.solve_triangular(factor, rhs, upper=False), residuals


def _batch_groups(groups: Sequence[Tensor]) -> Iterator[list[Tensor]]:
    """Yield batches of whole groups, each of about `BLOCK_SIZE` rows."""
    batch: list[Tensor] = []
    size = 0
    for group in groups:
        batch.append(group)
        size += len(group)
        if size >= BLOCK_SIZE:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch
