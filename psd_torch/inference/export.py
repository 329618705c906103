"""Implementation of `psd-export`."""

import contextlib
import gc
import importlib.util
import json
import logging
import math
import tempfile
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from psd_torch.model.branch import Branch
from psd_torch.model.chunking import compute_signal
from psd_torch.model.detector import Detector
from psd_torch.model.features import Features
from psd_torch.model.model import Model
from psd_torch.runtime.atomic import write_atomically
from psd_torch.runtime.checks import require
from psd_torch.runtime.dispatch import load_kernel
from psd_torch.runtime.integer_math import ceil_div
from psd_torch.sparse.coder import SparseCoder

if TYPE_CHECKING:
    import onnx

log = logging.getLogger(__name__)

ONNX_NAME = "model.onnx"
OPSET_VERSION = 20  # of the default ONNX domain; `encoder_onnx` is written for it
REQUIRED_PACKAGES = ("onnx", "onnxscript", "onnxruntime")
OUTPUTS = ("features", "embedding", "scores", "frame_scores")
ERROR_LOG_LEVEL = 3  # onnxruntime log severity
TOLERANCE = 0.01  # relative to an output's L2 norm; rounding error is about 1e-4


class _ExportWrapper(nn.Module):
    """Map waveforms (batch, samples) to the tuple of `OUTPUTS`."""

    def __init__(self, model: Model) -> None:
        super().__init__()
        self.model = model

    def forward(self, waveform: Tensor) -> tuple[Tensor, ...]:
        return tuple(self.model.compute_outputs(waveform).values())


def export(model: Model, path: Path) -> None:
    """Write `model` as ONNX after verifying that onnxruntime matches PyTorch on test signals."""
    model.extractor.reject_pretrained_branches("ONNX export")
    for name, branch in zip(model.extractor.branches, model.extractor.branch_list, strict=True):
        require(
            not isinstance(branch.coder, SparseCoder) or branch.coder.encoder is not None,
            f"branch {name} uses an iterative solver, which cannot be exported; train with "
            f"{'' if name == 'main' else f'branches.{name}.'}coder.codes=encoder",
        )
    require(
        all(map(importlib.util.find_spec, REQUIRED_PACKAGES)),
        f"ONNX export requires optional packages: pip install {' '.join(REQUIRED_PACKAGES)}",
    )
    log.info("Exporting to ONNX; this can take up to a minute.")
    content = _convert_to_onnx(model)
    relative_error = _verify_outputs(model, content)
    write_atomically(path, content)
    log.info(
        "Wrote %s (%.1f MB). Maximum relative error against PyTorch on test signals: %.2g%%.",
        *(path, len(content) / 1e6, 100 * relative_error),
    )


@contextlib.contextmanager
def _configure_exporter() -> Iterator[None]:
    """Disable gradients, warnings about unused operators, and garbage collection.

    Tracing allocates millions of long-lived objects, which each collection would traverse.
    """
    with contextlib.ExitStack() as stack, warnings.catch_warnings(action="ignore"), torch.no_grad():
        stack.callback(logging.disable, logging.root.manager.disable)
        logging.disable(logging.WARNING)
        if gc.isenabled():
            stack.callback(gc.enable)
            gc.disable()
        yield


def convert_module(
    module: nn.Module,
    branches: Sequence[Branch],
    example: tuple[Any, ...],
    dynamic_shapes: Any = None,
    **names: Any,
) -> "onnx.ModelProto":
    """Trace `module`, which calls `branches`, on `example`, and return its simplified graph.

    Args:
        dynamic_shapes: as for `torch.export.export`.
        names: the `input_names` and `output_names` of `torch.onnx.export`.
    """
    subgraphs = load_kernel("encoder_onnx").Subgraphs()
    with _configure_exporter():
        # `torch.onnx.export` would trace so as to allow for the sizes 0 and 1, which is slower.
        # ONNX operators have no special cases for them.
        with subgraphs.replace_methods(branches):
            traced = torch.export.export(module.eval(), example, dynamic_shapes=dynamic_shapes)
        program = torch.onnx.export(
            traced,
            opset_version=OPSET_VERSION,
            custom_translation_table=subgraphs.get_translation_table(),
            optimize=False,  # onnxruntime optimizes about 100 times faster
            verbose=False,
            **names,
        )
    assert program is not None
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # stack traces contain local paths
    program.model.graph.metadata_props.clear()
    return _simplify_graph(program.model_proto)


