"""One p-value for many inputs: a permutation test of their novelty against the held-out rows'."""

from __future__ import annotations

import math

import numpy as np
import torch
from torch import Tensor

from rgpr.decisions.ranks import ROUNDING

_DRAWS = 999


def p_value(held_out: Tensor, new: Tensor) -> float:
    """How often a random split of all the scores gives the new part such high ranks."""
    values, order = torch.cat([held_out, new]).sort()
    steps = values.diff(prepend=values[:1]) > ROUNDING * values.abs().clamp(max=1e300)
    _, tied, sizes = steps.cumsum(0).unique_consecutive(return_inverse=True, return_counts=True)
    # Cubes of the ranks notice a few very strange rows as well as a slight shift of all rows.
    cubes = ((sizes.cumsum(0) - sizes.double() / 2)[tied] / len(values)).pow(3)
    # One part's sum decides the other's, so it is enough to draw the smaller part.
    small, sign = (
        (order >= len(held_out), 1) if len(new) < len(held_out) else (order < len(held_out), -1)
    )
    scores, size = sign * (cubes - cubes.mean()).numpy(), int(small.sum())
    found, random = scores[small.numpy()].sum(), np.random.default_rng(order[:99].tolist())
    drawn = (random.choice(scores, size, replace=False).sum() for _ in range(_DRAWS))
    if as_high := sum(int(total >= found - 1e-9) for total in drawn):
        return (1 + as_high) / (1 + _DRAWS)
    return min(1 / (1 + _DRAWS), math.exp(-2 * found**2 / size))  # Hoeffding's bound
