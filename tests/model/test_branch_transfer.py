"""Test `branches.NAME=null` beside `model=`."""

import pytest
import torch

import psd_torch
from psd_torch.heads.base import TrainingSet
from psd_torch.model.embedding import Embedding
from psd_torch.runtime.checks import InputError
from psd_torch.settings.compose import compose_settings
from psd_torch.settings.ignored import reject_unused_overrides
from psd_torch.training.regularization import add_regularization
from psd_torch.training.run_setup import build_initial_model
from tests.tasks.conftest import SAMPLE_RATE, synthesize_clips

KEPT = ("pulses", "tones")  # neither is on the first front end


@pytest.fixture(scope="module")
def general():
    return psd_torch.load("general")


def list_drop_overrides(model, kept=KEPT):
    return [f"branches.{name}=null" for name in model.settings.branches if name not in kept]


def get_kept_mask(model):
    branches = model.extractor.branches.items()
    return torch.cat([torch.full((branch.pooling.dim,), name in KEPT) for name, branch in branches])


def test_fitted_model_has_the_stored_features_of_the_kept_branches(general):
    clips, labels = synthesize_clips(3)
    overrides = ["workers=0", "training.frames.steps=0", *list_drop_overrides(general)]
    psd_torch.save(psd_torch.fit(clips, labels, SAMPLE_RATE, "general", overrides), "small")
    model, mask = psd_torch.load("small"), get_kept_mask(general)
    assert tuple(model.settings.branches) == KEPT and model.predict(clips, SAMPLE_RATE) == labels
    torch.testing.assert_close(
        model.features(clips[0], SAMPLE_RATE)[:, : mask.sum()],
        general.features(clips[0], SAMPLE_RATE)[:, : len(mask)][:, mask],
    )


def test_nuisance_directions_and_synthetic_negatives_carry_over(general):
    settings = compose_settings("train", ["model=general", *list_drop_overrides(general)])
    model = build_initial_model(settings, torch.device("cpu"))
    data = TrainingSet(torch.ones(4, model.dim), *torch.zeros(3, 4))
    add_regularization(data, settings, model)
    expected = general.embedding.get_nuisance_directions()[:, get_kept_mask(general)]
    assert torch.equal(data.nuisance, expected) and data.synthetic_negatives.shape[1] == model.dim


@pytest.mark.parametrize("count", [20, 280])
def test_selected_embedding_samples_the_marginal_distribution(count):
    rng = torch.Generator().manual_seed(0)
    embedding, indices = Embedding(300), torch.randperm(300, generator=rng)[:count]
    embedding.fit(torch.randn(600, 5, generator=rng) @ torch.randn(5, 300, generator=rng))
    expected = embedding.sample_features(5000, rng)[:, indices].T.cov()
    actual = embedding.select_features(indices).sample_features(5000, rng).T.cov()
    assert (actual - expected).norm() < 0.1 * expected.norm()


def test_unknown_branch_and_dropping_all_are_rejected(general):
    with pytest.raises(InputError, match=r"branches\.typo is not a branch .* main, formants"):
        compose_settings("train", ["model=general", "branches.typo=null"])
    with pytest.raises(InputError, match="at least one branch"):
        compose_settings("train", ["model=general", *list_drop_overrides(general, ())])


def test_test_protocol_rejects_a_dropped_branch():
    overrides = ["model=general", "protocol=test", "branches.main=null"]
    with pytest.raises(InputError, match="would have no effect"):
        reject_unused_overrides(compose_settings("evaluate", overrides), ["branches.main"])


@pytest.mark.parametrize(
    "overrides",
    ["+branch=[pretrained,rhythm]", "+branch=pretrained branches.pretrained.coder.kind=psd"],
)
def test_branch_that_needs_learning_cannot_be_added(overrides):
    arguments = ["model=general", *overrides.split(), "branches.pretrained.frontend.network=a.onnx"]
    with pytest.raises(InputError, match="learns no features"):
        compose_settings("train", arguments)
