"""Putting the radial taps' measures on one scale, and choosing σ², from inliers alone."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import cache

import torch
from torch import Tensor

from rgpr import kernels
from rgpr._core import wild
from rgpr._passes.data.seen import first_copies
from rgpr.likelihoods.scoring import Cached
from rgpr.novelty.detector import Detector
from rgpr.statistics.term import Tapped

_FENCE = 1e6  # a classifier's σ_f²
_STRAIGHT = 1e6  # an s so large that s·asinh(u/s) is u
_LATER = 4.0  # units of z, for each unit of the mean 1 − confidence
_HANDFUL = 5  # tuning rows, which allow a classifier a σ² of 1 at most
_SHARE = 0.05  # of a classifier's NLL, that σ² may cost at most


def scales(
    inliers: Tapped,
    by_role: Callable[[Tensor], list[Tensor]],
    detectors: list[Detector],
    last: int,
    *,
    alone: bool,
) -> dict[str, Tensor]:
    """The maps that give each measure, their mean z and the evidence c one scale, and u and s.

    Args:
        inliers: With the detectors' measures.
        by_role: Splits those into distances, fences and evidence.
        detectors: Behind each column of the evidence.
        last: The column of the last tap's distance.
        alone: Whether z is that distance alone.
    """
    once = first_copies(inliers.measures)  # or one much repeated row would be the median
    outputs, (distances, fences, evidence) = inliers.outputs[once], by_role(inliers.measures[once])
    scale, shift = _standardiser(torch.cat([distances, fences], dim=1))
    taps, one = distances.shape[1], scale.new_ones(1)
    found = {"scale": scale, "shift": shift}
    only_last = one.new_zeros(taps).index_fill(0, torch.tensor(last), 1)
    found |= _summed(
        "z", distances * scale[:taps] + shift[:taps], only_last if alone else one.expand(taps)
    )
    if outputs.family.HAS_NOISE:
        # For gentle error bars, u is z under an asinh, and σ_f² is the outputs' variance.
        sizes, mean = outputs.variance.mean(dim=0), outputs.means.mean(dim=0)
        fence = (sizes.mean() * (1 + mean.var(dim=0, correction=0) / sizes).mean()).item()
        found |= {"u_weights": found["z_weights"], "u_shift": found["z_shift"], "s": one}
        return found | {"fence_gain": one * kernels.gain(fence, 1)}
    if detectors:
        doubt = 1 - outputs.log_probs().exp().amax(dim=1).mean().item()
        weights = one.new_tensor([each.weight(doubt) for each in detectors])
        found |= _summed("c", evidence, weights * _standardiser(evidence)[0])
        # Among many classes that the network often confuses, near outliers look typical at every
        # tap. z would then only add noise, so it counts from up to one unit later on.
        many = min(max(math.log10(outputs.means.shape[2]) - 1, 0), 1)
        found["z_shift"] = found["z_shift"] - many * min(_LATER * doubt, 1)
    # Early taps notice noise that later layers shrug off, so u is the features' distance alone.
    found |= {"u_weights": only_last[:, None] / _STRAIGHT, "u_shift": 0 * one, "s": _STRAIGHT * one}
    return found | {"fence_gain": one * kernels.gain(_FENCE, 1)}


def variance(inliers: Tapped, fenced: Tensor, whole: Tensor, tolerance: float | None) -> float:
    """σ², given the residuals at σ² = 0 and 1. Without a tolerance it is as small as "auto"."""
    outputs, kernel = inliers.outputs, (whole - fenced).clamp(min=0) * inliers.shares
    if tolerance is None:
        return outputs.family.slight(outputs.variance) / max(kernel.mean().item(), 0.1)
    largest = _largest_variance(outputs, fenced * inliers.shares, kernel, tolerance)
    if outputs.family.HAS_NOISE:
        return largest
    # A handful of rows may all be central by chance, and would then allow any σ².
    return min(largest, (len(kernel) / _HANDFUL) ** 2)


def _largest_variance(outputs: Cached, fenced: Tensor, kernel: Tensor, tolerance: float) -> float:
    """The σ² at which the NLL first rises by `tolerance`, or by 5 % of a classifier's.

    A few lucky targets can hide that rise. So the rise that the base itself expects, which needs
    no targets, is held to half of `tolerance`.

    Args:
        outputs: The base's. If they have no targets, only the second rule holds.
        fenced: The residual at σ² = 0, (n, outputs) or (n, 1).
        kernel: What σ² = 1 adds to that.
        tolerance: In nats.
    """
    from scipy.optimize import brentq

    def nll(residual: Tensor) -> float:
        return 0.0 if outputs.targets is None else outputs.nll(residual).item()

    plain, regression = nll(fenced), outputs.family.HAS_NOISE
    limit = plain + (tolerance if regression else min(tolerance, _SHARE * plain))
    unit = outputs.variance.mean().item() if regression else 1.0

    @cache
    def excess(log: float) -> float:
        added = math.exp(log) * unit * kernel
        return max(nll(fenced + added) - limit, outputs.cost(added).item() - tolerance / 2)

    # At first it may even lower the NLL, so go up in steps, from where it surely does no harm.
    harmless = 0.0 if regression else 1e-3 * tolerance / max(kernel.max().item(), 1e-30)
    low, step = math.log(min(max(harmless, 1e-12), 1e6)), math.log(10)
    while excess(low + step) <= 0:
        if (low := low + step) >= math.log(1e6):
            return 1e6 * unit
    if not excess(low) < 0:
        return math.exp(low) * unit
    return math.exp(brentq(excess, low, low + step, xtol=2e-4) - 5e-4) * unit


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
