"""Temperature scaling (Guo et al., 2017)."""

from __future__ import annotations

from torch import nn

from rgpr._core.precision import result
from rgpr._passes.data import batches
from rgpr._passes.record import Pass
from rgpr.likelihoods.outputs import Gaussian
from rgpr.posteriors.one_pass import OnePassMethod
from rgpr.posteriors.witnesses import Witnesses


class TemperatureScaling(OnePassMethod):
    """A classifier whose logits are divided by the one number that minimises the NLL.

    Give `fit` (or `tune`, which does the same) data that the network was not trained on.

    Args:
        network: A trained classifier that returns logits.
        likelihood: "classification" or "multilabel".

    Attributes:
        temperature: That number. A weak prior keeps it near 1 if the rows are few or faultless.

    Examples:
        >>> base = rgpr.TemperatureScaling(network).fit(validation)
        >>> rgpr.metrics.accuracy(base.predict(x).probs, y) > 0.9
        True
    """

    _LIKELIHOODS = ("classification", "multilabel")
    _STATE = (*OnePassMethod._STATE, "temperature")

    def __init__(self, network: nn.Module, likelihood: str | None = "classification") -> None:
        super().__init__(network, likelihood)
        self.temperature = 1.0

    def learn(self, data: batches.Data) -> None:
        """Minimise the NLL, which is convex in the inverse temperature, on cached logits."""
        held_out = Pass.joined(seen.copied() for seen in self._passes(data))
        self._cached(held_out).check_labels()
        self._tune_on(held_out)

    def _tune_on(self, held_out: Pass) -> None:
        self.temperature, _ = self._cached(held_out).without_wild().best_temperature()

    def _gaussian(self, seen: Pass) -> Gaussian:
        return Gaussian(result(seen.outputs) / self.temperature)

    def _logit_factor(self) -> float:
        """The inverse temperature."""
        return 1 / self.temperature

    def _settings(self) -> object:
        """The temperature can be assigned."""
        return super()._settings(), self.temperature

    def _tune(self, validation: batches.Data) -> None:
        self.fit(validation)

    def _conclude(self, witnesses: Witnesses) -> None:
        """Its rows were held out, so they may serve again."""

    def _reads_once(self) -> bool:
        return True
