"""Loggers, callbacks, optimizers and encoders by `_target_`, sweeps, and the caller's state."""

import json
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import hydra
import numpy as np
import pytest
import torch
from hydra.core.utils import JobRuntime
from omegaconf import OmegaConf

import psd_torch
from psd_torch.cli.sweep import read_objective
from psd_torch.datasets.demo import write_corpus
from tests.commands import read_csv, read_scalars, run_cli, run_cli_checked

TINY = ("coder.atoms=16", "training.dictionary.batch_size=32", "training.encoder.batch_size=32")
TINY += ("training.frames.steps=0", "workers=0", "trainer.max_steps=4")
PARTS = """
import os
import torch
from lightning import Callback

class DropoutEncoder(torch.nn.Sequential):
    def __init__(self, dim, atoms, bands):
        super().__init__(torch.nn.Dropout(0.5), torch.nn.Linear(dim, atoms), torch.nn.ReLU())

class StopDictionary(Callback):
    def on_validation_end(self, trainer, module):
        trainer.should_stop |= module.name == "dictionary"

class WrongShape(torch.nn.Identity):
    pass
"""


@pytest.fixture(scope="module")
def small_corpus(tmp_path_factory):
    return write_corpus(tmp_path_factory.mktemp("small_corpus"), clips=3, seconds=1)


@pytest.fixture
def train(small_corpus, monkeypatch):
    """Return a function that runs a tiny `psd-train` beside the module `my_parts`."""
    Path("my_parts.py").write_text(PARTS)
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield lambda *overrides: run_cli("train", f"data.root={small_corpus}", *TINY, *overrides)
    sys.modules.pop("my_parts", None)


def test_logger_callback_and_optimizer_come_from_target(train):
    result = train(
        "output_dir=run",
        "trainer.logger._target_=lightning.pytorch.loggers.CSVLogger",
        "trainer.logger.save_dir=logs",
        "trainer.callbacks=[{_target_:lightning.pytorch.callbacks.ModelCheckpoint,dirpath:best,"
        "monitor:val_loss}]",
        "training.dictionary.optimizer._target_=torch.optim.SGD",
        "training.dictionary.optimizer.momentum=0.25",
        "trainer.val_check_interval=2",
    )
    assert result.status == 0, result.err
    rows = read_csv("logs/lightning_logs/version_0/metrics.csv")
    assert sum(bool(row["encoder_held_out/loss"]) for row in rows) == 2
    assert rows[-1]["summary/non_zeros"] and len(list(Path("best").iterdir())) == 2
    checkpoint = torch.load("run/checkpoints/dictionary.ckpt")
    (group,) = checkpoint["optimizer_states"][0]["param_groups"]
    assert (group["momentum"], group["initial_lr"]) == (0.25, 0.12)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("trainer.logger._target_=missing.Logger", "trainer.logger missing.Logger cannot be built"),
        ("trainer.callbacks._target_=torch.nn.ReLU", "must be a Callback"),
        ("training.encoder.optimizer={_target_:torch.optim.SGD,speed:1}", "speed"),
        ("coder.encoder._target_=my_parts.WrongShape", "must map (4, n, 24) to (4, n, 16)"),
        ("coder.encoder._target_=os.system", "must be a subclass of Module"),
        ("coder.target_l0=16", "below 16"),
        ("trainer.val_check_interval=101", "at most an epoch"),
    ],
)
def test_invalid_part_is_rejected_before_decoding(train, override, message):
    result = train(override)
    assert message in result.error and "minutes" not in result.err


@pytest.mark.slow
def test_random_encoder_target_l0_and_early_stop_resume_exactly(train):
    settings = "coder.encoder._target_=my_parts.DropoutEncoder", "coder.target_l0=3"
    settings += "trainer.callbacks._target_=my_parts.StopDictionary", "trainer.logger=false"
    settings += ("trainer.limit_train_batches=2",)
    assert train(*settings, "output_dir=whole").status == 0
    assert train(*settings, "output_dir=run").status == 0
    Path("run/model.safetensors").unlink()
    Path("run/checkpoints/encoder.ckpt").unlink()
    run_cli_checked("train", "resume=run", "trainer.max_time={seconds:0}")
    run_cli_checked("train", "resume=run")
    models = [psd_torch.load(name, trusted_modules=["my_parts"]) for name in ("whole", "run")]
    torch.testing.assert_close(*(model.state_dict() for model in models), rtol=0, atol=0)
    sparsity = json.loads(Path("run/summary.json").read_text())["sparsity"]
    assert [model.settings.branches["main"].coder.sparsity for model in models] == [sparsity] * 2

    del sys.modules["my_parts"]
    for trusted_modules in ([], ["my"], ["my_parts.layers"]):
        with pytest.raises(psd_torch.InputError, match=r"trusted_modules=\[my_parts\]"):
            psd_torch.load("run", trusted_modules=trusted_modules)
    assert "my_parts" not in sys.modules


def test_tensorboard_gets_learning_rate_usage_and_reconstruction(trained):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    tags = EventAccumulator(str(trained / "tensorboard")).Reload().Tags()
    assert {"dictionary/atom_usage", "encoder/atom_usage"} <= set(tags["histograms"])
    assert "encoder/reconstruction" in tags["images"]
    rates = read_scalars(trained / "tensorboard", "dictionary/learning_rate")
    assert rates == pytest.approx(0.06 * (1 + np.cos(np.pi * np.array([9, 19, 29]) / 30)))


@pytest.mark.slow
@pytest.mark.parametrize("launcher", ["joblib hydra.launcher.n_jobs=2", "submitit_local"])
def test_sweep_runs_under_launcher(small_corpus, launcher):
    result = run_cli_checked(
        "train",
        "-m",
        *f"hydra/launcher={launcher}".split(),
        f"data.root={small_corpus}",
        *("experiment=mfcc", "training.frames.steps=0", "trainer.logger=false", "workers=0"),
        "classifier.C=0.5,2" if "joblib" in launcher else "classifier.C=0.5",
    )
    (table,) = Path("outputs").glob("*/sweep.csv")
    assert read_csv(table)[0]["C"] == "0.5" and result.out.split()[0] == "run"


def test_objective_is_main_metric_or_named_one():
    Path("summary.json").write_text('{"non_zeros": 7.0, "validation_accuracy": 0.5}')
    assert [read_objective(Path(), name) for name in (None, "non_zeros")] == [0.5, 7]
    with pytest.raises(psd_torch.InputError, match="non_zeros, validation_accuracy"):
        read_objective(Path(), "f1")


def test_fit_in_threads_is_reproducible_and_preserves_caller_state(small_corpus):
    def fit(_):
        paths = sorted(small_corpus.glob("*/*.wav"))
        return psd_torch.fit(paths, model=None, overrides=[*TINY[:3], *TINY[4:]]).state_dict()

    OmegaConf.register_new_resolver("text", lambda: "mine", replace=True)
    with hydra.initialize_config_dir(str(Path.cwd()), "my_job", version_base="1.2"):
        rng_state = torch.get_rng_state()
        with ThreadPoolExecutor(2) as pool:
            torch.testing.assert_close(*pool.map(fit, range(2)), rtol=0, atol=0)
        assert torch.equal(torch.get_rng_state(), rng_state)
        assert (str(hydra.version.getbase()), JobRuntime().get("name")) == ("1.2", "my_job")
        assert hydra.compose(overrides=["+name=${text:}"]).name == "mine"
    OmegaConf.clear_resolver("text")
