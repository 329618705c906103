from dataclasses import replace

import pytest
import torch
from torch.nn.functional import normalize, pad

from psd_torch.settings.branch import PSDSettings, SISCSettings
from psd_torch.settings.training import SolverSchedule, TrainerSettings, TrainingSettings
from psd_torch.sparse.coder import PredictiveCoder
from psd_torch.sparse.shift_invariant.coder import ShiftInvariantCoder
from psd_torch.sparse.shift_invariant.convolution import correlate, reconstruct
from psd_torch.training.learning import _build_encoder_stage, build_dictionary_stage
from psd_torch.training.run_setup import StageRun
from psd_torch.training.stage_runner import StageRunner
from tests.models import compose_train_settings


class PlantedSource:
    """Draw signals that each combine three atoms of a known dictionary."""

    device, branch, held_out_count = "cpu", None, 8

    def __init__(self):
        self.atoms = normalize(torch.randn(2, 24, 16), dim=-1)

    def hold_out(self, seed):
        return self, self

    def draw(self, count, *seed):
        support = torch.rand(2, count, 24).argsort(-1) < 3
        return ((support * torch.randn(2, count, 24)) @ self.atoms).to(self.device)


def fit_stage(key, coder, planted, steps, device, learning_rate=0.03):
    planted.device = device
    schedule = SolverSchedule(steps, 256, learning_rate, 2**15, 1, 30)
    settings = replace(compose_train_settings(), training=TrainingSettings(schedule, schedule))
    build_stage = build_dictionary_stage if key == "dictionary" else _build_encoder_stage
    stage = build_stage(coder.to(device), settings, planted, key)
    StageRunner(TrainerSettings(enable_progress_bar=False), 0, device, StageRun()).run(stage)
    coder.cpu()
    planted.device = "cpu"


def solve(coder, signals):
    return coder.build_solver(200, 0.1)(signals, coder.dictionary)


def build_psd_coder(**settings):
    return PredictiveCoder(2, 16, PSDSettings(**{"sparsity": 0.3} | settings))


def test_dictionary_stage_recovers_planted_dictionary(device):
    planted, coder = PlantedSource(), build_psd_coder(atoms=32, sparsity=0.15)
    fit_stage("dictionary", coder, planted, 400, device)
    atoms = coder.dictionary.atoms.detach()
    assert (planted.atoms @ atoms.mT).abs().amax(-1).min() > 0.97
    torch.testing.assert_close(atoms.norm(dim=-1), torch.ones(2, 32))


def test_unused_atoms_are_reinitialized(device):
    planted, coder = PlantedSource(), build_psd_coder(atoms=8)
    planted.atoms[..., 0] = 0
    coder.dictionary.atoms.data[:, 0] = torch.eye(16)[0]
    coder.dictionary.atoms.data[:, 1:] = normalize(planted.atoms[:, :7], dim=-1)
    fit_stage("dictionary", coder, planted, 30, device)
    assert coder.dictionary.atoms[:, 0, 0].abs().max() < 0.1


def test_encoder_stage_fits_all_parameters_to_fista_codes(device):
    planted, coder = PlantedSource(), build_psd_coder(atoms=24)
    coder.dictionary.atoms.data = planted.atoms.clone()
    fit_stage("encoder", coder, planted, 300, device, learning_rate=0.01)
    signals = planted.draw(500)
    exact = solve(coder, signals)
    assert (coder(signals) - exact).square().sum() / exact.square().sum() < 0.12
    assert coder.encoder.bias.any() and coder.encoder.threshold.std() > 0.005
    assert torch.equal(coder.dictionary.atoms, planted.atoms)


class PlantedShiftSource(PlantedSource):
    """Draw excerpts in which three known patterns occur at random times."""

    def __init__(self):
        self.bases = normalize(torch.randn(3, 36), dim=-1).view(3, 6, 6)

    def draw(self, count, *seed):
        codes = (torch.rand(count, 35, 3) < 0.03) * (2 + torch.rand(count, 35, 3))
        return reconstruct(codes, self.bases)[None].to(self.device)


@pytest.mark.parametrize("update", ["dual", "gradient"])
@pytest.mark.slow
def test_basis_stage_recovers_planted_patterns(update, device):
    planted = PlantedShiftSource()
    coder = ShiftInvariantCoder(
        1, 6, SISCSettings(atoms=6, sparsity=0.3, length=10, excerpt=40, update=update)
    )
    fit_stage("dictionary", coder, planted, 40, device)
    correlations = correlate(pad(coder.bases.detach(), (0, 0, 5, 5)), planted.bases)
    assert correlations.abs().amax((0, 1)).min() > 0.95


@pytest.mark.slow
def test_more_lista_steps_reduce_code_error(device):
    planted, errors = PlantedSource(), []
    signals = planted.draw(500)
    for steps in (1, 2, 4):
        coder = build_psd_coder(atoms=24, encoder_steps=steps)
        coder.dictionary.atoms.data = planted.atoms.clone()
        fit_stage("encoder", coder, planted, 100, device, learning_rate=0.01)
        errors.append(float((coder(signals).detach() - solve(coder, signals)).square().sum()))
    assert errors[2] < errors[1] / 1.5 < errors[0] / 3
