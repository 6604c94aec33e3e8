"""The observation noise of a regression, and the units of its targets."""

from __future__ import annotations

from collections.abc import Iterable

import torch
from torch import Tensor

from rgpr._core import wild
from rgpr._core.moments import Moments

_SHARES = torch.logspace(-1, 0, 101, dtype=torch.float64)  # of the residuals' size


class Residuals:
    """The errors of a regression's predictions, for each output, from one batch after another.

    A wild error, as from a mistyped target, counts as much as the largest ordinary one.

    Attributes:
        size: Once finalized, the root mean square error; never quite zero.
        units: The targets' standard deviation.
    """

    def __init__(self) -> None:
        self._errors, self._targets, self._rows = Moments(), Moments(), 0
        # The predictions and the errors, (2, n, outputs), that may turn out to be wild.
        self._largest: list[Tensor] = []

    @classmethod
    def of(cls, pairs: Iterable[tuple[Tensor, Tensor]]) -> Residuals:
        """From all batches of predicted and true values."""
        residuals = cls()
        for mean, y in pairs:
            residuals.add(mean, y)
        return residuals.finalized()

    def add(self, mean: Tensor, y: Tensor) -> None:
        """Take in one batch."""
        both = torch.cat(
            [*self._largest, torch.stack([mean.cpu().double(), y - mean.cpu()])], dim=1
        )
        order = both[1].abs().argsort(dim=0, descending=True)
        largest, rest = both.gather(1, order.expand_as(both)).tensor_split([wild.MOST + 1], 1)
        self._largest, self._rows = [largest], self._rows + len(y)
        self._count(*rest)

    def finalized(self) -> Residuals:
        """Count the largest errors too, with the wild ones pulled in."""
        ((mean, error),), errors, targets = self._largest, self._errors, self._targets
        limit = wild.ceiling(error.abs(), rows=self._rows)
        self._count(mean, error.clamp(-limit, limit))
        least = 1e-6 * targets.mean.hypot(targets.variance.sqrt())
        size = errors.mean.hypot(errors.variance.sqrt())
        self.size, self.units = size.maximum(least.where(least > 0, 1e-12)), targets.spread
        return self

    def _count(self, mean: Tensor, error: Tensor) -> None:
        if len(mean):
            self._errors.add(error)
            self._targets.add(mean + error)


def likeliest(mean: Tensor, variance: Tensor, targets: Tensor) -> Tensor:
    """The noise under which held-out targets are likeliest, given the model's own variance.

    Without such variance that is the root mean square error. It is at least a tenth of that.
    """
    size, squares = Residuals.of([(mean, targets)]).size, (targets - mean).square()
    totals = (variance + (share * size).square() for share in _SHARES)
    losses = torch.stack([(squares / total + total.log()).mean(dim=0) for total in totals])
    return size * _SHARES[losses.argmin(dim=0)]
