"""A small largest logit, alone (Hendrycks et al., 2022) and as in fDBD (Liu and Qin, 2024)."""

from __future__ import annotations

from collections.abc import Sequence

from torch import Tensor

from rgpr._core.moments import Moments
from rgpr._passes.record import Pass
from rgpr._passes.taps.plan import Tap
from rgpr.novelty.detector import EVIDENCE, Detector, length, logits_like


class WeakLogit(Detector):
    """Its buffer is the "mean" of the features."""

    ROLES = (EVIDENCE, EVIDENCE)

    def __init__(self, tap: Tap) -> None:
        super().__init__(tap)
        self._moments = Moments()

    def update(self, seen: Pass) -> None:
        """Add to the mean."""
        self._moments.add(seen.taps[self.tap.name])

    def finalize(self) -> None:
        """Keep the mean."""
        self.store(mean=self._moments.mean)
        self._moments = Moments()

    def forward(self, seen: Pass) -> Sequence[Tensor]:
        """The mean logit less the largest, and that over the features' distance from their mean."""
        features = seen.taps[self.tap.name]
        logits = logits_like(seen, features)
        lack = logits.mean(dim=1, keepdim=True) - logits.amax(dim=1, keepdim=True)
        return lack, lack / length(features - self.like("mean", features)).clamp(min=1e-30)
