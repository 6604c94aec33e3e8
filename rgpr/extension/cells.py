"""How far each cell of a table lies outside all that its column held in training."""

import torch
from torch import Tensor

from rgpr.precision import EXACT
from rgpr.records import Record
from rgpr.sums.moments import ColumnUnits

_OUTER, _KEPT = 8, 32  # A column's end is the mean of 8 values. The next 24 show how it thins out.
_NATS = 1.85  # In an exponential tail, the means of those two groups lie so many units apart.
_LEAST_UNIT = 0.3  # of a column's spread. A dummy or a capped column has no tail to measure.
_MARGIN = 0.01  # units, so that rounding leaves a value at the very end inside
_UNSEEN = 2.0  # The most that a column which never varied can give.


class Cells(Record):
    """Each side of each column has its own unit, so a long tail drowns no other column."""

    scale: Tensor  # (2, 1, columns), for the upper and the lower side.
    shift: Tensor
    highest: Tensor  # (columns,)

    def __call__(self, table: Tensor) -> Tensor:
        """The units by which each cell lies beyond its column's nearer end, (n, columns)."""
        upper, lower = torch.addcmul(self.shift, table, self.scale).unbind()
        return upper.maximum(lower).minimum(self.highest)


class CellSums:
    """Keeps the outermost values on both sides of each column."""

    def __init__(self) -> None:
        self._columns = ColumnUnits()
        self._outermost: list[Tensor] = []  # The largest values, and minus the least.

    def add(self, table: Tensor) -> None:
        self._columns.add(table)
        sides = torch.cat([*self._outermost, torch.stack([table, -table], dim=1)])
        self._outermost = [sides.topk(min(_KEPT, len(sides)), dim=0).values]

    def finished(self) -> Cells:
        outermost = EXACT(self._outermost[0])
        end = outermost[:_OUTER].mean(dim=0)
        inner = outermost[min(_OUTER, len(outermost) // 4) :].mean(dim=0)
        unit = ((end - inner) / _NATS).maximum(_LEAST_UNIT * self._columns.units)
        signs = unit.new_tensor([[1], [-1]])
        # Without a spread, all that is known of another value is that it is new.
        highest = torch.where(self._columns.variance > 0, 3e38, _UNSEEN).to(unit)
        return Cells((signs / unit)[:, None], (-end / unit - _MARGIN)[:, None], highest)
