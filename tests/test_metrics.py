import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn import metrics as sklearn_metrics

from rgpr import metrics

PROBS, LABELS = [[0.95, 0.05], [1.0, 0.0]], [0, 1]


def test_ece_keeps_confidence_one_in_the_top_bin():
    assert metrics.ece(PROBS, LABELS, bins=10) == pytest.approx(0.475)
    assert metrics.reliability_bins(PROBS, LABELS, bins=10).counts.tolist() == [0] * 9 + [2]


def test_a_confidence_on_an_edge_falls_in_the_lower_bin():
    table = metrics.reliability_bins([[0.6, 0.4], [0.7, 0.3], [0.2, 0.8]], [0, 1, 1], bins=5)
    assert table.counts.tolist() == [0, 0, 1, 2, 0]
    assert table.accuracy[2:4].tolist() == [1.0, 0.5]
    assert table.confidence[2:4].tolist() == pytest.approx([0.6, 0.75])


def test_hand_worked_scores():
    assert metrics.accuracy(PROBS, LABELS) == 0.5
    assert metrics.mmc(PROBS) == pytest.approx(0.975)
    assert metrics.brier(PROBS, LABELS) == pytest.approx((0.005 + 2) / 2)
    assert metrics.nll(PROBS, [0, 0]) == pytest.approx(-math.log(0.95) / 2)
    assert metrics.nll(PROBS, LABELS) == math.inf


def test_auroc_takes_scores_of_any_size_as_they_are():
    assert metrics.auroc([40, 50], [20, 30]) == 1.0
    assert metrics.auroc([20, 30], [40, 50]) == 0.0
    assert metrics.auroc([1.0], [1 - 1e-12, -math.inf]) == 1.0


scores = st.lists(st.integers(0, 12), min_size=1, max_size=60)


@given(scores, scores)
def test_detection_scores_match_scikit_learn_with_ties(inliers, outliers):
    truth, both = [1] * len(inliers) + [0] * len(outliers), inliers + outliers
    fpr, tpr, _ = sklearn_metrics.roc_curve(truth, both, drop_intermediate=False)
    assert metrics.auroc(inliers, outliers) == pytest.approx(sklearn_metrics.auc(fpr, tpr))
    assert metrics.fpr95(inliers, outliers) == pytest.approx(fpr[np.argmax(tpr >= 0.95)])


def test_nll_matches_scikit_learn():
    probs, labels = torch.randn(50, 4).double().softmax(dim=1), torch.arange(50) % 4
    assert metrics.nll(probs, labels) == pytest.approx(sklearn_metrics.log_loss(labels, probs))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: metrics.mmc([[2.0, -1.0]]), "apply softmax"),
        (lambda: metrics.mmc([[0.2, 0.3]]), "summing to 1"),
        (lambda: metrics.mmc([[0.5, 0.5], [math.nan, 1]]), "row 1"),
        (lambda: metrics.mmc([0.9, 0.8]), "shape"),
        (lambda: metrics.accuracy(PROBS, [0, 2]), "from 0 to 1"),
        (lambda: metrics.accuracy(PROBS, [0]), "must agree"),
        (lambda: metrics.ece(PROBS, LABELS, bins=0), "bins"),
        (lambda: metrics.auroc([], [1]), "n ≥ 1"),
        (lambda: metrics.fpr95([1], [math.nan]), "NaN"),
    ],
)
def test_bad_input_is_refused(call, message):
    with pytest.raises(ValueError, match=message):
        call()
