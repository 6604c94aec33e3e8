"""Putting the detectors' measures on one scale, and combining them, from inliers alone.

docs/extension.md explains the formulas:

    variance = σ²·Σ max(s·asinh(u/s), 0)³/3 + σ_f²·Σ max(d − 2, 0)³/3
    overall = c + softplus(2(z − t))/2 + 20·Σ max(d − 2, 0)
"""

import math
from typing import NamedTuple, Self

import torch
from torch import Tensor
from torch.nn import functional

from rgpr.extension.detectors import EDGE, Clusters, Detectors
from rgpr.kernels import gain
from rgpr.likelihoods import Numbers
from rgpr.likelihoods.held_out import HeldOut
from rgpr.records import Record
from rgpr.residual.spaces import Affine
from rgpr.sums import wild

_FENCE = 1e6  # This is a classifier's σ_f².
_STRAIGHT = 1e6  # With an s so large, s·asinh(u/s) is u.
_LATER = 4.0  # t rises by so much for each unit of the mean 1 − confidence.
_LEAST_EVIDENCE = -5.0  # Or large logits would make a far input look familiar.
_PER_FENCE = 20.0


class Scales(NamedTuple):
    """Each `Affine` after the first gives weighted sums. Its `scale` is (columns, sums)."""

    each: Affine  # It takes the distances and the fences to the common scale.
    z: Affine  # Of the distances on that scale.
    u: Affine  # Likewise. It gives each u/s.
    c: Affine | None  # Of the evidence.
    s: float
    fence_variance: float  # σ_f²

    @classmethod
    def of(cls, detectors: Detectors, measures: Tensor, outputs: HeldOut) -> Self:
        distances, fences, evidence = detectors.by_kind(measures)
        each, taps = _standardiser(torch.cat([distances, fences], dim=1)), distances.shape[1]
        last = torch.tensor([name == detectors.last for name in detectors.distances]).double()
        alone = isinstance(detectors.distances[detectors.last], Clusters)
        standard = distances * each.scale[:taps] + each.shift[:taps]
        z = _summed(standard, last if alone else torch.ones_like(last))
        if isinstance(outputs.likelihood, Numbers):
            # For gentle error bars, u is z under an asinh, and σ_f² is the outputs' variance.
            sizes = outputs.variance.mean(dim=0) + outputs.likelihood.noise_variance
            spread = outputs.means.mean(dim=0).var(dim=0, correction=0)
            return cls(each, z, z, None, 1.0, (sizes.mean() * (1 + spread / sizes).mean()).item())
        # Early taps notice noise that later layers shrug off, so u starts as the last distance.
        u = Affine(last[:, None] / _STRAIGHT, last.new_zeros(1))
        if detectors.evidence is None:
            return cls(each, z, u, None, _STRAIGHT, _FENCE)
        # The odds help where the network is often in doubt, and otherwise only add noise.
        doubt = 1 - outputs.log_probs().exp().amax(dim=1).mean().item()
        c = _summed(evidence, last.new_tensor([1, 1, 1, 2 * doubt]) * _standardiser(evidence).scale)
        # Among many classes that the network often confuses, near outliers look typical at every
        # tap. z would then only add noise, so it counts from up to one unit later on.
        many = min(max(math.log10(outputs.means.shape[2]) - 1, 0), 1)
        z = Affine(z.scale, z.shift - many * min(_LATER * doubt, 1))
        return cls(each, z, u, c, _STRAIGHT, _FENCE)

    def with_every_tap(self, weights: Tensor | None = None) -> Self:
        """With one more u for each distance, which starts at 1. Each cube gets its weight."""
        taps = len(self.u.scale)
        scale = torch.cat([self.u.scale, torch.eye(taps) / self.s], dim=1)
        shift = torch.cat([self.u.shift, -torch.ones(taps) / self.s])
        factors = 1 if weights is None else weights ** (1 / 3)
        return self._replace(u=Affine(factors * scale, factors * shift))


def _standardiser(columns: Tensor) -> Affine:
    """It takes each column's median to 0, and its 84th percentile to 1."""
    ordered = columns.sort(dim=0).values
    median, upper, top = (ordered[round(share * (len(ordered) - 1))] for share in (0.5, 0.84, 1))
    # Among few rows, the two can be close by chance. So they count as at least two rows apart.
    lowest, highest = wild.clipped(columns).aminmax(dim=0)
    gap = (upper - median).maximum(2 * (highest - lowest) / len(columns))
    rounding = 1e-4 * median.abs() + 1e-30
    for other in (top - median, median.abs(), torch.ones_like(gap)):  # Data may have many ties.
        gap = gap.where(gap > rounding, other)
    return Affine(1 / gap, -median / gap)


def _summed(columns: Tensor, weights: Tensor) -> Affine:
    standard = _standardiser(columns @ weights[:, None])
    return Affine(weights[:, None] * standard.scale, standard.shift)


class Combination(Record):
    """All scalings and sums as one affine map, since on few rows each operation counts.

    It gives each tap's value on the common scale, each u/s, each d − 2, c, and z − t.
    """

    matrix: Tensor
    shift: Tensor
    floors: Tensor
    widths: list[int]  # Of those five parts.
    s: float
    fence_variance: float

    @classmethod
    def of(cls, detectors: Detectors, taps: list[str], scales: Scales) -> Self:
        """For the taps of these names. One with both a distance and a fence shows the distance."""
        names = [*detectors.distances, *detectors.fences]
        size = len(names) + (0 if scales.c is None else len(scales.c.scale))
        # Each of these matrices has a row of weights for every measure, and a last row of shifts.
        measures, one = torch.eye(size + 1).double().split([size, 1], dim=1)
        distances, fences, evidence = detectors.by_kind(measures)
        standard = measures[:, : len(names)] * scales.each.scale + one * scales.each.shift
        u, z = (
            standard[:, : distances.shape[1]] @ weights.scale + one * weights.shift
            for weights in (scales.u, scales.z)
        )
        if scales.c is None:  # The overall score is z. It takes c's place, and the softplus is 0.
            c, z, least = z, -1e4 * one, -math.inf
        else:
            c, z, least = evidence @ scales.c.scale + one * scales.c.shift, z - one, _LEAST_EVIDENCE
        parts = [standard[:, [names.index(name) for name in taps]], u, fences - EDGE * one, c, z]
        whole, widths = torch.cat(parts, dim=1), [part.shape[1] for part in parts]
        floors = whole.new_tensor([-math.inf, 0, 0, least, -math.inf])
        floors = floors.repeat_interleave(torch.tensor(widths))
        return cls(whole[:-1].clone(), whole[-1].clone(), floors, widths, *scales[-2:])

    def __call__(self, measures: Tensor, variance: float) -> tuple[Tensor, Tensor, Tensor]:
        """The variance's terms (n, terms), each tap's value (n, taps), and the overall (n, 1)."""
        columns = torch.addmm(self.shift, measures, self.matrix).maximum(self.floors)
        by_tap, u, beyond, c, z = columns.split_with_sizes(self.widths, dim=1)
        near = u.asinh() * (self.s * gain(variance, 1))
        terms = torch.cat([near, beyond * gain(self.fence_variance, 1)], dim=1).pow(3)
        fenced = beyond.sum(dim=1, keepdim=True)
        return (
            terms,
            by_tap,
            torch.add(c + functional.softplus(z, beta=2), fenced, alpha=_PER_FENCE),
        )

    def parts(self, measures: Tensor) -> tuple[Tensor, ...]:
        """The terms near the data at σ² = 1, and those of the fences."""
        return self(measures, 1.0)[0].tensor_split([self.widths[1]], dim=1)
