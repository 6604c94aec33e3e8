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
from rgpr._data import wild
from rgpr.posteriors import noise

_TEMPERATURE_PRIOR = 0.5  # the standard deviation of its logarithm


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

    def __getitem__(self, rows: Tensor) -> Cached:
        """Some of the rows."""
        targets = None if self.targets is None else self.targets[rows]
        return Cached(self.means[:, rows], self.variance[rows], targets)

    def ordinary(self) -> Tensor:
        """False for the few rows whose error, or whose logits, are wild enough to decide a mean."""
        assert self.targets is not None
        mean = self.means.mean(dim=0)
        if self.targets.is_floating_point():
            sizes = (self.targets - mean).abs()
        else:
            sizes = class_logits(mean).std(dim=1, keepdim=True)
        return ~(sizes > wild.ceiling(sizes)).any(dim=1)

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

    def best_temperature(self) -> tuple[float, float]:
        """The most probable temperature, and its loss: the NLL, with each row's share of a prior.

        The prior says that the temperature is probably between 1/3 and 3. That decides only where
        the rows say little: without a mistake among them, the NLL alone would drive it to zero.
        """
        from scipy.optimize import minimize_scalar

        def loss(log: float) -> float:
            surprise = (log / _TEMPERATURE_PRIOR) ** 2 / 2
            return self.tempered(math.exp(log)).nll().item() + surprise / len(self.variance)

        best = minimize_scalar(loss, bounds=(math.log(1e-6), math.log(1e6)))
        return math.exp(best.x), float(best.fun)

    def check_labels(self) -> None:
        """Warn if the true classes get lower logits than the others do, beyond what chance does."""
        assert self.targets is not None
        logits = class_logits(self.means.mean(dim=0))
        lead = logits.gather(1, self.targets[:, None])[:, 0] - logits.mean(dim=1)
        if len(lead) > 1 and lead.mean() < -3 * lead.std() / len(lead) ** 0.5:
            warn(
                "The network does worse than chance on the validation rows. Are their labels "
                "numbered as in training?"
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

    def _total(self, residual: Tensor | None) -> Tensor:
        return self.variance if residual is None else self.variance + residual
