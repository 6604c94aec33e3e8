"""Radial taps: the cubic spline kernel on one distance, starting at the edge of the data."""

import math
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import cache
from typing import Self

import torch
from torch import Tensor

from rgpr.extension import certificate
from rgpr.extension.detector_sums import ClusterSums, DirectionSums, FenceSums
from rgpr.extension.detectors import Clusters, Detectors, Direction, Evidence
from rgpr.extension.noise_scale import NoiseScale
from rgpr.extension.scales import Combination, Scales
from rgpr.formula import Scores
from rgpr.intake.data.batches import Data
from rgpr.intake.data.inputs import Inputs
from rgpr.intake.passes import Pass
from rgpr.intake.taps.activations import Activations
from rgpr.intake.taps.plan import Plan, Tap
from rgpr.likelihoods import Likelihood, Numbers
from rgpr.likelihoods.held_out import HeldOut
from rgpr.predictor import Predictor
from rgpr.residual.tunable import Goal, Measured, Tunable, Variance
from rgpr.sums.moments import WIDE

_LACKING = 0.25  # The data may lack this share of a head's classes.
_HANDFUL = 5  # So many tuning rows allow a classifier a σ² of 1 at most.
_SHARE = 0.05  # σ² may cost a classifier this share of its NLL at most.


class Radial(Tunable):
    """The detectors measure each row, and their combination gives its variance and its novelty."""

    sizes: dict[str, int]  # Of each tap's summary.
    detectors: Detectors
    combination: Combination | None = None  # It is there once the taps are tuned.
    near_variance: float = 1.0  # σ²
    noise_scale: NoiseScale | None = None

    def keep(self, tap: Tap, h: Activations) -> Tensor:
        summary = h.summary()
        tap.require_size(summary.shape[-1], self.sizes[tap.name])
        return summary

    def measure(self, seen: Pass) -> Tensor:
        return self.detectors(seen)

    def scores(self, seen: Pass) -> Scores:
        assert self.combination is not None
        residual, by_tap, novelty = self.combination(self.detectors(seen), self.near_variance)
        if self.noise_scale is None:
            return Scores(residual, by_tap, novelty)
        return Scores(residual, by_tap, novelty, self.noise_scale(seen.taps[self.detectors.last]))

    @property
    def variance(self) -> float:
        return self.near_variance

    def with_variance(self, variance: Variance) -> Self:
        values = variance if isinstance(variance, list) else [variance]
        if len(values) != 1:
            raise ValueError("Radial taps share one σ²: give variance as one number.")
        return replace(self, near_variance=values[0])

    def started(
        self, base: Predictor, training: Callable[[], Iterable[Inputs]], variance: Variance | None
    ) -> Self:
        """On a scale that tuning will correct, since training rows look too familiar."""
        rows = Measured.of(base.changed(residual=self), ((x, None) for x in training()))
        found = self.tuned(rows, None, Goal("nll", 0.0, None))
        return found if variance is None else found.with_variance(variance)

    def objective(self, likelihood: Likelihood, asked: str | None, with_more: bool) -> str:
        if with_more or asked not in (None, "nll"):
            raise ValueError(
                "Radial taps take the largest σ² within nll_tolerance, and use no outliers and no "
                "objective: call tune(validation)."
            )
        return "nll"

    def tuned(self, inliers: Measured, outliers: Measured | None, goal: Goal) -> Self:
        """Take the scales from these rows, and then σ². Without a tolerance it is slight."""
        outputs, measures = inliers.outputs, inliers.measures
        scales = Scales.of(self.detectors, measures, outputs)
        combination = Combination.of(self.detectors, list(self.sizes), scales)
        fenced, whole = (inliers.shared_out(combination(measures, v)[0]) for v in (0.0, 1.0))
        kernel = (whole - fenced).clamp(min=0)
        if goal.nll_tolerance is None:
            variance = outputs.likelihood.slight(outputs.variance) / max(kernel.mean().item(), 0.1)
        else:
            variance = _largest_variance(outputs, fenced, kernel, goal.nll_tolerance)
        return replace(self, shares=inliers.shares, combination=combination, near_variance=variance)

    def distance(self, predictor: Predictor, data: Data) -> Tensor:
        return certificate.distances(predictor, self.plan, self.detectors, data)

    def radius(self, predictor: Predictor, confidence: float, base: str) -> float:
        assert self.combination is not None
        fence = self.combination.fence_variance
        return certificate.of(predictor, self.plan, self.detectors, fence, base).radius(confidence)


