"""The plain network."""

from __future__ import annotations

from rgpr._passes.record import Pass
from rgpr.likelihoods.outputs import Gaussian
from rgpr.posteriors.one_pass import OnePassMethod


class PointEstimate(OnePassMethod):
    """The network as it is, with no uncertainty over its weights (MAP).

    Args:
        network: A trained network that returns logits or regression outputs.
        likelihood: "classification", "regression" or "multilabel"; or None for an encoder.

    Examples:
        >>> rgpr.PointEstimate(network).predict(x).variance.max().item()
        0.0
    """

    _LIKELIHOODS = (*OnePassMethod._LIKELIHOODS, None)

    def _gaussian(self, seen: Pass) -> Gaussian:
        return Gaussian(seen.outputs)

    def _tune_on(self, held_out: Pass) -> None:
        if self._family.HAS_NOISE and held_out.targets is not None:
            self._tune_noise(self._cached(held_out))

    def _logit_factor(self) -> float:
        return 1.0
