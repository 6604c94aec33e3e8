"""Accuracy, calibration and outlier detection. Every score is a float, and a fraction, not a %.

`probs` is always (n, classes) with rows that sum to one; logits are refused, never converted.
"""

from typing import NamedTuple, TypeAlias

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from rgpr.checks import count, name_rows
from rgpr.likelihoods.classes import class_labels

__all__ = [
    "ReliabilityBins",
    "accuracy",
    "auroc",
    "brier",
    "ece",
    "fpr95",
    "mmc",
    "nll",
    "reliability_bins",
]

Values: TypeAlias = Tensor | ArrayLike


class ReliabilityBins(NamedTuple):
    """Per confidence bin: its size, mean confidence and accuracy (NaN where it is empty).

    Examples:
        >>> bins = rgpr.metrics.reliability_bins(model.predict(x).probs, y)
        >>> len(bins.edges), len(bins.accuracy)
        (16, 15)
    """

    edges: Tensor  # (bins + 1,)
    counts: Tensor
    confidence: Tensor
    accuracy: Tensor


def accuracy(probs: Values, labels: Values) -> float:
    """The share of rows whose most probable class is the label.

    Args:
        probs: Class probabilities, (n, classes).
        labels: The true classes, (n,).

    Raises:
        ValueError: If `probs` are not probabilities, or the labels do not go with them.

    Examples:
        >>> probs, labels = torch.tensor([[0.9, 0.1], [0.6, 0.4]]), torch.tensor([0, 1])
        >>> round(rgpr.metrics.accuracy(probs, labels), 2)
        0.5
    """
    p, y = _checked(probs, labels)
    return (p.argmax(dim=1) == y).double().mean().item()


def nll(probs: Values, labels: Values) -> float:
    """The mean of −log p(label), in nats; infinite if a label has probability zero.

    Args:
        probs: Class probabilities, (n, classes).
        labels: The true classes, (n,).

    Raises:
        ValueError: If `probs` are not probabilities, or the labels do not go with them.

    Examples:
        >>> probs, labels = torch.tensor([[0.9, 0.1], [0.6, 0.4]]), torch.tensor([0, 1])
        >>> round(rgpr.metrics.nll(probs, labels), 2)
        0.51
    """
    p, y = _checked(probs, labels)
    return -p.gather(1, y[:, None]).log().mean().item()


def brier(probs: Values, labels: Values) -> float:
    """The squared distance to the one-hot label, summed over classes and averaged over rows.

    Args:
        probs: Class probabilities, (n, classes).
        labels: The true classes, (n,).

    Raises:
        ValueError: If `probs` are not probabilities, or the labels do not go with them.

    Examples:
        >>> probs, labels = torch.tensor([[0.9, 0.1], [0.6, 0.4]]), torch.tensor([0, 1])
        >>> round(rgpr.metrics.brier(probs, labels), 2)
        0.37
    """
    p, y = _checked(probs, labels)
    return (p - torch.zeros_like(p).scatter(1, y[:, None], 1.0)).square().sum(dim=1).mean().item()


def reliability_bins(probs: Values, labels: Values, bins: int = 15) -> ReliabilityBins:
    """Sort rows by confidence into the equal bins (0, 1/bins], …, (1 − 1/bins, 1].

    Args:
        probs: Class probabilities, (n, classes).
        labels: The true classes, (n,).
        bins: The number of equally wide bins of confidence.

    Raises:
        ValueError: If `probs` are not probabilities, or the labels do not go with them.

    Examples:
        >>> probs, labels = torch.tensor([[0.9, 0.1], [0.6, 0.4]]), torch.tensor([0, 1])
        >>> rgpr.metrics.reliability_bins(probs, labels, bins=4).accuracy.tolist()
        [nan, nan, 0.0, 1.0]
    """
    p, y = _checked(probs, labels)
    confidence, predicted = p.max(dim=1)
    edges = torch.arange(count("bins", bins) + 1, dtype=torch.float64, device=p.device) / bins
    index = torch.bucketize(confidence, edges[1:-1])
    counts = index.bincount(minlength=bins)
    sums = [index.bincount(values, bins) for values in (confidence, (predicted == y).double())]
    return ReliabilityBins(edges, counts, sums[0] / counts, sums[1] / counts)


