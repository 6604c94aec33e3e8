"""The plain network."""

from __future__ import annotations

from rgpr._core.outputs import Gaussian
from rgpr._data.nested import Inputs
from rgpr.posteriors.base import BaseMethod


class PointEstimate(BaseMethod):
    """The network as it is, with no uncertainty over its weights (MAP).

    Args:
        network: A trained network that returns logits or regression outputs.
        likelihood: "classification" or "regression".

    Examples:
        >>> rgpr.PointEstimate(network).predict(x).variance.max().item()
        0.0
    """

    single_pass = thread_safe = True

    def outputs(self, x: Inputs, samples: int | None, seed: int) -> Gaussian:
        """The network's outputs, with zero variance."""
        return Gaussian(self.forward(x))

    def logit_factor(self) -> float:
        """The outputs stay as they are."""
        return 1.0
