"""The log-odds against the predicted class, which rank rows as the largest softmax does."""

from __future__ import annotations

from collections.abc import Sequence

from torch import Tensor

from rgpr._passes.record import Pass
from rgpr.novelty.detector import EVIDENCE, Detector, logits_like


class Odds(Detector):
    """It learns nothing."""

    ROLES = (EVIDENCE,)

    def forward(self, seen: Pass) -> Sequence[Tensor]:
        """log(1 − p) − log p for the largest probability p."""
        logits = logits_like(seen, seen.taps[self.tap.name])
        largest, predicted = logits.max(dim=1, keepdim=True)
        others = logits.scatter(1, predicted, -1e30)
        # This is the others' logsumexp, in fewer operations than torch's own takes.
        second, share = (each.amax(dim=1, keepdim=True) for each in (others, others.log_softmax(1)))
        return [second - share - largest]

    def weight(self, doubt: float) -> float:
        """The odds help where the network is often in doubt, and otherwise only add noise."""
        return 2 * doubt
