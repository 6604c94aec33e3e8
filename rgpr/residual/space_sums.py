"""Learning each kind of space from the training passes."""

import torch
from torch import Tensor

from rgpr.intake.network.running import TapError
from rgpr.intake.taps.activations import Activations
from rgpr.intake.taps.plan import Tap
from rgpr.residual.spaces import Affine, Raw, Space, Standardized, Whitened
from rgpr.sums.moments import ColumnUnits, Moments
from rgpr.sums.whitening import Scatter

_FLOOR = 0.01  # times the tap's mean variance
_ALIKE = 10  # An image's channels share a unit if their spreads differ by less than this factor.
_WIDEST = 8192  # So many features can be whitened.


class RawSums:
    """It has nothing to learn."""

    def __init__(self, tap: Tap, classes: int) -> None:
        self._tap, self._classes = tap, classes

    def observe(self, h: Activations) -> Tensor:
        """Learn inside the pass, and return what `add` needs of each row."""
        return h.values.new_empty(len(h.values))

    def add(self, kept: Tensor, classes: Tensor | None) -> None:
        """Learn after the pass, when the predicted classes are known."""

    def finished(self) -> Space:
        return Raw()


class _InputUnits:
    """Measures an input's columns or channels, which are in whatever units the user chose."""

    def __init__(self, tap: Tap) -> None:
        self._is_input, self._is_image = tap.site is None, False
        self._columns = ColumnUnits()

    def add(self, h: Activations) -> None:
        if not self._is_input:
            return
        if not h.has_positions:
            self._columns.add(h.units())
            return
        values, axis, real = h.along_one_axis()
        values, self._is_image = values.movedim(axis, 1), h.values.ndim > 3
        if self._is_image:  # Some of its pixels will do.
            values = values[:, :: max(1, values.shape[1] // 61)]
        self._columns.add(values.flatten(0, 1) if real is None else values[real.flatten(1)])

    def finished(self) -> Tensor | None:
        """It is None if they share one unit."""
        if not self._is_input:
            return None
        units = self._columns.units
        return None if self._is_image and units.max() < _ALIKE * units.min() else units


class StandardizedSums(RawSums):
    """The moments of each unit while there are fixed ones, and those of any summary."""

    def __init__(self, tap: Tap, classes: int) -> None:
        super().__init__(tap, classes)
        self._units, self._of_summary = _InputUnits(tap), Moments()
        self._of_units = None if tap.view.ragged else Moments()

    def observe(self, h: Activations) -> Tensor:
        self._units.add(h)
        self._shape, values = h.values.shape[1:], h.units()
        if h.has_positions:
            self._of_summary.add(h.summary())
        if self._of_units and self._of_units.rows and values.shape[1] != len(self._of_units.origin):
            if not h.has_positions:
                self._tap.require_size(values.shape[1], len(self._of_units.origin))
            self._of_units = None
        if self._of_units is not None:
            self._of_units.add(values)
        return super().observe(h)

    def finished(self) -> Space:
        units, view = self._units.finished(), self._tap.view
        of_units = of_summary = None
        if self._of_units is None or view.sequence:  # A sequence may yet come at another length.
            of_summary = _standardiser(self._of_summary, None if units is None else units.repeat(2))
        if self._of_units is not None:
            if units is not None and self._of_summary.rows and view.channel is not None:
                later_axes = [1] * (len(self._shape) - view.channel)
                units = units.view(-1, *later_axes).expand(self._shape).flatten()
            of_units = _standardiser(self._of_units, units)
        return Standardized(of_units, of_summary)


def _standardiser(moments: Moments, units: Tensor | None) -> Affine:
    squares = torch.ones(()) if units is None else units.square()
    floor = _FLOOR * (moments.variance / squares).mean().item() or 1.0
    scale = (moments.variance + floor * squares).rsqrt()
    return Affine(scale, -scale * moments.mean)


class WhitenedSums(RawSums):
    """The scatter of the summaries."""

    _size = 0

    def __init__(self, tap: Tap, classes: int) -> None:
        super().__init__(tap, classes)
        self._units, self._scatter = _InputUnits(tap), Scatter(classes, exact=True)

    def observe(self, h: Activations) -> Tensor:
        self._units.add(h)
        summary = h.summary()
        self._size = self._size or summary.shape[1]
        if self._size > _WIDEST:
            raise TapError(
                f"The tap {self._tap.name!r} has {self._size:,} features, and whitening is limited "
                f"to {_WIDEST:,}: leave it out of layers, or use taps='standardized'."
            )
        self._tap.require_size(summary.shape[1], self._size)
        return summary

    def add(self, kept: Tensor, classes: Tensor | None) -> None:
        self._scatter.add(kept, classes)

    def finished(self) -> Space:
        return Whitened(*self._scatter.whitenings(self._units.finished()))


SPACES = {"raw": RawSums, "standardized": StandardizedSums, "whitened": WhitenedSums}
