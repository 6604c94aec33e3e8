"""Temperature scaling (Guo et al., 2017)."""

from __future__ import annotations

import torch
from torch import nn

from rgpr._core.outputs import Gaussian
from rgpr._core.precision import result
from rgpr._data import batches
from rgpr._data.nested import Inputs
from rgpr.posteriors.base import BaseMethod
from rgpr.posteriors.scoring import Cached
from rgpr.posteriors.witnesses import Witnesses


class TemperatureScaling(BaseMethod):
    """A classifier whose logits are divided by the one number that minimises the NLL.

    Give `fit` (or `tune`, which does the same) data that the network was not trained on.

    Args:
        network: A trained classifier that returns logits.

    Attributes:
        temperature: That number. A weak prior keeps it near 1 if the rows are few or faultless.

    Examples:
        >>> base = rgpr.TemperatureScaling(network).fit(validation)
        >>> rgpr.metrics.accuracy(base.predict(x).probs, y) > 0.9
        True
    """

    single_pass = thread_safe = True
    _ARGUMENTS = ()
    _STATE = (*BaseMethod._STATE, "temperature")

    def __init__(self, network: nn.Module) -> None:
        super().__init__(network)
        self.temperature = 1.0

    def learn(self, data: batches.Data) -> None:
        """Minimise the NLL, which is convex in the inverse temperature, on cached logits."""
        pairs = [(result(self.forward(x)), y) for x, y in self.examples(data)]
        logits, labels = (torch.cat(column) for column in zip(*pairs, strict=True))
        logits = self.intake.finite(logits)
        cached = Cached(logits[None], torch.zeros_like(logits), labels)
        cached.check_labels()
        self.temperature, _ = cached[cached.ordinary()].best_temperature()

    def outputs(self, x: Inputs, samples: int | None, seed: int) -> Gaussian:
        """The scaled logits, with zero variance."""
        return Gaussian(result(self.forward(x)) / self.temperature)

    def logit_factor(self) -> float:
        """The inverse temperature."""
        return 1 / self.temperature

    def settings(self) -> object:
        """The temperature can be assigned."""
        return super().settings(), self.temperature

    def _tune(self, validation: batches.Data) -> None:
        self.fit(validation)

    def _conclude(self, witnesses: Witnesses) -> None:
        """Its rows were held out, so they may serve again."""

    def _reads_once(self) -> bool:
        return True
