"""The log-odds against the predicted class, which rank rows as the largest softmax does."""

from __future__ import annotations

from collections.abc import Sequence

from torch import Tensor

from rgpr._passes.record import Pass
from rgpr.likelihoods.outputs import class_logits
from rgpr.novelty.detector import EVIDENCE, Detector


class Odds(Detector):
    """It learns nothing."""

    ROLES = (EVIDENCE,)

    def forward(self, seen: Pass) -> Sequence[Tensor]:
        """log(1 − p) − log p for the largest probability p."""
        features = seen.taps[self.tap.name]
        logits = class_logits(seen.outputs.to(features.dtype).to(features.device))
        largest, predicted = logits.max(dim=1, keepdim=True)
        others = logits.scatter(1, predicted, -1e30)  # ONNX Runtime's logsumexp fails after −inf
        return [others.logsumexp(dim=1, keepdim=True) - largest]

    def weight(self, doubt: float) -> float:
        """The odds help where the network is often in doubt, and otherwise only add noise."""
        return 2 * doubt
