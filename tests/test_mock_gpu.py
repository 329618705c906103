"""Every command on a mock GPU: results match the CPU's, with few launches and synchronisations."""

from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch

import psd_torch
from psd_torch.runtime.devices import choose_device
from tests.commands import (
    BASE_OVERRIDES,
    QUICK_OVERRIDES,
    read_csv,
    run_cli,
    run_cli_checked,
    run_cli_evaluate,
)
from tests.mock_gpu import use_mock_gpu
from tests.recordings import make_random_events, write_recording
from tests.tasks.conftest import BASE

pytestmark = pytest.mark.slow
pytest.importorskip("triton")

SHORT_TRAINING = (
    *QUICK_OVERRIDES,
    "trainer.max_steps=4",
    "training.encoder.pool=512",
    "training.dictionary.pool=512",
)


@pytest.fixture
def mock_gpu():
    with use_mock_gpu() as mock_gpu:
        yield mock_gpu


def test_mock_gpu_rejects_mixed_devices_and_numpy_conversion(mock_gpu):
    values = torch.ones(3, device="cuda")
    for invalid_call in (lambda: values + torch.ones(3), values.numpy):
        with pytest.raises(AssertionError):
            invalid_call()
    assert (values * 2).is_cuda and values.sum().item() == 3 and mock_gpu.sync_count == 1


@pytest.mark.parametrize(
    "recipe",
    ["experiment=octave", "experiment=multiscale classifier=ridge", "experiment=sisc workers=2"],
)
def test_train_runs_on_gpu(recipe, corpus, mock_gpu):
    result = run_cli_checked(
        "train", f"data.root={corpus}", "output_dir=run", *SHORT_TRAINING, *recipe.split()
    )
    assert "computing on cuda" in result.err and "slower" not in result.err
    assert mock_gpu.graph_count >= 2 * ("sisc" not in recipe)
    assert len(psd_torch.load("run").classes) == 4


def test_evaluate_on_gpu_matches_cpu(corpus, mock_gpu):
    arguments = f"data.root={corpus}", f"model={BASE}", "protocol.folds=2", *BASE_OVERRIDES
    accuracy = run_cli_evaluate(*arguments)["accuracy"]
    assert mock_gpu.launch_count
    cpu_accuracy = run_cli_evaluate(*arguments, "trainer.accelerator=cpu", output_directory="cpu")[
        "accuracy"
    ]
    assert accuracy == pytest.approx(cpu_accuracy, abs=0.07)


def test_study_runs_on_gpu(corpus, mock_gpu):
    study = "study=genres experiment=sisc coder.atoms=8 study.examples=1 study.draws=1"
    study += " study.task.unlabeled_classes=[synthetic_fourths,synthetic_triads]"
    study += " study.development_draws=1 study.baselines=[mfcc]"
    run_cli_checked("study", f"data.root={corpus}", "output_dir=o", *study.split(), *SHORT_TRAINING)
    assert mock_gpu.launch_count and Path("o/report.json").exists()


@pytest.fixture(scope="module")
def detector(tmp_path_factory, private_cache):
    directory = tmp_path_factory.mktemp("detector")
    for kind in ("hum", "whistle"):
        for seed in range(4):
            write_recording(directory / f"clips/{kind}/{seed}.wav", [(0, 1, kind)], 1, seed, False)
    arguments = (
        f"data.root={directory}/clips",
        f"output_dir={directory}",
        "training.frames.steps=80",
    )
    with use_mock_gpu() as mock_gpu:
        run_cli_checked("train", "model=general", *arguments, *BASE_OVERRIDES)
    assert mock_gpu.graph_count == 1
    return directory


@pytest.mark.parametrize(
    ("command", "table", "max_launches", "max_syncs"),
    [
        ("extract", None, 200, 2),
        ("predict", "predictions.csv", 200, 2),
        ("detect", "events.csv", 1000, 3),
        ("search query=query.wav", "matches.csv", 400, 3),
    ],
)
def test_extra_minute_of_audio_adds_few_launches_and_syncs(
    command, table, max_launches, max_syncs, detector
):
    write_recording(Path("query.wav"), [(0, 1, "hum")], 1, labelled=False)
    for seed in range(24):
        events = make_random_events(["hum", "whistle"][seed % 2 :][:1], 1, seed)[0]
        write_recording(Path(f"in/{seed // 12}/{seed}.wav"), events, 5, seed, labelled=False)
    arguments, costs = [*command.split(), f"model={detector}", "workers=2"], []
    for source in ("in/0", "in"):
        with use_mock_gpu() as mock_gpu:
            run_cli_checked(
                *arguments, f"input={source}", f"output_dir=gpu/{source.replace('/', '')}"
            )
        costs.append((mock_gpu.launch_count, mock_gpu.sync_count))
    launches, syncs = np.diff(costs, axis=0)[0]
    assert costs[0][0] > 0 and launches <= max_launches and syncs <= max_syncs, costs
    if table:
        run_cli_checked(*arguments, "input=in", "output_dir=cpu", "device=cpu")
        actual, expected = (read_csv(Path(directory, table)) for directory in ("gpu/in", "cpu"))
        assert [row.get("label") for row in actual] == [row.get("label") for row in expected] != []


