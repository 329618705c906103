import shutil
import time
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import psd_torch
from psd_torch.sparse.lasso import compute_lasso_objective
from psd_torch.training.modules import CodingModule
from tests.commands import (
    QUICK_OVERRIDES,
    read_csv,
    read_scalars,
    run_cli,
    run_cli_checked,
    start_process,
)
from tests.sounds import make_music, write_audio_file

LONG_RUN = ("trainer.max_steps=300", "training.dictionary.batch_size=64", "coder.atoms=32")
LONG_RUN += ("training.frames.steps=0", "workers=0")


def assert_same_model(first, second, atol=0.0):
    states = [psd_torch.load(directory).state_dict() for directory in (first, second)]
    torch.testing.assert_close(*states, atol=atol, rtol=0)


def test_tensorboard_logs_losses_atoms_and_hyperparameters(trained):
    tags = EventAccumulator(str(trained / "tensorboard")).Reload()
    for stage in ("dictionary", "encoder", "dictionary_held_out", "encoder_held_out"):
        for name in ("loss", "reconstruction_error", "non_zeros", "dead_atoms"):
            assert f"{stage}/{name}" in tags.Tags()["scalars"]
    assert len(tags.Images("dictionary/atoms")) == 2
    assert b"coder.sparsity" in b"".join(tags.PluginTagToContent("hparams").values())
    losses = read_scalars(trained / "tensorboard", "dictionary/loss")
    assert len(losses) == 3 and np.isfinite(losses).all()


@pytest.mark.slow
def test_seed_determines_model(trained, corpus):
    run_cli_checked("train", f"data.root={corpus}", "output_dir=same", *QUICK_OVERRIDES)
    assert_same_model(trained, "same")
    run_cli_checked("train", f"data.root={corpus}", "output_dir=other", "seed=1", *QUICK_OVERRIDES)
    with pytest.raises(AssertionError):
        assert_same_model(trained, "other")


def test_unlabelled_training_learns_features_only(corpus):
    run_cli_checked("train", f"data.unlabeled={corpus}", "output_dir=run", *QUICK_OVERRIDES)
    assert psd_torch.load("run").features(make_music(), 22050).shape == (2, 512)
    assert "without labels" in run_cli("predict", "model=run", f"input={corpus}").error


@pytest.mark.slow
def test_held_out_split_does_not_affect_model(trained, corpus, tmp_path):
    rows = [f"{path},{path.parent.name},train" for path in sorted(corpus.glob("*/*.wav"))]
    rows.append(f"{write_audio_file(tmp_path / 'held.wav', make_music())},other,Test")
    Path("m.csv").write_text("\n".join(["path,label,split", *rows]))
    run_cli_checked("train", "data.root=m.csv", "output_dir=run", *QUICK_OVERRIDES)
    assert_same_model(trained, "run")


@pytest.mark.slow
def test_training_handles_imbalanced_corpus_with_unusual_files(corpus, tmp_path):
    root = shutil.copytree(corpus, tmp_path / "música (2024), take 1 & 'two' \udce9")
    rare = write_audio_file(
        root / "=rare" / "long.wav", np.random.default_rng(0).normal(0, 0.1, 22050 * 90)
    )
    write_audio_file(root / "synthetic_fifths" / "blip.wav", make_music(0.05))
    (root / "=rare" / "empty.wav").touch()
    run_cli_checked("train", f"data.root={root}", "output_dir=run", *QUICK_OVERRIDES)
    assert [row["reason"] for row in read_csv("run/skipped.csv")] == ["the file is empty"]
    run_cli_checked("predict", "model=run", f"input={rare}", "output_dir=labels")
    assert read_csv("labels/predictions.csv")[0]["label"] == "'=rare"


def test_finished_model_is_not_overwritten(trained, corpus):
    original_bytes = (trained / "model.safetensors").read_bytes()
    assert "already holds" in run_cli("train", f"data.root={corpus}", f"output_dir={trained}").error
    assert "already finished" in run_cli_checked("train", f"resume={trained}").err
    assert (trained / "model.safetensors").read_bytes() == original_bytes


@pytest.fixture(scope="module")
def uninterrupted(corpus, tmp_path_factory):
    directory = tmp_path_factory.mktemp("uninterrupted")
    run_cli_checked(
        "train",
        f"data.root={corpus}",
        f"output_dir={directory}",
        "trainer.accelerator=cpu",
        *LONG_RUN,
    )
    return directory


