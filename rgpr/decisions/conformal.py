"""Ranks among held-out scores: split conformal prediction.

If a new row and the m held-out rows come from one distribution, its score is equally likely to take
any of the m + 1 ranks. Every level follows from that alone. A tie counts in the row's favour, so
ties can only make a decision more cautious.
"""

from __future__ import annotations

import math
import numbers
from typing import Self

import torch
from torch import Tensor

from rgpr._core.constants import Constants
from rgpr._core.precision import MODE

FEWEST_ROWS = 19  # held out, for a p-value of 0.05 and a level of 95 %
_ROUNDING = 1e-5  # scores this close are tied: one row gets them in different batches


class Conformal(Constants):
    """The held-out rows' sorted "nonconformity" and, if it can decide anything, their "novelty"."""

    @classmethod
    def of(cls, nonconformity: Tensor, novelty: Tensor | None) -> Self:
        """From each row's scores."""
        scores = {"nonconformity": nonconformity}
        if novelty is not None and len(novelty) >= FEWEST_ROWS:
            scores["novelty"] = novelty
        return cls({name: each.sort(dim=0).values for name, each in scores.items()})

    def p_values(self, novelty: Tensor) -> Tensor:
        """The share of the held-out rows, and the row itself, that are at least as novel."""
        scores = self.like("novelty", novelty)
        novelty = novelty * (1 - _ROUNDING * novelty.sign())
        if MODE.exported:  # ONNX cannot search
            below = (scores < novelty[:, None]).sum(dim=1)
        else:
            below = torch.searchsorted(scores, novelty.contiguous())
        return (len(scores) + 1 - below).to(novelty.dtype) / (len(scores) + 1)

    def threshold(self, level: float) -> Tensor:
        """The nonconformity that a new row's target stays within, at least this often."""
        share = not isinstance(level, bool) and isinstance(level, numbers.Real)
        if not share or not 0 < float(level) < 1:
            raise ValueError(f"level must be a share between 0 and 1, such as 0.9, not {level!r}.")
        scores = self["nonconformity"]
        rank = max(1, math.ceil((len(scores) + 1) * level - 1e-9))
        if rank > len(scores):
            raise ValueError(
                f"A level of {level:g} needs at least {math.ceil(level / (1 - level) - 1e-9):,} "
                f"held-out rows, and the model was calibrated on {len(scores):,}. Lower the level, "
                "or calibrate on more rows; rgpr.fit takes half of its validation rows for that."
            )
        found = scores[rank - 1]
        return found + _ROUNDING * found.abs().minimum((1 + found).abs())
