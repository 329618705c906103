import pickle
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch

import psd_torch
from psd_torch.model import detector
from psd_torch.model.chunking import compute_signal
from psd_torch.model.stage_cache import AudioStage, CachedStage
from tests.models import make_untrained_model
from tests.recordings import make_random_events, make_recording
from tests.signals import make_silence, make_white_noise
from tests.sounds import compute_relative_error, make_music

STORED = Path(__file__).parents[1] / "stored"


def make_clip(seed):
    parts = (
        make_music(2, seed),
        make_silence(0.4),
        1e-3 * make_white_noise(1),
        make_music(4.3, seed),
    )
    return np.concatenate(parts).astype(np.float32)


def push_randomly(stream, clip, seed):
    indices = np.sort(np.random.default_rng(seed).integers(len(clip), size=12))
    return [*map(stream.push, np.split(clip, indices)), stream.finish()]


def test_cached_stage_recomputes_only_provisional_outputs():
    audio, computed = AudioStage(1, torch.device("cpu")), []
    read_audio = audio.create_reader(2)

    def sum_neighbours(start, stop):
        computed.append((start, stop))
        segment = read_audio(start, stop)
        sums = torch.conv1d(segment.tensors[0], torch.ones(1, 1, 5), padding=2)
        return segment._replace(tensors=[sums])

    read = CachedStage(sum_neighbours, audio, 1, 2).create_reader()
    audio.append(torch.ones(6))
    assert read(0, 6).tensors[0].tolist() == [[3, 4, 5, 5, 4, 3]]
    audio.append(torch.ones(2))
    assert read(1, 4).tensors[0].tolist() == [[4, 5, 5]]
    assert read(3, 11).tensors[0].tolist() == [[5, 5, 5, 4, 3, 2, 1, 0]]
    assert read(20, 22).tensors[0].tolist() == [[0, 0]]
    assert computed == [(0, 6), (4, 11), (20, 22)]


@pytest.mark.parametrize(
    "name",
    [
        "2_chords",
        "3_clip_detector",
        "3_detector",
        "3_tag_detector",
        "3_tagger",
        "4_anomaly",
    ],
)
def test_live_frame_scores_match_offline(name):
    model, clip = psd_torch.load(STORED / f"version_{name}.safetensors"), make_clip(len(name))
    computation = detector.Detector(model).computation
    (expected,) = compute_signal(computation, [torch.from_numpy(clip)], model.device)
    with mock.patch.object(detector.EventTracker, "push", return_value=[[]]) as push:
        push_randomly(model.event_stream(model.sample_rate), clip, len(name))
    chunks = [call.args[0] for call in push.call_args_list]
    assert len(chunks) > 1 and [chunk.last for chunk in chunks].index(True) == len(chunks) - 1
    for index, output in enumerate(expected.outputs):
        actual = torch.cat([chunk.outputs[index] for chunk in chunks])
        assert compute_relative_error(actual, output) < 1e-3


@pytest.mark.parametrize("case", ["general", "hooked", "timbral"])
def test_live_features_and_codes_match_offline(case):
    is_general = case in ("general", "hooked")
    model = psd_torch.load("general") if is_general else make_untrained_model(f"experiment={case}")
    extractor, clip = model.extractor, make_clip(0)
    if case == "hooked":
        extractor.frontends[0].register_forward_hook(lambda _, __, frames: frames / 2)
    updates = push_randomly(model.stream(model.sample_rate), clip, 0)
    updates[5] = pickle.loads(pickle.dumps(updates[5]))  # this also reads codes out of order
    features = torch.cat([update.features for update in updates])
    assert compute_relative_error(features, model.features(clip, model.sample_rate)) < 1e-4
    _, codes = extractor.compute_batch(
        torch.from_numpy(clip)[None], None, extractor.mask_codes, True
    )
    for name, expected in zip(extractor.branches, codes, strict=True):
        actual = torch.cat([update.codes[name] for update in updates])
        assert len(actual) == extractor.grid.count_steps(len(clip), extractor.branches[name].step)
        assert compute_relative_error(actual, expected[0, : len(actual)]) < 1e-3


@pytest.mark.parametrize("gap", [0.0, 0.3, 0.9])
def test_event_stream_returns_every_event_within_latency(gap):
    model = psd_torch.load(STORED / "version_3_tag_detector.safetensors")
    events, seconds = make_random_events(("hum", "whistle", "rattle"), 5, 0)
    clip, rate = make_recording(events, seconds, 0), model.sample_rate
    stream, actual = model.event_stream(rate, gap=gap), []
    for start in range(0, len(clip), 1000):
        new_events = stream.push(clip[start : start + 1000])
        assert all(start / rate - event.end <= stream.latency for event in new_events)
        actual += new_events
    assert len(actual) > 1
    expected = model.detect(clip, rate, gap=gap)
    assert [row[:3] for row in sorted(actual + stream.finish())] == [row[:3] for row in expected]