def _largest_variance(outputs: HeldOut, fenced: Tensor, kernel: Tensor, tolerance: float) -> float:
    """The σ² at which the NLL first rises by `tolerance`, or by 5 % of a classifier's.

    A few lucky targets can hide that rise. So the rise that the base itself expects, which needs
    no targets, is held to half of `tolerance`.

    Args:
        outputs: The base's. If they have no targets, only the second rule holds.
        fenced: The residual at σ² = 0.
        kernel: What σ² = 1 adds to that.
        tolerance: In nats.
    """
    from scipy.optimize import brentq

    def nll(residual: Tensor) -> float:
        return 0.0 if outputs.targets is None else outputs.nll(residual).item()

    plain = nll(fenced)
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
        return max(nll(fenced + added) - limit, outputs.cost(added).item() - tolerance / 2)

    # At first it may even lower the NLL, so go up in steps, from where it surely does no harm.
    low, step = math.log(min(max(harmless, 1e-12), 1e6)), math.log(10)
    while excess(low + step) <= 0:
        low += step
        if low >= math.log(1e6):
            return min(1e6 * unit, most)
    if excess(low) < 0:
        low = brentq(excess, low, low + step, xtol=2e-4) - 5e-4
    return min(math.exp(low) * unit, most)


class RadialSums:
    """Learns the detectors. Each hidden tap and each table gets a distance.

    Each input and the last tap get a fence, since a direction forgets the size of the activations.
    """

    def __init__(self, likelihood: Likelihood, plan: Plan, classes: int) -> None:
        self.plan, self._classes = plan, classes
        self.last = plan.last()
        self._sizes: dict[str, int] = {}
        self._directions: dict[str, DirectionSums] = {}
        self._fences: dict[str, FenceSums] = {}
        self._predicted = torch.zeros(classes, dtype=torch.bool)
        # A regression's features have no clusters to find.
        wanted = bool(plan.hooks()) and not isinstance(likelihood, Numbers)
        self._clusters = ClusterSums() if wanted else None

    def keep(self, tap: Tap, h: Activations) -> Tensor:
        """The tap's summary. The first batch also shows what kind of tap it is."""
        summary = h.summary()
        if tap.name not in self._sizes:
            self._start(tap, summary.shape[-1], h.has_positions)
        tap.require_size(summary.shape[-1], self._sizes[tap.name])
        return summary

    def _start(self, tap: Tap, size: int, pooled: bool) -> None:
        self._sizes[tap.name] = size
        is_input, is_last = tap.site is None, tap.name == self.last
        is_table = is_input and size < WIDE and (is_last or not pooled)
        if is_input or is_last:
            self._fences[tap.name] = FenceSums(pooled=pooled, is_input=is_input)
        only_clusters = is_last and self._clusters is not None and not self._classes
        if (is_table or is_last or not is_input) and not only_clusters:
            self._directions[tap.name] = DirectionSums(self._classes, is_table=is_table)

    def add(self, seen: Pass) -> None:
        for name, directions in self._directions.items():
            directions.add(seen.taps[name], seen.predicted)
        for name, fence in self._fences.items():
            fence.add(seen.taps[name])
        if self._clusters is not None:
            self._clusters.add(seen.taps[self.last])
        if seen.predicted is not None:
            self._predicted[seen.predicted.cpu()] = True

    def finished(self) -> Radial:
        """Class means and class evidence mislead if the data have only some of a head's classes.

        The head is just as sure of the others. Clusters serve then, as they do without classes.
        """
        names = [tap.name for tap in self.plan.taps]
        lacking = not self._classes or (~self._predicted).float().mean() > _LACKING
        distances: dict[str, Direction | Clusters] = {}
        evidence = None
        for name in names:
            if name == self.last and self._clusters is not None and lacking:
                distances[name] = self._clusters.finished()
            elif name in self._directions:
                wanted = name == self.last and self._classes > 0
                distances[name], overall = self._directions.pop(name).finished(overall=wanted)
                if wanted:
                    evidence = Evidence(overall[0], self._fences[name].columns.mean)
        fences = {name: self._fences[name].finished() for name in names if name in self._fences}
        sizes = {name: self._sizes[name] for name in names}
        return Radial(self.plan, None, sizes, Detectors(distances, fences, evidence, self.last))
