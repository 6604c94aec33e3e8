"""What every tap space does.

It works in two steps, because the predicted class comes last. `keep` runs on the activations inside
the forward pass, and the space itself is called afterwards. σ² enters as a factor before the cube,
`kernels.gain`, so that the cube overflows only if the result does.
"""

from __future__ import annotations

from torch import Tensor

from rgpr._core.moments import Columns
from rgpr._passes.record import Pass
from rgpr._passes.taps.plan import Tap
from rgpr._passes.taps.views import Activations
from rgpr.statistics.statistic import TapStatistic

_ALIKE = 10  # an image's channels share a unit if their spreads differ by less than this factor


class Space(TapStatistic):
    """The normaliser of one tap, with the kernel's diagonal on top."""

    def __init__(self, tap: Tap) -> None:
        super().__init__(tap)
        self._columns, self._image = Columns(), False

    def observe(self, h: Activations) -> Tensor:
        """Learn from a training batch inside the pass. Return what `update` needs of each row."""
        return h.values.new_empty(len(h.values))

    def keep(self, h: Activations, variance: float) -> Tensor:
        """A new tensor (n, ...) with all that is needed of the activations."""
        raise NotImplementedError

    def forward(self, seen: Pass, variance: float) -> Tensor:
        """σ²·k(z, z), (n, 1). By default `keep` has worked it out already."""
        return seen.taps[self.tap.name]

    def note_units(self, h: Activations) -> None:
        """Measure an input's columns or channels, which are in whatever units the user chose."""
        if self.tap.site is not None:
            return
        self._image = h.values.ndim > 3
        if not h.has_positions:
            self._columns.add(h.units())
            return
        values, axis, real = h.by_position()
        by_channel = values.movedim(axis, 1)
        if self._image:  # some of its pixels will do
            by_channel = by_channel[:, :: max(1, by_channel.shape[1] // 61)]
        self._columns.add(by_channel.flatten(0, 1) if real is None else by_channel[real.flatten(1)])

    def take_units(self) -> Tensor | None:
        """Of each column or channel, once all are measured; None if they share one."""
        columns, self._columns = self._columns, Columns()
        if not columns.rows:
            return None
        units = columns.units
        return None if self._image and units.max() < _ALIKE * units.min() else units