@pytest.mark.parametrize("stage", ["dictionary", "encoder"])
@pytest.mark.slow
def test_killed_run_resumes_to_same_model(uninterrupted, corpus, stage):
    settings = f"data.root={corpus}", "output_dir=run", "trainer.accelerator=cpu", *LONG_RUN
    process = start_process("psd-train", *settings)
    while not Path(f"run/checkpoints/{stage}.ckpt").exists():
        assert process.poll() is None
        time.sleep(0.002)
    process.kill()
    process.communicate()
    assert not Path("run/model.safetensors").exists()

    assert "resume=true" in run_cli("train", *settings).error
    assert "coder.atoms=32" in run_cli("train", "resume=run", "coder.atoms=64").error
    result = run_cli_checked("train", "resume=run", "trainer.accelerator=cpu")
    assert f"{stage.capitalize()}:   0%" not in result.err
    assert_same_model(uninterrupted, "run")


@pytest.mark.slow
@pytest.mark.parametrize(
    "recipe",
    [
        "experiment=sisc coder.atoms=8 coder.sparsity=1 training.dictionary.batch_size=8",
        "+branch=rhythm coder.atoms=16 branches.rhythm.coder.atoms=16",
    ],
)
def test_timed_out_run_resumes_without_repeating_steps(corpus, recipe):
    settings = f"data.root={corpus}", *QUICK_OVERRIDES, *recipe.split(), "trainer.max_steps=3"
    settings += "trainer.limit_train_batches=2", "trainer.accelerator=cpu"
    run_cli_checked("train", *settings, "output_dir=whole")
    zero_time_limit = "trainer.max_time={seconds:0}"

    steps, original_step = [], CodingModule.training_step

    def record_step(stage, batch, batch_idx):
        steps.append((stage.name, stage.global_step))
        return original_step(stage, batch, batch_idx)

    with mock.patch.object(CodingModule, "training_step", record_step):
        assert (
            "resume=" in run_cli_checked("train", *settings, zero_time_limit, "output_dir=run").err
        )
        assert steps == [("dictionary", 0)] and not Path("run/model.safetensors").exists()
        for _ in range(3):
            run_cli_checked("train", "resume=run", zero_time_limit, "trainer.accelerator=cpu")
        assert steps[-1] == ("encoder", 1) and not Path("run/model.safetensors").exists()
        run_cli_checked("train", "resume=run", "trainer.accelerator=cpu")
    assert len(steps) == len(set(steps)) == (6 if "sisc" in recipe else 12)
    assert_same_model("whole", "run")


@pytest.mark.slow
def test_resume_with_changed_audio_is_rejected(corpus, tmp_path):
    shutil.copytree(corpus, "audio")
    run_cli_checked("train", "data.root=audio", "output_dir=run", *QUICK_OVERRIDES)
    Path("run/model.safetensors").unlink()
    write_audio_file(next(tmp_path.glob("audio/*/*.wav")), make_music())
    assert "audio has changed" in run_cli("train", "resume=run").error


def test_all_zero_codes_raise_error(corpus):
    result = run_cli(
        "train", f"data.root={corpus}", "coder.sparsity=100", "output_dir=run", *QUICK_OVERRIDES
    )
    assert "lower coder.sparsity" in result.error and not Path("run/model.safetensors").exists()


def test_user_files_in_output_directory_are_preserved(trained, corpus):
    Path("out").mkdir()
    for name in (".thesis.partial", ".0123456789abcdef.partial", "settings.json"):
        Path("out", name).write_text("mine")
    assert (
        "settings.json of its own"
        in run_cli("train", f"data.root={corpus}", "output_dir=out").error
    )
    run_cli_checked(
        "predict", f"model={trained}", f"input={next(corpus.glob('*/*.wav'))}", "output_dir=out"
    )
    assert [path.name for path in Path("out").glob(".*.partial")] == [".thesis.partial"]
    assert Path("out/settings.json").read_text() == "mine"


@pytest.mark.slow
def test_learned_atoms_have_lower_objective_than_random_atoms(trained, corpus):
    run_cli_checked(
        "train",
        f"data.root={corpus}",
        "output_dir=random",
        "training.dictionary.steps=0",
        *QUICK_OVERRIDES,
    )
    objectives = []
    for directory in (trained, "random"):
        extractor = psd_torch.load(directory).extractor
        waveform = extractor.grid.pad(torch.from_numpy(make_music(5, seed=77))[None])
        (frames,) = extractor.compute_spectrograms(waveform, torch.tensor([110250])).spectrograms
        (branch,) = extractor.branch_list
        signals, atoms = branch.bands(frames)[:, 0], branch.coder.dictionary.atoms
        codes = psd_torch.sparse_encode(signals, atoms, 0.3)
        objectives.append(compute_lasso_objective(signals, atoms, codes, 0.3).mean())
    assert objectives[0] < 0.9 * objectives[1]
