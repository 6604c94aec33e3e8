"""Ranks among held-out scores: split conformal prediction.

If a new input and the m held-out ones come from one distribution, its score is equally likely to
take any of the m + 1 ranks. Every level follows from that alone. A tie counts in the new input's
favour, so ties can only make a decision more cautious.

An input may have several scores: one for each position, or for each of its true labels. They are
not independent, so together they get the weight of one. A level then bounds the expected share of
an input's scores that are missed. That is conformal risk control (Angelopoulos et al., 2024).
"""

from __future__ import annotations

import math
import numbers
from collections.abc import Mapping
from typing import Self

import torch
from torch import Tensor
from torch.nn import functional

from rgpr._core.constants import Constants
from rgpr._core.precision import MODE

FEWEST_ROWS = 19  # held out, for a p-value of 0.05 and a level of 95 %
_ROUNDING = 1e-5  # scores this close are tied: one row gets them in different batches
_COMPARED = 1024  # held-out scores, up to which an exported module compares with each


class Conformal(Constants):
    """The number of held-out "inputs", and their sorted "nonconformity" and "novelty" if known.

    For each kind of score, "KIND_tail" has the weight of the scores from each place onwards.
    """

    @classmethod
    def of(cls, scores: Mapping[str, tuple[Tensor, Tensor]], inputs: int) -> Self:
        """From each kind's scores, and the number of the input that each belongs to."""
        found = {"inputs": torch.tensor(float(inputs), dtype=torch.float64)}
        for kind, (values, owners) in scores.items():
            if kind == "novelty" and inputs < FEWEST_ROWS:
                continue
            found[kind], order = values.sort(dim=0)
            weights = 1 / owners.bincount()[owners].double()
            weights = weights[order if order.ndim == 1 else order[:, 0]]
            found[f"{kind}_tail"] = functional.pad(weights.flip(0).cumsum(0).flip(0), (0, 1))
        return cls(found)

    def p_values(self, novelty: Tensor) -> Tensor:
        """The share of the held-out inputs, and the new one itself, that are at least as novel."""
        scores, novelty = self.like("novelty", novelty), novelty * (1 - _ROUNDING * novelty.sign())
        search = _search if MODE.exported else torch.searchsorted
        tail = self.like("novelty_tail", novelty)[search(scores, novelty.contiguous())]
        return (1 + tail) / (1 + self.like("inputs", novelty))

    def threshold(self, level: float) -> Tensor:
        """The nonconformity that a new input's targets stay within, at least this often."""
        share = not isinstance(level, bool) and isinstance(level, numbers.Real)
        if not share or not 0 < float(level) < 1:
            raise ValueError(f"level must be a share between 0 and 1, such as 0.9, not {level!r}.")
        inputs = int(self["inputs"])
        missed = (inputs + 1) * (1 - level) - 1 + 1e-9  # the weight that may lie above it
        if missed < 0:
            raise ValueError(
                f"A level of {level:g} needs at least {math.ceil(level / (1 - level) - 1e-9):,} "
                f"held-out rows, and the model was calibrated on {inputs:,}. Lower the level, or "
                "calibrate on more rows; rgpr.fit takes half of its validation rows for that."
            )
        found = self["nonconformity"][int((self["nonconformity_tail"][1:] > missed).sum())]
        return found + _ROUNDING * found.abs().minimum((1 + found).abs())


def _search(scores: Tensor, values: Tensor) -> Tensor:
    """`torch.searchsorted`, which ONNX lacks."""
    if len(scores) <= _COMPARED:
        return (scores < values[..., None]).sum(dim=-1)
    below = torch.zeros_like(values, dtype=torch.long)
    for bit in reversed(range(len(scores).bit_length())):
        further = (below + 2**bit).clamp(max=len(scores))
        below = further.where(scores[further - 1] < values, below)
    return below
