"""What base methods give (`Gaussian`, `Samples`), what users get (`Prediction`), and the links."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import TypeAlias

import torch
from torch import Tensor

from rgpr._core.likelihoods import class_logits

_DRAWN_AT_ONCE = 2**20  # numbers


@dataclass(frozen=True, eq=False)
class Prediction:
    """A model's answer for n inputs. Every tensor is float64 and on the CPU.

    Attributes:
        mean: The mean of the outputs (logits, for a classifier), (n, outputs).
        variance: Their variance, including the residual, (n, outputs).
        residual_variance: What RGPR added to each output, (n,); zero for a base method.
    """

    mean: Tensor
    variance: Tensor
    residual_variance: Tensor
    _probs: Tensor | None = field(default=None, repr=False)
    _noise_std: Tensor | None = field(default=None, repr=False)

    @property
    def probs(self) -> Tensor:
        """Class probabilities, (n, classes); a single logit gives two columns."""
        if self._probs is None:
            raise AttributeError("A regression has no probabilities: use mean, std and noise_std.")
        return self._probs

    @property
    def confidence(self) -> Tensor:
        """The largest probability, (n,)."""
        return self.probs.amax(dim=1)

    @property
    def entropy(self) -> Tensor:
        """The entropy of the probabilities in nats, (n,)."""
        return -self.probs.xlogy(self.probs).sum(dim=1)

    @property
    def std(self) -> Tensor:
        """The standard deviation of the regression function, without the noise, (n, outputs)."""
        self._require_regression()
        return self.variance.sqrt()

    @property
    def noise_std(self) -> Tensor:
        """The standard deviation of the observation noise, (outputs,)."""
        self._require_regression()
        if self._noise_std is None:
            raise AttributeError("The noise is not estimated yet: call fit(train) on the base.")
        return self._noise_std

    def _require_regression(self) -> None:
        if self._probs is not None:
            raise AttributeError("std and noise_std are for regression: use probs or variance.")


class Gaussian:
    """A Gaussian over the outputs of each row.

    Args:
        mean: (n, outputs).
        covariance: Full matrices (n, outputs, outputs), their diagonals (n, outputs), or None
            for a point estimate.
        basis: An orthogonal matrix V, (outputs, outputs), if the covariances are
            V·diag(covariance)·Vᵀ.
    """

    def __init__(
        self, mean: Tensor, covariance: Tensor | None = None, *, basis: Tensor | None = None
    ) -> None:
        self.mean = _exact(mean)
        self._covariance = torch.zeros_like(self.mean) if covariance is None else _exact(covariance)
        self._basis = None if basis is None else _exact(basis)
        shape = self.mean.shape
        if len(shape) != 2 or self._covariance.shape not in (shape, (*shape, shape[1])):
            raise ValueError(
                f"A Gaussian needs a mean (n, C) and a covariance (n, C) or (n, C, C), not "
                f"{tuple(shape)} and {tuple(self._covariance.shape)}."
            )

    @property
    def variance(self) -> Tensor:
        """The diagonal of the covariance, (n, outputs)."""
        if self._basis is not None:
            return self._covariance @ self._basis.square().T
        if self._covariance.ndim == 3:
            return self._covariance.diagonal(dim1=1, dim2=2)
        return self._covariance

    def _for_probit(self) -> tuple[Tensor, Tensor]:
        """The logits, and their variance once the shift common to all is projected out."""
        spread, size = self._covariance, self.mean.shape[1]
        if size == 1:
            centred = self.variance
        elif self._basis is not None:
            centred = spread @ (self._basis - self._basis.mean(dim=0)).square().T
        else:  # the diagonal of PΣPᵀ, with P = I − 11ᵀ/C
            row_means = spread.mean(dim=2) if spread.ndim == 3 else spread / size
            centred = self.variance - 2 * row_means + row_means.mean(dim=1, keepdim=True)
        return self.mean[None], centred.clamp(min=0)

    def _draw(self, steps: range, generator: torch.Generator) -> Tensor:
        noise = _normal((len(steps), *self.mean.shape), generator)
        if self._covariance.ndim == 3:
            values, vectors = torch.linalg.eigh(self._covariance.nan_to_num(0, 0, 0))
            root = (vectors * values.clamp(min=0).sqrt()[:, None]) @ vectors.mT
            return self.mean + torch.einsum("ncd,snd->snc", root, noise)
        noise = noise * self._covariance.sqrt()
        return self.mean + (noise if self._basis is None else noise @ self._basis.T)


class Samples:
    """Equally likely outputs for each row.

    Args:
        values: (samples, n, outputs).
    """

    def __init__(self, values: Tensor) -> None:
        if values.ndim != 3:
            raise ValueError(f"Samples need shape (samples, n, C), not {tuple(values.shape)}.")
        self.values = _exact(values)
        self.mean = self.values.mean(dim=0)

    @property
    def variance(self) -> Tensor:
        """The variance of the equal mixture of the samples, (n, outputs)."""
        return (self.values - self.mean).square().mean(dim=0)

    def _for_probit(self) -> tuple[Tensor, Tensor]:
        return self.values, torch.zeros_like(self.mean)

    def _draw(self, steps: range, generator: torch.Generator) -> Tensor:
        return self.values[[step % len(self.values) for step in steps]]


Outputs: TypeAlias = Gaussian | Samples


def log_probit(logits: Tensor, variance: Tensor) -> Tensor:
    """The logarithm of the mean over s of softmax(fₛ / √(1 + π·variance / 8)) (eq. 2).

    Logits are centred first, because the formula, unlike softmax, would change if all were shifted.

    Args:
        logits: f, (samples, n, outputs); a Gaussian has one sample, its mean.
        variance: (n, outputs) or (n, 1).
    """
    if logits.shape[-1] > 1:
        logits = logits - logits.mean(dim=-1, keepdim=True)
    shrunk = logits * (1 + math.pi / 8 * variance).rsqrt()
    each = class_logits(shrunk).log_softmax(dim=-1)
    return each[0] if len(each) == 1 else each.logsumexp(dim=0) - math.log(len(each))


def probit(outputs: Outputs, residual: Tensor) -> Tensor:
    """Class probabilities with the residual variance (n,) integrated in closed form."""
    logits, variance = outputs._for_probit()
    return log_probit(logits, variance + residual[:, None]).exp()


def monte_carlo(
    outputs: Outputs, residual: Tensor, samples: int | None, generator: torch.Generator
) -> Tensor:
    """Class probabilities by Algorithm 1: the mean softmax of output draws plus residual draws."""
    if isinstance(outputs, Samples):  # whole rounds, so that every sample has the same weight
        size = len(outputs.values)
        samples = size * math.ceil((samples or size) / size)
    samples = samples or 100
    total = torch.zeros_like(class_logits(outputs.mean))
    stride = max(1, _DRAWN_AT_ONCE // total.numel())
    for start in range(0, samples, stride):
        draws = outputs._draw(range(samples)[start : start + stride], generator)
        draws = draws + residual.sqrt()[:, None] * _normal(draws.shape, generator)
        total += class_logits(draws).softmax(dim=-1).sum(dim=0)
    return total / samples


def _exact(tensor: Tensor) -> Tensor:
    return tensor.detach().cpu().double()


def _normal(shape: tuple[int, ...], generator: torch.Generator) -> Tensor:
    return torch.randn(shape, generator=generator, dtype=torch.float64)
