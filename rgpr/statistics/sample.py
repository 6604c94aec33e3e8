"""A random sample of the training rows, for a statistic that running sums cannot give."""

from __future__ import annotations

import torch
from torch import Tensor


class RowSample:
    """Keeps all rows, or between `size` and twice as many. It is halved whenever it is full."""

    def __init__(self, size: int) -> None:
        self._size, self._rows, self._count = size, list[Tensor](), 0
        self._share = 1.0  # of the rows that are kept
        self._generator: torch.Generator | None = None

    def add(self, rows: Tensor) -> None:
        """Take in one batch."""
        self._rows.append(self._some(rows, self._share))
        self._count += len(self._rows[-1])
        while self._count > 2 * self._size:
            self._rows, self._share = [self._some(torch.cat(self._rows), 0.5)], self._share / 2
            self._count = len(self._rows[0])

    def take(self) -> Tensor:
        """The sample, in float64 on the CPU. It is then forgotten."""
        rows, self._rows, self._generator = torch.cat(self._rows), [], None
        return rows.cpu().double()

    def _some(self, rows: Tensor, share: float) -> Tensor:
        if share == 1:
            return rows
        self._generator = self._generator or torch.Generator().manual_seed(0)
        return rows[(torch.rand(len(rows), generator=self._generator) < share).nonzero()[:, 0]]
