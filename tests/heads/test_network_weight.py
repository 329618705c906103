"""Test how the ridge weighs a pretrained network's features against the others."""

import pytest
import torch
from sklearn.linear_model import Ridge as ReferenceRidge
from torch.nn import functional

from psd_torch.heads.base import TrainingSet
from psd_torch.heads.ridge import Ridge
from psd_torch.settings.classifier import RidgeSettings

COUNT, DIM, NETWORK_COLUMNS = 240, 120, slice(80, 120)


def fit_planted(other_signal, network_signal):
    """Return a ridge, its metrics, and features whose two parts separate the classes that much."""
    labels = torch.arange(COUNT) * 4 // COUNT
    signal = torch.full((DIM,), other_signal)
    signal[NETWORK_COLUMNS] = network_signal
    features = torch.randn(COUNT, DIM) + signal * torch.randn(4, DIM)[labels]
    data = TrainingSet(
        features.clone(), labels, torch.ones(COUNT), 0 * labels, network_columns=NETWORK_COLUMNS
    )
    head = Ridge(DIM, 4, RidgeSettings())
    return head, head.fit(data), features, labels


@pytest.mark.parametrize(
    ("signals", "minimum", "maximum"),
    [((0.3, 0.0), 0, 0.1), ((0.0, 0.4), 0.9, 1), ((0.2, 0.3), 0.3, 0.7)],
)
def test_weight_follows_the_informative_features(signals, minimum, maximum):
    assert minimum <= fit_planted(*signals)[1]["network_weight"] <= maximum


def test_margins_match_scikit_learn_on_the_weighted_parts():
    head, metrics, features, labels = fit_planted(0.1, 0.4)
    bounded = ((features - features.mean(0)) / features.std(0, correction=0)).tanh()
    weights = 1 - metrics["network_weight"], metrics["network_weight"]
    parts = zip(bounded.split(NETWORK_COLUMNS.start, 1), weights, strict=True)
    inputs = torch.cat([functional.normalize(part) * weight**0.5 for part, weight in parts], 1)
    reference = ReferenceRidge(metrics["penalty"]).fit(inputs, functional.one_hot(labels))
    restored = Ridge(DIM, 4, RidgeSettings())
    restored.load_state_dict(head.state_dict())
    actual = restored.compute_margins((features - head.mean) / head.deviation)
    assert actual.numpy() == pytest.approx(reference.predict(inputs), abs=1e-4)
