"""A base method's outputs on a data set, kept so that tuning need not run the network again."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import Tensor

from rgpr._core.arguments import warn
from rgpr._core.likelihoods import class_logits, gaussian_nll
from rgpr._core.outputs import Outputs, for_probit, log_probit
from rgpr.posteriors import noise


@dataclass(frozen=True)
class Cached:
    """All that the predictive distribution needs, as a function of the residual variance."""

    means: Tensor  # (samples, n, outputs)
    variance: Tensor  # (n, outputs): as the probit link sees it, or with a regression's noise
    targets: Tensor | None  # integer labels or real values; None for outliers

    @classmethod
    def of(
        cls, parts: Iterable[Outputs], targets: Tensor | None, noise_std: Tensor | None
    ) -> Cached:
        """Join the outputs of successive batches. A classifier has no `noise_std`."""
        pairs = [
            for_probit(part)
            if noise_std is None
            else (part.mean[None], part.variance + noise_std.square())
            for part in parts
        ]
        means, variances = zip(*pairs, strict=True)
        return cls(torch.cat(means, dim=1), torch.cat(variances), targets)

    def with_likeliest_noise(self, noise_std: Tensor | None) -> tuple[Cached, Tensor | None]:
        """For a regression with this `noise_std`: the same with the best noise, and that noise."""
        if noise_std is None or self.targets is None:
            return self, None
        own = (self.variance - noise_std.square()).clamp(min=0)
        best = noise.likeliest(self.means[0], own, self.targets)
        return Cached(self.means, own + best.square(), self.targets), best

    def tempered(self, temperature: float) -> Cached:
        """With the logits divided by `temperature`."""
        return Cached(self.means / temperature, self.variance / temperature**2, self.targets)

    def best_temperature(self) -> float:
        """The one between 0.01 and 100 with the least NLL; 1 if that would drive it to zero."""
        from scipy.optimize import minimize_scalar

        if self._is_faultless():
            return 1.0
        bounds = math.log(0.01), math.log(100)
        best = minimize_scalar(lambda log: self.tempered(math.exp(log)).nll().item(), bounds=bounds)
        return math.exp(best.x)

    def warn_of(self, temperature: float) -> None:
        """Say if the best temperature cannot be trusted."""
        if self._is_faultless():
            warn(
                "The network makes no mistake on these data, so their NLL would drive the "
                "temperature to zero. It stays 1: fit on more, held-out data."
            )
        elif temperature > 99:
            warn(
                "The temperature has reached its upper bound of 100. Either the labels are "
                "numbered otherwise than in training, or the logits are huge: check both."
            )
        elif temperature < 0.0101:
            warn(
                "The temperature has reached its lower bound of 0.01, so the model stays "
                "underconfident. Scale the network's logits up, and fit on more data."
            )

    def log_probs(self, residual: Tensor | None = None) -> Tensor:
        """Log class probabilities, (n, classes), given a residual variance (n, 1)."""
        return log_probit(self.means, self._total(residual))

    def nll(self, residual: Tensor | None = None) -> Tensor:
        """The mean negative log-likelihood of the targets."""
        assert self.targets is not None
        if self.targets.is_floating_point():
            return gaussian_nll(self.targets, self.means[0], self._total(residual))
        return -self.log_probs(residual).gather(1, self.targets[:, None]).mean()

    def cost(self, residual: Tensor) -> Tensor:
        """By how much `residual` would raise the NLL if the base were right: their divergence."""
        assert self.targets is not None
        if self.targets.is_floating_point():
            ratio = self.variance / self._total(residual)
            return (ratio - 1 - ratio.log()).sum(dim=1).mean() / 2
        own = self.log_probs()
        return (own.exp() * (own - self.log_probs(residual))).sum(dim=1).mean()

    def _is_faultless(self) -> bool:
        assert self.targets is not None
        return bool((class_logits(self.means[0]).argmax(dim=1) == self.targets).all())

    def _total(self, residual: Tensor | None) -> Tensor:
        return self.variance if residual is None else self.variance + residual
