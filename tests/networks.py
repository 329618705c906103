"""Tiny networks with random weights, in the formats that a pretrained branch reads."""

import numpy as np
import onnx
from onnx import numpy_helper, parser

NETWORK_RATE, NETWORK_DIM = 8000, 12
# Each frame depends on the whole input, through `summary`.
GRAPH = """
<ir_version: 10, opset_import: ["" : 18]>
tiny (float[%s, samples] waveform) => (float[batch, 12] summary, float[batch, frames, 12] states)
<int64[1] channel_axis = {1}, int64[1] time_axis = {2}>
{
    signal = Unsqueeze(waveform, channel_axis)
    filtered = Conv<strides = [160]>(signal, filters)
    magnitudes = Abs(filtered)
    means = ReduceMean(magnitudes, time_axis)
    summary = Squeeze(means, time_axis)
    shifted = Add(magnitudes, means)
    states = Transpose<perm = [0, 2, 1]>(shifted)
}
"""


def write_onnx_network(path, seed=0, sample_rate=NETWORK_RATE, batch_size="batch"):
    """Write the network, and return its filters (NETWORK_DIM, 1, 160)."""
    model = parser.parse_model(GRAPH % batch_size)
    filters = np.random.default_rng(seed).standard_normal((NETWORK_DIM, 1, 160), np.float32)
    model.graph.initializer.append(numpy_helper.from_array(filters, "filters"))
    onnx.helper.set_model_props(model, {"sample_rate": str(sample_rate)} if sample_rate else {})
    onnx.save(model, path)
    return filters


def list_branch_overrides(network, **settings):
    settings = {"network": network, **settings}
    prefix = "branches.pretrained.frontend"
    return ["+branch=pretrained", *(f"{prefix}.{key}={value}" for key, value in settings.items())]
