"""Putting the radial taps' measures on one scale, and choosing σ², from inliers alone."""

from __future__ import annotations

import math
from collections.abc import Callable

import torch
from torch import Tensor

from rgpr import kernels
from rgpr._core.constants import Constants
from rgpr._data import wild
from rgpr._data.seen import first_copies
from rgpr.posteriors.scoring import Cached
from rgpr.residual.spaces.radial import Measures, Radial, evidence
from rgpr.residual.tuning import Tapped

_FENCE = 1e6  # a classifier's σ_f²
_STRAIGHT = 1e6  # an s so large that s·asinh(u/s) is u
_SHARE = 0.05  # of a classifier's NLL, that σ² may cost at most


def tuned(
    space: Callable[..., Radial], inliers: Tapped, regression: bool, tolerance: float | None
) -> tuple[Constants, float]:
    """The scales and σ². Without a tolerance, σ² adds as little as RGPR's "auto" does.

    Args:
        space: Makes the space from σ², in a list, and the scales.
        inliers: With the radial measures for kernels.
        regression: Or else a classifier.
        tolerance: By how much the NLL may rise, in nats.
    """
    unscaled = space([0.0])
    outputs, measures = inliers.outputs, unscaled.split(inliers.kernels)
    once = first_copies(inliers.kernels)  # or one much repeated row would be the median
    scales = _scales(unscaled.split(inliers.kernels[once]), outputs[once], regression)
    scales = Constants(scales | _driver(scales, unscaled.last_direction, regression))
    fenced, whole = (space([v], scales).scored(measures, None).residual for v in (0.0, 1.0))
    fenced, kernel = fenced * inliers.shares, (whole - fenced).clamp(min=0) * inliers.shares
    if tolerance is not None:
        return scales, _largest_variance(outputs, fenced, kernel, tolerance)
    size = 0.01 * outputs.variance.mean().item() if regression else 0.1
    return scales, size / max(kernel.mean().item(), 0.1)


def _scales(measures: Measures, outputs: Cached, regression: bool) -> Constants:
    """The maps that give each measure, their mean z and the class evidence c one scale.

    A regression's fence has the variance of its outputs for σ_f², so its error bars rise gently.
    """
    mean = outputs.means.mean(dim=0)
    scale, shift = _standardiser(torch.cat([measures.directions, measures.fences], dim=1))
    taps, fence = measures.directions.shape[1], _FENCE
    found = {"scale": scale, "shift": shift}
    found |= _summed("z", measures.directions * scale[:taps] + shift[:taps], mean.new_ones(taps))
    if regression:
        sizes = outputs.variance.mean(dim=0)
        fence = (sizes.mean() * (1 + mean.var(dim=0, correction=0) / sizes).mean()).item()
    else:
        pieces = evidence(measures, mean)
        # The odds between classes help where the network is often in doubt, and else add noise.
        doubt = 1 - outputs.log_probs().exp().amax(dim=1).mean().item()
        found |= _summed(
            "c", pieces, mean.new_tensor([1, 1, 1, 2 * doubt]) * _standardiser(pieces)[0]
        )
    return Constants(found | {"fence_gain": mean.new_tensor([kernels.gain(fence, 1)])})


def _driver(scales: Constants, last: int, regression: bool) -> dict[str, Tensor]:
    """The weights and the shift of u/s, and s: what drives the variance near the data.

    A classifier's early taps notice noise that its later layers shrug off, so u is the features'
    distance alone. A regression's u is the mean z of all taps, and s = 1 keeps its growth gentle.
    """
    weights, shift = scales["z_weights"], scales["z_shift"]
    if regression:
        return {"u_weights": weights, "u_shift": shift, "s": torch.ones_like(shift)}
    weights = torch.zeros_like(weights).index_fill(0, torch.tensor(last), 1 / _STRAIGHT)
    return {"u_weights": weights, "u_shift": 0 * shift, "s": torch.full_like(shift, _STRAIGHT)}


def _largest_variance(outputs: Cached, fenced: Tensor, kernel: Tensor, tolerance: float) -> float:
    """The σ² at which the NLL first rises by `tolerance`, or by 5 % of a classifier's.

    A few lucky targets can hide that rise. So the rise that the base itself expects, which needs
    no targets, is held to half of `tolerance`.

    Args:
        outputs: The base's, with targets.
        fenced: The residual at σ² = 0, (n, outputs) or (n, 1).
        kernel: What σ² = 1 adds to that.
        tolerance: In nats.
    """
    assert outputs.targets is not None
    plain, regression = outputs.nll(fenced).item(), outputs.targets.is_floating_point()
    limit = plain + (tolerance if regression else min(tolerance, _SHARE * plain))
    unit = outputs.variance.mean().item() if regression else 1.0

    def fits(variance: float) -> bool:
        added = variance * kernel
        return bool(outputs.nll(fenced + added) <= limit and outputs.cost(added) <= tolerance / 2)

    low = 1e-12 * unit
    while low < 1e6 * unit and fits(10 * low):  # at first it may even lower the NLL
        low *= 10
    high = 10 * low
    while high / low > 1.001:
        middle = math.sqrt(low * high)
        low, high = (middle, high) if fits(middle) else (low, middle)
    return low


def _standardiser(columns: Tensor) -> tuple[Tensor, Tensor]:
    """The scale and shift that take each column's median to 0, and its 84th percentile to 1."""
    ordered = columns.sort(dim=0).values
    median, upper, top = (ordered[round(share * (len(ordered) - 1))] for share in (0.5, 0.84, 1))
    # Among few rows, the two can be close by chance. So they count as at least two rows apart.
    lowest, highest = wild.clipped(columns).aminmax(dim=0)
    gap = (upper - median).maximum(2 * (highest - lowest) / len(columns))
    least = 1e-4 * median.abs() + 1e-30  # below which it is rounding
    for other in (top - median, median.abs(), torch.ones_like(gap)):  # for data with many ties
        gap = gap.where(gap > least, other)
    return 1 / gap, -median / gap


def _summed(name: str, columns: Tensor, weights: Tensor) -> dict[str, Tensor]:
    scale, shift = _standardiser(columns @ weights[:, None])
    return {f"{name}_weights": weights[:, None] * scale, f"{name}_shift": shift}
