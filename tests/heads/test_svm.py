import itertools

import numpy as np
import pytest
import torch
from sklearn.svm import SVC, LinearSVC

from psd_torch.heads.base import TrainingSet
from psd_torch.heads.svm import LibSVM, LinearSVM, Tagger
from psd_torch.settings.classifier import SVMSettings


def make_blobs(classes, n=600, dim=30):
    """Return training features, test features and labels of overlapping, correlated classes."""
    labels = torch.arange(n) * classes // n
    centres, mixing = 0.4 * torch.randn(classes, dim), torch.randn(dim, dim)
    return *((centres[labels] + torch.randn(n, dim)) @ mixing + 5 for _ in range(2)), labels


def fit_head(classifier, features, labels):
    folds = torch.arange(len(labels), device=labels.device) % 3
    return classifier.fit(
        TrainingSet(features.clone(), labels, torch.ones_like(folds).float(), folds)
    )


def test_pairwise_objectives_match_liblinear():
    features, _, labels = make_blobs(4)
    svm = LinearSVM(30, 4, SVMSettings(C=0.05))
    fit_head(svm, features, labels)
    x = ((features - features.mean(0)) / features.std(0, correction=0)).numpy()
    for row, pair in enumerate(itertools.combinations(range(4), 2)):
        in_pair = np.isin(labels, pair)
        y = np.where(labels[in_pair] == pair[0], 1, -1)
        reference = LinearSVC(C=0.05, dual=False, tol=1e-8, intercept_scaling=10).fit(x[in_pair], y)
        actual, expected = (
            0.5 * w @ w + 0.05 * (np.maximum(1 - y * (x[in_pair] @ w + b), 0) ** 2).sum()
            for w, b in (
                (svm.weight[row].numpy(), float(svm.bias[row])),
                (reference.coef_[0], reference.intercept_),
            )
        )
        assert actual < expected * 1.01


@pytest.mark.parametrize("classes", [2, 5])
def test_libsvm_head_matches_sklearn_predictions(classes):
    features, test, labels = make_blobs(classes)
    svm = LibSVM(30, classes, SVMSettings(C=0.1))
    fit_head(svm, features, labels)
    reference = SVC(C=0.1, kernel="linear").fit((features - svm.mean) / svm.deviation, labels)
    agreement = svm(test)[0].numpy() == reference.predict((test - svm.mean) / svm.deviation)
    assert agreement.mean() > 0.98  # they break three-way ties differently


def test_linear_svm_accuracy_matches_libsvm(device):
    features, test, labels = (tensor.to(device) for tensor in make_blobs(6, 1200))
    accuracies = []
    for head_class in (LinearSVM, LibSVM):
        svm = head_class(30, 6, SVMSettings()).to(device)
        fit_head(svm, features, labels)
        predicted, scores = svm(test)
        torch.testing.assert_close(scores.sum(1), torch.ones_like(scores[:, 0]))
        accuracies.append((predicted == labels).float().mean())
    assert accuracies[0] > max(accuracies[1] - 0.015, 0.5)


def test_fit_handles_constant_feature_and_one_window_per_class():
    features, labels = torch.tensor([[1.0, 7.0], [2.0, 7.0]]), torch.tensor([0, 1])
    svm = LinearSVM(2, 2, SVMSettings())
    svm.fit(TrainingSet(features.clone(), labels, torch.ones(2), torch.tensor([-1, -1])))
    assert svm(features)[0].tolist() == [0, 1]


def test_vote_follows_rule_and_breaks_ties_by_score():
    scores = torch.tensor([[0.51, 0.49], [0.01, 0.99], [0.51, 0.49]])

    def get_winner(rule, *weights):
        svm = LinearSVM(1, 2, SVMSettings(vote=rule))
        return svm.vote(scores.argmax(1), scores, torch.tensor(weights))[0]

    assert get_winner("majority", 1.0, 1, 1) == 0
    assert get_winner("majority", 1.0, 1, 0) == get_winner("majority", 1.0, 3, 1) == 1
    assert get_winner("mean", 1.0, 1, 1) == 1 and get_winner("mean", 1.0, 0, 1) == 0


def test_tag_score_is_maximum_over_windows_of_positive_weight():
    scores = torch.tensor([[0.1, 0.1], [0.9, 0.2], [0.1, 0.8]])
    tagger = Tagger(1, 2, SVMSettings())
    _, clip_scores = tagger.vote(scores.argmax(1), scores, torch.tensor([5.0, 1, 0]))
    assert clip_scores.tolist() == pytest.approx([0.9, 0.2])


def test_tagger_does_not_overpredict_rare_tags():
    centres, truth = 0.6 * torch.randn(5, 20), torch.rand(4000, 5) < 0.03
    features = truth.float() @ centres + torch.randn(4000, 20)
    tagger = Tagger(20, 5, SVMSettings())
    fit_head(tagger, features[:2000], truth[:2000])
    predicted_count = (tagger(features[2000:])[1] > 0.5).sum()
    assert 0.7 < predicted_count / truth[2000:].sum() < 1.4
