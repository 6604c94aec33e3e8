"""One p-value for many inputs: a permutation test of their novelty against the held-out rows'."""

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
    ranks = (sizes.cumsum(0) - sizes.double() / 2)[tied] / len(values)
    # Cubes of the ranks notice a few very strange rows as well as a slight shift of all rows.
    scores = (ranks**3 - (ranks**3).mean()).numpy()
    part = (order >= len(held_out)).numpy()
    if len(new) >= len(held_out):  # One part's sum decides the other's, so the smaller is drawn.
        scores, part = -scores, ~part
    found, size = scores[part].sum(), int(part.sum())
    random = np.random.default_rng(order[:99].tolist())
    drawn = (random.choice(scores, size, replace=False).sum() for _ in range(_DRAWS))
    as_high = sum(int(total >= found - 1e-9) for total in drawn)
    if as_high:
        return (1 + as_high) / (1 + _DRAWS)
    return min(1 / (1 + _DRAWS), math.exp(-2 * found**2 / size))  # This is Hoeffding's bound.
