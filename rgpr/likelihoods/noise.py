"""The observation noise of a regression, and the units of its targets."""

from __future__ import annotations

from collections.abc import Iterable

import torch
from torch import Tensor

from rgpr._core import wild
from rgpr._core.moments import Moments

_SHARES = torch.logspace(-1, 0, 101, dtype=torch.float64)  # of the residuals' size


class Residuals:
    """What one pass over (predicted, true) values shows, for each output.

    A wild error, as from a mistyped target, counts as much as the largest ordinary one.

    Attributes:
        size: The root mean square error; never quite zero.
        units: The targets' standard deviation.
    """

    def __init__(self, pairs: Iterable[tuple[Tensor, Tensor]]) -> None:
        errors, targets, rows = Moments(), Moments(), 0

        def add(both: Tensor) -> None:
            if both.shape[1]:
                errors.add(both[1])
                targets.add(both.sum(dim=0))

        largest = None  # the predictions and the errors, (2, n, outputs), that may turn out wild
        for mean, y in pairs:
            both, rows = torch.stack([mean.cpu().double(), y - mean.cpu()]), rows + len(y)
            both = both if largest is None else torch.cat([largest, both], dim=1)
            order = both[1].abs().argsort(dim=0, descending=True)
            largest, rest = both.gather(1, order.expand_as(both)).tensor_split([wild.MOST + 1], 1)
            add(rest)
        assert largest is not None
        limit = wild.ceiling(largest[1].abs(), rows=rows)
        add(torch.stack([largest[0], largest[1].clamp(-limit, limit)]))
        least = 1e-6 * targets.mean.hypot(targets.variance.sqrt())
        size = errors.mean.hypot(errors.variance.sqrt())
        self.size, self.units = size.maximum(least.where(least > 0, 1e-12)), targets.spread


def likeliest(mean: Tensor, variance: Tensor, targets: Tensor) -> Tensor:
    """The noise under which held-out targets are likeliest, given the model's own variance.

    Without such variance that is the root mean square error. It is at least a tenth of that.
    """
    size, squares = Residuals([(mean, targets)]).size, (targets - mean).square()
    totals = (variance + (share * size).square() for share in _SHARES)
    losses = torch.stack([(squares / total + total.log()).mean(dim=0) for total in totals])
    return size * _SHARES[losses.argmin(dim=0)]
