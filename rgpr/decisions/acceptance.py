"""The most rows that can be answered within an error budget, by Learn then Test.

Thresholds on the confidence are tested in a fixed order, from strict to lenient, each by a binomial
test (Angelopoulos et al., 2021). docs/extension.md has the proof.
"""

import math
from functools import cached_property
from typing import Self

import torch
from torch import Tensor

from rgpr.checks import share
from rgpr.decisions import ranks
from rgpr.records import Record

_STEPS = 16  # There are so many thresholds for each doubling of the odds against the label.
# The tests begin afresh at these odds, as powers of 2 times the budget's own odds. A calibrated
# model passes at 0. The others are for models that are too sure, or too unsure.
_STARTS = (-7, -3, 0, 2, 24)
_NEAR_CHANCE = 0.1  # Far-away inputs stay below this share of the way from 1/C to 1.


class Acceptance(Record):
    """Independent held-out rows, but for the strangest few, which limit the novelty instead."""

    confidence: Tensor  # It is sorted.
    wrong: Tensor
    strangest: float

    @classmethod
    def of(cls, confidence: Tensor, wrong: Tensor, strangest: float) -> Self:
        order = ranks.by_score(confidence, wrong)
        return cls(confidence[order], wrong[order], strangest)

    @cached_property
    def _known(self) -> dict[tuple[float, float], float]:
        return {}

    def accepted(
        self, confidence: Tensor, novelty: Tensor, chance: float, max_error: float, risk: float
    ) -> Tensor:
        """Which new rows to answer. `chance` is the confidence of a mere guess."""
        max_error = share("max_error", max_error, 0.05)
        needed = math.ceil(math.log(risk / len(_STARTS)) / math.log1p(-max_error)) + 1
        rows = len(self.wrong) + 1
        if rows < needed:
            raise ranks.too_few(f"A max_error of {max_error:g}", needed, rows, "Allow more errors")
        if (max_error, risk) not in self._known:
            self._known[max_error, risk] = self._least_confidence(chance, max_error, risk)
        limit = self.strangest + ranks.ROUNDING * abs(self.strangest)
        return (confidence >= self._known[max_error, risk]) & (novelty <= limit)

    def _least_confidence(self, chance: float, max_error: float, risk: float) -> float:
        """It is infinite if the budget cannot be met."""
        from scipy.special import bdtr

        powers = torch.arange(_STEPS * _STARTS[0], _STEPS * _STARTS[-1] + 1).double() / _STEPS
        grid = 1 / (1 + powers.exp2() * max_error / (1 - max_error))
        grid = grid.clamp(min=chance + _NEAR_CHANCE * (1 - chance))
        answered, mistakes = (
            (len(rows) - torch.searchsorted(rows, grid)).numpy()
            for rows in (self.confidence, self.confidence[self.wrong])
        )
        p_values = bdtr(mistakes, answered, max_error)
        least, allowed = math.inf, 0.0
        for power, threshold, p_value in zip(powers.tolist(), grid.tolist(), p_values, strict=True):
            if power in _STARTS:
                allowed += risk / len(_STARTS)
            if allowed and p_value <= allowed:
                least = threshold
            else:
                allowed = 0.0
        return least
