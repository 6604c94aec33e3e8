"""Temperature scaling (Guo et al., 2017)."""

from __future__ import annotations

import math

import torch
from torch import nn
from torch.nn import functional

from rgpr._core.arguments import warn
from rgpr._core.likelihoods import class_logits
from rgpr._core.precision import result
from rgpr._data import batches
from rgpr._data.nested import Inputs
from rgpr.posteriors.base import BaseMethod
from rgpr.prediction import Gaussian


class TemperatureScaling(BaseMethod):
    """A classifier whose logits are divided by the one number that minimises the NLL.

    Give `fit` (or `tune`, which does the same) data that the network was not trained on.

    Attributes:
        temperature: That number, between 0.01 and 100.
    """

    single_pass = thread_safe = True
    _ARGUMENTS = ()
    _STATE = (*BaseMethod._STATE, "temperature")

    def __init__(self, network: nn.Module) -> None:
        super().__init__(network)
        self.temperature = 1.0

    def learn(self, data: batches.Data) -> None:
        """Minimise the NLL, which is convex in the inverse temperature, on cached logits."""
        from scipy.optimize import minimize_scalar

        pairs = [(result(self.forward(x)), y) for x, y in self.examples(data)]
        logits, labels = (torch.cat(column) for column in zip(*pairs, strict=True))
        logits = class_logits(self.intake.finite(logits))
        if (logits.argmax(dim=1) == labels).all():
            warn(
                "The network makes no mistake on these data, so their NLL would drive the "
                "temperature to zero. It stays 1: fit on more, held-out data."
            )
            self.temperature = 1.0
            return
        best = minimize_scalar(
            lambda log: functional.cross_entropy(logits / math.exp(log), labels).item(),
            bounds=(math.log(0.01), math.log(100)),
        )
        self.temperature = math.exp(best.x)
        if self.temperature > 99:
            warn(
                "The temperature has reached its upper bound of 100. Either the labels are "
                "numbered otherwise than in training, or the logits are huge: check both."
            )
        elif self.temperature < 0.0101:
            warn(
                "The temperature has reached its lower bound of 0.01, so the model stays "
                "underconfident. Scale the network's logits up, and fit on more data."
            )

    def outputs(self, x: Inputs, samples: int | None, seed: int) -> Gaussian:
        """The scaled logits, with zero variance."""
        return Gaussian(result(self.forward(x)) / self.temperature)

    def _tune(self, validation: batches.Data) -> None:
        self.fit(validation)

    def _reads_once(self) -> bool:
        return True
