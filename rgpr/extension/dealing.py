"""Splitting rows at random, so that rows which are alike fall on one side.

Frames of a video, or the rows of one patient, usually stand together. If they landed on both sides
of a split, held-out rows would look more familiar than new ones, and too many of those would be
rejected. So whole runs of consecutive rows are dealt out, and the copies of a row go with it.
"""

import math

import torch
from torch import Tensor

_BLOCKS = 16  # Each block of consecutive rows gives a run to every side.
# A row that has more copies than either of these is a common value, which new data will have too.
_MOST_COPIES, _LARGEST_SHARE = 20, 1 / 24
_STRETCHES = 4  # With up to so many stretches of each class, the rows count as sorted by class.


def ranks(keys: Tensor, labels: Tensor | None, generator: torch.Generator) -> Tensor:
    """Number the distinct rows from 0, so that any range of the numbers is a fair side of a split.

    Each block has a random centre, and its rows are numbered outwards from there. So the side with
    the middle numbers keeps the first and the last side apart.

    Args:
        keys: An integer for each row, which its copies share.
        labels: The class of each row, if there are classes.
        generator: Draws the centres.

    Returns:
        Each row's number, (n,). Its copies have the same.
    """
    distinct, originals = _originals(keys).unique(return_inverse=True)
    groups = torch.zeros_like(distinct) if labels is None else _groups(labels[distinct])
    distances = torch.empty(len(distinct), dtype=torch.float64)
    for rows in groups.argsort(stable=True).split(groups.bincount().tolist()):
        for block in rows.tensor_split(math.ceil(_BLOCKS * len(rows) / len(distinct))):
            centre = torch.rand((), dtype=torch.float64, generator=generator)
            places = torch.arange(len(block)).double() / len(block) + centre
            distances[block] = (places % 1 - 0.5).abs()
        # They are spread evenly, so that every side gets its exact share of the group.
        offset = torch.rand((), dtype=torch.float64, generator=generator)
        distances[rows] = (distances[rows].argsort().argsort() + offset) / len(rows)
    return distances.argsort().argsort()[originals]


def _originals(keys: Tensor) -> Tensor:
    """For each row, the number of the first row that it must stay with."""
    numbers = torch.arange(len(keys))
    _, kinds, copies = keys.unique(return_inverse=True, return_counts=True)
    first = torch.full_like(copies, len(keys)).scatter_reduce(0, kinds, numbers, "amin")
    common = copies > min(_MOST_COPIES, _LARGEST_SHARE * len(keys))
    return numbers.where(common[kinds], first[kinds])


def _groups(labels: Tensor) -> Tensor:
    """Rows that are sorted by class are dealt out class by class, or a side would lack some."""
    classes, groups = labels.unique(return_inverse=True)
    stretches = len(labels.unique_consecutive())
    is_sorted = stretches <= min(_STRETCHES * len(classes), len(labels) / 2)
    return groups if is_sorted else torch.zeros_like(groups)
