"""A random sample of the training rows, for a statistic that running sums cannot give."""

import torch
from torch import Tensor

from rgpr.precision import EXACT


class RowSample:
    """Keeps all rows, or between `size` and twice as many. It is halved whenever it is full."""

    def __init__(self, size: int) -> None:
        self._size = size
        self._blocks: list[Tensor] = []
        self._share = 1.0  # This share of the rows is kept.
        self._generator = torch.Generator().manual_seed(0)

    def add(self, rows: Tensor) -> None:
        """Take in one block."""
        self._blocks.append(rows if self._share == 1 else self._some(rows, self._share))
        while sum(map(len, self._blocks)) > 2 * self._size:
            self._blocks = [self._some(torch.cat(self._blocks), 0.5)]
            self._share /= 2

    def blocks(self) -> list[Tensor]:
        """The sample as one block in float64 on the CPU, or no block if there were no rows."""
        return [EXACT(torch.cat(self._blocks))] if self._blocks else []

    def _some(self, rows: Tensor, share: float) -> Tensor:
        kept = torch.rand(len(rows), generator=self._generator) < share
        return rows[kept.nonzero()[:, 0]]
