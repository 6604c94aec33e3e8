"""A number to add to each class's logit, for a network that has learnt the wrong class shares.

Class weights and balanced draws make a network expect rare classes too often. No temperature can
mend that.
"""

from __future__ import annotations

from dataclasses import replace

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from rgpr.likelihoods.scoring import Cached

_CHANCE = 0.001  # with which a network that has no bias seems to have one
_PRIOR = 3.0  # the standard deviation of each number


def class_bias(held_out: Cached, rows: int) -> Tensor | None:
    """In the unit of the logits, (outputs,); or None unless the rows clearly show a bias.

    Args:
        held_out: Plain logits with their targets.
        rows: How many independent rows they are worth.
    """
    from scipy.optimize import minimize
    from scipy.special import chdtri

    temperature, _ = held_out.best_temperature()
    logits = held_out.means / temperature

    def loss(point: NDArray[np.float64]) -> tuple[float, NDArray[np.float64]]:
        with torch.enable_grad():
            values = torch.tensor(point, requires_grad=True)  # the log of a factor, and the bias
            moved = replace(held_out, means=torch.addcmul(values[1:], logits, values[0].exp()))
            total = rows * moved.nll() + (values / _PRIOR).square().sum() / 2
            return total.item(), torch.autograd.grad(total, values)[0].numpy()

    # At the start, the gradient is each class's expected count less its true one. Pearson's test
    # compares that with chance, and the bias must also gain more than fitting it would cost.
    start, (d, q) = np.zeros(1 + logits.shape[2]), held_out.family.hessian(logits[0], None)
    variance = rows * (d - q.square()).mean(dim=0).numpy()
    freedom = max((variance / (variance + 1)).sum(), 1)
    if (loss(start)[1][1:] ** 2 / (variance + 1)).sum() < chdtri(freedom, _CHANCE) + freedom:
        return None
    best = torch.from_numpy(minimize(loss, start, jac=True, method="L-BFGS-B", tol=1e-7).x)
    return best[1:] * temperature / best[0].exp()
