"""The mean, the spread and the unit of each column, from one batch after another."""

from __future__ import annotations

import torch
from torch import Tensor

from rgpr._core.precision import double

WIDE = 64  # columns, from which a matrix may hold pixels or features rather than a table
_ALIKE = 16  # columns of about the same range, from which they are taken to share a unit


class Moments:
    """Running sums over the rows of matrices (n, columns)."""

    rows = 0

    def add(self, values: Tensor) -> None:
        """Take in one batch."""
        values = double(values)
        if self.rows == 0:  # sums are taken about one example, so a large offset costs no digits
            self.origin = values[0].clone()
            self._sums = values.new_zeros(2, values.shape[1])
        values = values - self.origin
        self._sums[0] += values.sum(dim=0)
        self._sums[1] += values.square_().sum(dim=0)
        self.rows += len(values)

    @property
    def mean(self) -> Tensor:
        """Of each column."""
        return (self.origin + self._sums[0] / self.rows).cpu()

    @property
    def variance(self) -> Tensor:
        """Of each column."""
        mean, square = (self._sums.cpu() / self.rows).unbind()
        return (square - mean.square()).clamp(min=0)

    @property
    def spread(self) -> Tensor:
        """Each column's standard deviation; where that is zero its size, or else 1."""
        deviation, size = self.variance.sqrt(), self.mean.abs()
        return torch.where(deviation > 1e-30, deviation, size.where(size > 1e-30, 1.0))


class Columns(Moments):
    """The same for a user's own columns, each of which may have a unit of its own."""

    _ends: Tensor  # each column's least value, and minus its largest, (2, columns)
    _at_ends: Tensor  # how many rows have those

    def add(self, values: Tensor) -> None:
        """Take in one batch."""
        least, largest = values.amin(dim=0), values.amax(dim=0)
        own = double(torch.stack([least, -largest]))
        ends = own.minimum(self._ends) if self.rows else own
        earlier = self._at_ends * (ends == self._ends) if self.rows else 0
        counts = [(values == end).sum(dim=0, dtype=torch.int32) for end in (least, largest)]
        at_ends = torch.stack(counts).to(ends.device) * (own == ends)
        self._ends, self._at_ends = ends, earlier + at_ends
        super().add(values)

    @property
    def units(self) -> Tensor:
        """What to divide each column by, so that its own unit no longer matters.

        Many columns with about the same range share a unit, as pixels and ReLU features do. One of
        them that is mostly blank is then a dead unit, not a small quantity, and is not blown up.
        """
        spread, ranges = self.spread, -self._ends.sum(dim=0).cpu()
        varies, usual = ranges > 0, ranges[ranges > 0].median()
        alike = (ranges > usual / 2) & (ranges < 2 * usual)
        if int(alike.sum()) < max(_ALIKE, int(varies.sum()) / 2):
            return spread
        blank = self._at_ends.amax(dim=0).cpu() > self.rows / 2
        return (spread * varies).maximum(spread[alike].median()).where(blank, spread)
