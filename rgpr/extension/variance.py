"""How much variance radial taps add near the data: where doubt helps, and no more than is harmless.

docs/extension.md explains both rules.
"""

import math
from functools import cache

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from rgpr.likelihoods import Numbers
from rgpr.likelihoods.held_out import HeldOut

_CLEAN = 3.0  # The tuning rows count so many times as much as their damaged copies.
_BOUNDS = (-20.0, 8.0)  # Of the logarithm of what a term adds to the average copy.
_HANDFUL = 5  # So many tuning rows allow a classifier a σ² of 1 at most.
_SHARE = 0.05  # σ² may cost a classifier this share of its NLL at most.


def rehearsed(clean: HeldOut, clean_terms: Tensor, copies: HeldOut, terms: Tensor) -> Tensor:
    """The σ² of each term that suits the tuning rows and their damaged copies best.

    So a tap earns variance only where being far there goes with being wrong.

    Args:
        clean: The base's outputs for the tuning rows.
        clean_terms: What each term adds to those at σ² = 1, (n, terms).
        copies: The base's outputs for the copies.
        terms: The same for them.
    """
    from scipy.optimize import minimize

    units = 1 / (terms.mean(dim=0) + 1e-3)

    def loss(logs: NDArray[np.float64]) -> tuple[float, NDArray[np.float64]]:
        with torch.enable_grad():
            point = torch.tensor(logs, requires_grad=True)
            variances = (units * point.exp())[:, None]
            total = _CLEAN * clean.nll(clean_terms @ variances) + copies.nll(terms @ variances)
            return total.item(), torch.autograd.grad(total, point)[0].numpy()

    start = np.full(len(units), -1.0)
    best = minimize(loss, start, jac=True, bounds=[_BOUNDS] * len(units), tol=1e-7)
    return units * torch.from_numpy(best.x).exp()


def allowed(
    outputs: HeldOut, fenced: Tensor, kernel: Tensor, tolerance: float | None, expected: float
) -> float:
    """The σ² at which the NLL first rises by `tolerance`, or by 5 % of a classifier's.

    A few lucky targets can hide that rise. So the rise that the base itself expects, which needs
    no targets, is limited too. The NLL also hides what happens to a rare class, so
    no class's expected count may move by more than 5 % and two rows.

    Args:
        outputs: The base's. If they have no targets, only the later rules hold.
        fenced: The residual at σ² = 0.
        kernel: What σ² = 1 adds to that.
        tolerance: In nats. Without one, σ² is so small that it hardly changes a prediction.
        expected: The share of `tolerance` that the expected rise may reach.
    """
    from scipy.optimize import brentq

    if tolerance is None:
        return outputs.likelihood.slight(outputs.variance) / max(kernel.mean().item(), 0.1)

    def nll(residual: Tensor) -> float:
        return 0.0 if outputs.targets is None else outputs.nll(residual).item()

    plain, counts = nll(fenced), outputs.counts(torch.zeros_like(kernel))
    if isinstance(outputs.likelihood, Numbers):
        unit = (outputs.variance + outputs.likelihood.noise_variance).mean().item()
        limit, harmless, most = plain + tolerance, 0.0, math.inf
    else:
        unit, limit = 1.0, plain + min(tolerance, _SHARE * plain)
        harmless = 1e-3 * tolerance / max(kernel.max().item(), 1e-30)
        most = (len(kernel) / _HANDFUL) ** 2  # A handful of rows may all be central by chance.

    @cache
    def excess(log: float) -> float:
        added = math.exp(log) * unit * kernel
        moved = (outputs.counts(added) - counts).abs() / (_SHARE * counts + 2) - 1
        rules = [outputs.cost(added).item() - expected * tolerance, *(tolerance * moved).tolist()]
        if outputs.targets is not None:
            rules.append(nll(fenced + added) - limit)
        return max(rules)

    # At first it may even lower the NLL, so go up in steps, from where it surely does no harm.
    low, step = math.log(min(max(harmless, 1e-12), 1e6)), math.log(10)
    while excess(low + step) <= 0:
        low += step
        if low >= math.log(1e6):
            return min(1e6 * unit, most)
    if excess(low) < 0:
        low = brentq(excess, low, low + step, xtol=2e-4) - 5e-4
    return min(math.exp(low) * unit, most)
