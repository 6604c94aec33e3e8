"""Real numbers, with Gaussian noise."""

import math
from typing import Self

import torch
from torch import Tensor

from rgpr.likelihoods.likelihood import Columns, Likelihood
from rgpr.outputs import Outputs
from rgpr.sums.errors import error_size

_SHARES = torch.logspace(-1, 0, 101, dtype=torch.float64, device="cpu")  # of the errors' size


class Numbers(Likelihood):
    """Each output is the mean of one target."""

    NAME = "regression"
    ANSWERS = ("mean", "std")
    COVERING = "interval(level)"
    noise: Tensor | None = None  # Each output's standard deviation, once it is estimated.

    @property
    def noise_variance(self) -> Tensor | float:
        """It is zero until the noise is known."""
        return 0.0 if self.noise is None else self.noise.square()

    def layout(self, shape: list[int], axis: int | None) -> tuple[list[int] | None, int | None]:
        """A forecast keeps its shape, but all its values are outputs of one row."""
        if axis is None and len(shape) != 3:
            return None, None
        return shape[1:], None

    def could_be_targets(self, shape: tuple[int, ...], outputs: int) -> bool:
        if not outputs:
            return len(shape) in (1, 2)
        return math.prod(shape[1:]) == outputs or len(shape) == 1

    def targets(self, values: Tensor, outputs: int, offset: int) -> Tensor:
        if outputs and values.numel() != len(values) * outputs:
            raise ValueError(
                f"Targets of shape {tuple(values.shape)} do not match the network's {outputs} "
                f"outputs: pass shape (rows, {outputs})."
            )
        return values.cpu().double().reshape(len(values), -1)

    def doubt(self, columns: Columns) -> Tensor:
        """The variance over the noise's."""
        if self.noise is None:
            return super().doubt(columns)
        return (columns["variance"] / self.noise_variance).mean(dim=1)

    def information(self, outputs: Outputs, added: Tensor) -> Tensor:
        """½·log det(I + Σ), with Σ the outputs' covariance in units of the noise."""
        if self.noise is None:
            raise AttributeError("The noise is not estimated yet: call fit(train) on the base.")
        covariances, added = outputs.covariances(), added / self.noise_variance
        if covariances.ndim == 2:
            found = (covariances / self.noise_variance + added).log1p().sum(dim=1)
        else:
            found = (covariances / self.noise.outer(self.noise) + (1 + added).diag_embed()).logdet()
        return found.nan_to_num(torch.inf, torch.inf) / 2

    def error_std(self, columns: Columns) -> Tensor:
        """The expected size of each error. An interval is a multiple of it."""
        assert self.noise is not None
        variance = columns["variance"]
        noise = self.noise.view(variance.shape[1:]) * columns.get("noise_scale", 1.0)
        return (variance + noise.square()).sqrt()

    def nonconformity(self, columns: Columns, targets: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        rows = torch.arange(len(targets))
        errors = (targets - columns["mean"]).abs()
        return errors / self.error_std(columns), torch.zeros_like(rows), rows

    def covering(self, columns: Columns, thresholds: Tensor) -> Columns:
        mean = columns["mean"]
        half = thresholds.view(mean.shape[1:]) * self.error_std(columns)
        half = half.nan_to_num(torch.inf, torch.inf)
        return {"lower": mean - half, "upper": mean + half}

    def nll(self, means: Tensor, variance: Tensor, targets: Tensor) -> Tensor:
        total = variance + self.noise_variance
        terms = (targets - means[0]).square() / total + (2 * math.pi * total).log()
        return terms.sum(dim=-1).mean() / 2

    def divergence(self, means: Tensor, variance: Tensor, wider: Tensor) -> Tensor:
        ratio = (variance + self.noise_variance) / (wider + self.noise_variance)
        return (ratio - 1 - ratio.log()).sum(dim=1).mean() / 2

    def sizes(self, mean: Tensor, targets: Tensor) -> Tensor:
        return (targets - mean).abs()

    def with_some_noise(self, mean: Tensor) -> Self:
        """A tenth of the outputs' own spread stands in for it."""
        if self.noise is not None:
            return self
        return type(self)(0.1 * mean.std(dim=0, correction=0).clamp(min=1e-15))

    def likeliest(self, mean: Tensor, variance: Tensor, targets: Tensor) -> Self:
        """It is the root mean square error if there is no variance, and at least a tenth.

        The rows must not be wild.
        """
        squares = (targets - mean).square()
        size = error_size(squares.mean(dim=0).sqrt(), targets.square().mean(dim=0).sqrt())
        low, high = torch.zeros_like(size).long(), torch.full_like(size, len(_SHARES) - 1).long()
        while (low < high).any():  # Each output bisects for the place where its loss stops falling.
            middle = (low + high) // 2
            between = (size * _SHARES[middle]).square() * _SHARES[1] / _SHARES[0]
            total = variance + between
            falls = (squares / total).sub_(1).div_(total).sum(dim=0) > 0
            low, high = (middle + 1).minimum(high).where(falls, low), high.where(falls, middle)
        return type(self)(size * _SHARES[low])

    def slight(self, variance: Tensor) -> float:
        return 0.01 * (variance + self.noise_variance).mean().item()

    def shares(self, variance: Tensor) -> Tensor:
        sizes = variance.mean(dim=0) + self.noise_variance
        return sizes / sizes.mean()

    def harm(self, shifts: Tensor, variance: Tensor) -> float:
        """It is measured in units of the noise."""
        added = variance + shifts.square().mean(dim=0)
        return (added / self.noise_variance).mean().item()

    def hessian(self, outputs: Tensor) -> tuple[Tensor, Tensor]:
        """The noise's precision, or 1 until that is known."""
        precision = torch.ones_like(outputs)
        if self.noise is not None:
            precision = precision / self.noise.to(outputs).square()
        return precision, torch.zeros_like(outputs)

    def training_loss(self, outputs: Tensor, targets: Tensor, units: Tensor) -> Tensor:
        errors = (outputs - targets.to(outputs)) / units.to(outputs)
        return errors.square().mean()
