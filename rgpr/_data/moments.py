"""The mean, the spread and the unit of each column, from one batch after another."""

from __future__ import annotations

import torch
from torch import Tensor

from rgpr._core.precision import double

WIDE = 64  # columns, from which a matrix may hold pixels or features rather than a table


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

    _lowest: Tensor

    def add(self, values: Tensor) -> None:
        """Take in one batch."""
        lowest = double(values).amin(dim=0)
        self._lowest = self._lowest.minimum(lowest) if self.rows else lowest
        super().add(values)

    @property
    def units(self) -> Tensor:
        """What to divide each column by, so that its own unit no longer matters.

        Many columns with the same least value are flattened pixels or ReLU features. One that
        hardly varies is then a dead unit, not a small quantity, and must not be blown up.
        """
        spread, lowest, varies = self.spread, self._lowest.cpu(), self.variance > 0
        shared = len(spread) >= WIDE and (lowest == lowest.median()).double().mean() >= 0.5
        return (
            (spread * varies).maximum(spread[varies].median())
            if shared and varies.any()
            else spread
        )
