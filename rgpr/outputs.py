"""What a base method gives, a `Gaussian` or `Samples`, and the links from that to probabilities."""

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple, TypeAlias

import torch
from torch import Tensor
from torch.nn import functional

from rgpr.precision import Place

Normal: TypeAlias = Callable[[tuple[int, ...]], Tensor]  # It draws the shape (draws, n, k).
_DRAWN_AT_ONCE = 2**20  # numbers


class Draws(NamedTuple):
    """How Algorithm 1 samples the probabilities."""

    samples: int | None
    generator: torch.Generator

    def normal(self, shape: tuple[int, ...]) -> Tensor:
        """Standard normal numbers."""
        return torch.randn(shape, generator=self.generator, dtype=torch.float64, device="cpu")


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

    def __init__(
        self, mean: Tensor, covariance: Tensor | None = None, *, basis: Tensor | None = None
    ) -> None:
        if covariance is None:
            covariance = mean.new_zeros(mean.shape[0], 1)
        row = mean.shape[1:]
        allowed = [(1,), row, row * 2] if basis is None else [basis.shape[1:]]
        fits = covariance.shape[0] == mean.shape[0] and covariance.shape[1:] in allowed
        if mean.ndim != 2 or not fits:
            raise ValueError(
                f"A Gaussian needs a mean (n, C) and a covariance (n, C) or (n, C, C), not "
                f"{tuple(mean.shape)} and {tuple(covariance.shape)}."
            )
        self.mean = mean
        self.covariance = covariance
        self.basis = basis

    @property
    def variance(self) -> Tensor:
        """The diagonal of the covariance, (n, outputs)."""
        if self.basis is not None:
            return self.covariance @ self.basis.square().T
        if self.covariance.ndim == 3:
            return self.covariance.diagonal(dim1=1, dim2=2)
        return self.covariance.expand_as(self.mean)

    def converted(self, place: Place) -> "Gaussian":
        """The same in another type or on another device."""
        basis = None if self.basis is None else place(self.basis)
        return Gaussian(place(self.mean), place(self.covariance), basis=basis)

    def for_probit(self) -> tuple[Tensor, Tensor]:
        """The logits, and their variance without the shift that is common to all.

        Softmax ignores that shift, so the data say nothing about it. Eq. 2 would take its large
        variance for doubt about the class.
        """
        covariance, size = self.covariance, self.mean.shape[1]
        if size == 1:
            return self.mean, self.variance.clamp(min=0)
        if self.basis is not None:
            centred = self.basis - self.basis.mean(dim=0)
            return self.mean, covariance @ centred.square().T
        if covariance.shape[1:] == (1,):
            return self.mean, covariance * (1 - 1 / size)
        # This is the diagonal of PΣPᵀ, with P = I − 11ᵀ/C.
        row_means = covariance.mean(dim=2) if covariance.ndim == 3 else covariance / size
        centred = self.variance - 2 * row_means + row_means.mean(dim=1, keepdim=True)
        return self.mean, centred.clamp(min=0)

    def covariances(self) -> Tensor:
        """Each row's matrix, (n, outputs, outputs), or (n, outputs) if it is diagonal."""
        if self.basis is not None:
            return (self.basis * self.covariance[:, None]) @ self.basis.T
        return self.covariance if self.covariance.ndim == 3 else self.variance

    def draw(self, steps: range, normal: Normal) -> Tensor:
        """One draw of the outputs for each step, (steps, n, outputs)."""
        rows, size = self.mean.shape
        if self.basis is not None and self.basis.shape[1] <= size:
            noise = normal((len(steps), *self.covariance.shape))
            return self.mean + (noise * self.covariance.sqrt()) @ self.basis.T
        covariances, noise = self.covariances(), normal((len(steps), rows, size))
        if covariances.ndim == 2:
            return self.mean + noise * covariances.sqrt()
        values, vectors = torch.linalg.eigh(covariances.nan_to_num(0, 0, 0))
        root = (vectors * values.clamp(min=0).sqrt()[:, None]) @ vectors.mT
        return self.mean + torch.einsum("ncd,snd->snc", root, noise)

    def one_by_one(self) -> "Gaussian":
        """With each output of each row as a row of its own."""
        return Gaussian(self.mean.reshape(-1, 1), self.variance.reshape(-1, 1))


class Samples:
    """Equally likely outputs for each row.

    Args:
        values: (samples, n, outputs).

    Examples:
        >>> rgpr.Samples(torch.tensor([[[0.0, 1.0]], [[2.0, 5.0]]])).mean.tolist()
        [[1.0, 3.0]]
    """

    def __init__(self, values: Tensor) -> None:
        if values.ndim != 3:
            raise ValueError(f"Samples need shape (samples, n, C), not {tuple(values.shape)}.")
        self.values = values
        self.mean = values.mean(dim=0)

    @property
    def variance(self) -> Tensor:
        """The variance of the equal mixture of the samples, (n, outputs)."""
        return (self.values - self.mean).square().mean(dim=0)

    def converted(self, place: Place) -> "Samples":
        return Samples(place(self.values))

    def for_probit(self) -> tuple[Tensor, Tensor]:
        return self.values, torch.zeros_like(self.mean[:, :1])

    def covariances(self) -> Tensor:
        deviations = (self.values - self.mean).transpose(0, 1)
        return deviations.mT @ deviations / len(self.values)

    def draw(self, steps: range, normal: Normal) -> Tensor:
        return self.values[[step % len(self.values) for step in steps]]

    def one_by_one(self) -> "Samples":
        return Samples(self.values.flatten(1)[..., None])


Outputs: TypeAlias = Gaussian | Samples


def class_logits(outputs: Tensor) -> Tensor:
    """One logit per class: a single logit f stands for the two logits 0 and f."""
    return functional.pad(outputs, (1, 0)) if outputs.shape[-1] == 1 else outputs


def shrunk(logits: Tensor, variance: Tensor) -> Tensor:
    """The logits over √(1 + π·variance / 8). Their softmax is the probit approximation, eq. 2.

    If their variances differ they are centred first, or a shift of all would change the result.
    """
    if variance.shape[-1] > 1:
        logits = logits - logits.mean(dim=-1, keepdim=True)
    return class_logits(logits * (math.pi / 8 * variance + 1).rsqrt())


def log_probit(logits: Tensor, variance: Tensor) -> Tensor:
    """The logarithm of eq. 2, averaged over samples of the logits, (samples, n, outputs)."""
    return log_mean(shrunk(logits, variance).log_softmax(dim=-1))


def log_mean(logs: Tensor) -> Tensor:
    """The logarithm of the mean over the first axis, from the logarithms of the values."""
    if len(logs) == 1:
        return logs[0]
    return logs.logsumexp(dim=0) - math.log(len(logs))


def drawn_probs(
    outputs: Outputs, residual: Tensor, samples: int | None, normal: Normal, stride: int = 0
) -> Iterator[Tensor]:
    """Algorithm 1: the softmax of a draw of the outputs plus a draw of the residual, (n, 1).

    It yields `stride` draws at a time, or as many as fit into the memory: (draws, n, classes).
    """
    if isinstance(outputs, Samples):  # Only whole rounds give every sample the same weight.
        size = len(outputs.values)
        samples = size * math.ceil((samples or size) / size)
    steps = range(samples or 100)
    stride = stride or max(1, _DRAWN_AT_ONCE // class_logits(outputs.mean).numel())
    for start in steps[::stride]:
        draws = outputs.draw(steps[start : start + stride], normal)
        draws = draws + residual.sqrt() * normal(draws.shape)
        yield class_logits(draws).softmax(dim=-1)
