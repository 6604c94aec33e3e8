"""Tuning the base method of `rgpr.fit`: a bias for each class, a temperature, a prior, a noise."""

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from rgpr.bases.laplace.last_layer import LastLayer, under_priors
from rgpr.bases.laplace.prior import with_likeliest_prior
from rgpr.intake.passes import Pass
from rgpr.likelihoods import Classes, Likelihood, Numbers
from rgpr.likelihoods.held_out import HeldOut
from rgpr.outputs import Gaussian
from rgpr.predictor import Predictor
from rgpr.sums.errors import ErrorSums

_CHANCE = 0.001  # A network that has no bias seems to have one so often.
_BIAS_PRIOR = 3.0  # The standard deviation of each class's bias.
_RULED_OUT = 100.0  # A logit so far below the others has no probability.
_PRIORS = [10.0**power for power in (20, *range(8, -5, -1))]
_NEGLIGIBLE = 1e-4  # a variance of the tempered logits


def tuned_base(base: Predictor, rows: Pass, trained: Tensor) -> Predictor:
    """With all that held-out rows can choose. `trained` are the training rows' `class_counts`."""
    if rows.targets is None or rows.inputs is None:
        return base
    posterior: Any = base.posterior
    plain = HeldOut.of(base.likelihood, [Gaussian(rows.outputs)], rows.targets)
    if isinstance(base.likelihood, Numbers):
        if isinstance(posterior, LastLayer):
            errors = ErrorSums().add(rows.outputs, rows.targets)
            return with_likeliest_prior(base, errors, partial(under_priors, rows))
        best = plain[plain.ordinary()].with_likeliest_noise()
        return base.changed(likelihood=best.likelihood, tuned=True)
    lacking = (trained > 0) & (class_counts(base.likelihood, rows.outputs, rows.targets) == 0)
    bias = _class_bias(plain[plain.ordinary()], len(rows.inputs.unique()), lacking)
    if bias is not None:
        posterior, plain = replace(posterior, bias=bias), replace(plain, means=plain.means + bias)
    ordinary = plain.ordinary()
    if isinstance(posterior, LastLayer):
        posterior = replace(posterior, shared=isinstance(base.likelihood, Classes))
        return _with_prior_and_temperature(base.changed(posterior=posterior), rows[ordinary])
    temperature, _ = plain[ordinary].best_temperature()
    return base.changed(posterior=replace(posterior, temperature=temperature))


def class_counts(likelihood: Likelihood, outputs: Tensor, targets: Tensor | None) -> Tensor:
    """How many rows have each class or label. Without targets, the network's guess counts."""
    labels = likelihood.guess(outputs).cpu() if targets is None else targets
    if labels.ndim == 2:
        return labels.sum(dim=0)
    return labels.bincount(minlength=likelihood.class_count(outputs.shape[1]))


def _with_prior_and_temperature(base: Predictor, rows: Pass) -> Predictor:
    """The tightest prior leaves next to no variance, so this beats or ties a temperature alone."""
    found: list[tuple[float, float, float]] = []  # The loss, the prior and the temperature.
    temperature = 1.0
    for prior, outputs in zip(_PRIORS, under_priors(rows, base, _PRIORS), strict=True):
        if found and outputs.variance.max() < _NEGLIGIBLE * temperature**2:
            continue  # It is the same as the first.
        temperature, loss = outputs.best_temperature(temperature)
        base.reader.finite(torch.tensor(loss))
        if found and loss > min(found)[0] + 0.1:
            break
        found.append((loss, prior, temperature))
    # The best may owe its lead to chance, so the tightest is taken that is about as good.
    _, prior, temperature = next(each for each in found if each[0] <= min(found)[0] + 0.002)
    posterior: Any = base.posterior
    posterior = replace(posterior, prior=prior, temperature=temperature)
    return base.changed(posterior=posterior, tuned=True)


def _class_bias(held_out: HeldOut, rows: int, lacking: Tensor) -> Tensor | None:
    """A number to add to each logit, or None unless so many independent rows clearly show one.

    Class weights and balanced draws make a network expect rare classes too often. No temperature
    can mend that. A class that only these rows are `lacking` takes no part, and gets no bias.
    """
    from scipy.optimize import minimize
    from scipy.special import chdtri

    if len(lacking) > held_out.means.shape[2]:  # One logit serves two classes, and needs both.
        if lacking.any():
            return None
        lacking = lacking[1:]
    lowest = held_out.means.amin(dim=2, keepdim=True).clamp(max=0)
    held_out = replace(held_out, means=held_out.means.where(~lacking, lowest - _RULED_OUT))
    temperature, _ = held_out.best_temperature()
    logits = held_out.means / temperature

    def loss(point: NDArray[np.float64]) -> tuple[float, NDArray[np.float64]]:
        with torch.enable_grad():
            values = torch.tensor(point, requires_grad=True)  # The log of a factor, and the bias.
            moved = replace(held_out, means=torch.addcmul(values[1:], logits, values[0].exp()))
            total = rows * moved.nll() + (values / _BIAS_PRIOR).square().sum() / 2
            return total.item(), torch.autograd.grad(total, values)[0].numpy()

    # At the start, the gradient is each class's expected count less its true one. Pearson's test
    # compares that with chance, and the bias must also gain more than fitting it would cost.
    start = np.zeros(1 + logits.shape[2])
    excess = loss(start)[1][1:]
    d, q = held_out.likelihood.hessian(logits[0])
    variance = rows * (d - q.square()).mean(dim=0).numpy()
    freedom = max((variance / (variance + 1)).sum(), 1)
    if (excess**2 / (variance + 1)).sum() < chdtri(freedom, _CHANCE) + freedom:
        return None
    best = torch.from_numpy(minimize(loss, start, jac=True, method="L-BFGS-B", tol=1e-7).x)
    return best[1:] * temperature / best[0].exp()
