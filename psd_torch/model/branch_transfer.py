"""Build a model with other branches from a stored model's weights."""

from collections.abc import Mapping
from dataclasses import replace

import torch

from psd_torch.model.extractor import Extractor
from psd_torch.model.model import Model
from psd_torch.runtime.seeding import seed_torch
from psd_torch.settings.branch import BranchSettings


@torch.no_grad()
def replace_branches(model: Model, branches: Mapping[str, BranchSettings]) -> Model:
    """Return a frozen model with `branches` and no heads, on the CPU.

    A branch with the name and the settings of one in `model` gets its weights, and the embedding is
    restricted to the features of those branches. That of pretrained networks is left unfitted.
    """
    settings, source = replace(model.settings, branches=dict(branches)), model.extractor
    with seed_torch():
        extractor = Extractor(settings, design=False)
    extractor.tuned_clips = source.tuned_clips
    kept_indices, start = [], 0
    for name, source_branch in zip(source.branches, source.branch_list, strict=True):
        indices = torch.arange(start, start + source_branch.pooling.dim)
        start += len(indices)
        if source_branch.settings == branches.get(name):
            branch = extractor.branch_list[list(extractor.branches).index(name)]
            branch.load_state_dict(source_branch.state_dict())
            branch.frontend.load_state_dict(source_branch.frontend.state_dict())
            kept_indices += [] if branch.frontend.block_length else [indices]

    result = Model(settings, extractor)
    if kept_indices:
        selected = model.embedding.select_features(torch.cat(kept_indices))
        result.embedding.load_state_dict(result.embedding.state_dict() | selected.state_dict())
    return result.requires_grad_(False).eval()
