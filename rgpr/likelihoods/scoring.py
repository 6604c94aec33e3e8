"""A base method's outputs on a data set, kept so that tuning need not run the network again."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from rgpr._core import wild
from rgpr.likelihoods import noise
from rgpr.likelihoods.likelihood import Likelihood
from rgpr.likelihoods.outputs import Outputs, log_probit

_TEMPERATURE_PRIOR = 0.5  # the standard deviation of its logarithm
_WIDEST = math.log(1e6)  # the largest size of that logarithm
_OFFSET = 100.0  # added to it, since the search's tolerance is relative
_AT_ONCE = 2**16  # logits, so that their temporaries stay in the processor's cache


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

    def without_wild(self) -> Cached:
        """The `ordinary` rows."""
        return self if (rows := self.ordinary()).all() else self[rows]

    def with_likeliest_noise(self, noise_std: Tensor | None) -> tuple[Cached, Tensor | None]:
        """For a regression with this `noise_std`: the same with the best noise, and that noise."""
        if noise_std is None or self.targets is None:
            return self, None
        own = (self.variance - noise_std.square()).clamp(min=0)
        best = noise.likeliest(self.means[0], own, self.targets)
        return replace(self, variance=own + best.square()), best

    def best_temperature(self, start: float = 1.0) -> tuple[float, float]:
        """The most probable temperature, and its loss: the NLL, with each row's share of a prior.

        The prior says that the temperature is probably between 1/3 and 3. That decides only where
        the rows say little: without a mistake among them, the NLL alone would drive it to zero.
        """
        from scipy.optimize import minimize_scalar

        def loss(steps: float) -> float:
            log = min(max(steps - _OFFSET, -_WIDEST), _WIDEST)
            surprise = ((steps - _OFFSET) / _TEMPERATURE_PRIOR) ** 2 / 2
            return self.nll(temperature=math.exp(log)).item() + surprise / len(self.variance)

        first = _OFFSET + math.log(start)
        best = minimize_scalar(loss, (first, first - 0.1), tol=1e-4 / _OFFSET)
        return math.exp(min(max(best.x - _OFFSET, -_WIDEST), _WIDEST)), float(best.fun)

    def check_labels(self) -> None:
        """Refuse labels that cannot be those that the network was trained on."""
        if self.targets is not None:
            self.family.check_labels(self.means.mean(dim=0), self.targets, len(self.targets))

    def log_probs(self, residual: Tensor | None = None) -> Tensor:
        """Log class probabilities, (n, classes), given a residual variance (n, 1)."""
        return log_probit(self.means, self._total(residual))

    def nll(self, residual: Tensor | None = None, temperature: float = 1.0) -> Tensor:
        """The mean negative log-likelihood of the targets, with the logits over `temperature`."""
        assert self.targets is not None
        # Under eq. 2, that division is the same as this change of the variance.
        variance = self._total(residual)
        variance = variance if temperature == 1 else variance + 8 / math.pi * (temperature**2 - 1)
        return self._mean(lambda means, v, y: self.family.nll(y, means, v), variance, self.targets)

    def cost(self, residual: Tensor) -> Tensor:
        """By how much `residual` would raise the NLL if the base were right: their divergence."""
        return self._mean(self.family.divergence, self.variance, self._total(residual))

    def _mean(self, score: Callable[..., Tensor], *columns: Tensor) -> Tensor:
        """Of `score(means, *columns)`, over some rows at a time."""
        size = max(1, _AT_ONCE // self.means[:, 0].numel())
        blocks = zip(self.means.split(size, dim=1), *(c.split(size) for c in columns), strict=True)
        each = [score(*block) * len(block[1]) for block in blocks]
        return torch.stack(each).sum() / len(self.variance)

    def _total(self, residual: Tensor | None) -> Tensor:
        return self.variance if residual is None else self.variance + residual
