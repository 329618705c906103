import numpy as np
import pytest
import torch

from psd_torch.detection.matching import Counts
from psd_torch.heads.frame_network import FrameNetwork
from psd_torch.model.frames import smooth_class_distribution
from psd_torch.training.frame_validation import bound_f1_gain


def test_f1_gain_counts_only_if_passages_agree():
    baseline = [Counts(40, 0, 60), *[Counts(5, 5, 5)] * 10]
    in_one_passage = [Counts(70, 0, 30), *[Counts(4, 6, 6)] * 10]
    in_all_passages = [Counts(45, 0, 55), *[Counts(6, 5, 4)] * 10]
    assert sum(in_one_passage, Counts()).f1 > sum(in_all_passages, Counts()).f1
    assert bound_f1_gain(in_one_passage, baseline) < 0 < bound_f1_gain(in_all_passages, baseline)
    assert bound_f1_gain(baseline, baseline) < 0


def test_f1_gain_bound_matches_bootstrap_standard_error():
    rng = np.random.default_rng(0)
    counts = rng.poisson(rng.exponential(5, (2, 60, 3)))

    def compute_gain(indices):
        hits, false_alarms, misses = counts[:, indices].sum(1).T
        return -np.diff(2 * hits / (2 * hits + false_alarms + misses)).item()

    deviation = np.std([compute_gain(rng.integers(60, size=60)) for _ in range(2000)])
    bound = bound_f1_gain(*([Counts(*row) for row in rows] for rows in counts.tolist()))
    assert compute_gain(np.arange(60)) - bound == pytest.approx(deviation, rel=0.1)


def test_smoothing_relabels_outlier_frame_and_keeps_event_edges():
    scores = torch.tensor([[[0, 0], [0.8, 0], [0, 0.8], [0.8, 0], [0, 0]]])
    smoothed = smooth_class_distribution(scores, 1)
    torch.testing.assert_close(smoothed.sum(2), scores.sum(2))
    torch.testing.assert_close(smoothed[0, 2], 0.8 * torch.tensor([2, 1]) / 3)


def test_saturated_network_has_no_subnormal_gradients():
    network, frames = FrameNetwork(4, 1, 2), torch.randn(1, 50, 4, requires_grad=True)
    network(frames).backward(torch.logspace(-44, 0, 50)[None, :, None])
    magnitudes = frames.grad[frames.grad != 0].abs()
    assert magnitudes.min() > torch.finfo(torch.float32).tiny and magnitudes.max() > 1e-3
