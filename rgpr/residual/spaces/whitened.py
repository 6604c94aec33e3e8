"""This project's extension: each tap's summary, whitened within the predicted class."""

from __future__ import annotations

from torch import Tensor

from rgpr import kernels
from rgpr._core.precision import double
from rgpr._passes.network.running import TapError
from rgpr._passes.record import Pass
from rgpr._passes.taps.plan import Tap
from rgpr._passes.taps.views import Activations
from rgpr.residual.spaces.space import Space
from rgpr.statistics.scatter import Scatter, whitened
from rgpr.statistics.term import wrong_size

_LIMIT = 8192  # features


class Whitened(Space):
    """Its buffers are those of a `Scatter`."""

    def __init__(self, tap: Tap) -> None:
        super().__init__(tap)
        self._scatter, self._size = Scatter(exact=True), 0

    def observe(self, h: Activations) -> Tensor:
        """The summary, whose class is not known yet."""
        self.note_units(h)
        summary = h.summary().clone()
        size, self._size = summary.shape[1], self._size or summary.shape[1]
        if size > _LIMIT:
            raise TapError(
                f"The tap {self.tap.name!r} has {size:,} features, and whitening is limited to "
                f"{_LIMIT:,}: leave it out of layers, or use taps='standardized'."
            )
        if size != self._size:
            raise wrong_size(self.tap, size, self._size)
        return summary

    def update(self, seen: Pass) -> None:
        """Add the summaries to their classes."""
        self._scatter.add(double(seen.taps[self.tap.name]), seen)

    def finalize(self) -> None:
        """Work out the whitening."""
        self.store(**self._scatter.whitenings(self.take_units()))
        self._scatter = Scatter(exact=True)

    def keep(self, h: Activations, variance: float) -> Tensor:
        """The summary."""
        summary = h.summary()
        if summary.shape[1] != len(self["whitening"]):
            raise wrong_size(self.tap, summary.shape[1], len(self["whitening"]))
        return summary if h.has_positions else summary.clone()

    def forward(self, seen: Pass, variance: float) -> Tensor:
        """σ²·k(z, z), (n, 1)."""
        z = whitened(self, seen.taps[self.tap.name], seen.predicted)
        return kernels.sum_of_cubes(z.mul_(kernels.gain(variance, z.shape[1])))
