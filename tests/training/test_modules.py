"""The public LightningModules, in a user's own Trainer."""

from functools import partial

import pytest
import torch
from lightning import Trainer
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger
from torch.nn.functional import normalize
from torch.utils.data import DataLoader, TensorDataset

from psd_torch import (
    FISTA,
    Dictionary,
    DictionaryModule,
    EncoderModule,
    InputError,
    ShrinkageEncoder,
    sparse_encode,
)
from tests.commands import read_csv

pytestmark = pytest.mark.filterwarnings(r"ignore:::lightning\.")


def make_planted_signals(count=2048):
    """Return 24 atoms, and signals (count, 16) that each combine three of them."""
    atoms = normalize(torch.randn(24, 16), dim=-1)
    return atoms, ((torch.rand(count, 24).argsort(-1) < 3) * torch.randn(count, 24)) @ atoms


def fit(module, *loaders, ckpt_path=None, **options):
    defaults = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    trainer = Trainer(accelerator="cpu", enable_model_summary=False, **defaults | options)
    trainer.fit(module, *loaders, ckpt_path=ckpt_path)
    return trainer


def count_non_zeros(codes):
    return float(codes.count_nonzero(-1).float().mean())


@pytest.mark.parametrize("optimizer", [None, partial(torch.optim.SGD, lr=10)])
def test_dictionary_module_recovers_planted_atoms(optimizer):
    atoms, signals = make_planted_signals()
    module = DictionaryModule(Dictionary(16, 32), FISTA(0.15, 30), optimizer=optimizer)
    fit(module, DataLoader(signals.split(256), batch_size=None), max_steps=300)
    assert (atoms @ module.dictionary.atoms[0].T).abs().amax(1).min() > 0.97


def test_modules_work_with_tuple_batches_logger_and_callbacks():
    signals = make_planted_signals(100)[1].double()
    loader = DataLoader(TensorDataset(signals, torch.zeros(100)), batch_size=32)
    dictionary = Dictionary(16, 24)
    for module in (
        DictionaryModule(dictionary, FISTA(0.3)),
        EncoderModule(torch.nn.Linear(16, 24), dictionary, FISTA(0.3)),
    ):
        initial_atoms, logger = dictionary.atoms.clone(), CSVLogger(module.name)
        callbacks = [EarlyStopping("val_loss"), ModelCheckpoint(monitor="val_loss")]
        options = {"enable_checkpointing": True, "log_every_n_steps": 1, "max_epochs": 3}
        fit(module, loader, loader, logger=logger, callbacks=callbacks, **options)
        rows = read_csv(f"{logger.log_dir}/metrics.csv")
        losses, rates = (
            [float(row[key]) for row in rows if row[key]]
            for key in (f"{module.name}_held_out/loss", f"{module.name}/learning_rate")
        )
        assert len(losses) == 3 and losses[-1] < losses[0] and callbacks[1].best_model_path
        assert rates[0] == pytest.approx(module.learning_rate) and rates[-1] < rates[0] / 10
        assert torch.equal(dictionary.atoms, initial_atoms) == (module.name == "encoder")
    assert dictionary.atoms.requires_grad


def test_logged_non_zeros_are_those_of_converged_codes():
    signals, module = torch.randn(256, 24), DictionaryModule(Dictionary(24, 128), FISTA(0.3, 8, 0))
    loader = DataLoader(signals, batch_size=256)
    logged = fit(module, loader, loader, max_steps=1).callback_metrics
    expected = count_non_zeros(sparse_encode(signals, module.dictionary, 0.3))
    assert count_non_zeros(module(signals)) > 1.5 * expected
    assert float(logged["dictionary_held_out/non_zeros"]) == pytest.approx(expected, rel=0.03)


def test_target_l0_sets_count_of_solver_and_encoder_codes():
    signals, dictionary, solver = torch.randn(2048, 16), Dictionary(16, 48), FISTA(0.01, 30)
    loader, encoder = DataLoader(signals.split(256), batch_size=None), ShrinkageEncoder(16, 48)
    fit(DictionaryModule(dictionary, solver, target_l0=4), loader, max_steps=30)
    fit(EncoderModule(encoder, dictionary, solver, target_l0=4), loader, max_steps=60)
    for codes in (sparse_encode(signals, dictionary, solver.sparsity), encoder(signals)):
        assert count_non_zeros(codes) == pytest.approx(4, rel=0.1)


def test_batch_with_wrong_band_axis_raises_input_error():
    module = DictionaryModule(Dictionary(16, 8, bands=4), FISTA())
    with pytest.raises(InputError, match=r"\(batch, 4, dim\)"):
        fit(module, DataLoader(torch.randn(4, 16), batch_size=4), max_steps=1)
