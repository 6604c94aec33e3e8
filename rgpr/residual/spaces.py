"""What the kernel sees at a tap, and the kernel's diagonal there: σ²·mean(|z|³)/3.

A space works in two steps, because the predicted class comes last. `keep` runs inside the forward
pass, and `term` afterwards. σ² enters before the cube, as `kernels.gain`, so that the cube
overflows only if the result does.
"""

from abc import ABC, abstractmethod

import torch
from torch import Tensor

from rgpr.intake.taps.activations import Activations
from rgpr.intake.taps.plan import Tap
from rgpr.kernels import gain, sum_of_cubes
from rgpr.records import Record
from rgpr.sums.whitening import Whitening


class Space(Record, ABC):
    """The normaliser of one tap."""

    @abstractmethod
    def keep(self, tap: Tap, h: Activations, variance: float) -> Tensor:
        """A new tensor, (n, ...), with all that is needed of the activations."""

    def term(self, kept: Tensor, classes: Tensor | None, variance: float) -> Tensor:
        """σ²·k(z, z), (n, 1). By default `keep` has worked it out already."""
        return kept


class Raw(Space):
    """The activations as they are, as in the paper's formulas. Padding does not count."""

    def keep(self, tap: Tap, h: Activations, variance: float) -> Tensor:
        if h.real is None:
            return sum_of_cubes(h.units() * (gain(variance, 1) / h.units().shape[1] ** (1 / 3)))
        values, axis, real = h.along_one_axis()
        assert real is not None
        channels = values.shape[3 - axis]
        size = channels * real.sum(dim=axis).clamp(min=1).to(values.dtype)
        return sum_of_cubes(
            values.where(real, 0).flatten(1) * (gain(variance, 1) / size ** (1 / 3))
        )


class Affine(Record):
    """The map from x to shift + scale·x."""

    scale: Tensor
    shift: Tensor


class Standardized(Space):
    """(h − mean) / √(variance + 0.01·the tap's mean variance), as in the paper's experiments.

    That is done for each unit. Where the length varies there are no fixed units, and it is done for
    each number of the summary instead.
    """

    of_units: Affine | None
    of_summary: Affine | None

    def keep(self, tap: Tap, h: Activations, variance: float) -> Tensor:
        affine, values = self.of_units, h.units()
        if self.of_summary is not None and (affine is None or values.shape[1] != len(affine.scale)):
            affine, values = self.of_summary, h.summary()
        assert affine is not None
        tap.require_size(values.shape[1], len(affine.scale))
        factor = gain(variance, len(affine.scale))
        return sum_of_cubes(torch.addcmul(factor * affine.shift, values, factor * affine.scale))


class Whitened(Space):
    """This project's variant: the tap's summary, whitened within the predicted class."""

    whitening: Whitening

    def keep(self, tap: Tap, h: Activations, variance: float) -> Tensor:
        summary = h.summary()
        tap.require_size(summary.shape[1], len(self.whitening.matrix))
        return summary

    def term(self, kept: Tensor, classes: Tensor | None, variance: float) -> Tensor:
        z = self.whitening(kept, classes)
        return sum_of_cubes(z.mul_(gain(variance, z.shape[1])))