def ece(probs: Values, labels: Values, bins: int = 15) -> float:
    """Expected calibration error: the mean gap between a bin's accuracy and its confidence.

    Args:
        probs: Class probabilities, (n, classes).
        labels: The true classes, (n,).
        bins: The number of equally wide bins of confidence.

    Raises:
        ValueError: If `probs` are not probabilities, or the labels do not go with them.

    Examples:
        >>> probs, labels = torch.tensor([[0.9, 0.1], [0.6, 0.4]]), torch.tensor([0, 1])
        >>> round(rgpr.metrics.ece(probs, labels), 2)
        0.35
    """
    table = reliability_bins(probs, labels, bins)
    gaps = (table.accuracy - table.confidence).abs()
    return ((table.counts * gaps).nansum() / table.counts.sum()).item()


def mmc(probs: Values) -> float:
    """Mean maximum confidence.

    Args:
        probs: Class probabilities, (n, classes).

    Examples:
        >>> round(rgpr.metrics.mmc(torch.tensor([[0.9, 0.1], [0.6, 0.4]])), 2)
        0.75
    """
    return _probabilities(probs).amax(dim=1).mean().item()


def auroc(inlier_scores: Values, outlier_scores: Values) -> float:
    """The chance that an inlier scores above an outlier; a tie counts half.

    Args:
        inlier_scores: One for each familiar input. A higher score means more familiar.
        outlier_scores: One for each outlier.

    Examples:
        >>> rgpr.metrics.auroc(torch.tensor([2.0, 4.0]), torch.tensor([1.0, 3.0]))
        0.75
    """
    inliers, outliers = _scores(inlier_scores), _scores(outlier_scores).sort().values
    below, not_above = (torch.searchsorted(outliers, inliers, right=r) for r in (False, True))
    return (below + not_above).sum().item() / (2 * len(inliers) * len(outliers))


def fpr95(inlier_scores: Values, outlier_scores: Values) -> float:
    """The share of outliers accepted by the highest threshold that accepts 95 % of inliers.

    Args:
        inlier_scores: One for each familiar input. A higher score means more familiar.
        outlier_scores: One for each outlier.

    Examples:
        >>> rgpr.metrics.fpr95(torch.tensor([2.0, 4.0]), torch.tensor([1.0, 3.0]))
        0.5
    """
    inliers = _scores(inlier_scores).sort().values
    threshold = inliers[len(inliers) // 20]
    return (_scores(outlier_scores) >= threshold).double().mean().item()


def _doubles(values: Values) -> Tensor:
    if isinstance(values, Tensor):
        return values.detach().cpu().double()
    return torch.from_numpy(np.array(values, dtype=np.float64, order="C"))


def _probabilities(probs: Values) -> Tensor:
    p = _doubles(probs)
    if p.ndim != 2 or len(p) == 0 or p.shape[1] < 2:
        raise ValueError(
            f"probs must have shape (rows, classes), with at least one row and two classes, not "
            f"{tuple(p.shape)}. For two classes pass the columns 1 − p and p."
        )
    # The tolerance admits a softmax taken in bfloat16.
    valid = ((p >= 0) & (p <= 1 + 1e-9)).all(dim=1) & ((p.sum(dim=1) - 1).abs() < 1e-2)
    if not valid.all():
        raise ValueError(
            f"probs must be probabilities, between 0 and 1 and summing to 1, unlike "
            f"{name_rows(~valid)}. If these are logits, apply softmax first."
        )
    return p


def _checked(probs: Values, labels: Values) -> tuple[Tensor, Tensor]:
    p = _probabilities(probs)
    y = class_labels(_doubles(labels), p.shape[1])
    if len(y) != len(p):
        raise ValueError(f"There are {len(p)} rows of probs but {len(y)} labels: they must agree.")
    return p, y


def _scores(scores: Values) -> Tensor:
    values = _doubles(scores)
    if values.ndim != 1 or len(values) == 0:
        raise ValueError(
            f"Scores must be one number per example, (n,) with n ≥ 1, not {tuple(values.shape)}: "
            "pass, for instance, prediction.confidence."
        )
    if values.isnan().any():
        raise ValueError(f"The scores are NaN in {name_rows(values.isnan())}: remove those.")
    return values.contiguous()
