"""(h − mean) / √(variance + 0.01·the tap's mean variance), as in the paper's experiments.

That is done for each unit. Where the length varies there are no fixed units, and it is done for
each number of the summary instead.
"""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from rgpr import kernels
from rgpr._core.constants import Constants
from rgpr._data.moments import Moments
from rgpr.residual.spaces.space import Space, Statistics, wrong_size
from rgpr.residual.taps import Tap
from rgpr.residual.views import Activations

_FLOOR = 0.01  # times the tap's mean variance


class _Moments(Statistics):
    def __init__(self, tap: Tap) -> None:
        super().__init__(tap)
        self._each: Moments | None = None if tap.view.ragged else Moments()
        self._summary = Moments()

    def add(self, h: Activations) -> None:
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

    def constants(self) -> Constants:
        units, view = self.units(), self.tap.view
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
        return Constants(found)


def _standardiser(moments: Moments, units: Tensor | None, prefix: str) -> dict[str, Tensor]:
    squares = torch.ones(()) if units is None else units.square()
    floor = _FLOOR * (moments.variance / squares).mean().item() or 1.0
    scale = (moments.variance + floor * squares).rsqrt()
    return {f"{prefix}scale": scale, f"{prefix}shift": -scale * moments.mean}


class Standardized(Space):
    """See the module."""

    statistics = _Moments

    def __init__(
        self, taps: Sequence[Tap], constants: Sequence[Constants], variances: Sequence[float]
    ) -> None:
        self._taps = taps
        self._fixed = [
            Constants({name: kernels.gain(variance, len(t)) * t for name, t in each.items()})
            for each, variance in zip(constants, variances, strict=True)
        ]

    def read(self, index: int, h: Activations) -> Tensor:
        """The tap's whole term."""
        fixed, prefix = self._fixed[index], ""
        values = h.units() if "scale" in fixed else None
        if values is None or values.shape[1] != fixed["scale"].shape[0]:
            if "summary_scale" in fixed:
                values, prefix = h.summary(), "summary_"
            assert values is not None
            if values.shape[1] != (size := fixed[f"{prefix}scale"].shape[0]):
                raise wrong_size(self._taps[index], values.shape[1], size)
        shift, scale = fixed.like(f"{prefix}shift", values), fixed.like(f"{prefix}scale", values)
        return kernels.sum_of_cubes(torch.addcmul(shift, values, scale))
