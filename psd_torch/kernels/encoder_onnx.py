"""ONNX subgraphs for a branch. Reference implementations: `Branch.forward` and `Branch.sum_cells`.

torch's exporter takes about 10 ms per traced operation, and a branch has over a hundred. Here each
method is traced as one custom operator, which is then translated to standard ONNX operators.
"""

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from onnxscript import ir, opset20
from torch import Tensor

from psd_torch.kernels.folding import can_fold, fold_branch
from psd_torch.model.branch import Branch, SecondLayer
from psd_torch.model.pooling import Pooling
from psd_torch.model.time import TimeGrid

OPERATOR_NAME = "psd_torch::subgraph"
op: Any = opset20  # its annotations omit the Python constants that the exporter accepts

torch.library.define(OPERATOR_NAME, "(Tensor[] inputs, SymInt[] shape, int index) -> Tensor")
torch.library.register_fake(OPERATOR_NAME, lambda inputs, shape, _: inputs[0].new_empty(shape))


class Subgraphs:
    """Record calls of branches during tracing, and translate them afterwards."""

    def __init__(self) -> None:
        self._builders: list[Callable[..., Any]] = []

    @contextlib.contextmanager
    def replace_methods(self, branches: Sequence[Branch]) -> Iterator[None]:
        """Trace `branches` as custom operators. Unfoldable ones keep their `forward`."""
        with contextlib.ExitStack() as stack:
            for branch in branches:
                methods: dict[str, Callable[..., Tensor]] = {}
                if can_fold(branch):
                    methods["forward"] = self._trace_forward
                if type(branch) in (Branch, SecondLayer) and branch.pooling.rectify != "none":
                    methods["sum_cells"] = self._trace_sum_cells
                for name, method in methods.items():
                    setattr(branch, name, partial(method, branch))
                    stack.callback(delattr, branch, name)
            yield

    def get_translation_table(self) -> dict[Any, Callable[..., Any]]:
        """Return the `custom_translation_table` for `torch.onnx.export`."""

        def translate(inputs: Sequence[ir.Value], shape: Any, index: int) -> Any:
            return self._builders[index](*inputs)

        return {torch.ops.psd_torch.subgraph.default: translate}

    def _record(self, build: Callable[..., Any], inputs: list[Tensor], *shape: int) -> Tensor:
        self._builders.append(build)
        return torch.ops.psd_torch.subgraph(inputs, shape, len(self._builders) - 1)

    def _trace_forward(self, branch: Branch, spectrogram: Tensor) -> Tensor:
        (batch_size, _, frame_count), bands = spectrogram.shape, branch.bands
        shape = bands.count, batch_size, frame_count // bands.hop, branch.coder.width
        return self._record(partial(_build_encoder, branch), [spectrogram], *shape)

    def _trace_sum_cells(
        self, branch: Branch, codes: Tensor, hop_mask: Tensor, grid: TimeGrid
    ) -> Tensor:
        batch_size, hop_count = hop_mask.shape
        shape = batch_size, hop_count * grid.hop // grid.cell, branch.pooling.columns
        return self._record(partial(_build_cell_sums, branch, grid), [codes, hop_mask], *shape)


def _build_constant(values: Tensor | np.ndarray) -> Any:
    return op.Constant(value=ir.tensor(np.ascontiguousarray(values)))


def _build_encoder(branch: Branch, spectrogram: Any) -> Any:
    """Map (batch, bins, whole steps of frames) to codes (bands, batch, steps, atoms)."""
    folded, bands = fold_branch(branch), branch.bands
    matrices = folded.weight if folded.projection is None else folded.projection
    filters = matrices.permute(0, 2, 1).reshape(-1, 1, bands.frames, bands.width).mT
    if bands.merge > 1:
        spectrogram = op.AveragePool(spectrogram, kernel_shape=[bands.merge], strides=[bands.merge])
    left_padding = bands.left_padding // bands.merge
    convolve = partial(
        op.Conv,
        W=_build_constant(filters),
        strides=[bands.step, bands.stride],
        pads=[0, left_padding, 0, max(bands.frames - bands.stride - left_padding, 0)],
    )
    if len(matrices) == 1:
        values = op.Transpose(convolve(op.Unsqueeze(spectrogram, [1])), perm=[2, 0, 3, 1])
    else:
        bins = np.arange(bands.count)[:, None] * bands.step + np.arange(bands.width)
        values = convolve(op.Gather(spectrogram, _build_constant(bins), axis=1), group=bands.count)
        values = op.Reshape(values, [0, bands.count, matrices.shape[2], -1])
        values = op.Transpose(values, perm=[1, 0, 3, 2])
    if folded.shift is not None:
        values = op.Add(values, _build_constant(folded.shift[:, None, None]))
        if folded.normalise is not None:
            mean_square = op.ReduceMean(op.Mul(values, values), [3])
            values = op.Div(values, op.Sqrt(op.Add(mean_square, float(folded.normalise))))
        values = op.MatMul(values, _build_constant(folded.weight[:, None]))
    values = op.Add(values, _build_constant(folded.bias[:, None, None]))
    threshold = _build_constant(folded.threshold[:, None, None])
    return op.Sub(values, op.Max(op.Min(values, threshold), op.Neg(threshold)))


def _build_cell_sums(branch: Branch, grid: TimeGrid, codes: Any, hop_mask: Any) -> Any:
    """Sum the `codes` where `hop_mask` (batch, hops) is true, into (batch, cells, columns)."""
    pooling, step_count = branch.pooling, grid.cell // branch.step
    unit = math.gcd(grid.hop, branch.step)
    mask = op.Unsqueeze(op.Cast(hop_mask, to=ir.DataType.FLOAT), [2])
    mask = op.Tile(mask, [1, 1, grid.hop // unit])
    mask = op.ReduceMax(op.Reshape(mask, [0, -1, step_count, branch.step // unit]), [3])
    codes = op.Mul(op.Reshape(codes, [0, 0, -1, step_count, branch.coder.width]), mask)
    is_split = pooling.rectify == "split"
    signs = [op.Relu(codes), op.Relu(op.Neg(codes))] if is_split else [op.Abs(codes)]

    sums = [op.ReduceSum(values, [3]) for values in signs]
    if pooling.has_trend:
        times = _build_constant(np.arange(step_count, dtype=np.float32)[None] + 0.5)
        sums += [op.MatMul(times, values) for values in signs]
    if pooling.has_squares:
        sums += [op.ReduceSumSquare(values, [3]) for values in signs]
    parts = [_build_zones(pooling, sums, op.ReduceMean)]
    if pooling.has_maxima:
        maxima = [op.ReduceMax(values, [3]) for values in signs]
        parts.append(_build_zones(pooling, maxima, op.ReduceMax))
    return op.Concat(op.ReduceSum(mask, [2], keepdims=0), *parts, axis=2)


def _build_zones(pooling: Pooling, statistics: list[Any], reduce: Callable[..., Any]) -> Any:
    """Map n statistics (bands, batch, cells, 1, atoms) to (batch, cells, n·zones·atoms)."""
    values = op.Concat(*statistics, axis=3)
    if any(len(zone) > 1 for zone in pooling.zones):
        zones = (op.Slice(values, [z.start], [z.stop], [0], [z.step]) for z in pooling.zones)
        values = op.Concat(*(reduce(zone, [0]) for zone in zones), axis=0)
    return op.Reshape(op.Transpose(values, perm=[1, 2, 3, 0, 4]), [0, 0, -1])
