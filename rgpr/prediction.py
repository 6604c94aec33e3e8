"""What base methods give (`Gaussian`, `Samples`), what users get (`Prediction`), and the links."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TypeAlias

import torch
from torch import Tensor

from rgpr._core.likelihoods import class_logits
from rgpr._core.precision import result

_DRAWN_AT_ONCE = 2**20  # numbers


@dataclass(frozen=True, eq=False)
class Prediction:
    """A model's answer for n inputs. Every tensor is float64 and on the CPU.

    Attributes:
        mean: The mean of the outputs (logits, for a classifier), (n, outputs).
        variance: Their variance, including the residual, (n, outputs).
        residual_variance: What RGPR added to each output, (n,); zero for a base method. A
            regression shares it out in each output's own unit, and this is the mean over them.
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
        basis: A matrix V, (outputs, k), if the covariances are V·diag(covariance)·Vᵀ with
            `covariance` of shape (n, k).
    """

    def __init__(
        self, mean: Tensor, covariance: Tensor | None = None, *, basis: Tensor | None = None
    ) -> None:
        self.mean = result(mean)
        self._covariance = torch.zeros_like(self.mean) if covariance is None else result(covariance)
        self._basis = None if basis is None else result(basis)
        shape = self.mean.shape
        widths = [shape[1:], shape[1:] * 2] if basis is None else [basis.shape[1:]]
        fits = self._covariance.shape[0] == shape[0] and self._covariance.shape[1:] in widths
        if len(shape) != 2 or not fits:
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
        return self.mean, centred.clamp(min=0)

    def _draw(self, steps: range, generator: torch.Generator) -> Tensor:
        spread, basis, size = self._covariance, self._basis, self.mean.shape[1]
        if basis is not None and size < basis.shape[1]:  # the full matrices are the smaller ones
            spread, basis = torch.stack([(basis * row) @ basis.T for row in spread]), None
        noise = _normal((len(steps), *spread.shape[:2]), generator)
        if spread.ndim == 3:
            values, vectors = torch.linalg.eigh(spread.nan_to_num(0, 0, 0))
            root = (vectors * values.clamp(min=0).sqrt()[:, None]) @ vectors.mT
            return self.mean + torch.einsum("ncd,snd->snc", root, noise)
        noise = noise * spread.sqrt()
        return self.mean + (noise if basis is None else noise @ basis.T)


class Summarised(Gaussian):
    """A Gaussian whose variances are at hand. The rest is made only if something is drawn.

    Args:
        mean: (n, outputs).
        variances: Side by side, (n, 2·outputs): as they are, and as the probit link sees them.
        whole: Makes the Gaussian itself.
    """

    def __init__(self, mean: Tensor, variances: Tensor, whole: Callable[[], Gaussian]) -> None:
        self.mean, self._whole, self._basis = result(mean), whole, None
        self._covariance, self._centred = result(variances).split_with_sizes([mean.shape[1]] * 2, 1)

    def _for_probit(self) -> tuple[Tensor, Tensor]:
        return self.mean, self._centred

    def _draw(self, steps: range, generator: torch.Generator) -> Tensor:
        return self._whole()._draw(steps, generator)


class Samples:
    """Equally likely outputs for each row.

    Args:
        values: (samples, n, outputs).
    """

    def __init__(self, values: Tensor) -> None:
        if values.ndim != 3:
            raise ValueError(f"Samples need shape (samples, n, C), not {tuple(values.shape)}.")
        self.values = result(values)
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


def for_probit(outputs: Outputs) -> tuple[Tensor, Tensor]:
    """The logits (samples, n, outputs), and their variance (n, outputs) as eq. 2 should see it."""
    logits, variance = outputs._for_probit()
    return logits if logits.ndim == 3 else logits[None], variance


def shrunk(logits: Tensor, variance: Tensor) -> Tensor:
    """F / √(1 + π·variance / 8), whose softmax is eq. 2; one value per class.

    Logits are centred first, because the formula, unlike softmax, would change if all were shifted.
    """
    if logits.shape[-1] > 1:
        logits = logits - logits.mean(dim=-1, keepdim=True)
    return class_logits(logits * torch.rsub(variance, 1, alpha=-math.pi / 8).rsqrt())


def log_probit(logits: Tensor, variance: Tensor) -> Tensor:
    """The logarithm of eq. 2, averaged over samples of the logits.

    Args:
        logits: (samples, n, outputs); a Gaussian has one sample, its mean.
        variance: (n, outputs) or (n, 1).
    """
    each = shrunk(logits, variance).log_softmax(dim=-1)
    return each[0] if len(each) == 1 else each.logsumexp(dim=0) - math.log(len(each))


def probit(outputs: Outputs, residual: Tensor | None = None) -> Tensor:
    """Class probabilities with the residual variance, (n,) or (n, 1), integrated in closed form."""
    logits, variance = outputs._for_probit()
    if residual is not None:
        variance = variance + (residual if residual.ndim == 2 else residual[:, None])
    probs = shrunk(logits, variance).softmax(dim=-1)
    return probs if probs.ndim == 2 else probs.mean(dim=0)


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


def _normal(shape: tuple[int, ...], generator: torch.Generator) -> Tensor:
    return torch.randn(shape, generator=generator, dtype=torch.float64)
