"""The scores that most tables give for a classifier."""

from __future__ import annotations

from torch import Tensor

from rgpr import metrics


def classifier_scores(probs: Tensor, labels: Tensor) -> dict[str, float]:
    """Of class probabilities on labelled data."""
    return {
        "accuracy": metrics.accuracy(probs, labels),
        "NLL": metrics.nll(probs, labels),
        "ECE": metrics.ece(probs, labels),
        "Brier": metrics.brier(probs, labels),
    }
