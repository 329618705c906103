"""Test the transform that runs a pretrained network."""

import json
import shutil
from pathlib import Path

import pytest
import safetensors.torch
import torch
from torch.nn import functional

from psd_torch.frontend import network_files
from psd_torch.frontend.pretrained import PretrainedTransform
from psd_torch.runtime.checks import InputError
from psd_torch.settings.frontend import PretrainedSettings
from tests.networks import NETWORK_RATE, write_onnx_network

HUB_RATE = 16000


def build_transform(network, **settings):
    defaults = {"sample_rate": HUB_RATE, "hop_length": 320, "block_seconds": 1.0}
    return PretrainedTransform(PretrainedSettings(network=str(network), **defaults | settings))


@pytest.fixture(scope="module")
def whisper(tmp_path_factory):
    """The directory and the model of a Whisper whose input is 1 s long."""
    transformers = pytest.importorskip("transformers")
    config = transformers.WhisperConfig(
        d_model=8,
        encoder_layers=2,
        decoder_layers=1,
        max_source_positions=50,
        init_std=0.3,
        **dict.fromkeys(["encoder_attention_heads", "decoder_attention_heads"], 2),
        **dict.fromkeys(["encoder_ffn_dim", "decoder_ffn_dim"], 8),
    )
    directory, model = tmp_path_factory.mktemp("whisper"), transformers.WhisperModel(config).eval()
    model.save_pretrained(directory)
    transformers.WhisperFeatureExtractor().save_pretrained(directory)
    return directory, model


@pytest.mark.parametrize("batch_size", ["batch", 1])
@pytest.mark.parametrize("layer", [0, -1])
def test_onnx_network_runs_on_each_block_alone(batch_size, layer):
    filters = torch.from_numpy(write_onnx_network("tiny.onnx", batch_size=batch_size))
    transform = build_transform("tiny.onnx", sample_rate=NETWORK_RATE, hop_length=160, layer=layer)
    waveforms, expected = torch.randn(2, 2 * NETWORK_RATE + 2080), []
    for block in waveforms.split(NETWORK_RATE, 1):
        magnitudes = functional.conv1d(block[:, None], filters, stride=160).abs()
        expected.append(magnitudes.mean(2, keepdim=True) + magnitudes * (layer == -1))
    torch.testing.assert_close(transform(waveforms), torch.cat(expected, 2), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("layer", [0, 1, -1])
def test_whisper_matches_transformers_without_padding_to_30_seconds(whisper, layer):
    from transformers import WhisperFeatureExtractor

    (directory, model), waveforms = whisper, 0.1 * torch.randn(2, HUB_RATE)
    inputs = WhisperFeatureExtractor(chunk_length=1)(
        list(waveforms.numpy()), sampling_rate=HUB_RATE, return_tensors="pt"
    )
    expected = model.encoder(**inputs, output_hidden_states=True).hidden_states[layer]
    actual = build_transform(directory, layer=layer)(waveforms)
    torch.testing.assert_close(actual.mT, expected, atol=1e-4, rtol=1e-4)


def test_wav2vec2_matches_transformers():
    transformers = pytest.importorskip("transformers")
    config = transformers.Wav2Vec2Config(
        hidden_size=16,
        num_hidden_layers=2,
        num_attention_heads=2,
        intermediate_size=8,
        conv_dim=[4] * 7,
    )
    model = transformers.Wav2Vec2Model(config).eval()
    model.save_pretrained("wav2vec2")
    transformers.Wav2Vec2FeatureExtractor(do_normalize=False).save_pretrained("wav2vec2")
    waveforms = torch.randn(2, HUB_RATE)
    expected = model(waveforms, output_hidden_states=True).hidden_states[1]
    actual = build_transform("wav2vec2", layer=1)(waveforms).mT.unique_consecutive(dim=1)
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)


def test_hub_model_is_pinned_and_then_read_from_the_cache(whisper, monkeypatch):
    snapshot, calls = shutil.copytree(whisper[0], Path("a" * 40).absolute()), []
    monkeypatch.setattr(
        "huggingface_hub.snapshot_download", lambda _, **options: calls.append(options) or snapshot
    )
    network_files._download_snapshot.cache_clear()
    pinned = build_transform("owner/name").pinned_settings
    PretrainedTransform(pinned)
    assert (pinned.network, pinned.revision) == ("owner/name", "a" * 40)
    assert calls[1]["revision"] == "a" * 40 and calls[1]["local_files_only"]
    assert all(name.endswith((".json", ".safetensors")) for name in calls[0]["allow_patterns"])


def test_code_in_the_network_directory_is_not_run(whisper):
    directory = shutil.copytree(whisper[0], Path("custom"))
    (directory / "code.py").write_text("open('executed', 'w')")
    config = json.loads((directory / "config.json").read_text())
    config |= {"model_type": "own", "auto_map": {"AutoConfig": "code.A", "AutoModel": "code.B"}}
    (directory / "config.json").write_text(json.dumps(config))
    with pytest.raises(InputError, match="cannot be run"):
        build_transform(directory)
    assert not Path("executed").exists()


def test_pickled_and_incomplete_weights_are_rejected(whisper):
    weights = shutil.copytree(whisper[0], Path("copy")) / "model.safetensors"
    state = safetensors.torch.load(weights.read_bytes())
    safetensors.torch.save_file({k: v for k, v in state.items() if "conv1" not in k}, weights)
    with pytest.raises(InputError, match="lacks weights"):
        build_transform("copy")
    weights.unlink()
    torch.save(state, "copy/pytorch_model.bin")
    with pytest.raises(InputError, match="pickled weights are not loaded"):
        build_transform("copy")


@pytest.mark.parametrize(
    ("network", "settings", "message"),
    [
        ("", {}, "network must be"),
        ("missing.onnx", {}, "does not exist"),
        ("text.onnx", {}, "cannot be run on a waveform"),
        ("no_rate.onnx", {}, "network_sample_rate is required"),
        ("tiny.onnx", {"layer": 2}, "layer must be an integer, -2 to 1"),
        ("tiny.onnx", {"block_seconds": 31.0}, "block_seconds must be from"),
        ("tiny.onnx", {"revision": "main"}, "revision must be null"),
    ],
)
def test_invalid_settings_are_rejected(network, settings, message):
    write_onnx_network("tiny.onnx")
    write_onnx_network("no_rate.onnx", sample_rate=None)
    Path("text.onnx").write_text("text")
    with pytest.raises(InputError, match=message):
        build_transform(network, **settings)
