"""What a detector is: a statistic that gives some numbers for each row, where higher is stranger.

To add one, write its file and list its class in `Radial.KINDS`. Its scale does not matter, since
`tuning` puts every measure on the same one.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import ClassVar, NamedTuple, Self

import torch
from torch import Tensor

from rgpr._passes.record import Pass
from rgpr._passes.taps.plan import Tap
from rgpr.likelihoods.outputs import class_logits
from rgpr.statistics.statistic import TapStatistic

# The roles of a measure in `Radial`'s formulas.
DISTANCE = "distance"  # it is averaged into z
FENCE = "fence"  # beyond its edge, the variance grows with its cube
EVIDENCE = "evidence"  # that no class fits; it is summed into c


class Place(NamedTuple):
    """What the first batch shows of a tap, from which each detector decides whether to read it."""

    tap: Tap
    size: int  # of its summary
    pooled: bool  # whether that has each channel's mean and deviation over positions
    last: bool  # whether it is the features, or else the tap nearest to the outputs
    classes: bool  # whether the network is a classifier


class Detector(TapStatistic):
    """Gives one measure for each of its `ROLES`."""

    ROLES: ClassVar[tuple[str, ...]]
    # At the last tap, whether it serves only if the data lack many of the network's classes, or
    # only if they do not. None serves either way.
    WITHOUT_CLASSES: ClassVar[bool | None] = False

    @classmethod
    def at(cls, place: Place) -> Self | None:
        """A new detector, if this kind reads such a place. By default, a classifier's last tap."""
        return cls(place.tap) if place.last and place.classes else None

    def forward(self, seen: Pass) -> Sequence[Tensor]:
        """The measures, each (n, 1)."""
        raise NotImplementedError

    def weight(self, doubt: float) -> float:
        """Of its evidence, for a network whose mean 1 − confidence is `doubt`."""
        return 1.0


def logits_like(seen: Pass, features: Tensor) -> Tensor:
    """One for each class, in the type and on the device of the features."""
    logits = seen.outputs
    if logits.dtype != features.dtype or logits.device != features.device:
        logits = logits.to(features.dtype).to(features.device)
    return class_logits(logits)


def length(rows: Tensor) -> Tensor:
    """Of each row, (n, 1)."""
    return torch.linalg.vector_norm(rows, dim=1, keepdim=True)  # type: ignore[no-any-return]
