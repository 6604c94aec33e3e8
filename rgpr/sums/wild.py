"""Telling the few wild values, such as typing errors and codes for "missing", from a long tail.

A long tail thins out gradually. A wild value stands beyond a gap: it is several times as large as
every ordinary value. If many values lie beyond a gap, they are a part of the data, and not wild.
"""

import torch
from torch import Tensor

MOST = 256  # There are never more wild rows, however large the data.
_GAP = 5.0


def few(rows: int) -> int:
    """How many of so many rows can be wild: two and one in a hundred, and none of a handful."""
    return min(rows // 10, 2 + rows // 100, MOST)


def ceiling(sizes: Tensor, rows: int | None = None) -> Tensor:
    """The largest ordinary size in each column, (columns,).

    Args:
        sizes: Distances or absolute errors, (n, columns).
        rows: The number of rows in all, if `sizes` holds only the largest of them.
    """
    candidates = min(few(rows or len(sizes)) + 1, len(sizes))
    largest = sizes.topk(candidates, dim=0).values
    above = torch.cat([torch.full_like(largest[:1], torch.inf), largest[:-1]])
    below_a_gap = (above > _GAP * largest) & (largest > 0)
    return largest.where(below_a_gap, largest[0]).amin(dim=0)


def clipped(values: Tensor) -> Tensor:
    """Each column of (n, columns) less its median, with wild values pulled in to the others."""
    deviations = values - values.median(dim=0).values
    limit = ceiling(deviations.abs())
    return deviations.clamp(-limit, limit)
