"""Real numbers, with Gaussian noise."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from rgpr.likelihoods.likelihood import Likelihood
from rgpr.likelihoods.outputs import Outputs, covariances


class Numbers(Likelihood):
    """Each output is the mean of one target."""

    HAS_NOISE = True

    def targets(self, values: Tensor, outputs: int | None, offset: int) -> Tensor:
        """As float64 (n, outputs)."""
        if outputs and values.numel() != len(values) * outputs:
            raise ValueError(
                f"Targets of shape {tuple(values.shape)} do not match the network's {outputs} "
                f"outputs: pass shape (rows, {outputs})."
            )
        return values.cpu().double().reshape(len(values), -1)

    def could_be_targets(self, shape: Sequence[int], outputs: int | None) -> bool:
        """One number for each row and output."""
        return len(shape) == 1 or (len(shape) == 2 and outputs in (None, shape[1]))

    def doubt(self, probs: Tensor | None, variance: Tensor, noise: Tensor | None) -> Tensor | None:
        """The variance over the noise's, once that is known."""
        return None if noise is None else (variance / noise.square()).mean(dim=1)

    def nonconformity(
        self, targets: Tensor, mean: Tensor, std: Tensor | None, probs: Tensor | None
    ) -> tuple[Tensor, Tensor, Tensor]:
        """The error in standard deviations."""
        assert std is not None
        rows = torch.arange(len(targets))
        return (targets - mean).abs() / std, 0 * rows, rows

    def information(self, outputs: Outputs, added: Tensor, noise: Tensor | None) -> Tensor:
        """½·log det(I + Σ), with Σ the outputs' covariance in units of the noise."""
        if noise is None:
            raise AttributeError("The noise is not estimated yet: call fit(train) on the base.")
        spread, added = covariances(outputs), added / noise.square()
        if spread.ndim == 2:
            found = (spread / noise.square() + added).log1p().sum(dim=1)
        else:
            found = (spread / noise.outer(noise) + (1 + added).diag_embed()).logdet()
        return found.nan_to_num(torch.inf, torch.inf) / 2

    def nll(self, targets: Tensor, means: Tensor, variance: Tensor) -> Tensor:
        """Summed over the outputs."""
        return gaussian_nll(targets, means[0], variance)

    def divergence(self, means: Tensor, variance: Tensor, wider: Tensor) -> Tensor:
        """Between two Gaussians of one mean."""
        ratio = variance / wider
        return (ratio - 1 - ratio.log()).sum(dim=1).mean() / 2

    def sizes(self, targets: Tensor, mean: Tensor) -> Tensor:
        """The absolute errors."""
        return (targets - mean).abs()

    def slight(self, variance: Tensor) -> float:
        """A hundredth of it."""
        return 0.01 * variance.mean().item()

    def drawn_gradient(self, d: Tensor, q: Tensor, random: np.random.RandomState) -> Tensor:
        """A draw of the noise, over its variance."""
        return d.sqrt() * torch.from_numpy(random.standard_normal(d.shape)).to(d)

    def hessian(self, outputs: Tensor, noise: Tensor | None) -> tuple[Tensor, Tensor]:
        """The noise's precision, or 1 until that is known."""
        precision = outputs.new_ones(()) if noise is None else noise.to(outputs).pow(-2)
        return precision.expand_as(outputs), torch.zeros_like(outputs)

    def training_loss(self, outputs: Tensor, targets: Tensor, units: Tensor) -> Tensor:
        """The mean squared error of standardised targets."""
        return ((outputs - targets.to(outputs)) / units.to(outputs)).square().mean()


def gaussian_nll(targets: Tensor, mean: Tensor, variance: Tensor) -> Tensor:
    """−log N(targets | mean, variance), summed over outputs and averaged over rows."""
    terms = (targets - mean).square() / variance + (2 * torch.pi * variance).log()
    return terms.sum(dim=-1).mean() / 2
