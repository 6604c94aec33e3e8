"""How strange the direction of a tap's summary is for the predicted class, as in Mahalanobis++.

A ReLU network answers strange inputs with small activations, which would look central. So the
summary is scaled to length 1 before it is whitened.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import ClassVar, Self

import torch
from torch import Tensor

from rgpr._core.moments import WIDE, Columns
from rgpr._core.precision import double
from rgpr._passes.record import Pass
from rgpr._passes.taps.plan import Tap
from rgpr.novelty.detector import DISTANCE, EVIDENCE, Detector, Place, length
from rgpr.statistics.scatter import Scatter, whitened

_WIDEST = 4096  # numbers of a summary that are whitened; of more, every second or third is
_UNBOUNDED = 3e38


class Direction(Detector):
    """A summary is divided by its length, held between the buffers "shortest" and "longest".

    A table's columns have units of their own, and so no joint length. There both bounds are 1.
    """

    ROLES: ClassVar[tuple[str, ...]] = (DISTANCE,)

    def __init__(self, tap: Tap) -> None:
        super().__init__(tap)
        self._scatter = Scatter(exact=False)
        self._columns: Columns | None = None  # of a table

    @classmethod
    def at(cls, place: Place) -> Self | None:
        """Every hidden tap and table. At a classifier's last tap it gives evidence too."""
        table = place.tap.site is None and place.size < WIDE and (place.last or not place.pooled)
        wanted = place.last or table or place.tap.site is not None
        if not wanted or (place.last and place.classes) != (EVIDENCE in cls.ROLES):
            return None
        detector = cls(place.tap)
        if table:
            detector._columns = Columns()
            detector.store(shortest=torch.ones(1).double(), longest=torch.ones(1).double())
        return detector

    def update(self, seen: Pass) -> None:
        """Add the directions to their classes."""
        summary = double(seen.taps[self.tap.name])
        if "shortest" not in self:  # shorter rows fade out, or they would jump at zero
            usual = length(summary).mean(dim=0).nan_to_num(0, 0).clamp(min=1e-20)
            shortest = (usual / 16).log2().round().exp2()
            self.store(shortest=shortest, longest=torch.full_like(shortest, _UNBOUNDED))
        if self._columns is not None:
            self._columns.add(summary)
        self._scatter.add(self._direction(summary), seen)

    def finalize(self) -> None:
        """Work out the whitening."""
        units = None if self._columns is None else self._columns.units
        self.store(**self._scatter.whitenings(units, overall=EVIDENCE in self.ROLES))
        self._scatter, self._columns = Scatter(exact=False), None

    def forward(self, seen: Pass) -> Sequence[Tensor]:
        """The whitened distance to the predicted class."""
        return [length(whitened(self, self._direction(seen.taps[self.tap.name]), seen.predicted))]

    def _direction(self, summary: Tensor) -> Tensor:
        if summary.shape[1] > _WIDEST:
            summary = summary[:, :: -(-summary.shape[1] // _WIDEST)]
        bounds = self.like("shortest", summary), self.like("longest", summary)
        return summary / length(summary).clamp(*bounds)


class RelativeDirection(Direction):
    """Also how little nearer a row is to its class than to all the data (Ren et al., 2021)."""

    ROLES = (DISTANCE, EVIDENCE)

    def forward(self, seen: Pass) -> Sequence[Tensor]:
        """The distance to the predicted class, and its square less that to all the data."""
        values = self._direction(seen.taps[self.tap.name])
        own = length(whitened(self, values, seen.predicted))
        overall = length(whitened(self, values, None, "overall_"))
        return own, torch.addcmul(own * own, overall, overall, value=-1)
