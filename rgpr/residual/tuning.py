"""Choosing each tap's σ², on outputs and kernel values that are computed once."""

import math
from collections.abc import Callable, Iterable

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from rgpr.intake.data.batches import Data, repeatable
from rgpr.intake.data.inputs import Inputs
from rgpr.intake.taps.plan import Plan
from rgpr.likelihoods import Numbers
from rgpr.predictor import Predictor
from rgpr.residual.outliers import Outliers
from rgpr.residual.tunable import Goal, Measured, measure

TRADE_OFFS = {"entropy": 1.0, "nll": 0.0, "ood": 0.5}  # Each objective's default λ.
# A tap may add so many times as much to the validation data as variance="auto" would. The floor
# keeps every σ² positive, and with it the limit far from the data.
_BOUNDS = (1e-5, 1e6)


def automatic(predictor: Predictor, training: Iterable[Inputs]) -> tuple[Tensor, Tensor | None]:
    """The variances that "auto" stands for, and each output's share of the residual."""
    likelihood = predictor.likelihood
    if not isinstance(likelihood, Numbers):  # The base's own variance does not matter then.
        predictor = predictor.changed(posterior=predictor.posterior.central())
    kernels = variance = torch.zeros(())
    rows = 0
    for x in training:
        outputs, measures = measure(predictor, x)
        kernels = kernels + measures.sum(dim=0)
        variance = variance + outputs.variance.sum(dim=0)
        rows += len(x)
    kernels, variance = kernels / rows, variance / rows
    if not isinstance(likelihood, Numbers):
        return _equal_shares(kernels, likelihood.slight(variance)), None
    # Tuning can leave the base with no variance, and the noise decides then.
    sizes = (0.02 * variance).maximum(0.01 * likelihood.noise_variance - variance / 4)
    return _equal_shares(kernels, sizes.mean().item()), (sizes / sizes.mean()).nan_to_num(1)


def measured(
    predictor: Predictor, plan: Plan, validation: Data, outliers: Data, goal: Goal
) -> tuple[Measured, Measured | None]:
    """The validation data, and the outliers if the goal needs some. It makes any that it lacks."""
    reader = predictor.reader
    if goal.objective == "nll" and outliers is not None:
        raise ValueError("objective='nll' uses no outliers: leave them out.")
    if goal.objective != "nll" and outliers is None:
        validation, maker = repeatable(validation), Outliers(plan)
        examples = maker.observing(reader.examples(validation, "Tuning"))
        strange = maker.like(reader.examples(validation, "Tuning"), goal.seed)
    else:
        examples, strange = reader.examples(validation, "Tuning"), reader.inputs(outliers, "Tuning")
    inliers = Measured.of(predictor, examples, goal.seed)
    inliers.outputs.check_labels()
    if goal.objective == "nll":
        return inliers, None
    return inliers, Measured.of(predictor, ((x, None) for x in strange), goal.seed)


def tuned(inliers: Measured, outliers: Measured | None, goal: Goal) -> Tensor:
    """Each tap's σ² under the goal, from a start that is about as small as "auto"."""

    def loss(variances: Tensor) -> Tensor:
        if outliers is None:
            return inliers.outputs.nll(_residual(inliers, variances))
        far = outliers.outputs.log_probs(_residual(outliers, variances))
        if goal.objective == "ood":
            return inliers.outputs.nll(_residual(inliers, variances)) - goal.trade_off * far.mean()
        near = inliers.outputs.log_probs(_residual(inliers, variances))
        return _entropy(near) - goal.trade_off * _entropy(far)  # This is eq. 12.

    slight = inliers.outputs.likelihood.slight(inliers.outputs.variance)
    found = _minimise(loss, _equal_shares(inliers.measures.mean(dim=0), slight))
    return found if goal.nll_tolerance is None else _guarded(found, inliers, goal.nll_tolerance)


def _residual(data: Measured, variances: Tensor) -> Tensor:
    return data.shared_out((data.measures @ variances)[:, None])


def _entropy(log_probs: Tensor) -> Tensor:
    return -(log_probs.exp() * log_probs).sum(dim=1).mean()


def _minimise(loss: Callable[[Tensor], Tensor], start: Tensor) -> Tensor:
    """Run L-BFGS on log σ² to convergence from several starts, and return the best variances."""
    from scipy.optimize import minimize

    def with_gradient(logs: NDArray[np.float64]) -> tuple[float, NDArray[np.float64]]:
        with torch.enable_grad():
            point = torch.tensor(logs, requires_grad=True)
            value = loss(start * point.exp())
            return value.item(), torch.autograd.grad(value, point)[0].numpy()

    taps = len(start)
    starts = [np.zeros(taps), np.full(taps, 5.0)]
    if taps > 1:  # Gradients in log σ² vanish at both ends, so each tap gets a start of its own.
        starts += list(5.0 * np.eye(taps))
    settings = {"bounds": [np.log(_BOUNDS)] * taps, "options": {"ftol": 1e-11, "gtol": 1e-7}}
    runs = [minimize(with_gradient, logs, jac=True, **settings) for logs in starts]
    return start * torch.from_numpy(min(runs, key=lambda run: run.fun).x).exp()


def _guarded(variances: Tensor, inliers: Measured, tolerance: float) -> Tensor:
    """Shrink all variances by one factor, until the NLL is within `tolerance` of the base's."""
    residual, limit = _residual(inliers, variances), inliers.outputs.nll() + tolerance
    if inliers.outputs.nll(residual) <= limit:
        return variances
    low, high = 1e-15, 1.0
    while high / low > 1.0001:
        middle = math.sqrt(low * high)
        if inliers.outputs.nll(middle * residual) <= limit:
            low = middle
        else:
            high = middle
    return low * variances


def _equal_shares(mean_kernels: Tensor, total: float) -> Tensor:
    """Variances with which the taps add equal parts of `total`.

    A tap that is constant on the data adds nothing there, and is treated as if its kernel were 1.
    """
    varies = mean_kernels > 1e-18
    return total / max(int(varies.sum()), 1) / mean_kernels.where(varies, 1.0)
