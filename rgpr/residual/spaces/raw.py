"""The activations as they are, as in the paper's formulas."""

from __future__ import annotations

from torch import Tensor

from rgpr import kernels
from rgpr._passes.taps.views import Activations
from rgpr.residual.spaces.space import Space


class Raw(Space):
    """The kernel's mean is over all units, but for padding."""

    def keep(self, h: Activations, variance: float) -> Tensor:
        """The tap's whole term."""
        gain = kernels.gain(variance, 1)
        if h.real is None:
            units = h.units()
            return kernels.sum_of_cubes(units * (gain / units.shape[1] ** (1 / 3)))
        values, axis, real = h.by_position()
        assert real is not None
        size = real.sum(dim=axis).clamp(min=1).to(values.dtype) * values.shape[3 - axis]
        scaled = values.where(real, 0).flatten(1) * (gain / size ** (1 / 3))
        return kernels.sum_of_cubes(scaled)
