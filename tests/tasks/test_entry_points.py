"""Paths, arrays, batches, streams, stored features and ONNX give one answer, for every task."""

import json
from itertools import chain
from pathlib import Path

import numpy as np
import onnxruntime
import pandas as pd
import pytest
import torch
from scipy.io import wavfile

import psd_torch
from psd_torch.detection.decoder import EventDecoder
from psd_torch.inference.export import export
from psd_torch.settings.detection import Decoding
from tests.commands import read_csv, run_cli_checked
from tests.recordings import make_recording
from tests.signals import SAMPLE_RATE
from tests.tasks.conftest import KINDS

TASKS = ("classification", "tagging", "regression", "anomaly", "events")


def draw_clips(rng):
    """Return clips of random durations, levels and contents, the last of which is faint noise."""
    clips = []
    for seed in rng.integers(10**6, size=5):
        seconds = float(np.exp(rng.uniform(np.log(0.3), np.log(14))))
        start, end = seconds * rng.uniform(0, 0.3), seconds * rng.uniform(0.6, 1)
        clips.append(make_recording([(start, end, rng.choice(KINDS))], seconds, seed))
    return [clip * np.float32(rng.uniform(0.2, 1)) for clip in clips] + [
        make_recording([], 3, 0, -75)
    ]


def decode_exported_scores(session, scores):
    """Decode `scores` (frames, classes) with only the ONNX file's metadata."""
    metadata = session.get_modelmeta().custom_metadata_map
    decoding = Decoding(*(float(metadata[name]) for name in ("threshold", "gap", "shortest")))
    classes, hop_seconds = json.loads(metadata["classes"]), float(metadata["frame_seconds"])
    return EventDecoder(classes, False, hop_seconds, decoding).push(scores, last=True)


def assert_near(actual, expected, tolerance):
    assert (torch.as_tensor(actual) - expected).norm() <= tolerance * expected.norm() + 1e-6


def push_randomly(stream, clip, rng):
    blocks = np.split(clip, np.sort(rng.integers(len(clip), size=6)))
    return [*map(stream.push, blocks), stream.finish()]


@pytest.mark.slow
@pytest.mark.parametrize("task", TASKS)
def test_entry_points_agree(get_model, task):
    rng = np.random.default_rng(TASKS.index(task))
    psd_torch.save(get_model(task), "model.safetensors")
    model, clips = psd_torch.load("model.safetensors"), draw_clips(rng)
    Path("audio").mkdir()
    paths = [Path(f"audio/{index}.wav").resolve() for index in range(len(clips))]
    for path, clip in zip(paths, clips, strict=True):
        wavfile.write(path, SAMPLE_RATE, clip)
    for command in ("extract", "predict"):
        run_cli_checked(command, "model=model.safetensors", "input=audio", f"output_dir={command}")
    stored = pd.read_parquet("extract/features")
    printed = {Path(row["path"]).name: row["label"] for row in read_csv("predict/predictions.csv")}
    export(model, Path("model.onnx"))
    session = onnxruntime.InferenceSession("model.onnx")

    labels = get_model(task).predict(clips, SAMPLE_RATE, workers=0)
    assert model.predict(paths, workers=0) == pytest.approx(labels, abs=0.01, nan_ok=True)
    for path, clip, label in zip(paths, clips, labels, strict=True):
        windows = model.extract(clip, SAMPLE_RATE)
        expected = model.judge(windows)
        assert (expected.label or model.task.silence_label) == pytest.approx(
            label, abs=0.01, nan_ok=True
        )
        parse = float if task == "regression" and expected.label else str
        assert parse(printed[path.name]) == pytest.approx(expected.label, abs=0.01)

        batch = model.compute_outputs(torch.from_numpy(np.stack([clip, clip[::-1]])))
        exported = dict(zip(batch, session.run(None, {"waveform": clip[None]}), strict=True))
        for name, values in batch.items():
            assert_near(exported[name][0], values[0], 0.02)
        assert batch["scores"][0].tolist() == pytest.approx(expected.scores, abs=0.02)
        assert_near(batch["embedding"][0], model.embed(clip, SAMPLE_RATE), 0.01)

        rows = stored[stored.path.str.endswith(path.name)].sort_values("start")
        updates = push_randomly(model.stream(SAMPLE_RATE), clip, rng)
        for values in (
            batch["features"][0],
            torch.cat([update.features for update in updates]),
            torch.from_numpy(np.stack(rows.features)),
        ):
            assert_near(values, windows.values, 0.01)
            assert model.classify(values)[0] == pytest.approx(expected.label, abs=0.1)

        if model.task.has_events:
            events = model.detect(clip, SAMPLE_RATE)
            live = sorted(chain(*push_randomly(model.event_stream(SAMPLE_RATE), clip, rng)))
            results = [live, model.detect(path)]
            if task == "events":
                results.append(decode_exported_scores(session, exported["frame_scores"][0]))
            for actual in results:
                assert [row.label for row in actual] == [row.label for row in events]
                np.testing.assert_allclose(
                    [row[:2] for row in actual], [row[:2] for row in events], atol=0.03
                )
