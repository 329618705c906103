import importlib
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch

import psd_torch
from psd_torch.datasets.demo import write_corpus
from tests.commands import ROOT, run_cli, run_cli_checked
from tests.sounds import make_music, write_audio_file

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def small_corpus(tmp_path_factory):
    return write_corpus(tmp_path_factory.mktemp("small_corpus"), clips=4, seconds=2)


@pytest.fixture(autouse=True)
def importable_examples(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "examples")


def test_paper_pipeline_separates_two_notes():
    rng, time = np.random.default_rng(0), np.arange(22050) / 22050
    for index, frequency_hz in enumerate([220, 330] * 12):
        samples = 0.2 * np.sin(2 * np.pi * frequency_hz * time) + rng.normal(0, 0.1, len(time))
        write_audio_file(Path(f"audio/{frequency_hz}/{index}.wav"), samples)
    assert importlib.import_module("paper_pipeline").main("audio", steps=5) == 1


def test_top_k_encoder_trains_saves_loads_streams_and_exports(small_corpus):
    labels = importlib.import_module("top_k").main(small_corpus, steps=5)
    expected = [path.parent.name for path in sorted(small_corpus.glob("*/*.wav"))]
    assert np.mean(np.equal(labels, expected)) > 0.9
    model, waveform = psd_torch.load("top_k.safetensors", trusted_modules=["top_k"]), make_music(3)
    stream = model.stream(22050)
    updates = [*map(stream.push, np.array_split(waveform, 5)), stream.finish()]
    assert torch.cat([update.codes["main"] for update in updates]).count_nonzero(1).max() == 4 * 4
    features = model.features(waveform, 22050)
    streamed = torch.cat([update.features for update in updates])
    assert (streamed - features).norm() < 0.01 * features.norm()

    arguments = "model=top_k.safetensors", "output_dir=exported"
    assert "trusted_modules=[top_k]" in run_cli("export", *arguments).error
    run_cli_checked("export", *arguments, "trusted_modules=[top_k]")
    session = onnxruntime.InferenceSession("exported/model.onnx")
    (exported,) = session.run(["features"], {"waveform": np.float32(waveform[None])})
    assert np.linalg.norm(exported[0] - features.numpy()) < 0.02 * features.norm()


def test_dictionary_on_activations_explains_held_out_variance(small_corpus):
    from transformers import Wav2Vec2Config, Wav2Vec2Model

    config = Wav2Vec2Config(
        hidden_size=64,
        num_hidden_layers=2,
        num_attention_heads=2,
        intermediate_size=32,
        conv_dim=[8] * 7,
    )
    Wav2Vec2Model(config).save_pretrained("network")
    main = importlib.import_module("activations").main
    assert main(small_corpus, "network", steps=20) < 0.95 * main(small_corpus, "network", steps=0)
