"""The observation noise of a regression, and the units of its targets."""

from __future__ import annotations

from collections.abc import Iterable

import torch
from torch import Tensor

from rgpr._data.moments import Moments

_SHARES = torch.logspace(-1, 0, 101, dtype=torch.float64)  # of the residuals' size


class Residuals:
    """What one pass over (predicted, true) values shows, for each output.

    Attributes:
        size: The root mean square error; never quite zero.
        units: The targets' standard deviation.
    """

    def __init__(self, pairs: Iterable[tuple[Tensor, Tensor]]) -> None:
        squares, targets = torch.zeros((), dtype=torch.float64), Moments()
        for mean, y in pairs:
            squares = squares + (y - mean.cpu()).square().sum(dim=0)
            targets.add(y)
        least = 1e-6 * targets.mean.hypot(targets.variance.sqrt())
        self.size = (squares / targets.rows).sqrt().maximum(least.where(least > 0, 1e-12))
        self.units = targets.spread


def likeliest(mean: Tensor, variance: Tensor, targets: Tensor) -> Tensor:
    """The noise under which held-out targets are likeliest, given the model's own variance.

    Without such variance that is the root mean square error. It is at least a tenth of that.
    """
    size, squares = Residuals([(mean, targets)]).size, (targets - mean).square()
    totals = (variance + (share * size).square() for share in _SHARES)
    losses = torch.stack([(squares / total + total.log()).mean(dim=0) for total in totals])
    return size * _SHARES[losses.argmin(dim=0)]
