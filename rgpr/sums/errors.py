"""The size of a regression's errors, and the units of its targets."""

from typing import Self

import numpy as np
import torch
from torch import Tensor

from rgpr.precision import EXACT
from rgpr.sums import wild
from rgpr.sums.moments import Moments


class ErrorSums:
    """A wild error, as from a mistyped target, counts as much as the largest ordinary one."""

    def __init__(self) -> None:
        self._errors, self._targets = Moments(), Moments()
        # Predictions and errors that may be wild, (2, n, outputs).
        self._waiting: list[Tensor] = []

    def add(self, mean: Tensor, targets: Tensor) -> Self:
        """Take in one batch."""
        mean = EXACT(mean)
        both = torch.cat([*self._waiting, torch.stack([mean, targets - mean])], dim=1)
        last = min(wild.MOST, both.shape[1] - 1)
        order = torch.from_numpy(np.argpartition(-both[1].abs().numpy(), last, axis=0))
        largest, rest = both.gather(1, order.expand_as(both)).tensor_split([last + 1], dim=1)
        self._waiting = [largest]
        if rest.numel():
            self._count(*rest)
        return self

    def sizes(self) -> tuple[Tensor, Tensor]:
        """At the end: the root mean square error, and the targets' spread."""
        mean, errors = self._waiting.pop()
        limit = wild.ceiling(errors.abs(), rows=self._errors.rows + len(errors))
        self._count(mean, errors.clamp(-limit, limit))
        errors, targets = (m.mean.hypot(m.variance.sqrt()) for m in (self._errors, self._targets))
        return error_size(errors, targets), self._targets.spread

    def _count(self, mean: Tensor, errors: Tensor) -> None:
        self._errors.add(errors)
        self._targets.add(mean + errors)


def error_size(errors: Tensor, targets: Tensor) -> Tensor:
    """From the root mean squares of both. It is never quite zero."""
    return errors.maximum((1e-6 * targets).where(targets > 0, 1e-12))
