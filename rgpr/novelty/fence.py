"""How far a tensor lies from the data's centre, where 1 is the farthest training example.

It is the root mean square of the standardized values. An image or a sequence is standardized by
channel, so the distance follows from its summary, at any size.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Self

import torch
from torch import Tensor

from rgpr._core.moments import Columns
from rgpr._core.precision import double
from rgpr._passes.record import Pass
from rgpr.novelty.detector import FENCE, Detector, Place, length

EDGE = 2.0  # the distance at which the fence starts
_FLOOR = 0.01  # for hidden units, times their mean variance
_KEPT = 2**19  # numbers, of the examples that may turn out to be the farthest


class Fence(Detector):
    """The distance is ‖shift + scale · summary‖, with those two as its buffers."""

    ROLES, WITHOUT_CLASSES = (FENCE,), None
    _farthest: _Farthest

    @classmethod
    def at(cls, place: Place) -> Self | None:
        """Every input, and the last tap."""
        if not place.last and place.tap.site is not None:
            return None
        fence = cls(place.tap)
        fence._farthest = _Farthest(summarised=place.pooled, is_input=place.tap.site is None)
        return fence

    def update(self, seen: Pass) -> None:
        """Look for the farthest example."""
        self._farthest.add(seen.taps[self.tap.name])

    def finalize(self) -> None:
        """Put that at the distance 1, and forget it."""
        self.store(**self._farthest.constants())
        del self._farthest

    def forward(self, seen: Pass) -> Sequence[Tensor]:
        """The distance."""
        values = seen.taps[self.tap.name]
        shift, scale = self.like("shift", values), self.like("scale", values)
        return [length(torch.addcmul(shift, values, scale))]


class _Farthest:
    """Finds the centre and the farthest example in one pass, with a fixed amount of memory.

    The centre is known only at the end. So whenever the store is full, it keeps the half that is
    farthest from the centre so far.
    """

    def __init__(self, *, summarised: bool, is_input: bool) -> None:
        self._summarised, self._is_input, self._columns = summarised, is_input, Columns()
        self._stored = 0

    def add(self, values: Tensor) -> None:
        """Take in a batch of summaries, (n, d)."""
        if not self._columns.rows:
            size = values.shape[1]
            self._store = double(values[:1]).new_empty(max(256, _KEPT // size), size)
        self._columns.add(values)
        values = values.to(self._store.device)
        half = len(self._store) // 2
        for rows in values.split(half):
            if self._stored + len(rows) > len(self._store):
                self._store[:half] = self._store[self._lengths().topk(half).indices]
                self._stored = half
            self._store[self._stored : self._stored + len(rows)] = rows
            self._stored += len(rows)

    def constants(self) -> dict[str, Tensor]:
        """The buffers of a `Fence`."""
        centre, spread = self._standardiser()
        scale = 1 / spread / (self._lengths().max().item() or 1.0)
        return {"scale": scale, "shift": -scale * centre}

    def _lengths(self) -> Tensor:
        centre, spread = (each.to(self._store.device) for each in self._standardiser())
        lengths: Tensor = (self._store[: self._stored] - centre).div_(spread).norm(dim=1)
        return lengths

    def _standardiser(self) -> tuple[Tensor, Tensor]:
        mean, variance = self._columns.mean, self._columns.variance
        if self._summarised:  # each channel's mean over positions, and then its deviation
            (mean, within), (between, more) = mean.chunk(2), variance.chunk(2)
            variance = (between + within.square() + more).repeat(2)
            mean = torch.cat([mean, torch.zeros_like(mean)])
        elif self._is_input:
            return mean, self._columns.units
        spread = (variance + (0 if self._is_input else _FLOOR * variance.mean())).sqrt()
        return mean, spread.where(spread > 1e-30, 1.0)
