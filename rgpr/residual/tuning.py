"""Choosing each tap's σ² on cached outputs and kernel values."""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from rgpr.likelihoods import Likelihood
from rgpr.statistics.term import Goal, Tapped, Training

TRADE_OFFS = {"entropy": 1.0, "nll": 0.0, "ood": 0.5}  # each objective's default λ
# The mean variance that a tap may add to the validation data, relative to variance="auto". The
# floor keeps every σ² positive, and with it the limit far from the data.
_SHARES = (1e-5, 1e6)


def automatic(family: Likelihood, training: Training) -> tuple[Tensor, Tensor]:
    """The variances that "auto" stands for, and each output's share of the residual."""
    kernels = variance = torch.zeros(())
    rows = 0
    alone = ((None, values) for values in training.measures())
    for outputs, values in training.with_outputs() if family.HAS_NOISE else alone:
        variance = variance if outputs is None else variance + outputs.variance.sum(dim=0)
        kernels, rows = kernels + values.sum(dim=0), rows + len(values)
    sizes = torch.tensor([family.slight(variance)], dtype=torch.float64)
    if family.HAS_NOISE:  # tuning can leave the base with no variance, and the noise then decides
        noise = 0.0 if training.noise_std is None else training.noise_std.square()
        sizes = (0.02 * variance / rows).maximum(0.01 * noise - variance / rows / 4)
    return equal_shares(kernels / rows, sizes.mean().item()), (sizes / sizes.mean()).nan_to_num(1)


def tuned(inliers: Tapped, outliers: Tapped | None, goal: Goal) -> Tensor:
    """Each tap's σ² under the goal, from a start that is about as small as "auto"."""
    size = inliers.outputs.family.slight(inliers.outputs.variance)
    unit = equal_shares(inliers.measures.mean(dim=0), size)
    found = minimise(objective(goal.objective, inliers, outliers, goal.trade_off), unit)
    return found if goal.nll_tolerance is None else guard(found, inliers, goal.nll_tolerance)


def _residual(data: Tapped, variances: Tensor) -> Tensor:
    """What these σ² add to each output, (n, outputs) or (n, 1)."""
    return (data.measures @ variances)[:, None] * data.shares


def objective(
    name: str, inliers: Tapped, outliers: Tapped | None, trade_off: float
) -> Callable[[Tensor], Tensor]:
    """The loss as a function of the taps' variances.

    "entropy" is eq. 12: the inliers' mean entropy − λ·the outliers'. "nll" is the inliers' NLL.
    "ood" is that NLL − λ·the outliers' mean log-probability over all classes.
    """

    def log_probs(data: Tapped, variances: Tensor) -> Tensor:
        return data.outputs.log_probs(_residual(data, variances))

    def entropy(data: Tapped, variances: Tensor) -> Tensor:
        log_p = log_probs(data, variances)
        return -(log_p.exp() * log_p).sum(dim=1).mean()

    def loss(variances: Tensor) -> Tensor:
        if outliers is not None and name == "entropy":
            return entropy(inliers, variances) - trade_off * entropy(outliers, variances)
        nll = inliers.outputs.nll(_residual(inliers, variances))
        return nll if outliers is None else nll - trade_off * log_probs(outliers, variances).mean()

    return loss


def minimise(loss: Callable[[Tensor], Tensor], unit: Tensor) -> Tensor:
    """Run L-BFGS on log σ² to convergence from several starts, and return the best variances.

    Args:
        loss: A function of the variances.
        unit: Variances of the size of "auto", (taps,).
    """
    from scipy.optimize import minimize

    def value_and_gradient(logs: NDArray[np.float64]) -> tuple[float, NDArray[np.float64]]:
        with torch.enable_grad():
            point = torch.tensor(logs, requires_grad=True)
            value = loss(unit * point.exp())
            return value.item(), torch.autograd.grad(value, point)[0].numpy()

    taps = len(unit)
    # Gradients in log σ² vanish at both ends, so each tap also gets a start of its own.
    starts = [*np.full((taps, 2), [0.0, 5.0]).T, *(5.0 * np.eye(taps) if taps > 1 else [])]
    bounds = [tuple(map(math.log, _SHARES))] * taps
    options = {"ftol": 1e-11, "gtol": 1e-7}
    runs = [
        minimize(value_and_gradient, start, jac=True, bounds=bounds, options=options)
        for start in starts
    ]
    return unit * torch.from_numpy(min(runs, key=lambda run: run.fun).x).exp()


def guard(variances: Tensor, inliers: Tapped, tolerance: float) -> Tensor:
    """Shrink all variances by one factor, until the NLL is within `tolerance` of the base's."""
    residual, limit = _residual(inliers, variances), inliers.outputs.nll() + tolerance
    if inliers.outputs.nll(residual) <= limit:
        return variances
    low, high = 1e-15, 1.0
    while high / low > 1.0001:
        middle = math.sqrt(low * high)
        low, high = (
            (middle, high) if inliers.outputs.nll(middle * residual) <= limit else (low, middle)
        )
    return low * variances


def equal_shares(mean_kernels: Tensor, total: float) -> Tensor:
    """Variances with which the taps add equal parts of `total`.

    A tap that is constant on the data adds nothing there, and is treated as if its kernel were 1.
    """
    varies = mean_kernels > 1e-18
    return total / varies.sum().clamp(min=1).item() / mean_kernels.where(varies, 1.0)