def _convert_to_onnx(model: Model) -> bytes:
    import onnx

    grid = model.extractor.grid
    proto = convert_module(
        _ExportWrapper(model),
        model.extractor.branch_list,
        (torch.zeros(2, (grid.span + 3) * grid.cell + 1),),
        ([torch.export.Dim.DYNAMIC] * 2,),
        input_names=["waveform"],
        output_names=OUTPUTS[: 2 + bool(model.head) + bool(model.frame_head)],
    )
    proto.graph.input[0].type.tensor_type.shape.dim[1].dim_param = "samples"
    for value in (*proto.graph.input, *proto.graph.output):
        value.type.tensor_type.shape.dim[0].dim_param = "batch"
    proto.graph.output[0].type.tensor_type.shape.dim[1].dim_param = "windows"
    metadata = {
        "sample_rate": str(model.sample_rate),
        "classes": json.dumps(model.classes),
        "tags": json.dumps(model.task.multi_label),
        "hop_seconds": str(model.hop_seconds),
    }
    if model.frame_head is not None:
        frames = model.frame_head.settings
        proto.graph.output[-1].type.tensor_type.shape.dim[1].dim_param = "frames"
        metadata["frame_seconds"] = str(frames.hop / model.sample_rate)
        metadata |= {name: str(value) for name, value in asdict(frames.decoding).items()}
        metadata["clip_threshold"] = json.dumps(model.threshold if frames.proposes else None)
    onnx.helper.set_model_props(proto, metadata)
    return proto.SerializeToString()


def _simplify_graph(proto: "onnx.ModelProto") -> "onnx.ModelProto":
    """Fold constants and remove redundant nodes. The basic level emits only standard operators."""
    import onnx
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.log_severity_level = ERROR_LOG_LEVEL
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
    with tempfile.TemporaryDirectory() as temp_directory:
        options.optimized_model_filepath = str(Path(temp_directory, ONNX_NAME))
        onnxruntime.InferenceSession(proto.SerializeToString(), options, ["CPUExecutionProvider"])
        simplified = onnx.load(options.optimized_model_filepath)
    del simplified.opset_import[:]  # onnxruntime lists all its opsets, including unused ones
    simplified.opset_import.extend(proto.opset_import)
    return simplified


def _generate_test_batches(model: Model) -> Iterator[Tensor]:
    """Yield batches (3, samples): a signal, a signal then silence and low noise, and silence."""
    grid, generator = model.extractor.grid, torch.Generator().manual_seed(0)
    window = grid.span * grid.cell
    for sample_count in (grid.hop + 1, window // 2 + 7, window + 2 * grid.cell + grid.cell // 3):
        time = torch.arange(sample_count, dtype=torch.float64) / grid.analysis_rate
        phase = 2 * math.pi * (140 * time + 9 * torch.sin(2 * time))
        harmonics = sum(torch.sin(k * phase) / k for k in range(1, 7)) * torch.exp(
            -4 * (time % 0.4)
        )
        noise = torch.randn(sample_count, generator=generator)
        signal = 0.2 * harmonics.float() + 0.01 * noise
        third = sample_count // 3
        signal_with_gap = torch.cat([signal[:third], torch.zeros(third), 3e-4 * noise[2 * third :]])
        yield torch.stack([signal, signal_with_gap, torch.zeros(sample_count)])


def _compute_expected_outputs(model: Model, waveform: Tensor) -> list[Tensor]:
    """Return one clip's `OUTPUTS` from the chunked code path that files and streams use."""
    features = Features(*(field[None] for field in model.extract(waveform, model.sample_rate)))
    outputs = [output[0] for output in model.summarize_windows(features).values()]
    if model.frame_head:
        detector = Detector(model)
        chunks = compute_signal(detector.computation, [waveform], model.device)
        scores = torch.cat([chunk.outputs[-1].flatten(0, 1) for chunk in chunks])
        outputs.append(scores[: ceil_div(len(waveform), detector.hop)])
    return outputs


def _verify_outputs(model: Model, content: bytes) -> float:
    """Return the maximum relative error against PyTorch, or raise if it exceeds `TOLERANCE`."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.log_severity_level = ERROR_LOG_LEVEL
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = onnxruntime.InferenceSession(content, options, providers=["CPUExecutionProvider"])
    max_error = 0.0
    for batch in _generate_test_batches(model):
        outputs = session.run(None, {"waveform": batch.numpy()})
        for row, waveform in enumerate(batch):
            expected_outputs = _compute_expected_outputs(model, waveform)
            for name, output, expected in zip(OUTPUTS, outputs, expected_outputs, strict=False):
                actual, relative_error = torch.from_numpy(output[row]), math.inf
                if actual.shape == expected.shape:
                    relative_error = float(
                        (actual - expected).norm() / expected.norm().clamp_min(0.1)
                    )
                require(
                    relative_error <= TOLERANCE,
                    f"ONNX output `{name}` differs from PyTorch by {relative_error:.1%} on "
                    f"{len(waveform)} samples, expected at most {TOLERANCE:.0%}; no file written",
                )
                max_error = max(max_error, relative_error)
    return max_error
