from pathlib import Path

import pytest
import torch

import psd_torch
from psd_torch.runtime.checks import InputError
from tests.recordings import make_recording

STORED = Path(__file__).parents[1] / "stored"
HEADS = ["ridge", "guarded_svm", "gda", "multiexp", "tagger", "svm_tagger", "regression", "novelty"]


def load_stored_model(name):
    return psd_torch.load(STORED / f"version_3_{name}.safetensors")


def make_batch(seconds):
    kinds = "hum", "whistle", "rattle"
    events = [[(0, 1, kind), (1, seconds, kinds[index - 1])] for index, kind in enumerate(kinds)]
    return torch.stack([torch.as_tensor(make_recording(clip, seconds, 0)) for clip in events])


def compute_scores(model, batch):
    return torch.tensor([model.judge(model.extract(clip, 22050)).scores for clip in batch])


@pytest.mark.parametrize(
    "name", ["guarded_svm", "gda", "multiexp", "novelty", "tagger", "svm_tagger"]
)
def test_logits_give_the_scores_of_the_mean_vote(name):
    model, batch = load_stored_model(name), make_batch(8)
    model.head.vote_rule = "mean"
    logits = model.compute_logits(batch)
    actual = logits.sigmoid() if model.head.tags else logits.softmax(1)
    torch.testing.assert_close(actual, compute_scores(model, batch), atol=2e-3, rtol=0)


@pytest.mark.parametrize("name", ["ridge", "gda", "multiexp"])
def test_largest_logit_is_the_predicted_class(name):
    model, batch = load_stored_model(name), make_batch(8)
    actual = [model.classes[index] for index in model.compute_logits(batch).argmax(1)]
    assert actual == model.predict(batch, 22050, workers=0)


@pytest.mark.parametrize("name", HEADS)
def test_gradient_of_logits_matches_finite_difference_of_the_head(name):
    model = load_stored_model(name)
    features = model.extractor(make_batch(8))
    head, weights = model.head.double(), features.sound.double()
    inputs = model.task.prepare_inputs(features.values, model.embedding).double()
    direction = torch.randn_like(inputs) * inputs.abs()

    def compute_logits(step):
        return head.compute_logits(inputs + step * direction, weights)

    assert torch.autograd.gradcheck(
        compute_logits, torch.zeros((), dtype=torch.double, requires_grad=True), eps=1e-7
    )


@pytest.mark.parametrize("name", HEADS)
def test_gradient_reaches_the_waveform_and_is_finite_in_silence(name):
    batch = torch.cat([make_batch(2), torch.zeros(1, 44100)]).requires_grad_()
    logits = load_stored_model(name).compute_logits(batch)
    logits[:, -1].sum().backward()
    assert logits.isfinite().all() and batch.grad.isfinite().all() and batch.grad[:3].any(1).all()


def test_regression_logit_is_the_predicted_number():
    model, batch = load_stored_model("regression"), make_batch(8)
    torch.testing.assert_close(
        model.compute_logits(batch), compute_scores(model, batch), atol=1e-3, rtol=1e-3
    )


def test_gradient_reaches_the_encoder_and_the_head():
    model = load_stored_model("ridge").requires_grad_()
    model.head.weight.requires_grad_()
    model.compute_logits(make_batch(2))[:, 0].sum().backward()
    encoder = model.extractor.branch_list[0].coder.encoder
    assert all(tensor.grad.any() for tensor in [model.head.weight, *encoder.parameters()])


def test_model_without_head_has_no_logits():
    with pytest.raises(InputError, match="trained without labels"):
        psd_torch.load("general").compute_logits(torch.zeros(1, 1000))
