"""The mean, the spread and the unit of each column."""

from typing import Self

import torch
from torch import Tensor

from rgpr.precision import double

WIDE = 64  # From so many columns on, a matrix may hold pixels or features rather than a table.
_ALIKE = 16  # So many columns of about the same range are taken to share a unit.


class Moments:
    """Running sums over the rows of matrices (n, columns). Results are on the CPU."""

    rows = 0

    def add(self, values: Tensor) -> Self:
        """Take in one batch."""
        values = double(values)
        if not self.rows:  # The sums are taken about one row, so a large offset costs no digits.
            self.origin = values[0].clone()
            self._sums = torch.zeros_like(self.origin)
            self._squares = torch.zeros_like(self.origin)
        values = values - self.origin
        self._sums += values.sum(dim=0)
        self._squares += values.square_().sum(dim=0)
        self.rows += len(values)
        return self

    @property
    def mean(self) -> Tensor:
        return (self.origin + self._sums / self.rows).cpu()

    @property
    def variance(self) -> Tensor:
        variance = self._squares / self.rows - (self._sums / self.rows).square()
        return variance.clamp(min=0).cpu()

    @property
    def spread(self) -> Tensor:
        """Each column's standard deviation. Where that is zero it is its size, or else 1."""
        deviation, size = self.variance.sqrt(), self.mean.abs()
        return deviation.where(deviation > 1e-30, size.where(size > 1e-30, 1.0))


class ColumnUnits(Moments):
    """The same for a user's own columns, each of which may have a unit of its own."""

    _ends: Tensor  # Each column's least value, and minus its largest: (2, columns).
    _at_ends: Tensor  # How many rows have those values.

    def add(self, values: Tensor) -> Self:
        least, largest = values.amin(dim=0), values.amax(dim=0)
        ends = double(torch.stack([least, -largest]))
        counts = [(values == end).sum(dim=0, dtype=torch.int32) for end in (least, largest)]
        at_ends = torch.stack(counts).to(ends.device)
        if self.rows:
            outer = ends.minimum(self._ends)
            at_ends = at_ends * (ends == outer) + self._at_ends * (self._ends == outer)
            ends = outer
        self._ends, self._at_ends = ends, at_ends
        return super().add(values)

    @property
    def units(self) -> Tensor:
        """What to divide each column by, so that its own unit no longer matters.

        Many columns with about the same range share a unit, as pixels and ReLU features do. One of
        them that is mostly blank is then a dead unit, not a small quantity, and is not blown up.
        """
        spread, ranges = self.spread, -self._ends.sum(dim=0).cpu()
        varies = ranges > 0
        usual = ranges[varies].median()
        alike = (ranges > usual / 2) & (ranges < 2 * usual)
        if int(alike.sum()) < max(_ALIKE, int(varies.sum()) / 2):
            return spread
        blank = self._at_ends.amax(dim=0).cpu() > self.rows / 2
        return (spread * varies).maximum(spread[alike].median()).where(blank, spread)