@pytest.mark.parametrize("kind", ["novelty", "regression"])
def test_novelty_and_regression_heads_fit_on_gpu(kind, corpus, mock_gpu):
    files = sorted(corpus.glob("*/*.wav"))[::4]
    labels = range(len(files)) if kind == "regression" else None
    model = psd_torch.fit(files, labels, None, None, ["experiment=mfcc", f"classifier={kind}"])
    assert model.device.type == "cuda" and len(model.predict(files[:2])) == 2


def test_inspect_runs_on_gpu(trained, corpus, mock_gpu):
    run_cli_checked(
        "inspect", f"model={trained}", f"input={min(corpus.glob('*/*.wav'))}", "output_dir=o"
    )
    assert mock_gpu.launch_count and Path("o/figures/input_1_prediction.pdf").exists()


def test_cuda_graph_with_stale_replay_is_disabled_with_one_warning(corpus, mock_gpu):
    def capture_stale_graph(module, inputs):
        return mock.Mock(forward=lambda *_: module(*inputs))

    run_cli_checked("train", f"data.root={corpus}", "output_dir=reference", *SHORT_TRAINING)
    with mock.patch.object(torch.cuda, "make_graphed_callables", capture_stale_graph):
        result = run_cli_checked(
            "train", f"data.root={corpus}", "output_dir=stale", *SHORT_TRAINING
        )
    assert result.err.count("A CUDA graph gives other results") == 1
    states = (psd_torch.load(directory).state_dict() for directory in ("reference", "stale"))
    torch.testing.assert_close(*states)


def test_cuda_error_on_resume_is_not_reported_as_checkpoint_error(corpus, mock_gpu):
    run_cli_checked("train", f"data.root={corpus}", "output_dir=run", *SHORT_TRAINING)
    Path("run/model.safetensors").unlink()
    error = RuntimeError("CUDA error: unspecified launch failure")
    with (
        mock.patch("lightning.Trainer.fit", side_effect=error),
        pytest.raises(RuntimeError, match="CUDA error"),
    ):
        run_cli("train", "resume=run")


def test_gpu_that_fails_allocation_check_is_skipped_with_torch_error(mock_gpu):
    error = RuntimeError("CUDA error: device is busy or unavailable\nand many more lines")
    with mock.patch.object(torch, "ones", side_effect=error):
        assert choose_device("auto").type == "cpu"
        with pytest.raises(psd_torch.InputError, match=r"busy or unavailable\)$"):
            choose_device("cuda")


@pytest.mark.parametrize("parameters", [{"alpha": 0.5}, {"n_nonzero_coefs": 2}])
def test_dictionary_learning_runs_on_gpu(parameters, mock_gpu):
    vectors = np.random.default_rng(0).normal(size=(64, 6))
    learner = psd_torch.DictionaryLearning(8, max_steps=2, **parameters).fit(vectors)
    launch_count, codes = mock_gpu.launch_count, learner.transform(vectors)
    assert 0 < launch_count < mock_gpu.launch_count
    expected = learner.set_params(device="cpu").transform(vectors)
    # The reconstruction is well determined, unlike a code on nearly dependent atoms.
    np.testing.assert_allclose(*map(learner.inverse_transform, (codes, expected)), atol=0.01)


def test_fine_tuning_and_target_l0_run_on_gpu(mock_gpu):
    clips = np.random.default_rng(0).normal(0, 0.1, (110, 2000))
    overrides = [*SHORT_TRAINING, "trainer.max_steps=1", "training.frames.steps=0"]
    overrides += ["fine_tune=true", "training.fine_tune.steps=1", "coder.target_l0=4"]
    model = psd_torch.fit(clips, ["a", "b"] * 55, 8000, None, [*overrides, "coder.atoms=8"])
    assert model.device.type == "cuda" and model.settings.branches["main"].coder.sparsity != 1
