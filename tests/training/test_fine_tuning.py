import json
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
from sklearn.linear_model import Ridge
from torch.nn import functional

import psd_torch
from psd_torch.heads import held_out_loss
from psd_torch.training import fine_tuning
from tests.commands import (
    read_scalars,
    run_cli,
    run_cli_checked,
    run_cli_evaluate,
    start_process,
    wait_for_process,
)
from tests.signals import SAMPLE_RATE
from tests.sounds import compute_relative_error, write_audio_file

pytestmark = pytest.mark.slow

CLIP_COUNT = 500  # the validation clips must be enough to show a significant gain
RANDOM_LABELS = np.random.default_rng(1).choice(["a", "b"], 160)
TINY = ("training.frames.steps=0", "workers=0", "training.fine_tune.batch_size=32")
TINY += tuple(f"classifier.{name}=[]" for name in ("speeds", "rooms", "noise_db", "sample_rates"))


@pytest.fixture(scope="module")
def data(tmp_path_factory, private_cache):
    """Return a directory with `base`, a tiny model with random encoders, and clips of noise.

    In `manifest.csv`, a clip's label says which of two frequencies has a faint tone.
    """
    directory, rng = tmp_path_factory.mktemp("tuning"), np.random.default_rng(0)
    time, rows = np.arange(SAMPLE_RATE // 4) / SAMPLE_RATE, []
    for index in range(CLIP_COUNT):
        tone = 0.012 * np.sin(2 * np.pi * (700, 2500)[index % 2] * time)
        path = write_audio_file(directory / f"{index}.wav", tone + rng.normal(0, 0.1, len(time)))
        rows.append(f"{path},{'ab'[index % 2]}")
    (directory / "manifest.csv").write_text("\n".join(["path,label", *rows]))
    recipe = "experiment=spectrogram coder=psd coder.atoms=12 frontend.n_bins=24 classifier=ridge"
    overrides = [*recipe.split(), "pooling.rectify=split", "pooling.statistics=[mean,max]"]
    overrides += ["whitening={keep:24}", "trainer.max_steps=0", "workers=0"]
    paths = [directory / f"{index}.wav" for index in range(20)]
    psd_torch.save(psd_torch.fit(paths, model=None, overrides=overrides), directory / "base")
    return directory


def train(data, output_directory, *overrides, manifest=None):
    arguments = f"model={data / 'base'}", f"data.root={manifest or data / 'manifest.csv'}"
    result = run_cli_checked(
        "train", *arguments, f"output_dir={output_directory}", "fine_tune=true", *overrides
    )
    summary = Path(output_directory, "summary.json")
    return result, json.loads(summary.read_text()) if summary.exists() else None


def write_manifest(data, labels):
    rows = [f"{data}/{index}.wav,{label}" for index, label in enumerate(labels)]
    Path("labels.csv").write_text("\n".join(["path,label", *rows]))
    return "labels.csv"


def test_held_out_predictions_match_sklearn_refits():
    features, labels = torch.randn(12, 30).double(), torch.arange(12) % 3
    groups = torch.tensor([0, 0, 0, 1, 1, 2, 2, 2, 3, 4, 4, 4])
    with mock.patch.object(held_out_loss, "MIN_RELATIVE_DEVIATION", 0):
        actual = held_out_loss.predict_held_out(features, labels, groups)
    standardised = (features - features.mean(0)) / features.std(0, correction=0)
    units, targets = functional.normalize(standardised.tanh()), functional.one_hot(labels) - 1 / 3
    for mask in groups == groups.unique()[:, None]:
        ridge = Ridge(held_out_loss.PENALTY, fit_intercept=False).fit(units[~mask], targets[~mask])
        np.testing.assert_allclose(actual[mask], ridge.predict(units[mask]) + 1 / 3, atol=1e-6)


def test_fine_tuning_gains_resumes_exactly_and_refits_embedding(data):
    settings = *TINY, "training.fine_tune.steps=24", "training.fine_tune.learning_rate=0.05"
    result, summary = train(data, "whole", *settings)
    assert "Keeping the tuned encoders" in result.err, result.err
    assert summary["tuned_metric"] > summary["frozen_metric"]
    losses = read_scalars("whole/tensorboard", "fine_tune_held_out/loss")
    assert min(losses) < 0.8 * losses[0]
    base, tuned = psd_torch.load(data / "base"), psd_torch.load("whole")
    assert not torch.equal(base.embedding.mean, tuned.embedding.mean)
    assert len(tuned.extractor.tuned_clips) == 0.8 * CLIP_COUNT

    result, _ = train(data, "run", *settings, "trainer.max_time={seconds:0}")
    assert "step 1 of the fine_tune stage" in result.err
    run_cli_checked("train", "resume=run")
    torch.testing.assert_close(
        psd_torch.load("run").state_dict(), tuned.state_dict(), atol=0, rtol=0
    )
    evaluation = run_cli("evaluate", "model=whole", f"data.root={data / 'manifest.csv'}")
    assert "fine-tuned with the labels of 400 of these test clips" in evaluation.error


def test_evaluation_scores_tuned_features(data):
    rows = [f"{data}/{k}.wav,{'ab'[k % 2]},{'test' if k < 60 else 'train'}" for k in range(260)]
    Path("split.csv").write_text("\n".join(["path,label,split", *rows]))
    arguments = f"model={data / 'base'}", "data.root=split.csv", "fine_tune=true", *TINY
    arguments += "training.fine_tune.steps=12", "trainer.logger=false"
    with mock.patch.object(fine_tuning, "_is_significant", lambda *_: True):
        report = run_cli_evaluate(*arguments, "protocol=split")
        run_cli_checked("train", *arguments, "output_dir=run")
    assert report["classifier"][0]["fine_tuned"]
    expected = run_cli_evaluate(
        "model=run", "data.root=split.csv", "protocol=test", output_directory="finished"
    )
    scores = [[row["score"] for row in run["predictions"]] for run in (report, expected)]
    np.testing.assert_allclose(*scores, atol=0.01)


def test_random_labels_keep_frozen_encoders(data):
    manifest = write_manifest(data, RANDOM_LABELS)
    settings = *TINY, "training.fine_tune.steps=20", "trainer.logger=false"
    result, summary = train(data, "run", *settings, manifest=manifest)
    assert "Keeping the frozen encoders" in result.err and not summary["fine_tuned"]
    states = [psd_torch.load(path).extractor.state_dict() for path in ("run", data / "base")]
    torch.testing.assert_close(*states, atol=0, rtol=0)


def test_encoders_overfitted_to_random_labels_give_chance_validation_accuracy(data):
    def keep_last(module):
        module.best_score = module.best_score._replace(metric=1.0)

    manifest = write_manifest(data, RANDOM_LABELS)
    settings = *TINY, "training.fine_tune.steps=80", "training.fine_tune.learning_rate=0.05"
    with (
        mock.patch.multiple(fine_tuning, MIN_GAIN=-np.inf, _is_significant=lambda *_: True),
        mock.patch.object(fine_tuning, "VALIDATION_COUNT", 1),
        mock.patch.object(fine_tuning.FineTuningModule, "restore_best", keep_last),
    ):
        summary = train(data, "run", *settings, "trainer.logger=false", manifest=manifest)[1]
    assert summary["fine_tuned"] and summary["validation_accuracy"] < 0.68

    def refit(model_path, output_directory):
        arguments = f"model={model_path}", f"data.root={manifest}", f"output_dir={output_directory}"
        run_cli_checked("train", *arguments, *TINY[:2], "trainer.logger=false")
        return json.loads(Path(output_directory, "summary.json").read_text())["validation_accuracy"]

    assert refit("run", "refitted") < 0.68
    model = psd_torch.load("run")
    model.extractor.tuned_clips = frozenset()
    psd_torch.save(model, "leaking")
    assert refit("leaking", "leaked") > 0.75


@pytest.mark.parametrize(
    ("labels", "overrides"),
    [(["a;c", "b"], TINY), (["10", "20"], (*TINY[1:3], "classifier=regression"))],
)
def test_fine_tuning_improves_tags_and_numbers(data, labels, overrides):
    manifest = write_manifest(data, labels * (CLIP_COUNT // 2))
    settings = "training.fine_tune.steps=16", "training.fine_tune.learning_rate=0.05"
    summary = train(data, "run", *overrides, *settings, "trainer.logger=false", manifest=manifest)[
        1
    ]
    assert summary["fine_tuned"] and summary["tuned_metric"] > summary["frozen_metric"]


def test_two_ranks_compute_gradient_of_one_process(data):
    settings = (
        *TINY,
        "training.fine_tune.steps=1",
        "trainer.logger=false",
        "trainer.accelerator=cpu",
    )
    train(data, "one", *settings)
    arguments = f"model={data / 'base'}", f"data.root={data / 'manifest.csv'}", "fine_tune=true"
    wait_for_process(
        start_process("psd-train", *arguments, *settings, "output_dir=two", "trainer.devices=2")
    )
    one, two = (
        torch.load(f"{name}/checkpoints/fine_tune.ckpt")["optimizer_states"][0]["state"]
        for name in ("one", "two")
    )
    for index, state in one.items():
        assert compute_relative_error(two[index]["exp_avg"], state["exp_avg"]) < 2e-3


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("experiment=mfcc fine_tune=true", "these features have none"),
        ("model=general training.fine_tune.steps=5", "fine_tune is false"),
    ],
)
def test_inapplicable_fine_tuning_is_rejected(data, overrides, message):
    assert message in run_cli("train", f"data.root={data}/manifest.csv", *overrides.split()).error
