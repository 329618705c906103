"""Test models that have a pretrained branch, from training to every kind of inference."""

import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

import psd_torch
from psd_torch.model import time
from psd_torch.runtime.checks import InputError
from psd_torch.settings.header import read_header
from tests.commands import read_csv, run_cli, run_cli_checked
from tests.mock_gpu import use_mock_gpu
from tests.models import make_untrained_model
from tests.networks import NETWORK_DIM, list_branch_overrides, write_onnx_network
from tests.sounds import write_audio_file
from tests.tasks.conftest import BASE, SAMPLE_RATE, fit, synthesize_clips


@pytest.fixture(scope="module")
def network(tmp_path_factory):
    path = tmp_path_factory.mktemp("network") / "tiny.onnx"
    write_onnx_network(path)
    return path


def fit_with_network(network, clips, labels, *overrides):
    return fit(clips, labels, *list_branch_overrides(network, block_seconds=0.7), *overrides)


@pytest.fixture(scope="module")
def model_path(network, private_cache):
    model = fit_with_network(network, *synthesize_clips(4), "training.frames.steps=0")
    psd_torch.save(model, network.with_name("model.safetensors"))
    return network.with_name("model.safetensors")


def test_branch_adds_features_and_leaves_the_stored_ones_unchanged(model_path):
    model, base = psd_torch.load(model_path), psd_torch.load(BASE)
    clips, labels = synthesize_clips(5)
    actual, expected = (variant.features(clips[0], SAMPLE_RATE) for variant in (model, base))
    dim = base.extractor.pooled_dim
    assert model.dim == base.dim + 3 * NETWORK_DIM and torch.equal(
        actual[:, :dim], expected[:, :dim]
    )
    assert model.predict(clips, SAMPLE_RATE) == labels


def test_network_features_have_half_of_squared_embedding_norm(model_path):
    model, clip = psd_torch.load(model_path), synthesize_clips(1)[0][0]
    embedding = model.embed(clip, SAMPLE_RATE)
    assert model.embedding.is_fitted and embedding.shape == (model.embedding.size,)
    assert embedding.norm() == pytest.approx(1)
    assert embedding[-3 * NETWORK_DIM :].square().sum() == pytest.approx(0.5, abs=1e-5)
    assert not model.embed(np.zeros_like(clip), SAMPLE_RATE).any()


def test_batches_chunks_and_streams_agree(model_path, monkeypatch):
    model = psd_torch.load(model_path)
    waveforms = 0.1 * torch.randn(2, 9 * SAMPLE_RATE) * torch.linspace(0.2, 1, 9 * SAMPLE_RATE)
    clip = waveforms[1, :170_001]
    expected = model.features(clip, SAMPLE_RATE)
    batch = model.extractor(waveforms, torch.tensor([waveforms.shape[1], len(clip)]))
    stream = model.stream(SAMPLE_RATE)
    updates = [*map(stream.push, clip.split(5000)), stream.finish()]
    monkeypatch.setattr(time, "CHUNK_SECONDS", 1)
    for actual in (
        batch.values[1, : len(expected)],
        torch.cat([update.features for update in updates]),
        model.features(clip, SAMPLE_RATE),
    ):
        torch.testing.assert_close(actual, expected, atol=1e-2, rtol=1e-2)


def test_features_on_a_gpu_match_those_on_the_cpu(model_path):
    model, clip = psd_torch.load(model_path), synthesize_clips(1)[0][0]
    expected = model.embed(clip, SAMPLE_RATE)
    with use_mock_gpu():
        actual = model.to("cuda").embed(clip, SAMPLE_RATE).cpu()
    torch.testing.assert_close(actual, expected, atol=1e-2, rtol=0)


def test_load_rejects_missing_or_changed_network_and_resolves_moved_one(model_path):
    write_onnx_network("own.onnx")
    psd_torch.save(make_untrained_model(" ".join(list_branch_overrides("own.onnx"))), "model")
    assert read_header("model").settings.branches["pretrained"].frontend.checksum
    Path("moved").mkdir()
    shutil.move("own.onnx", "moved")
    with pytest.raises(InputError, match=r"own\.onnx does not exist"):
        psd_torch.load("model")
    shutil.move("model", "moved")
    assert psd_torch.load("moved/model").extractor.network_dim
    write_onnx_network("moved/own.onnx", seed=1)
    with pytest.raises(InputError, match="has changed since"):
        psd_torch.load("moved/model")


def test_onnx_network_does_not_import_transformers(model_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    assert psd_torch.load(model_path).embed(torch.randn(8000), 8000).any()
    with pytest.raises(InputError, match=r"\.\[pretrained\]"):
        make_untrained_model(" ".join(list_branch_overrides("owner/other")))


def test_anomaly_detection_flags_another_sound(network):
    clips, _ = synthesize_clips(8)
    model = fit_with_network(network, clips[:8], None, "classifier=novelty")
    assert model.predict([clips[3], clips[-1]], SAMPLE_RATE) == ["normal", "unusual"]


def test_search_ranks_the_query_first(model_path):
    for index, clip in enumerate(synthesize_clips(1)[0]):
        write_audio_file(Path(f"audio/{index}.wav"), np.tile(clip, 5))
    arguments = "input=audio query=audio/1.wav workers=0 output_dir=found"
    run_cli_checked("search", f"model={model_path}", *arguments.split())
    assert read_csv("found/matches.csv")[0]["path"].endswith("1.wav")


def test_export_and_gradients_are_refused(model_path):
    error = run_cli("export", f"model={model_path}", "output_dir=deployed").error
    assert "pretrained network" in error and not Path("deployed/model.onnx").exists()
    with pytest.raises(InputError, match="pretrained network"):
        psd_torch.load(model_path)(torch.randn(1, 8000, requires_grad=True))


def test_stored_branches_can_all_be_dropped_beside_the_network(network):
    dropped = [f"branches.{name}=null" for name in read_header(BASE).settings.branches]
    model = fit_with_network(network, *synthesize_clips(3), "training.frames.steps=0", *dropped)
    assert model.dim == 3 * NETWORK_DIM and model.embedding.is_fitted


@pytest.mark.slow
def test_branch_works_beside_an_experiment_that_learns_features(network):
    clips, labels = synthesize_clips(3)
    overrides = ["coder.atoms=8", "trainer.max_steps=2", "training.encoder.pool=256", "workers=0"]
    overrides += ["classifier=ridge", *list_branch_overrides(network)]
    model = psd_torch.fit(clips, labels, SAMPLE_RATE, None, overrides)
    assert model.extractor.network_dim and model.predict(clips, SAMPLE_RATE) == labels
