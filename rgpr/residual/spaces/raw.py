"""The activations as they are, as in the paper's formulas."""

from __future__ import annotations

from collections.abc import Sequence

from torch import Tensor

from rgpr import kernels
from rgpr._core.constants import Constants
from rgpr.residual.spaces.space import Space
from rgpr.residual.taps import Tap
from rgpr.residual.views import Activations


class Raw(Space):
    """The kernel's mean is over all units, but for padding."""

    def __init__(
        self, taps: Sequence[Tap], constants: Sequence[Constants], variances: Sequence[float]
    ) -> None:
        self._gains = [kernels.gain(variance, 1) for variance in variances]

    def read(self, index: int, h: Activations) -> Tensor:
        """The tap's whole term."""
        if h.real is None:
            units = h.units()
            return kernels.sum_of_cubes(units * (self._gains[index] / units.shape[1] ** (1 / 3)))
        values, axis, real = h.by_position()
        assert real is not None
        size = real.sum(dim=axis).clamp(min=1).to(values.dtype) * values.shape[3 - axis]
        scaled = values.where(real, 0).flatten(1) * (self._gains[index] / size ** (1 / 3))
        return kernels.sum_of_cubes(scaled)
