"""Levels that hold for each class with enough held-out rows. docs/decisions.md has the proofs."""

from __future__ import annotations

import math
from functools import cache

import torch
from torch import Tensor

from rgpr._core import wild
from rgpr._core.rare import FEWEST
from rgpr.decisions import ranks

REJECTED = 0.05  # the usual level of a p-value
_TOO_OFTEN = 0.08  # the share of a class that may be rejected at that level


def enough(classes: int, level: float) -> float:
    """The rows that a class needs for a threshold of its own.

    A threshold from few rows is sometimes far too lenient. Each such class then joins many sets,
    so the more classes there are, the more rows each one needs.
    """
    return math.sqrt(classes) / (1 - level) - 1e-6


def thresholds(
    scores: Tensor, classes: Tensor, owners: Tensor, size: int, level: float, *, spare: int = 1
) -> Tensor:
    """For each of `size` classes, the score that its new rows stay within, (size,).

    Args:
        scores: Of the held-out rows' true classes, sorted.
        classes: Those classes.
        owners: The input of each.
        size: The number of classes.
        level: How often they are to stay within it.
        spare: See `ranks.threshold`.
    """
    counts = _inputs_by_class(classes, owners, size)

    def among(members: Tensor) -> Tensor:
        rows = members[classes]
        inputs = len(owners[rows].unique())
        return ranks.threshold(scores[rows], owners[rows], inputs, level, spare)

    @cache
    def pooled(most: int) -> Tensor:
        return among(counts <= most)

    found = scores.new_empty(size)
    for count in counts.unique().tolist():
        alike = (counts == count).nonzero()[:, 0]
        # The new row is counted too, so that the groups treat it just like a held-out row.
        most = _largest_pooled(counts.index_add(0, alike[:1], torch.tensor([1])), level)
        if count < most:
            found[alike] = pooled(most)
        else:
            found[alike] = torch.stack([among(torch.arange(size) == each) for each in alike])
    return found


def common_floor(
    scores: Tensor, classes: Tensor, owners: Tensor, size: int, level: float, inputs: int
) -> Tensor:
    """The least that any class's threshold may be, for the level to hold over all classes too.

    With one score for each input, the classes' promises add up to that by themselves. With several
    they need not, since a class counts for more in an input that has much of it.
    """
    surely_covered = scores <= thresholds(scores, classes, owners, size, level, spare=0)[classes]
    scores, order = scores.masked_fill(surely_covered, -1).sort()
    return ranks.threshold(scores, owners[order], inputs, level)


def _largest_pooled(counts: Tensor, level: float) -> int:
    """The classes with too few rows form one pool. If that is too small too, the next ones join."""
    least, counts = enough(len(counts), level), counts[counts > 0].sort().values
    few = int((counts < least).sum())
    needed = int((counts.cumsum(0) < 1 / (1 - level) - 1e-6).sum()) + 1
    return int(counts[min(max(few, needed), len(counts)) - 1]) if few else 0


def strange_groups(p_values: Tensor, classes: Tensor, owners: Tensor, size: int) -> list[Tensor]:
    """The held-out rows of each class that the common p-value clearly rejects too often.

    The classes with few rows are judged together, as one more group.
    """
    from scipy.special import bdtrc

    own = _inputs_by_class(classes, owners, size) >= enough(size, 1 - 2 * REJECTED)
    groups = classes.where(own[classes], -1)
    names, found = groups.unique(), []
    for rows in (groups == name for name in names):
        counts = owners[rows].bincount()
        rejected = ((p_values[rows] <= REJECTED) / counts[owners[rows]]).sum().item()
        inputs = int(counts.count_nonzero())
        chance = bdtrc(round(rejected) - 1, inputs, REJECTED)
        too_often = rejected > max(_TOO_OFTEN * inputs, 2) and chance < REJECTED / len(names)
        if too_often and inputs >= FEWEST:  # since the group's centre is stored
            found.append(rows)
    return found


def region(logits: Tensor, novelty: Tensor, owners: Tensor) -> dict[str, Tensor]:
    """What `strangeness` needs to know of a group's held-out rows, and its table of p-values."""
    rows, values = len(logits), torch.cat([logits, novelty[:, None]], dim=1)
    values = values.median(dim=0).values + wild.clipped(values)
    centre = values[:, :-1].mean(dim=0)
    # A new row has had no say in the centre, so each of these is measured from the others' centre.
    distances = (values[:, :-1] - centre).norm(dim=1) * rows / (rows - 1)
    both = torch.stack([distances, values[:, -1]], dim=1)
    scale = 1 / both.std(dim=0).maximum(1e-3 * both.abs().amax(dim=0)).clamp(min=1e-30)
    shift = -scale * both.mean(dim=0)
    scores, p_values = ranks.table((both * scale + shift).amax(dim=1), owners)
    p_values[-1] = 0  # a row beyond the whole group gets the common p-value, however small
    units = {"centre": centre, "scale": scale, "shift": shift}
    return units | {"scores": scores, "p_values": p_values}


def strangeness(
    logits: Tensor, novelty: Tensor, centre: Tensor, scale: Tensor, shift: Tensor
) -> Tensor:
    """For one group: the larger of the distance from its logits and the novelty, in its units."""
    distance: Tensor = torch.linalg.vector_norm(logits - centre, dim=-1)
    return torch.addcmul(shift, torch.stack([distance, novelty], dim=-1), scale).amax(dim=-1)


def _inputs_by_class(classes: Tensor, owners: Tensor, size: int) -> Tensor:
    counts: Tensor = ((owners * size + classes).unique() % size).bincount(minlength=size)
    return counts
