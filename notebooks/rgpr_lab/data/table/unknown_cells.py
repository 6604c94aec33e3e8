"""Wider intervals for new rows with an empty cell, or with a category that training hardly saw.

The network gets a stand-in for such a cell, and cannot know that it is one. So we put the same
stand-in into held-out rows, whose targets we know, and measure how far off it then is.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import torch
from scipy import stats
from torch import Tensor

import rgpr
from rgpr_lab.data.datasets import Splits
from rgpr_lab.data.table.dataset import NewRows

LEVEL = 0.95
_FEWEST, _MOST = 19, 1000  # held-out rows: as many as that level needs, and as many as are tried


class _Correction(NamedTuple):
    shift: Tensor  # of the prediction
    half: float  # of the interval's width
    widest: Tensor  # of the model's own intervals for the held-out rows, again by half


def intervals(model: rgpr.RGPR, rows: NewRows, data: Splits) -> tuple[Tensor, Tensor]:
    """Each row's prediction, and half the width of its interval, both (n,)."""
    mean, half = _predicted(model, rows.inputs)
    x, y = (torch.cat(parts)[:_MOST] for parts in zip(data.test, data.validation, strict=True))
    # Rows with the same stand-ins in the same columns are treated together.
    doubtful = rows.unknown.any(dim=1).nonzero()[:, 0]
    if not len(doubtful):
        return mean, half
    stand_ins = rows.inputs[doubtful].where(rows.unknown[doubtful], torch.inf)
    kinds, members = stand_ins.unique(dim=0, return_inverse=True)
    for number, stand_in in enumerate(kinds):
        own = doubtful[members == number]
        correction = _correction(model, x, y, stand_in, rows.categories)
        mean[own] += correction.shift
        # A row that is stranger than all of those, by its other cells, gets more still.
        half[own] = correction.half * (half[own] / correction.widest).clamp(min=1)
    return mean, half


def _correction(
    model: rgpr.RGPR, x: Tensor, y: Tensor, stand_in: Tensor, categories: list[slice]
) -> _Correction:
    """`stand_in` is a row of inputs that is infinite wherever the cell is known."""
    unknown = stand_in.isfinite()
    changed = stand_in.where(unknown, x)
    alike = (changed == x).all(dim=1)
    if alike.sum() >= _FEWEST:  # rows that really lack these cells show best what that means
        x, changed, y = x[alike], changed[alike], y[alike]
    mean, half = _predicted(model, changed)
    shift = (y - mean).mean()
    errors = y - mean - shift
    rank = min(math.ceil((len(y) + 1) * LEVEL), len(y))
    usual = errors.abs().kthvalue(rank).values.item()
    effects = [_new_effect(x[:, span], errors) for span in categories if unknown[span].any()]
    beyond = min(math.hypot(*effects), float(y.max() - y.min()))
    return _Correction(shift, math.hypot(usual, beyond), half.max())


def _new_effect(dummies: Tensor, errors: Tensor) -> float:
    """How far one more category may lie from those of a column, given how those differ."""
    effects = [errors[rows].mean() for rows in dummies.T.bool() if rows.any()]
    if len(effects) < 2:
        return 0.0
    spread = torch.stack(effects).std().item() * math.sqrt(1 + 1 / len(effects))
    return spread * float(stats.t.ppf((1 + LEVEL) / 2, len(effects) - 1))


def _predicted(model: rgpr.RGPR, x: Tensor) -> tuple[Tensor, Tensor]:
    prediction = model.predict(x)
    _, upper = prediction.interval(LEVEL)
    return prediction.mean[:, 0], (upper - prediction.mean)[:, 0]
