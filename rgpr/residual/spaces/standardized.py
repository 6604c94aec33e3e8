"""(h − mean) / √(variance + 0.01·the tap's mean variance), as in the paper's experiments.

That is done for each unit. Where the length varies there are no fixed units, and it is done for
each number of the summary instead.
"""

from __future__ import annotations

import torch
from torch import Tensor

from rgpr import kernels
from rgpr._core.moments import Moments
from rgpr._passes.taps.plan import Tap
from rgpr._passes.taps.views import Activations
from rgpr.residual.spaces.space import Space
from rgpr.statistics.term import wrong_size

_FLOOR = 0.01  # times the tap's mean variance


class Standardized(Space):
    """Its buffers are "scale" and "shift", and for a summary the same with "summary_"."""

    def __init__(self, tap: Tap) -> None:
        super().__init__(tap)
        self._each: Moments | None = None if tap.view.ragged else Moments()
        self._summary = Moments()

    def observe(self, h: Activations) -> Tensor:
        """Add to the moments."""
        self.note_units(h)
        self._shape, units = h.values.shape[1:], h.units()
        if h.has_positions:
            self._summary.add(h.summary())
        if self._each is not None and self._each.rows and units.shape[1] != len(self._each.origin):
            if not self._summary.rows:
                raise wrong_size(self.tap, units.shape[1], len(self._each.origin))
            self._each = None
        if self._each is not None:
            self._each.add(units)
        return super().observe(h)

    def finalize(self) -> None:
        """Turn the moments into a scale and a shift."""
        units, view = self.take_units(), self.tap.view
        found: dict[str, Tensor] = {}
        if self._each is not None:
            spread = units
            if units is not None and self._summary.rows and view.channel is not None:
                after = [1] * (len(self._shape) - view.channel)
                spread = units.view(-1, *after).expand(self._shape).flatten()
            found |= _standardiser(self._each, spread, "")
        if self._each is None or view.sequence:  # a sequence may yet come at another length
            found |= _standardiser(
                self._summary, None if units is None else units.repeat(2), "summary_"
            )
        self.store(**found)
        self._each, self._summary = None, Moments()

    def keep(self, h: Activations, variance: float) -> Tensor:
        """The tap's whole term."""
        by_unit = "scale" in self and h.values.shape[1:].numel() == len(self["scale"])
        prefix = "summary_" if not by_unit and "summary_scale" in self else ""
        values = h.summary() if prefix else h.units()
        shift, scale = self.like(f"{prefix}shift", values), self.like(f"{prefix}scale", values)
        if values.shape[1] != len(scale):
            raise wrong_size(self.tap, values.shape[1], len(scale))
        gain = kernels.gain(variance, len(scale))
        return kernels.sum_of_cubes(torch.addcmul(gain * shift, values, gain * scale))


def _standardiser(moments: Moments, units: Tensor | None, prefix: str) -> dict[str, Tensor]:
    squares = torch.ones(()) if units is None else units.square()
    floor = _FLOOR * (moments.variance / squares).mean().item() or 1.0
    scale = (moments.variance + floor * squares).rsqrt()
    return {f"{prefix}scale": scale, f"{prefix}shift": -scale * moments.mean}
