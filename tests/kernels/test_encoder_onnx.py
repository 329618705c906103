import onnx
import onnxruntime
import pytest
import torch

from psd_torch.inference import export
from psd_torch.model.branch import Branch
from psd_torch.runtime.tracing import is_unmodified
from tests.kernels.encoder_checks import (
    assert_matches_reference,
    create_extractor,
    create_random_branch,
    create_spectrograms,
)


class BranchCells(torch.nn.Module):
    def __init__(self, extractor):
        super().__init__()
        self.extractor = extractor

    def forward(self, mask, inputs):
        pairs = zip(self.extractor.branch_list, inputs, strict=True)
        grid = self.extractor.grid
        return [branch.sum_cells(branch(frames), mask, grid) for branch, frames in pairs]


@pytest.mark.slow
def test_subgraphs_match_reference_and_keep_modified_encoder():
    extractor = create_extractor(map(create_random_branch, range(12)))
    encoder = extractor.branch_list[0].coder.encoder
    encoder.register_forward_hook(lambda module, inputs, codes: 2 * codes)

    def run_exported(branches, inputs, mask, grid):
        inputs = [frames.clone() for frames in inputs]
        proto = export.convert_module(BranchCells(extractor), branches, (mask, inputs))
        onnx.checker.check_model(proto)
        assert [(opset.domain, opset.version) for opset in proto.opset_import] == [("", 20)]
        session = onnxruntime.InferenceSession(proto.SerializeToString())
        pairs = zip(session.get_inputs(), [mask, *inputs], strict=True)
        outputs = session.run(None, {node.name: tensor.numpy() for node, tensor in pairs})
        return list(map(torch.from_numpy, outputs))

    assert_matches_reference(run_exported, extractor, create_spectrograms(extractor))
    assert all(is_unmodified(branch, Branch) for branch in extractor.branch_list)
