"""Inducing points that lie among the training rows, but give none of them away."""

from __future__ import annotations

import torch
from torch import Tensor

from rgpr._core.rare import FEWEST
from rgpr._passes.data.seen import first_copies

_MOST = 8  # distinct rows behind each point


def groups(points: Tensor, number: int) -> Tensor:
    """Up to `number` groups of neighbours, whose means can serve as inducing points.

    No row is in two groups, so the means cannot be solved for the rows. Nor are so few left
    over that the mean of all rows would give those away.

    Args:
        points: In random order, (n, d).
        number: How many groups are wanted. Few points give fewer.

    Returns:
        Row numbers, (groups, rows in each).
    """
    free = first_copies(points)
    if len(free) < FEWEST:
        raise ValueError(
            f"An inducing point is the mean of at least {FEWEST} distinct rows, and these data "
            f"have {len(free)}: pass more."
        )
    size = min(max((len(free) - FEWEST) // number, FEWEST), _MOST)
    if len(free) < size + FEWEST:
        return free[None]
    distances, taken = (
        torch.cdist(points[free], points[free]),
        torch.zeros(len(free), dtype=torch.bool),
    )
    found = []
    for _ in range(min(number, (len(free) - FEWEST) // size)):
        first = taken.byte().argmin()
        nearest = distances[first].masked_fill(taken, torch.inf).topk(size, largest=False).indices
        taken[nearest] = True
        found.append(free[nearest])
    return torch.stack(found)
