"""The interface of everything that is learnt from passes."""

from __future__ import annotations

from rgpr._core.constants import Constants
from rgpr._passes.record import Pass
from rgpr._passes.taps.plan import Tap


class Statistic(Constants):
    """`update` it with each training pass, `finalize` it, and then call it on any pass.

    Once it is finalized, its buffers are its whole state.
    """

    def update(self, seen: Pass) -> None:
        """Take in one batch."""

    def finalize(self) -> None:
        """`store` what has been learnt, and let go of the running sums."""


class TapStatistic(Statistic):
    """One that reads a single tap."""

    def __init__(self, tap: Tap) -> None:
        super().__init__()
        self.tap = tap
