"""A base method's outputs on some rows, kept so that tuning need not run the network again."""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from rgpr.likelihoods.likelihood import Likelihood
from rgpr.outputs import Outputs, Samples, log_probit
from rgpr.precision import EXACT
from rgpr.sums import wild

_TEMPERATURE_PRIOR = 0.5  # The standard deviation of its logarithm.
_WIDEST = math.log(1e6)  # The largest size of that logarithm.
_OFFSET = 100.0  # It is added to that, since the search's tolerance is relative.
_AT_ONCE = 2**16  # The temporaries of so many logits stay in the processor's cache.


@dataclass(frozen=True)
class HeldOut:
    """All that the predictive distribution needs, as a function of the residual variance."""

    likelihood: Likelihood
    means: Tensor  # (samples, n, outputs)
    variance: Tensor  # As the link sees it: (n, outputs) or (n, 1).
    targets: Tensor | None  # Outliers have none.

    @classmethod
    def of(cls, likelihood: Likelihood, parts: Iterable[Outputs], targets: Tensor | None) -> Self:
        """Join the outputs of successive batches."""
        moments = [likelihood.moments(part.converted(EXACT)) for part in parts]
        means, variances = zip(*moments, strict=True)
        return cls(likelihood, torch.cat(means, dim=1), torch.cat(variances), targets)

    def __getitem__(self, rows: Tensor) -> "HeldOut":
        if rows.all():
            return self
        targets = None if self.targets is None else self.targets[rows]
        return HeldOut(self.likelihood, self.means[:, rows], self.variance[rows], targets)

    def ordinary(self) -> Tensor:
        """False for the few rows whose error, or whose logits, are wild enough to decide a mean."""
        if self.targets is None:
            return torch.ones(len(self.variance), dtype=torch.bool)
        sizes = self.likelihood.sizes(self.means.mean(dim=0), self.targets)
        return ~(sizes > wild.ceiling(sizes)).any(dim=1)

    def with_likeliest_noise(self) -> Self:
        """The same with the noise that suits these rows, if the likelihood has noise."""
        assert self.targets is not None
        best = self.likelihood.likeliest(self.means[0], self.variance, self.targets)
        return replace(self, likelihood=best)

    def check_labels(self) -> None:
        """Refuse labels that cannot be those that the network was trained on."""
        if self.targets is not None:
            self.likelihood.check_labels(self.means.mean(dim=0), self.targets, len(self.targets))

    def best_temperature(self, start: float = 1.0) -> tuple[float, float]:
        """The most probable temperature, and its loss: the NLL, with each row's share of a prior.

        The prior says that the temperature is probably between 1/3 and 3. That decides only where
        the rows say little: without a mistake among them, the NLL alone would drive it to zero.
        """
        from scipy.optimize import minimize_scalar

        def temperature(point: float) -> float:
            return math.exp(min(max(point - _OFFSET, -_WIDEST), _WIDEST))

        def loss(point: float) -> float:
            # Under eq. 2, dividing the logits by a temperature is the same as adding this variance.
            added = 8 / math.pi * (temperature(point) ** 2 - 1)
            surprise = ((point - _OFFSET) / _TEMPERATURE_PRIOR) ** 2 / 2
            return self.nll(added).item() + surprise / len(self.variance)

        first = _OFFSET + math.log(start)
        best = minimize_scalar(loss, (first, first - 0.1), tol=1e-4 / _OFFSET)
        return temperature(best.x), float(best.fun)

    def log_probs(self, residual: Tensor | float = 0.0) -> Tensor:
        """The logarithms of the classes' probabilities, (n, classes)."""
        return log_probit(self.means, self.variance + residual)

    def nll(self, residual: Tensor | float = 0.0) -> Tensor:
        """The mean negative log-likelihood of the targets."""
        assert self.targets is not None
        return self._mean(self.likelihood.nll, self.variance + residual, self.targets)

    def cost(self, residual: Tensor) -> Tensor:
        """By how much `residual` would raise the NLL if the base were right."""
        return self._mean(self.likelihood.divergence, self.variance, self.variance + residual)

    def counts(self, residual: Tensor) -> Tensor:
        """How many of these rows the probabilities expect in each class, if there are classes."""
        total = torch.zeros(self.likelihood.class_count(self.means.shape[2]), dtype=torch.float64)
        for means, variance in self._blocks(self.variance + residual) if len(total) else ():
            total += self.likelihood.answers(Samples(means), variance, None)["probs"].sum(dim=0)
        return total

    def _mean(self, score: Callable[..., Tensor], first: Tensor, second: Tensor) -> Tensor:
        """Of `score(means, first, second)`."""
        totals = [score(*block) * len(block[1]) for block in self._blocks(first, second)]
        return torch.stack(totals).sum() / len(first)

    def _blocks(self, *columns: Tensor) -> Iterator[tuple[Tensor, ...]]:
        """The means and these columns, for some rows at a time."""
        size = max(1, _AT_ONCE // self.means[:, 0].numel())
        return zip(self.means.split(size, 1), *(each.split(size) for each in columns), strict=True)
