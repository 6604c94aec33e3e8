"""A base method's outputs on a data set, kept so that tuning need not run the network again."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from rgpr._core import wild
from rgpr._core.arguments import warn
from rgpr.likelihoods import noise
from rgpr.likelihoods.likelihood import Likelihood
from rgpr.likelihoods.outputs import Outputs, class_logits, log_probit

_TEMPERATURE_PRIOR = 0.5  # the standard deviation of its logarithm


@dataclass(frozen=True)
class Cached:
    """All that the predictive distribution needs, as a function of the residual variance."""

    family: Likelihood
    means: Tensor  # (samples, n, outputs)
    variance: Tensor  # (n, outputs): as the probit link sees it, or with a regression's noise
    targets: Tensor | None  # None for outliers

    @classmethod
    def of(
        cls,
        family: Likelihood,
        parts: Iterable[Outputs],
        targets: Tensor | None,
        noise_std: Tensor | None = None,
    ) -> Cached:
        """Join the outputs of successive batches."""
        means, variances = zip(*(family.moments(part, noise_std) for part in parts), strict=True)
        return cls(family, torch.cat(means, dim=1), torch.cat(variances), targets)

    def __getitem__(self, rows: Tensor) -> Cached:
        """Some of the rows."""
        targets = None if self.targets is None else self.targets[rows]
        return Cached(self.family, self.means[:, rows], self.variance[rows], targets)

    def ordinary(self) -> Tensor:
        """False for the few rows whose error, or whose logits, are wild enough to decide a mean."""
        assert self.targets is not None
        sizes = self.family.sizes(self.targets, self.means.mean(dim=0))
        return ~(sizes > wild.ceiling(sizes)).any(dim=1)

    def with_likeliest_noise(self, noise_std: Tensor | None) -> tuple[Cached, Tensor | None]:
        """For a regression with this `noise_std`: the same with the best noise, and that noise."""
        if noise_std is None or self.targets is None:
            return self, None
        own = (self.variance - noise_std.square()).clamp(min=0)
        best = noise.likeliest(self.means[0], own, self.targets)
        return replace(self, variance=own + best.square()), best

    def tempered(self, temperature: float) -> Cached:
        """With the logits divided by `temperature`."""
        return replace(
            self, means=self.means / temperature, variance=self.variance / temperature**2
        )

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
        if self.targets is None or not self.family.HAS_CLASSES:
            return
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
        return self.family.nll(self.targets, self.means, self._total(residual))

    def cost(self, residual: Tensor) -> Tensor:
        """By how much `residual` would raise the NLL if the base were right: their divergence."""
        return self.family.divergence(self.means, self.variance, self._total(residual))

    def _total(self, residual: Tensor | None) -> Tensor:
        return self.variance if residual is None else self.variance + residual
