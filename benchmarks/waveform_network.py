"""Write mn04 with its log mel front end as one ONNX file, which `+branch=pretrained` can run.

python -m benchmarks.waveform_network WEIGHTS_DIRECTORY mn04_waveform.onnx
"""

import argparse
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import onnx
from onnx import compose, numpy_helper, parser

from benchmarks.networks import MN04

N_FFT = 1024
# The steps of `MN04.embed`. The transform is a convolution with the windowed Fourier basis.
FRONTEND_GRAPH = """
frontend (float[batch, samples] waveform) => (float[batch, 1, bands, frames] log_mel)
<int64[1] axis = {1}, int64[6] pads = {0, 0, 400, 0, 0, 400},
 float[1, 1, 2] emphasis = {-0.97, 1.0},
 float floor = {0.00001}, float scale = {0.2}, float offset = {0.9}>
{
    signal = Unsqueeze(waveform, axis)
    emphasised = Conv(signal, emphasis)
    centred = Pad<mode = "reflect">(emphasised, pads)
    spectra = Conv<strides = [320]>(centred, basis)
    squares = Mul(spectra, spectra)
    mel = MatMul(filters, squares)
    floored = Add(mel, floor)
    logarithms = Log(floored)
    scaled = Mul(logarithms, scale)
    shifted = Add(scaled, offset)
    log_mel = Unsqueeze(shifted, axis)
}
"""


def build_waveform_network(directory: Path) -> onnx.ModelProto:
    network, filters = onnx.load(directory / "mn04.onnx"), np.load(directory / "mn04_mel.npy")
    basis = np.fft.rfft(np.diag(MN04.WINDOW), N_FFT).T
    constants = {
        "basis": np.concatenate([basis.real, basis.imag])[:, None],
        "filters": np.tile(filters, 2),
    }
    graph = parser.parse_graph(FRONTEND_GRAPH)
    graph.initializer.extend(
        numpy_helper.from_array(value.astype(np.float32), name) for name, value in constants.items()
    )
    frontend = onnx.helper.make_model(
        graph, opset_imports=network.opset_import, ir_version=network.ir_version
    )
    connections = [("log_mel", network.graph.input[0].name)]
    model = compose.merge_models(
        frontend, network, connections, outputs=[network.graph.output[1].name]
    )
    onnx.helper.set_model_props(model, {"sample_rate": str(MN04.rate)})
    return model


def main(arguments: Sequence[str] | None = None) -> None:
    options = argparse.ArgumentParser("python -m benchmarks.waveform_network", description=__doc__)
    options.add_argument("weights", type=Path, help="the directory of the baselines' weights")
    options.add_argument("output", type=Path)
    paths = options.parse_args(arguments)
    onnx.save(build_waveform_network(paths.weights), paths.output)


if __name__ == "__main__":
    main()
