"""What base methods give, a `Gaussian` or `Samples`, and the links from those to probabilities."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import TypeAlias

import torch
from torch import Tensor
from torch.nn import functional

from rgpr._core.precision import result

_DRAWN_AT_ONCE = 2**20  # numbers
Normal: TypeAlias = Callable[[tuple[int, ...]], Tensor]  # draws of the shape (draws, n, k)


class Gaussian:
    """A Gaussian over the outputs of each row.

    Args:
        mean: (n, outputs).
        covariance: Full matrices (n, outputs, outputs), their diagonals (n, outputs), one
            variance for all outputs (n, 1), or None for a point estimate.
        basis: A matrix V, (outputs, k), if the covariances are V·diag(covariance)·Vᵀ with
            `covariance` of shape (n, k).

    Examples:
        >>> rgpr.Gaussian(torch.zeros(1, 2), torch.tensor([[1.0, 4.0]])).variance.tolist()
        [[1.0, 4.0]]
    """

    _grid: tuple[int, ...] | None = None  # the inputs and their positions, if those are the rows
    _unbiased: Tensor | None = None  # the mean before a bias for each class was added to it

    def __init__(
        self, mean: Tensor, covariance: Tensor | None = None, *, basis: Tensor | None = None
    ) -> None:
        self.mean = result(mean)
        shape = self.mean.shape
        self._covariance = (
            self.mean.new_zeros(shape[0], 1) if covariance is None else result(covariance)
        )
        self._basis = None if basis is None else result(basis)
        widths = [(1,), shape[1:], shape[1:] * 2] if basis is None else [basis.shape[1:]]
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
        return self._covariance.expand_as(self.mean)

    def _for_probit(self) -> tuple[Tensor, Tensor]:
        """The logits, and their variance once the shift common to all is projected out."""
        spread, size = self._covariance, self.mean.shape[1]
        if size == 1:
            centred = self.variance
        elif self._basis is not None:
            centred = spread @ (self._basis - self._basis.mean(dim=0)).square().T
        elif spread.shape[1:] == (1,):
            return self.mean, spread * (1 - 1 / size)
        else:  # the diagonal of PΣPᵀ, with P = I − 11ᵀ/C
            row_means = spread.mean(dim=2) if spread.ndim == 3 else spread / size
            centred = self.variance - 2 * row_means + row_means.mean(dim=1, keepdim=True)
        return self.mean, centred.clamp(min=0)

    def _draw(self, steps: range, normal: Normal) -> Tensor:
        spread, basis, size = self._covariance, self._basis, self.mean.shape[1]
        if basis is not None and size < basis.shape[1]:  # the full matrices are the smaller ones
            spread, basis = torch.stack([(basis * row) @ basis.T for row in spread]), None
        noise = normal((len(steps), len(spread), size if basis is None else basis.shape[1]))
        if spread.ndim == 3:
            values, vectors = torch.linalg.eigh(spread.nan_to_num(0, 0, 0))
            root = (vectors * values.clamp(min=0).sqrt()[:, None]) @ vectors.mT
            return self.mean + torch.einsum("ncd,snd->snc", root, noise)
        noise = noise * spread.sqrt()
        return self.mean + (noise if basis is None else noise @ basis.T)


class Summarised(Gaussian):
    """A Gaussian with a `basis`, whose variances are at hand.

    Args:
        mean: (n, outputs).
        columns: Side by side, each (n, outputs): the variances; the same as the probit link sees
            them; and, unless nothing will be drawn, the variances along the basis.
        basis: See `Gaussian`.
    """

    def __init__(self, mean: Tensor, columns: Tensor, basis: Tensor | None) -> None:
        self.mean, self._basis = result(mean), basis
        pieces: list[Tensor] = result(columns).split(mean.shape[1], dim=1)
        self._variance, self._centred, *along = pieces
        self._covariance = along[0] if along else self._variance

    @property
    def variance(self) -> Tensor:
        """The diagonal of the covariance, (n, outputs)."""
        return self._variance

    def _for_probit(self) -> tuple[Tensor, Tensor]:
        return self.mean, self._centred


class Samples:
    """Equally likely outputs for each row.

    Args:
        values: (samples, n, outputs).

    Examples:
        >>> rgpr.Samples(torch.tensor([[[0.0, 1.0]], [[2.0, 5.0]]])).mean.tolist()
        [[1.0, 3.0]]
    """

    _grid = _unbiased = None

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
        return self.values, torch.zeros_like(self.mean[:, :1])

    def _draw(self, steps: range, normal: Normal) -> Tensor:
        return self.values[[step % len(self.values) for step in steps]]


Outputs: TypeAlias = Gaussian | Samples


def class_logits(outputs: Tensor) -> Tensor:
    """One logit per class: a single logit f stands for the two logits 0 and f."""
    return functional.pad(outputs, (1, 0)) if outputs.shape[-1] == 1 else outputs


def for_probit(outputs: Outputs) -> tuple[Tensor, Tensor]:
    """The logits (samples, n, outputs), and their variance as eq. 2 should see it."""
    logits, variance = outputs._for_probit()
    return logits if logits.ndim == 3 else logits[None], variance


def own_mean(outputs: Outputs) -> Tensor:
    """The mean without any bias for each class, which decides the labels."""
    return outputs.mean if outputs._unbiased is None else outputs._unbiased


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
    total, drawn = torch.zeros_like(class_logits(outputs.mean)), 0
    for probs in drawn_probs(outputs, residual, samples, partial(_normal, generator)):
        total, drawn = total.add_(probs.sum(dim=0)), drawn + len(probs)
    return total / drawn


def drawn_probs(
    outputs: Outputs, residual: Tensor, samples: int | None, normal: Normal, stride: int = 0
) -> Iterator[Tensor]:
    """The softmax of each of those draws, `stride` or some at a time: (draws, n, classes)."""
    if isinstance(outputs, Samples):  # whole rounds, so that every sample has the same weight
        size = len(outputs.values)
        samples = size * math.ceil((samples or size) / size)
    samples = samples or 100
    stride = stride or max(1, _DRAWN_AT_ONCE // class_logits(outputs.mean).numel())
    for start in range(0, samples, stride):
        draws = outputs._draw(range(samples)[start : start + stride], normal)
        draws = draws + residual.sqrt()[:, None] * normal(draws.shape)
        yield class_logits(draws).softmax(dim=-1)


def covariances(outputs: Outputs) -> Tensor:
    """Each row's covariance: (n, outputs, outputs), or (n, outputs) if it is diagonal."""
    if isinstance(outputs, Samples):
        deviations = (outputs.values - outputs.mean).transpose(0, 1)
        return deviations.mT @ deviations / len(outputs.values)
    spread, basis = outputs._covariance, outputs._basis
    if basis is not None:
        return (basis * spread[:, None]) @ basis.T
    return spread if spread.ndim == 3 else outputs.variance


def same_for_all_rows() -> Normal:
    """Draws that all rows share, so that a row's result does not depend on its batch."""
    generator = torch.Generator().manual_seed(0)
    return lambda shape: _normal(generator, (shape[0], 1, shape[2])).expand(shape)


def _normal(generator: torch.Generator, shape: tuple[int, ...]) -> Tensor:
    return torch.randn(shape, generator=generator, dtype=torch.float64, device="cpu")
