"""What every tap space does.

It works in two steps, because the predicted class comes last: `read` runs on a tap's activations
inside the forward pass, and `terms` or `scores` afterwards.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor

from rgpr._core.constants import Constants
from rgpr._data.moments import Columns
from rgpr._network.running import TapError
from rgpr.residual.taps import Tap
from rgpr.residual.views import Activations

_ALIKE = 10  # an image's channels share a unit if their spreads differ by less than this factor


class Scores(NamedTuple):
    """What the taps say of one batch."""

    residual: Tensor  # (n, 1)
    by_tap: Tensor | None = None  # (n, taps)
    novelty: Tensor | None = None  # (n,), if the space has a score of its own


class Statistics:
    """What one tap learns from the training data. This base class learns nothing."""

    def __init__(self, tap: Tap) -> None:
        self.tap, self._columns = tap, Columns()

    def add(self, h: Activations) -> None:
        """Take in one batch, during the forward pass."""

    def end_batch(self, predicted: Tensor, classes: int) -> None:
        """The pass has ended, with these predicted classes."""

    def constants(self) -> Constants:
        """What is kept and saved."""
        return Constants()

    def note_units(self, h: Activations) -> None:
        """Measure an input's columns or channels, which are in whatever units the user chose."""
        if self.tap.site is not None:
            return
        self._image = h.values.ndim > 3
        if not h.has_positions:
            return self._columns.add(h.units())
        values, axis, real = h.by_position()
        by_channel = values.movedim(axis, 1)
        if self._image:  # some of its pixels will do
            by_channel = by_channel[:, :: max(1, by_channel.shape[1] // 61)]
        self._columns.add(by_channel.flatten(0, 1) if real is None else by_channel[real.flatten(1)])
        return None

    def units(self) -> Tensor | None:
        """Of each column or channel; None if they share one."""
        if not self._columns.rows:
            return None
        units = self._columns.units
        return None if self._image and units.max() < _ALIKE * units.min() else units


class Space(ABC):
    """The normalisers of all taps, each scaled so that its σ²·k(z, z) is Σⱼ |zⱼ|³.

    Args:
        taps: Where it reads.
        constants: What each tap's `Statistics` gave.
        variances: Each tap's σ².
    """

    statistics: ClassVar[type[Statistics]] = Statistics
    needs_class: ClassVar[bool] = False

    @abstractmethod
    def __init__(
        self, taps: Sequence[Tap], constants: Sequence[Constants], variances: Sequence[float]
    ) -> None: ...

    @classmethod
    def learners(cls, taps: Sequence[Tap]) -> list[Statistics]:
        """For each tap."""
        return [cls.statistics(tap) for tap in taps]

    @abstractmethod
    def read(self, index: int, h: Activations) -> Tensor:
        """A new tensor (n, ...) with all that is needed of one tap."""

    def terms(self, parts: list[Tensor], predicted: Tensor | None) -> Tensor:
        """σₗ²·k(hₗ, hₗ) for each tap, (n, taps)."""
        return torch.cat(parts, dim=1)

    def scores(
        self, parts: list[Tensor], predicted: Tensor | None, mean: Tensor, *, by_tap: bool
    ) -> Scores:
        """Their sum. `mean` has the base's mean outputs."""
        terms = self.terms(parts, predicted)
        return Scores(terms.sum(dim=1, keepdim=True), terms)


def wrong_size(tap: Tap, found: int, fitted: int) -> TapError:
    """The error for activations that are not of the fitted size."""
    return TapError(
        f"The tap {tap.name!r} has {found:,} values per row, but was fitted with {fitted:,}. Pass "
        "inputs of the fitted shape. To take other sizes, fit on several, or use taps='whitened'."
    )
