"""The most rows that can be answered within an error budget, by Learn then Test.

Thresholds on the confidence are tested in a fixed order, from strict to lenient, each by a binomial
test (Angelopoulos et al., 2021). docs/decisions.md has the proof.
"""

from __future__ import annotations

import math

import torch
from torch import Tensor

_STEPS = 16  # thresholds for each doubling of the odds against the label
# The tests begin afresh at these odds, as powers of 2 times the budget's own odds. A calibrated
# model passes at 0. The others are for models that are too sure, or too unsure.
_STARTS = (-7, -3, 0, 2, 24)
_NEAR_CHANCE = 0.1  # of the way from 1/C to 1. Far-away inputs stay below that confidence.


def least_confidence(
    confidence: Tensor, wrong: Tensor, classes: int, max_error: float, probability: float
) -> float:
    """From which confidence on rows may be answered; infinite if the budget cannot be met.

    Args:
        confidence: Of independent held-out rows.
        wrong: Whether each one's label was wrong.
        classes: Their number.
        max_error: The share of the answered rows that may be wrong.
        probability: With which that holds.
    """
    from scipy.special import bdtr

    powers = torch.arange(_STEPS * _STARTS[0], _STEPS * _STARTS[-1] + 1).double() / _STEPS
    grid = 1 / (1 + powers.exp2() * max_error / (1 - max_error))
    grid = grid.clamp(min=1 / classes + _NEAR_CHANCE * (1 - 1 / classes))
    answered, mistakes = (
        (len(rows) - torch.searchsorted(rows.sort().values, grid)).numpy()
        for rows in (confidence, confidence[wrong])
    )
    least, risk = math.inf, 0.0
    chances = bdtr(mistakes, answered, max_error)
    for power, threshold, chance in zip(powers.tolist(), grid.tolist(), chances, strict=True):
        risk += (1 - probability) / len(_STARTS) * (power in _STARTS)
        least, risk = (threshold, risk) if risk and chance <= risk else (least, 0.0)
    return least


def needed_rows(max_error: float, probability: float) -> int:
    """So many rows without a mistake pass one test."""
    return math.ceil(math.log((1 - probability) / len(_STARTS)) / math.log1p(-max_error))
